"""A user's drift, gradient or update means what it means in Python, however it is compiled or batched."""

import math
import os
import random
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import scipy

import sde_sim as ss

TAU = 2
OWN = np.random.default_rng(0)
TABLE = np.array([1.0, 0.5, 0.25])
UNUSED = {"loss": lambda x: x @ x / 2, "gradient": lambda x: x}
SGD = ss.SGD(lr=0.1, batch_size=1)
QUIET = ss.Quadratic.from_diagonal([1.0], noise=[1e-30])


@pytest.fixture
def always_compile(monkeypatch):
    for module in ("solver_runs", "run_optimizer"):
        monkeypatch.setattr(sys.modules[f"sde_sim.integrate.{module}"], "WORTH_COMPILING", 0)


def end(drift, **options):
    run = ss.simulate(ss.Diffusion(drift, 0.0), x0=1, dt=0.1, steps=10, paths=4, rng=0, **options)
    return run.backend, run.final[0, 0]


def euler_end(drift):
    x = 1.0
    for step in range(10):
        x += 0.1 * drift(0.1 * step, x)
    return pytest.approx(x, rel=1e-12)


def tabled(t, x):
    return -TABLE[int(2 * t)] * x


def tabled_with_a_late_integer_power(t, x):
    return -TABLE[int(2 * t)] * x * (TAU**-1 if x < 0.7 else 1.0)


def swallows_errors(t, x):
    try:
        return -math.gamma(float(x) + 1) if x < 0.7 else -x
    except TypeError:
        return 0.0


@pytest.mark.parametrize(
    ("drift", "backend"),
    [
        (lambda t, x: -x * TAU**-1 * 100_000**4 / 1e20, "numba"),
        (tabled, "arrays+numba"),
        (tabled_with_a_late_integer_power, "arrays"),
        (swallows_errors, "arrays"),
        (lambda t, x: -x if isinstance(x, float) else x, "arrays"),
    ],
)
def test_a_fast_path_is_kept_only_where_it_gives_pythons_values(always_compile, drift, backend):
    assert end(drift) == (backend, euler_end(drift))


def test_escape_falls_back_too():
    out = ss.escape(
        ss.Diffusion(lambda t, x: swallows_errors(t, x), 0.0), x0=1, lower=0.3, dt=0.001, paths=4, max_time=5, rng=0
    )
    exact = math.log(1 / 0.7) + scipy.integrate.quad(lambda x: 1 / math.gamma(x + 1), 0.3, 0.7)[0]
    assert (out.backend, out.mean) == ("arrays", pytest.approx(exact, abs=0.002))


@pytest.mark.parametrize("backend", ["numba", "torchsde"])
@pytest.mark.parametrize(
    ("drift", "words"),
    [
        (lambda x: -x + random.gauss(0, 1), "random numbers"),
        (lambda x: -x + OWN.normal(), "random numbers"),
        (lambda x: (-1 + 3j) * x, "complex"),
    ],
)
def test_what_is_no_real_function_of_its_arguments_is_refused(drift, words, backend):
    with pytest.raises(ss.InputError, match=words):
        end(drift, backend=backend)


def test_a_reused_array_gives_the_run_of_a_new_one():
    out = np.zeros(2)

    def drift(x):
        out[:] = -x
        return out

    def gradient(x, rng):
        out[:] = x + rng.normal(size=2)
        return out

    run = ss.simulate(ss.Diffusion(drift, 0.0, dim=2), x0=[[1, 2], [3, 4]], dt=0.001, steps=1)
    np.testing.assert_allclose(run.final, 0.999 * np.array([[1, 2], [3, 4]]))
    run = ss.run_optimizer(
        ss.Objective(stochastic_gradient=gradient, **UNUSED), SGD, x0=[0, 0], steps=40, paths=500, rng=0
    )
    assert run.final.var() == pytest.approx(0.1 / 1.9, rel=0.15)


def test_a_function_that_gives_nan_on_the_way_is_named_with_the_point():
    with pytest.raises(ss.DivergenceError, match=r"step 12: diffusion gives \[nan\] at t = 1.1, x ="):
        ss.simulate(ss.Diffusion(lambda x: -x, lambda t, x: np.sqrt(1.05 - t)), dt=0.1, steps=20, rng=0)


def test_noise_that_all_paths_share_is_refused():
    shared = ss.Objective(stochastic_gradient=lambda x, rng: x + rng.normal(size=2), vectorised=True, **UNUSED)
    with pytest.raises(ss.InputError, match="same random numbers"):
        ss.run_optimizer(shared, SGD, x0=[0, 0], steps=5)


FEATURES = np.random.default_rng(0).normal(size=(50, 2))
GRADIENTS = {
    "entry by entry": (lambda x, rng: x + rng.normal(0, 2, x.shape), False, "numba", [4, 4]),
    "by rows": (lambda x, rng: x + rng.standard_normal(x.shape) * [1, 2], True, "numba", [1, 4]),
    "mixed": (lambda x, rng: [x[0] + rng.uniform(-3, 3), x[1] + rng.normal()], False, "numba", [3, 1]),
    "from data": (lambda x, rng: x + FEATURES[rng.integers(0, 50)], False, "arrays+numba", FEATURES.var(axis=0)),
    "with its own noise": (
        lambda x, rng: x + OWN.normal(size=2),
        False,
        "arrays",
        [1, 1],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_each_way_of_running_an_objective_has_sgds_variance(always_compile, name):
    gradient, vectorised, backend, noise = GRADIENTS[name]
    objective = ss.Objective(stochastic_gradient=gradient, vectorised=vectorised, **UNUSED)
    run = ss.run_optimizer(objective, ss.SGD(lr=0.5, batch_size=3), x0=[0, 0], burn_in=20, steps=200, paths=128, rng=0)
    assert run.backend == backend
    np.testing.assert_allclose(run.estimate.variances, np.array(noise) / 9, rtol=0.05)


def test_a_fused_objective_follows_torchs_adamw_with_groups_and_a_schedule():
    import torch

    def gradient(x, rng=None):
        return np.array([x[0] ** 3 - x[1], np.sin(x[1]) + x[0]])

    weights = [torch.tensor([value], dtype=torch.float64) for value in (1.0, -2.0)]
    real = torch.optim.AdamW([{"params": weights[:1], "weight_decay": 0.2}, {"params": weights[1:], "weight_decay": 0}])
    for step in range(30):
        for weight, value, group, scale in zip(
            weights, gradient(torch.cat(weights).numpy()), real.param_groups, (1, 3), strict=True
        ):
            weight.grad, group["lr"] = torch.tensor([value]), scale * 0.1 / (step + 1)
        real.step()
    optimizer = ss.AdamW(weight_decay=[0.2, 0], lr_scale=[1, 3], batch_size=4)
    objective = ss.Objective(stochastic_gradient=gradient, **UNUSED)
    run = ss.run_optimizer(objective, optimizer, x0=[1, -2], steps=30, schedule={"lr": lambda k: 0.1 / (k + 1)})
    assert run.backend == "numba"
    np.testing.assert_allclose(run.final[0], torch.cat(weights), rtol=1e-12)


@dataclass(frozen=True, kw_only=True)
class Halving(ss.Optimizer):
    @staticmethod
    def update(c, x, gradient):
        return -c.lr * gradient * (TAU**-1 if c.count > 5 else 1.0)


@dataclass(frozen=True, kw_only=True)
class Tabled(ss.Optimizer):
    @staticmethod
    def update(c, x, gradient):
        return -c.lr * TABLE[int(c.count) - 1] * gradient


def test_an_update_that_numba_changes_is_refused_and_a_traced_one_is_right():
    optimizer = Halving(lr=0.1, batch_size=1)
    settings = {"x0": 1, "steps": 10, "burn_in": 0, "paths": 4}
    with pytest.raises(ss.InputError, match="does not give what Python gives"):
        ss.run_optimizer(QUIET, optimizer, **settings)
    with pytest.raises(ss.InputError, match="does not give what Python gives"):
        ss.stability.twin_runs(ss.stability.cosine_task(), optimizer, steps=10, trials=1)
    run = ss.run_optimizer(ss.Objective(stochastic_gradient=lambda x, rng: x, **UNUSED), optimizer, **settings)
    assert run.final[0, 0] == pytest.approx(0.9**5 * 0.95**5)


def test_an_update_may_not_read_past_its_table():
    with pytest.raises(IndexError):
        ss.run_optimizer(QUIET, Tabled(lr=0.1, batch_size=1), x0=1, steps=10, burn_in=0, paths=4)


SCALED = """
import dataclasses, enum, sys, sde_sim as ss
Gain = enum.Enum("Gain", {"K": float(sys.argv[1])})
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(ss.Optimizer):
    @staticmethod
    def update(c, x, gradient):
        return c.lr * Gain.K.value
problem = ss.Quadratic.from_diagonal([1.0])
print(ss.run_optimizer(problem, Scaled(lr=1, batch_size=1), steps=1, burn_in=0, paths=1).final.item())
"""


@pytest.mark.validation
def test_a_new_process_with_another_enum_gets_another_kernel(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert [float(subprocess.check_output([sys.executable, "-c", SCALED, k], env=environment)) for k in "12"] == [1, 2]
