"""The kernels against torch.optim, fed the same gradients.

Each rule is compiled anew for each layout, so every rule is checked on the dense layout, and Adam's on both.
"""

import numpy as np
import pytest

import sde_sim as ss

torch = pytest.importorskip("torch")
STEPS = 1000
CURVATURES, MINIMUM, START = np.array([0.05, 1.0, 4.0]), np.array([1.0, -2.0, 0.5]), np.array([0.3, 0.2, -1.0])
TORCH_OPTIMIZERS = {
    "AdamW": lambda x: torch.optim.AdamW([x], lr=0.01, weight_decay=0.3, betas=(0.8, 0.99), eps=1e-3),
    "Adam": lambda x: torch.optim.Adam([x], lr=0.01, weight_decay=0.3),
    "Adam, decoupled": lambda x: torch.optim.Adam([x], weight_decay=0.3, decoupled_weight_decay=True),
    "SGD": lambda x: torch.optim.SGD([x], lr=0.01, weight_decay=0.3, momentum=0.9),
    "AdamW, amsgrad": lambda x: torch.optim.AdamW([x], lr=0.01, weight_decay=0.3, betas=(0.8, 0.9), amsgrad=True),
    "Adam, amsgrad": lambda x: torch.optim.Adam([x], lr=0.01, weight_decay=0.3, amsgrad=True),
    "SGD, nesterov": lambda x: torch.optim.SGD([x], lr=0.01, weight_decay=0.3, momentum=0.9, nesterov=True),
    "RMSprop": lambda x: torch.optim.RMSprop([x], weight_decay=0.3, alpha=0.9, eps=1e-3),
    "Adagrad": lambda x: torch.optim.Adagrad([x], lr=0.1, weight_decay=0.3, lr_decay=0.01, initial_accumulator_value=2),
}
BOTH_LAYOUTS = pytest.mark.parametrize("case", ["diagonal", "dense"], indirect=True)


@pytest.fixture(scope="module")
def case(request, rotate):
    """Return a problem, its Hessian, and the gradient noise that seed 0 draws for it. It is dense by default."""
    if getattr(request, "param", "dense") == "dense":
        make, hessian, noise = ss.Quadratic.from_matrix, rotate(CURVATURES), rotate([1.0, 2.0, 3.0], 1)
    else:
        make, hessian, noise = ss.Quadratic.from_diagonal, CURVATURES, [1.0, 2.0, 3.0]
    # On a flat loss, plain SGD's steps are the noise itself.
    walk = path(make(0 * hessian, noise=noise), ss.SGD(lr=1, batch_size=4))
    matrix = hessian if hessian.ndim == 2 else np.diag(hessian)
    return make(hessian, noise=noise, minimum=MINIMUM), matrix, -np.diff(walk, axis=0)


def path(problem, optimizer, **options):
    settings = {"paths": 2, "steps": STEPS, "burn_in": 0, "record_every": 1, "x0": START, "rng": 0}
    return ss.run_optimizer(problem, optimizer, **settings, **options).trajectories[:, 1]


def torch_path(x, optimizer, hessian, noises, after_step=lambda: None):
    points = [START]
    for noise in noises:
        x.grad = torch.tensor(hessian @ (points[-1] - MINIMUM) + noise)
        optimizer.step()
        after_step()
        points.append(x.numpy().copy())
    return np.array(points)


@pytest.mark.parametrize(
    ("case", "name"),
    [("diagonal", "AdamW"), ("diagonal", "Adam"), *(("dense", name) for name in TORCH_OPTIMIZERS)],
    indirect=["case"],
)
def test_follows_torch(case, name):
    (problem, *gradients), x = case, torch.tensor(START)
    theirs = TORCH_OPTIMIZERS[name](x)
    ours = path(problem, ss.Optimizer.from_torch(theirs, batch_size=4))
    assert np.abs(ours - torch_path(x, theirs, *gradients)).max() < 1e-10


@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("diagonal", torch.optim.AdamW, {}),
        ("dense", torch.optim.AdamW, {}),
        ("dense", torch.optim.Adam, {}),
        ("dense", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
    indirect=["case"],
)
def test_follows_torchs_groups(case, kind, options):
    (problem, hessian, noises), model = case, torch.nn.Linear(2, 1).double()
    torch.nn.utils.vector_to_parameters(torch.tensor(START), model.parameters())
    groups = [{"params": [model.bias], "lr": 0.003, "weight_decay": 0}, {"params": [model.weight]}]
    theirs, points = kind(groups, lr=0.01, weight_decay=0.3, **options), [START]
    ours = path(problem, ss.Optimizer.from_torch(theirs, batch_size=4, model=model))
    for noise in noises:
        gradient = torch.tensor(hessian @ (points[-1] - MINIMUM) + noise)
        model.weight.grad, model.bias.grad = gradient[None, :2], gradient[2:]
        theirs.step()
        points.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
    assert np.abs(ours - points).max() < 1e-10


@pytest.mark.parametrize(("kind", "first", "second"), [(ss.Lion, 0.9, 0.99), (ss.SignSGD, 0, 0)])
def test_lion_and_sign_descent_follow_their_published_updates(case, kind, first, second):
    problem, hessian, noises = case
    points, m = [START], 0
    for noise in noises:
        g = hessian @ (points[-1] - MINIMUM) + noise
        points.append(points[-1] - 0.01 * (np.sign(first * m + (1 - first) * g) + 0.3 * points[-1]))
        m = second * m + (1 - second) * g
    assert np.abs(path(problem, kind(lr=0.01, weight_decay=0.3, batch_size=4)) - points).max() < 1e-10


@BOTH_LAYOUTS
def test_follows_a_one_cycle_schedule_of_lr_and_betas(case):
    (problem, *gradients), x = case, torch.tensor(START)
    theirs = torch.optim.AdamW([x])
    scheduler, used = torch.optim.lr_scheduler.OneCycleLR(theirs, 0.05, total_steps=STEPS + 1), []

    def after_step():
        used.append(dict(theirs.param_groups[0]))
        scheduler.step()

    expected = torch_path(x, theirs, *gradients, after_step)
    schedule = {"lr": lambda step: used[step]["lr"], "betas": [group["betas"] for group in used]}
    assert np.abs(path(problem, ss.AdamW(batch_size=4), schedule=schedule) - expected).max() < 1e-10


@pytest.mark.parametrize(
    ("case", "preconditioner"),
    [("diagonal", "elementwise"), ("dense", "elementwise"), ("dense", "full")],
    indirect=["case"],
)
def test_the_papers_convention_follows_its_algorithm(case, preconditioner):
    problem, hessian, noises = case
    points, m, v = [START], None, None
    for noise in noises:
        g = hessian @ (points[-1] - MINIMUM) + noise
        square = np.outer(g, g) if preconditioner == "full" else np.diag(g * g)
        m, v = (g, square) if m is None else (0.9 * m + 0.1 * g, 0.999 * v + 0.001 * square)
        values, basis = np.linalg.eigh(v + 1e-2 * np.eye(3))
        points.append((1 - 0.01 * 0.3) * points[-1] - 0.01 * (basis / np.sqrt(values)) @ basis.T @ m)
    optimizer = ss.AdamW(lr=0.01, weight_decay=0.3, eps=1e-2, convention="paper", batch_size=4)
    assert np.abs(path(problem, optimizer, preconditioner=preconditioner) - points).max() < 1e-10


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: torch.optim.Adam([x], maximize=True), "maximize"),
        (lambda x: torch.optim.SGD([x], momentum=0.9, dampening=0.5), "dampening"),
        (lambda x: torch.optim.RMSprop([x], momentum=0.9), "momentum"),
        (lambda x: torch.optim.NAdam([x]), "NAdam"),
        (lambda x: torch.optim.AdamW([{"params": [x]}, {"params": [x + 1], "weight_decay": 0}]), "group=0 to 1"),
    ],
)
def test_other_updates_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        ss.Optimizer.from_torch(make(torch.zeros(1)), batch_size=1)


def test_a_group_is_chosen_and_the_kind_checked():
    theirs = torch.optim.AdamW([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "weight_decay": 0}])
    assert ss.AdamW.from_torch(theirs, batch_size=2, group=1) == ss.AdamW(weight_decay=0, batch_size=2)
    with pytest.raises(ValueError, match="is AdamW, not SGD"):
        ss.SGD.from_torch(theirs, batch_size=2, group=0)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad"])
def test_defaults_are_torchs(name):
    ours = ss.Optimizer.from_torch(getattr(torch.optim, name)([torch.zeros(1)]), batch_size=1)
    assert ours == type(ours)(batch_size=1)
