"""Twin runs: the compiled network and PyTorch models against plain torch, and against each other."""

import numpy as np
import pytest

import sde_sim as ss
from sde_sim.optimizers.schedule import OptimizerSpec, Schedule
from sde_sim.stability.network_twins import NetworkTwins

torch = pytest.importorskip("torch")
torch_twins = pytest.importorskip("sde_sim.stability.torch_twins")
nn, stability = torch.nn, ss.stability
ADAMW = ss.AdamW(lr=0.01, weight_decay=0.3, batch_size=3)
FEATURES = np.random.default_rng(0).normal(size=(12, 2))
TARGETS = FEATURES @ [1, -2] + np.random.default_rng(1).normal(size=12)


def dropout_task(device="cpu"):
    def model():
        return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    data = torch.tensor(FEATURES).float(), torch.tensor(TARGETS[:, None]).float()
    return stability.torch_task(model, nn.MSELoss(), data, test=data, device=device)


@pytest.mark.parametrize(("loss", "outputs"), [("squared", 1), ("cross entropy", 3)])
def test_the_network_kernel_follows_torch(loss, outputs):
    rng, targets = np.random.default_rng(0), TARGETS if outputs == 1 else np.arange(12) % 3
    spec = OptimizerSpec.from_schedule(Schedule(ADAMW), 200)
    twins = NetworkTwins((FEATURES, targets), None, loss, 7, outputs, spec, rng)
    rows = rng.integers(12, size=(2, 200, 3))
    x = torch.tensor(twins.weights[0], requires_grad=True)

    def torch_loss(batch):
        first, second, bias = x.split([21, 7 * outputs, outputs])
        hidden = (torch.tensor(FEATURES[batch]) @ first[:14].view(2, 7) + first[14:]).relu()
        scores, wanted = hidden @ second.view(outputs, 7).T + bias, torch.tensor(targets[batch])
        return (
            nn.functional.mse_loss(scores[:, 0], wanted)
            if outputs == 1
            else nn.functional.cross_entropy(scores, wanted)
        )

    theirs = torch.optim.AdamW([x], lr=0.01, weight_decay=0.3)
    for batch in rows[0]:
        theirs.zero_grad()
        torch_loss(batch).backward()
        theirs.step()
    twins.advance(rows, twins.table(spec.table(0, 200)))
    np.testing.assert_allclose(twins.weights[0], x.detach(), atol=1e-10)
    assert twins.losses(np.arange(12))[0] == pytest.approx(torch_loss(np.arange(12)).item())


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAMW,
        ss.AdamW(lr=0.01, lr_scale=[1, 0.3], weight_decay=[0.3, 0], amsgrad=True, batch_size=3),
        ss.Lion(lr=0.01, weight_decay=0.3, betas=(0.5, 0.9), batch_size=3),
        ss.SGD(lr=0.01, momentum=0.9, nesterov=True, batch_size=3),
    ],
    ids=lambda optimizer: optimizer.name,
)
@pytest.mark.parametrize(
    "updater", [torch_twins.CompiledUpdater, torch_twins.TensorUpdater], ids=["as on a CPU", "as on a GPU"]
)
def test_a_torch_model_and_the_least_squares_kernel_agree(optimizer, updater, monkeypatch):
    monkeypatch.setattr(torch_twins, "CompiledUpdater", updater)
    model, data = nn.Linear(2, 1, bias=False).double(), (torch.tensor(FEATURES), torch.tensor(TARGETS[:, None]))
    nn.init.zeros_(model.weight)
    tasks = (
        stability.least_squares_task(FEATURES, TARGETS, test=(FEATURES, TARGETS)),
        stability.torch_task(model, lambda out, y: (out - y).square().mean() / 2, data, test=data),
    )
    ours, theirs = (stability.twin_runs(task, optimizer, steps=60, trials=2, record_every=30, rng=0) for task in tasks)
    for name in ("distance", "v_distance", "train_loss", "gap"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10)
    assert ours.distance.max() > 0 and not model.weight.any()
    for runs in (ours, theirs):
        assert runs.estimates.smoothness == pytest.approx(np.square(FEATURES).sum(axis=1).max())
        assert "estimates" in repr(runs.estimates)


@pytest.mark.parametrize("summed", [nn.MSELoss(reduction="sum"), lambda out, y: (out - y).square().sum()])
def test_a_summed_loss_is_the_mean_in_twin_runs_as_in_from_torch(summed):
    model, data = nn.Linear(2, 1).double(), (torch.tensor(FEATURES), torch.tensor(TARGETS[:, None]))
    optimizer = ss.SGD(lr=0.05, batch_size=3)

    def numbers(loss_fn):
        runs = stability.twin_runs(
            stability.torch_task(model, loss_fn, data, test=data), optimizer, steps=9, trials=1, rng=0
        )
        return runs.distance, runs.train_loss, runs.test_loss, ss.Quadratic.from_torch(model, loss_fn, data).hessian

    for actual, expected in zip(numbers(summed), numbers(nn.MSELoss()), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["reg", "cls", "cosine", "torch-cpu", "torch-cuda"])
def test_twins_on_identical_data_stay_at_exactly_zero(name, request):
    if name.startswith("torch"):
        task = dropout_task(request.getfixturevalue("cuda") if "cuda" in name else "cpu")
    else:
        task = stability.cosine_task() if name == "cosine" else stability.paper_task(name)
    before = torch.get_rng_state()
    # Twins that had parted would not meet again exactly, so a few records are enough.
    settings = {"steps": 80, "record_every": 20, "trials": 2, "estimate": False, "rng": 0}
    same, different = (stability.twin_runs(task, ADAMW, identical=flag, **settings) for flag in (True, False))
    assert not same.distance.any() and not same.v_distance.any()
    assert different.distance[:, -1].min() > 0
    np.testing.assert_array_equal(same.train_loss, different.train_loss)
    assert torch.equal(torch.get_rng_state(), before)


def test_layers_are_named_and_recording_changes_nothing():
    runs = [stability.twin_runs(dropout_task(), ADAMW, steps=20, trials=1, record_every=k, rng=0) for k in (3, 20)]
    assert list(runs[0].layer_distances) == ["0", "1", "3"] and runs[0].steps[-2:].tolist() == [18, 20]
    assert runs[0].distance[0, -1] == runs[1].distance[0, -1]
    task = stability.paper_task("reg")
    ends = [
        stability.twin_runs(task, ADAMW, steps=99, record_every=k, threads=k, rng=0).distance[:, -1] for k in (1, 4)
    ]
    np.testing.assert_array_equal(*ends)


def test_estimates_approach_the_exact_constants_from_below():
    task = stability.cosine_task(radius=0.5)
    estimates = stability.twin_runs(task, ADAMW, steps=100, rng=0).estimates
    for name in ("lipschitz", "smoothness", "loss_bound"):
        assert 0.99 < getattr(estimates, name) / getattr(task.constants, name) <= 1 + 1e-12


def test_divergence_is_an_error():
    with pytest.raises(ss.DivergenceError, match="by step"):
        stability.twin_runs(stability.least_squares_task(FEATURES, TARGETS), ss.SGD(lr=50, batch_size=1), steps=2000)


def test_the_ode_is_the_limit_of_the_noiseless_method():
    problem = ss.Quadratic.from_matrix([[2, 1], [1, 1]], minimum=[1, 0], noise=0.0)
    flow, errors = stability.adaptive_flow(problem, x0=[3, 1], times=[0, 2], p=5, q=lambda t: 2, eps=0.1), []
    for lr in (0.02, 0.002):
        optimizer = ss.AdamL2(lr=lr, betas=(1 - 5 * lr, 1 - 2 * lr), eps=0.1, convention="paper", batch_size=1)
        run = ss.run_optimizer(problem, optimizer, x0=[3, 1], paths=1, steps=round(2 / lr), burn_in=0)
        errors.append(np.abs(run.final[0] - flow.x[-1]).max())
    assert errors[0] / errors[1] == pytest.approx(10, rel=0.1)
