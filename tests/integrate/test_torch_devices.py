"""`run_optimizer`, `escape` and `order_study` on torch's devices, against known answers and the Numba back end."""

import numpy as np
import pytest
import scipy

import sde_sim as ss

pytest.importorskip("torchsde")

BOWL = ss.Quadratic.from_diagonal([1.0])
FEATURES = np.random.default_rng(0).normal(size=(50, 3))
PROBLEMS = {
    "diagonal": ss.Quadratic.from_diagonal([1.0, 4.0], minimum=[1, -2]),
    "matrix": ss.Quadratic.from_matrix([[3, 1], [1, 2]], minimum=[1, -2]),
    "least squares": ss.Quadratic.from_least_squares(FEATURES[:, :2], FEATURES @ [1, -2, 1]),
}


@pytest.fixture(params=["cpu", "cuda"])
def on_torch(request):
    return {"backend": "torchsde", "device": "cpu" if request.param == "cpu" else request.getfixturevalue("cuda")}


@pytest.mark.parametrize("kind", PROBLEMS)
def test_sgd_settles_where_predict_says(kind, on_torch):
    problem, optimizer = PROBLEMS[kind], ss.SGD(lr=0.2, momentum=0.3, weight_decay=0.1, batch_size=8)
    run = ss.run_optimizer(problem, optimizer, paths=4096, burn_in=60, steps=120, rng=0, **on_torch)
    assert run.backend == "torchsde" and run.device.startswith(on_torch["device"])
    assert ss.compare(run, ss.predict(problem, optimizer)).verdict == "agree"


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-10), ("float32", 1e-4)])
@pytest.mark.parametrize(
    "optimizer",
    [
        ss.AdamW(lr=0.05, weight_decay=[0.1, 0], lr_scale=[1, 0.5], amsgrad=True, batch_size=1),
        ss.RMSprop(lr=0.01, batch_size=1),
        ss.Lion(lr=0.01, weight_decay=0.1, batch_size=1),
    ],
    ids=lambda optimizer: optimizer.name,
)
def test_without_noise_the_steps_are_numbas(optimizer, dtype, rtol, on_torch):
    problem = ss.Quadratic.from_matrix([[3, 1], [1, 2]], minimum=[1, -2], noise=0.0)
    settings = {"x0": [[3, 2], [-1, 1]], "steps": 20, "record_every": 4, "average": 0.5}
    settings["schedule"] = {"lr": lambda step: optimizer.lr / (1 + step / 10)}
    run = ss.run_optimizer(problem, optimizer, dtype=dtype, **settings, **on_torch)
    np.testing.assert_allclose(run.trajectories, ss.run_optimizer(problem, optimizer, **settings).trajectories, rtol)


def test_an_objective_settles_at_its_own_law(on_torch):
    noisy = ss.Objective(loss=np.sum, gradient=np.copy, stochastic_gradient=lambda x, rng: x + rng.uniform(-1, 1, 2))
    settings = {"x0": [0, 0], "paths": 4096, "burn_in": 20, "steps": 100, "rng": 0}
    run = ss.run_optimizer(noisy, ss.SGD(lr=0.5, batch_size=2), **settings, **on_torch)
    assert ss.compare(run, ss.Gaussian([0, 0], [0.5**2 / 6 / 0.75] * 2)).verdict == "agree"


def test_a_run_that_diverges_says_so(on_torch):
    with pytest.raises(ss.DivergenceError, match="stability limit of 2"):
        ss.run_optimizer(BOWL, ss.SGD(lr=100, batch_size=1), paths=4, burn_in=0, steps=100, rng=0, **on_torch)


def test_brownian_motion_leaves_an_interval_on_time(on_torch):
    out = ss.escape(ss.Diffusion(lambda x: 0 * x, 1.0), lower=-0.5, upper=1, dt=0.02, paths=4000, rng=0, **on_torch)
    assert (out.backend, out.censored) == ("torchsde", 0)
    assert abs(out.mean - 0.5) < 4 * out.standard_error
    assert scipy.stats.binomtest((out.wall == "upper").sum(), 4000, 1 / 3).pvalue > 1e-4


def test_an_optimizer_that_forgets_each_step_leaves_geometrically(on_torch):
    out = ss.escape(BOWL, ss.SGD(lr=1, batch_size=1), loss_above=0.5, paths=4000, rng=0, **on_torch)
    assert out.backend == "torchsde"
    assert abs(out.mean - 1 / (2 * scipy.stats.norm.sf(1))) < 4 * out.standard_error


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_the_errors_on_geometric_brownian_motion(method, on_torch):
    """With a = 1 + h and b the mean square of a step's noise, E x² = (a² + b)ⁿ and E xX = (eʰ (a + b))ⁿ."""
    steps, sigma = np.array([4, 8, 16]), 0.5
    process = ss.Diffusion(lambda x: x, lambda x: sigma * x)
    settings = {"x0": 1, "until": 1, "dt": 1 / steps, "method": method, "paths": 8000, "rng": 0}
    study = ss.order_study(process, exact=lambda t, w: np.exp(0.875 * t + sigma * w), **settings, **on_torch)
    a, b = 1 + 1 / steps, sigma**2 / steps + (method == "milstein") * (sigma**2 / steps) ** 2 / 2
    expected = np.sqrt((a**2 + b) ** steps - 2 * np.e * (a + b) ** steps + np.exp(2 + sigma**2))
    assert (np.abs(study.strong_errors - expected) < 4 * study.strong_standard_errors).all()
    assert (np.abs(study.weak_errors - (np.e - a**steps)) < 4 * study.weak_standard_errors).all()


def test_a_finer_run_shares_the_levy_areas(on_torch):
    process = ss.Diffusion(lambda t, x: np.cos(t) - 2 * np.sin(x), 1.0)
    settings = {"x0": 2, "until": 0.5, "dt": [1 / 8, 1 / 16], "method": "srk", "paths": 2000}
    ours, numbas = ss.order_study(process, rng=0, **settings, **on_torch), ss.order_study(process, rng=1, **settings)
    errors = np.hypot(ours.strong_standard_errors, numbas.strong_standard_errors)
    assert (np.abs(ours.strong_errors - numbas.strong_errors) < 4 * errors).all()


DECAY, SGD = ss.Diffusion(lambda x: -x, 1.0), ss.SGD(lr=0.1, batch_size=5)
CALLS = {
    "run_optimizer": lambda **where: ss.run_optimizer(BOWL, SGD, steps=5, burn_in=0, **where),
    "escape": lambda **where: ss.escape(DECAY, radius=1, dt=0.01, **where),
    "order_study": lambda **where: ss.order_study(DECAY, until=1, dt=[0.5, 0.25], **where),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"backend": "triton"}, 'Use backend="torchsde"'),
        ({"backend": "numba", "device": "cuda"}, "CPU"),
        ({"backend": "torchsde", "device": "abacus"}, "abacus"),
        ({"backend": "jax"}, "must be one of"),
    ],
)
def test_a_back_end_or_a_device_that_cannot_serve_is_refused(name, where, words):
    with pytest.raises(ss.InputError, match=words):
        CALLS[name](**where)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [(ss.AdamW(batch_size=5), {"preconditioner": "full"}), (ss.SGD(batch_size=5, sampling="shuffle"), {})],
)
def test_what_only_the_fused_kernels_do_is_refused(optimizer, options, on_torch):
    with pytest.raises(ss.InputError, match='CPU only, with backend="numba"'):
        ss.run_optimizer(PROBLEMS["least squares"], optimizer, steps=10, **options, **on_torch)
