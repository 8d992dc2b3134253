"""A user's drift, gradient or update means what it means in Python, whichever tier runs it."""

import enum
import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest
import scipy

import sde_sim as ss

pytestmark = pytest.mark.filterwarnings("ignore::sde_sim.AssumptionWarning")

TAU = 2
OWN = np.random.default_rng(0)
TABLE = np.array([1.0, 0.5, 0.25])
LEVELS = {0: 1.0, 1: 0.5}
STARTS = np.array([0.15, 0.25, 0.35])
UNUSED = {"loss": lambda x: x @ x / 2, "gradient": lambda x: x}
SGD = ss.SGD(lr=0.1, batch_size=1)
QUIET = ss.Quadratic.from_diagonal([1.0], noise=[1e-30])


def end(drift, **options):
    run = ss.simulate(ss.Diffusion(drift, 0.0), x0=1, dt=0.1, steps=10, paths=64, rng=0, **options)
    return run.backend, run.final[0, 0]


def euler_end(drift):
    x = 1.0
    for step in range(10):
        x += 0.1 * drift(0.1 * step, x)
    return pytest.approx(x, rel=1e-12)


def swallows_errors(t, x):
    try:
        return -math.gamma(float(x) + 1) if x < 0.7 else -x
    except TypeError:
        return 0.0


@pytest.mark.parametrize(
    ("drift", "backend"),
    [
        (lambda t, x: -x * TAU**-1 * 100_000**4 / 1e20, "numba"),
        (lambda t, x: -TABLE[int(2 * t)] * x * (TAU**-1 if x < 0.7 else 1.0), "numba"),
        (lambda t, x: -x if isinstance(x, float) else x, "numba"),
        (lambda t, x: np.sum((t >= STARTS) & (t < STARTS + 0.4)), "numba"),
        (lambda t, x: -LEVELS[int(2 * t)] * x, "arrays"),
        (swallows_errors, "python"),
        (lambda t, x: -x if type(x) in (float, np.float64) else x, "python"),
    ],
)
def test_each_tier_gives_pythons_values(drift, backend):
    assert end(drift) == (backend, euler_end(drift))


def test_escape_falls_back_too():
    out = ss.escape(ss.Diffusion(swallows_errors, 0.0), x0=1, lower=0.3, dt=0.001, paths=4, max_time=5, rng=0)
    exact = math.log(1 / 0.7) + scipy.integrate.quad(lambda x: 1 / math.gamma(x + 1), 0.3, 0.7)[0]
    assert (out.backend, out.mean) == ("python", pytest.approx(exact, abs=0.002))


def test_large_terms_that_cancel_are_no_difference():
    laplacian = 1e4 * (np.eye(100, k=1) + np.eye(100, k=-1) - 2 * np.eye(100))
    process = ss.Diffusion(lambda x: np.asarray(laplacian) @ x, lambda x: x[:, None], dim=100, noises=1)
    assert ss.simulate(process, x0=1, dt=4e-5, steps=100, paths=8, rng=0).backend == "numba"


# A branch that one path takes, which is none of those that a run checks.


def clips_in_place(x):
    y = -x
    np.clip(y, -2, 2, out=y)
    return y


def changes_a_copy(x):
    y = +x
    y -= np.maximum(x - 2, 0)
    return y - 2 * x


def changes_an_alias(x):
    if x[0] > 2:
        y = np.asarray(x, float)
        y *= 2
    return -x


def catches(x):
    try:
        return math.sqrt(2 - x[0]) * x
    except ValueError:
        return 5 * x


def suppresses(x):
    with suppress(np.linalg.LinAlgError):
        return np.linalg.solve(np.diag(1.0 * (x < 2)), x)
    return x


def guards_its_input(x):
    if x[0] > 9:
        raise ValueError(f"{x} is too large, at {x[0]:.1f}.")
    return -x


class Mode:
    pass


FAST = Mode()
SETTINGS = {"mode": FAST}


def is_fast(mode):
    return mode is FAST


RARE = {
    "a count": (lambda x: -x - np.sum(x > 2) - np.mean(x > 2), "numba"),
    "out=": (clips_in_place, "numba"),
    "a copy": (changes_a_copy, "numba"),
    "an alias": (changes_an_alias, "numba"),
    "isinstance": (lambda x: -x * (2 if isinstance(x[0], float) and x[0] > 2 else 1), "numba"),
    "identity": (lambda x: -x * (2 if x[0] > 2 and is_fast(SETTINGS["mode"]) else 1), "numba"),
    "an error that is not met": (guards_its_input, "numba"),
    "a list": (lambda x: -x * np.logical_and([x[0] + 1, 0, 1], 2), "numba"),
    "math.remainder": (lambda x: -x - (math.remainder(x[1], 1.5) if x[0] > 2 else 0), "python"),
    "except": (catches, "python"),
    "suppress": (suppresses, "python"),
    "is True": (lambda x: -x * (2 if (float(x[0]) > 2) is True else 1), "python"),
    "text": (lambda x: -x * (len(str(x[0])) if x[0] > 2 else 1), "python"),
    "a complex power": (lambda x: -x * (abs(float(2 - x[0]) ** 0.5) > 0), "python"),
    "an overflow": (lambda x: -x * (np.array([0, 100], np.int8)[int(x[0] > 2)] * 2 > 0), "python"),
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_branch_means_what_it_means_in_python(name):
    drift, backend = RARE[name]
    start = np.full((1000, 3), -1.0)
    start[700] = 2.2, 2.9, 2.2
    run = ss.simulate(ss.Diffusion(drift, 0.0, dim=3), x0=start, dt=0.125, steps=1, rng=0)
    assert run.backend == backend
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(run.final[699:701], [x + 0.125 * drift(x.copy()) for x in start[699:701]])


def caught_root(v):
    try:
        return 0.3 * math.sqrt(v)
    except ValueError:
        return 0.0


@pytest.mark.parametrize(
    ("root", "backend"),
    [
        (lambda v: 0.3 * np.nan_to_num(np.sqrt(v)), "numba"),
        (lambda v: 0.3 * np.sqrt(v, where=v > 0, out=np.zeros_like(v)), "numba"),
        (lambda v: 0.3 * np.sqrt(np.clip(v, 0, None)), "numba"),
        (lambda v: 0.3 * np.sqrt(np.clip(v, a_min=0, a_max=9)), "numba"),
        (caught_root, "python"),
    ],
)
def test_every_guard_of_a_root_gives_the_same_paths(root, backend):
    runs = [
        ss.simulate(ss.Diffusion(lambda v: 0.5 * (0.04 - v), each), x0=0.04, until=1, dt=0.02, paths=100, rng=0)
        for each in (root, lambda v: 0.3 * np.sqrt(np.maximum(v, 0)))
    ]
    assert runs[0].backend == backend
    np.testing.assert_allclose(runs[0].final, runs[1].final, atol=1e-9)


# Random numbers, and state.


class Noise(NamedTuple):
    source: object


@dataclass(slots=True)
class Slotted:
    source: object


class Jumps:
    source = np.random.RandomState(0)

    def __call__(self, x):
        return self.source.poisson(1e-9)


class MoreJumps(Jumps):
    def __call__(self, x):
        return super().__call__(x) - x


class Kick:
    def __rmul__(self, x):
        return x + OWN.poisson(1e-9)


def draw_from(settings):
    return settings.source.poisson(1e-9)


def imports_its_own(x):
    import random as hidden

    return -x + (hidden.random() < 1e-9)


def draws_in_python(x):
    return -x * math.remainder(x, 9) + (OWN.poisson(1e-9) if x < 0.7 else 0)


NOISE, SLOTTED, POISSON = Noise(OWN), Slotted(OWN), OWN.poisson
KICK, MANY, READ_ONLY = Kick(), [0.0] * 2000 + [OWN], MappingProxyType({"source": OWN})
VECTORISED = np.vectorize(lambda x: -x + OWN.poisson(1e-9))
DRAWING = {
    "Python's": lambda x: -x + random.gauss(0, 1),
    "a generator": lambda x: -x + OWN.normal(),
    "seldom": lambda x: -x + OWN.poisson(1e-9),
    "on a branch that no path takes": lambda x: OWN.normal() if x > 9 else -x,
    "NumPy's global one": lambda x: -x + np.random.poisson(1e-9),  # noqa: NPY002
    "a new one": lambda x: -x + np.random.default_rng().poisson(1e-9),
    "SciPy's": lambda x: -x + scipy.stats.poisson.rvs(1e-9),
    "a bound method": lambda x: -x + POISSON(1e-9),
    "a default": lambda x, source=OWN: -x + source.poisson(1e-9),
    "a named tuple": lambda x: -x + draw_from(NOISE),
    "a slot": lambda x: -x + draw_from(SLOTTED),
    "a class": lambda x: -x + draw_from(Jumps),
    "a base class": MoreJumps(),
    "an operator": lambda x: -1.0 * KICK - x,
    "a long list": lambda x: -x + MANY[-1].poisson(1e-9),
    "a library's container": lambda x: -x + READ_ONLY["source"].poisson(1e-9),
    "an import": imports_its_own,
    "np.vectorize": VECTORISED,
    "late, and untraced": draws_in_python,
}


@pytest.mark.parametrize("backend", ["numba", "torchsde"])
@pytest.mark.parametrize("name", DRAWING)
def test_a_function_that_draws_is_refused(name, backend):
    with pytest.raises(ss.InputError, match="random numbers"):
        end(DRAWING[name], backend=backend)


class Model:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.gamma, self.jitter, self.random = 1.0, 0.0, False

    def drift(self, t, x):
        return -self.gamma * x + (self.rng.normal(0, self.jitter) if self.jitter or self.random else 0)


def test_a_generator_that_is_not_used_is_no_fault():
    assert end(Model().drift) == ("numba", euler_end(Model().drift))


def test_a_function_that_changes_what_is_outside_it_runs_in_python():
    seen, calls, flags = [], 0, np.zeros(1)

    def records(t, x):
        seen.append(x)
        return -x

    def counts(t, x):
        nonlocal calls
        calls += 1
        return -x

    def flags_a_large_value(t, x):
        if x > 9:
            flags[0] = 1
        return -x

    assert [end(drift)[0] for drift in (records, counts, flags_a_large_value)] == ["python", "python", "numba"]
    assert {type(x) for x in seen} == {np.float64}
    assert calls >= 640
    assert flags[0] == 0


def test_a_function_whose_state_matters_is_refused():
    rates = iter(range(10**6))
    with pytest.raises(ss.InputError, match="two values for the same arguments"):
        end(lambda x: -x * next(rates) / 1e4)


@pytest.mark.parametrize("backend", ["numba", "torchsde"])
def test_complex_numbers_are_refused(backend):
    with pytest.raises(ss.InputError, match="complex"):
        end(lambda x: (-1 + 3j) * x, backend=backend)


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
    objective = ss.Objective(stochastic_gradient=gradient, **UNUSED)
    run = ss.run_optimizer(objective, SGD, x0=[0, 0], steps=40, paths=500, rng=0)
    assert run.final.var() == pytest.approx(0.1 / 1.9, rel=0.15)


def test_a_function_that_gives_nan_on_the_way_is_named_with_the_point():
    with pytest.raises(ss.DivergenceError, match=r"step 12: diffusion gives \[nan\] at t = 1.1, x ="):
        ss.simulate(ss.Diffusion(lambda x: -x, lambda t, x: np.sqrt(1.05 - t)), dt=0.1, steps=20, rng=0)


def test_an_error_on_the_way_is_pythons():
    with pytest.raises(ss.InputError, match=r"drift failed at t = 0\.6.*IndexError"):
        end(lambda t, x: -TABLE[int(5.5 * t)] * x)


def test_tracing_in_threads_leaves_the_warning_filters_alone():
    end(lambda x: -x)
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rate: end(lambda x: -rate * x, threads=1), range(8)))
    assert warnings.filters == before


# The time.


@pytest.mark.parametrize(
    "function",
    [lambda t: t, lambda x, t: x, lambda y, _: y, lambda u, _: u, lambda x, t=0.0: x, lambda *a: 0, lambda t, x, p: x],
)
def test_a_signature_that_leaves_the_time_unclear_is_refused(function):
    with pytest.raises(ss.InputError, match="with the time first"):
        ss.Diffusion(function, 1.0)


@pytest.mark.parametrize("backend", ["numba", "torchsde"])
def test_a_modules_time_is_read_from_its_forward(backend):
    import torch

    class Drift(torch.nn.Module):
        def forward(self, t, y):
            return -y * torch.cos(torch.as_tensor(t, dtype=torch.float64))

    assert end(Drift(), backend=backend) == (backend, euler_end(lambda t, x: -x * math.cos(t)))


def test_noise_from_a_table_of_the_time_is_additive():
    process = ss.Diffusion(lambda x: 0 * x, lambda t, x: (1 - TABLE)[min(int(2 * t), 1)])
    run = ss.simulate(process, x0=0, until=1, dt=0.02, paths=2000, method="srk", rng=0)
    assert (run.backend, run.final.var()) == ("numba", pytest.approx(0.125, rel=0.15))


def test_float32_keeps_steps_that_are_below_its_rounding():
    process = ss.Diffusion(lambda x: -0.1 * (x - 299), 0.0)
    run = ss.simulate(process, x0=300, until=0.1, dt=1e-4, paths=4, backend="torchsde", dtype="float32", rng=0)
    assert run.final.mean() == pytest.approx(299 + math.exp(-0.01), abs=1e-4)


# Objectives and update rules.


def test_noise_that_all_paths_share_is_refused():
    shared = ss.Objective(stochastic_gradient=lambda x, rng: x + rng.normal(size=2), vectorised=True, **UNUSED)
    with pytest.raises(ss.InputError, match="same random numbers"):
        ss.run_optimizer(shared, SGD, x0=[0, 0], steps=5)


FEATURES = np.random.default_rng(0).normal(size=(50, 2))
GRADIENTS = {
    "entry by entry": (lambda x, rng: x + rng.normal(0, 2, x.shape), False, "numba", [4, 4]),
    "by rows": (lambda x, rng: x + rng.standard_normal(x.shape) * [1, 2], True, "numba", [1, 4]),
    "mixed": (lambda x, rng: [x[0] + rng.uniform(-3, 3), x[1] + rng.normal()], False, "numba", [3, 1]),
    "from data": (lambda x, rng: x + FEATURES[rng.integers(0, 50)], False, "numba", FEATURES.var(axis=0)),
    "chosen": (lambda x, rng: x + np.array([rng.choice([-2, 2]), rng.exponential() - 1]), False, "numba", [4, 1]),
    "counted": (lambda x, rng: x + ((rng.random() < 0.5) + (rng.random() < 0.5)), False, "numba", [0.5, 0.5]),
    "another law": (lambda x, rng: x + rng.laplace(size=2), False, "python", [2, 2]),
    "with its own noise": (lambda x, rng: x + OWN.normal(size=2), False, "python", [1, 1]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_each_way_of_running_an_objective_has_sgds_variance(name):
    gradient, vectorised, backend, noise = GRADIENTS[name]
    objective = ss.Objective(stochastic_gradient=gradient, vectorised=vectorised, **UNUSED)
    optimizer = ss.SGD(lr=0.5, batch_size=3)
    run = ss.run_optimizer(objective, optimizer, x0=[0, 0], burn_in=20, steps=200, paths=256, record_every=1, rng=0)
    assert run.backend == backend
    # Over every step of every path, a variance has a standard error of 1%.
    np.testing.assert_allclose(run.trajectories.reshape(-1, 2).var(axis=0), np.array(noise) / 9, rtol=0.05)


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


def ten_steps(optimizer, problem=QUIET):
    return ss.run_optimizer(problem, optimizer(lr=0.1, batch_size=1), x0=1, steps=10, burn_in=0, paths=4).final[0, 0]


@pytest.mark.parametrize("problem", [QUIET, ss.Objective(stochastic_gradient=lambda x, rng: x, **UNUSED)])
def test_an_update_means_what_it_means_in_python(problem):
    assert ten_steps(Halving, problem) == pytest.approx(0.9**5 * 0.95**5)


def test_an_update_may_not_read_past_its_table():
    with pytest.raises(ss.DivergenceError):
        ten_steps(Tabled)


def rule(function):
    return dataclass(frozen=True, kw_only=True)(type("Own", (ss.Optimizer,), {"update": staticmethod(function)}))


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda c, x, gradient: -c.lr * gradient + OWN.poisson(1e-9), "random numbers"),
        (lambda c, x, gradient: -c.lr * math.remainder(gradient, 2), "math.remainder"),
    ],
)
def test_an_update_that_cannot_be_traced_is_refused(update, words):
    with pytest.raises(ss.InputError, match=words):
        ten_steps(rule(update))


def test_an_update_follows_a_constant_that_has_changed():
    for value in (1.0, 2.0):
        gain = enum.Enum("Gain", {"K": value})
        scaled = rule(lambda c, x, gradient: -c.lr * gain.K.value * gradient)  # noqa: B023
        assert ten_steps(scaled) == pytest.approx((1 - 0.1 * value) ** 10)
