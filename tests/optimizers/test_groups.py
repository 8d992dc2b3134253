"""Settings for each coordinate, against torch.optim's parameter groups."""

import numpy as np
import pytest
import scipy.linalg

import sde_sim as ss

torch = pytest.importorskip("torch")
nn = torch.nn
SCALE, DECAY = np.array([1, 1, 0.25]), np.array([0.5, 0.5, 0])
GROUPS = {"lr_scale": SCALE, "weight_decay": DECAY}
MINIMUM = np.array([0.5, -0.5, 1.0])


def in_groups(kind, weights, bias, lr=0.01, **options):
    return kind([{"params": [weights], "weight_decay": 0.5}, {"params": [bias], "lr": lr / 4}], lr=lr, **options)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (ss.AdamW, torch.optim.AdamW, {"betas": (0.9, 0.995)}),
        (ss.AdamL2, torch.optim.Adam, {"betas": (0.9, 0.995)}),
        (ss.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_predict_matches_torch_with_a_group_that_has_no_decay_and_a_rate_of_its_own(ours, theirs, options, rotate):
    hessian, generator = rotate([1.0, 2.0, 4.0]), torch.Generator().manual_seed(0)
    h, root = torch.tensor(hessian), torch.tensor(scipy.linalg.sqrtm(hessian / 16))
    weights, bias = (part.repeat(1024, 1) for part in torch.tensor(MINIMUM).split([2, 1]))
    optimizer, samples = in_groups(theirs, weights, bias, weight_decay=0, **options), []
    for step in range(3500):
        x = torch.cat([weights, bias], 1)
        gradient = (x - torch.tensor(MINIMUM)) @ h + torch.randn(x.shape, generator=generator).double() @ root
        weights.grad, bias.grad = gradient.split([2, 1], 1)
        optimizer.step()
        samples += [x.numpy()] * (step >= 1500 and step % 5 == 0)
    points = np.concatenate(samples)
    law = ss.predict(
        ss.Quadratic.from_matrix(hessian, minimum=MINIMUM), ours(lr=0.01, batch_size=16, **GROUPS, **options)
    )
    np.testing.assert_allclose(scipy.linalg.eigvalsh(law.covariance, np.cov(points.T)), 1, atol=0.05)
    np.testing.assert_allclose((law.mean - points.mean(axis=0)) / points.std(axis=0), 0, atol=0.05)


@pytest.mark.parametrize("kind", [ss.AdamW, ss.AdamL2, ss.SGD])
@pytest.mark.parametrize("model", ["paper", "diagonal", "self-consistent", "predict", "lemma4"])
def test_independent_coordinates_settle_as_each_would_alone(kind, model):
    def law(problem, optimizer):
        if model == "predict" or (model == "lemma4" and kind is not ss.SGD):
            return getattr(ss, model)(problem, optimizer)
        return ss.sde(problem, optimizer, model=model.replace("lemma4", "paper")).stationary()

    curvatures = [0.5, 1, 4]
    together = law(ss.Quadratic.from_diagonal(curvatures, minimum=MINIMUM), kind(batch_size=8, **GROUPS))
    for i, curvature in enumerate(curvatures):
        problem = ss.Quadratic.from_diagonal([curvature], minimum=MINIMUM[i])
        alone = law(problem, kind(lr=1e-3 * SCALE[i], weight_decay=DECAY[i], batch_size=8))
        assert (together.mean[i], together.variances[i]) == pytest.approx((alone.mean[0], alone.variances[0]), rel=1e-5)


def test_the_papers_sde_with_groups_is_the_one_written_out(rotate):
    hessian = rotate([1.0, 2.0, 4.0])
    drift = SCALE[:, None] * (scipy.linalg.sqrtm(hessian) + np.diag(DECAY))
    problem, optimizer = ss.Quadratic.from_matrix(hessian), ss.AdamW(lr=0.1, batch_size=2, **GROUPS)
    expected = scipy.linalg.solve_continuous_lyapunov(drift, 0.05 * np.diag(SCALE**2))
    np.testing.assert_allclose(ss.sde(problem, optimizer).stationary().covariance, expected)
    with pytest.raises(ss.InputError, match=r"sde\(\.\.\.\)\.stationary"):
        ss.lemma4(problem, optimizer)


def test_the_nonlinear_sde_takes_groups():
    problem, optimizer = ss.Quadratic.from_diagonal([0.5, 1, 4]), ss.AdamW(lr=3e-3, batch_size=4, **GROUPS)
    run = ss.simulate(ss.sde(problem, optimizer, model="nonlinear"), rng=0)
    assert ss.compare(run, ss.predict(problem, optimizer)).verdict == "agree"


def test_a_flat_direction_is_held_only_if_decay_reaches_it():
    problem = ss.Quadratic.from_matrix([[1, 1, 0], [1, 1, 0], [0, 0, 1]])  # flat along (1, −1, 0)
    assert ss.sde(problem, ss.AdamW(weight_decay=[0.1, 0, 0], batch_size=1)).rates.min() > 0.04
    with pytest.raises(ss.InputError, match="nothing holds"):
        ss.sde(problem, ss.AdamW(weight_decay=[0, 0, 0.1], batch_size=1))


def test_from_torch_lays_the_groups_out_in_the_order_of_the_trainable_weights():
    model = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 2), nn.Linear(2, 2).requires_grad_(False))
    biases, weights = ([layer.get_parameter(name) for layer in model] for name in ("bias", "weight"))
    theirs = torch.optim.AdamW([{"params": biases, "weight_decay": 0}, {"params": weights[::-1], "lr": 2e-3}])
    ours = ss.Optimizer.from_torch(theirs, batch_size=4, model=model)
    assert (ours.lr, ours.lr_scale) == (1e-3, (2, 2, 1, 2, 2, 1, 1))
    assert ours.weight_decay == (0.01, 0.01, 0, 0.01, 0.01, 0, 0)
    alike = torch.optim.AdamW([{"params": biases}, {"params": weights}])
    assert ss.Optimizer.from_torch(alike, batch_size=4, model=model) == ss.AdamW(batch_size=4)


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        (lambda m: [{"params": [m.weight]}, {"params": [m.bias], "betas": (0.5, 0.9)}], "differ in betas"),
        (lambda m: [m.weight], "does not move the model's bias"),
        (lambda m: [{"params": [m.weight]}, {"params": [m.bias], "lr": 0}], "does not move the model's bias"),
        (lambda m: nn.Linear(2, 1).parameters(), "none of this model's"),
    ],
)
def test_groups_that_cannot_be_laid_out_are_refused(groups, words):
    model = nn.Linear(2, 1)
    with pytest.raises(ss.InputError, match=words):
        ss.Optimizer.from_torch(torch.optim.AdamW(groups(model)), batch_size=1, model=model)


@pytest.mark.parametrize("setting", ["weight_decay", "lr_scale"])
@pytest.mark.parametrize(
    "call",
    [
        ss.run_optimizer,
        ss.predict,
        ss.lemma4,
        ss.sde,
        ss.sweep,
        ss.reality,
        lambda _, optimizer: ss.stability.twin_runs(ss.stability.cosine_task(dim=3), optimizer, steps=1),
    ],
)
def test_a_vector_of_the_wrong_length_is_named(call, setting):
    with pytest.raises(ss.InputError, match=f"{setting} has 2 values, but the (problem|model) has 3"):
        call(ss.Quadratic.from_diagonal([1, 2, 3]), ss.AdamW(batch_size=1, **{setting: [0.1, 0.2]}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"weight_decay": [0.1, -1]}, "at least 0, but is -1 at index 1"),
        ({"lr_scale": [1, 0]}, "greater than 0"),
        ({"lr_scale": [[1, 2]]}, "must be a vector"),
        ({"lr_scale": [1, 2], "weight_decay": [0, 0, 0]}, "weight_decay has 3 and lr_scale has 2"),
        ({"amsgrad": "no"}, "True or False"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(ss.InputError, match=words):
        ss.AdamW(batch_size=1, **settings)


def test_a_spectrum_has_no_coordinates_to_group():
    with pytest.raises(ss.InputError, match="a spectrum has no eigenvectors"):
        ss.lemma4(ss.Quadratic.from_spectrum([1, 2, 3]), ss.AdamW(batch_size=1, **GROUPS))


def test_a_sweep_takes_groups_as_an_instance_or_as_an_axis_of_tuples(tmp_path, rotate):
    problem, optimizer = ss.Quadratic.from_matrix(rotate([1, 2, 4]), minimum=MINIMUM), ss.AdamW(batch_size=8, **GROUPS)
    expected = [
        ss.pac_bayes.kl(law) for law in (ss.sde(problem, optimizer).stationary(), ss.predict(problem, optimizer))
    ]
    fixed = ss.sweep(problem, optimizer, model=["paper", "predict"], lr=[1e-3, 1e-2])
    axis = ss.sweep(
        problem, optimizer, model=["paper", "predict"], weight_decay=[tuple(DECAY), 0.1], store=tmp_path / "s"
    )
    ungrouped = ss.predict(problem, ss.AdamW(batch_size=8, lr_scale=SCALE, weight_decay=0.1))
    assert axis.kl.values[1, 1] == pytest.approx(ss.pac_bayes.kl(ungrouped))
    for grid in (fixed, axis):
        np.testing.assert_allclose(grid.kl.values[:, 0], expected)
        ss.export.to_netcdf(grid, tmp_path / "grid.nc")
        ss.export.to_csv(grid, tmp_path / "grid.csv")
        assert "(0.5, 0.5, 0.0)" in (tmp_path / "grid.csv").read_text()
    with pytest.raises(ss.InputError, match="would undo its groups"):
        ss.sweep(problem, optimizer, weight_decay=[0.1, 1])
