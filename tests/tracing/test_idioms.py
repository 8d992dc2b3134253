"""SDEs and objectives, written as people write them, take the tier that they should."""

import math
from collections import namedtuple
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import scipy
import torch
from torch import nn

import sde_sim as ss

pytestmark = pytest.mark.filterwarnings("ignore::sde_sim.AssumptionWarning")

RNG = np.random.default_rng(0)
START = RNG.uniform(0.2, 1.5, size=(64, 4)) * RNG.choice([-1, 1, 1], size=(64, 4))
A = RNG.normal(size=(4, 4))
ROWS = A.tolist()
LAPLACIAN = scipy.sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(4, 4)).tocsr()
TIMES = np.linspace(0, 1, 6)
FORCING = scipy.interpolate.CubicSpline(TIMES, np.sin(TIMES))
PARAMETERS = {"rates": np.arange(1.0, 5.0), "mean": 0.3, "kind": "cubic"}
SETTINGS = SimpleNamespace(rate=2.0, matrix=A)
CONSTANTS = namedtuple("Constants", "rate table")(2.0, A)


class Epidemic:
    rate = 0.4

    def __init__(self):
        self.params = {"beta": 1.5, "gamma": 0.1}

    @property
    def ratio(self):
        return self.params["beta"] / self.params["gamma"]

    @cached_property
    def period(self):
        return 1 / self.rate

    @staticmethod
    def season(t):
        return 1 + 0.1 * math.cos(2 * math.pi * t)

    @classmethod
    def onset(cls, exposed):
        return cls.rate * math.tanh(exposed)

    def drift(self, t, y):
        s, e, i, _ = y
        new, recovered = self.params["beta"] * self.season(t) * s * i, self.params["gamma"] * i
        return np.array([-new, new - self.onset(e), self.onset(e) - recovered, recovered / self.ratio / self.period])


@dataclass(frozen=True)
class Well:
    depth: float = 1.0

    def __call__(self, x):
        return self.depth * math.sin(x)


@dataclass(frozen=True, slots=True)
class Chain:
    well: Well = field(default_factory=Well)
    coupling: np.ndarray = field(default_factory=A.copy)

    def __call__(self, t, x):
        return self.coupling.dot(x) - np.array([self.well(each) for each in x])


class DrivenEpidemic(Epidemic):
    def drift(self, t, y):
        return super().drift(t, y) + np.cos(t)


def reverting(t, x, parameters, scale):
    pull = parameters["rates"] * (parameters["mean"] - x)
    return scale * (pull**3 if parameters["kind"] == "cubic" else pull)


def octaves(x, count=3):
    return math.sin(x[0]) * x + (octaves(2 * x, count - 1) / 2 if count else 0)


def with_walls(x):
    force = -x
    force[x > 1] = -10
    force[x < 0] -= 5 * x[x < 0]
    return force


def particles(x):
    positions, forces = x.reshape(-1, 2), np.zeros((2, 2))
    for i in range(len(positions)):
        for j in range(i):
            gap = positions[i] - positions[j]
            r = np.linalg.norm(gap)
            if r < 1.5:
                forces[i] += gap / r**2
                forces[j] -= gap / r**2
    return forces.flatten()


def repelling(x):
    gaps = x[:, None] - x[None, :]
    np.fill_diagonal(gaps, np.inf)
    with np.errstate(divide="ignore"):
        return np.sum(np.tanh(1 / gaps), axis=1) - x


def stencil(t, u):
    du = np.empty_like(u)
    du[1:-1] = u[2:] - 2 * u[1:-1] + u[:-2]
    du[0] = du[-1] = 0
    return du


@numba.njit
def jitted_force(x):
    return x - x**3


@numba.njit
def jitted(t, x):
    out = np.empty(x.shape[0], dtype=np.float64)
    for i in numba.prange(x.size):
        out[i] = jitted_force(x[i]) + math.cos(t)
    return out


@lru_cache
def stiffness(order):
    return np.linalg.matrix_power(A, order)


class Field(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), *layers, nn.Linear(8, 4))

    def forward(self, t, y):
        return self.net(torch.cat([y, t.reshape(1).to(y)]))


class Pendulums(nn.Module):
    def __init__(self):
        super().__init__()
        self.gravity = nn.Parameter(torch.tensor(9.8, dtype=torch.float64))

    def forward(self, t, y):
        angles, speeds = y[..., :2], y[..., 2:]
        return torch.cat([speeds, -self.gravity * torch.sin(angles) + math.cos(t)], dim=-1)


def swaps_tensors(y):
    y = y.clone()
    if isinstance(y, torch.Tensor) and torch.is_tensor(y):
        y[0], y[1] = y[1], y[0]  # These are views, so both become y[1].
    return torch.stack([y[0], y[1], -y[2] / 2, torch.tanh(y[3])])


def by_autograd(y):
    y = y.detach().requires_grad_()
    with torch.enable_grad():
        return -torch.autograd.grad((y**4).sum(), y)[0]


DRIFTS = {
    "a class": (Epidemic().drift, "numba"),
    "a subclass": (DrivenEpidemic().drift, "numba"),
    "dataclasses": (Chain(), "numba"),
    "partial": (partial(reverting, parameters=PARAMETERS, scale=0.1), "numba"),
    "defaults": (lambda t, x, p=PARAMETERS: -p["rates"] * x, "numba"),
    "records": (lambda x: SETTINGS.matrix @ x / SETTINGS.rate + CONSTANTS.table[int(x[0] > 0)], "numba"),
    "asarray": (lambda x: np.asarray(ROWS) @ np.asarray(x, dtype=np.float64) + np.array(x, copy=True), "numba"),
    "recursion": (octaves, "numba"),
    "masks": (with_walls, "numba"),
    "particles": (particles, "numba"),
    "pairs": (repelling, "numba"),
    "a stencil": (stencil, "numba"),
    "sparse": (lambda x: -(0.5 * LAPLACIAN) @ x + LAPLACIAN.dot(x**2), "numba"),
    "a constant solve": (lambda x: np.linalg.inv(A) @ x + stiffness(2) @ x / 10, "numba"),
    "a spline of the time": (lambda t, x: FORCING(t) - x + np.interp(t, TIMES, TIMES**2), "numba"),
    "a spline of the point": (lambda x: np.tanh(FORCING(x)), "arrays"),
    "a list by the time": (lambda t, x: -ROWS[int(3 * t)][0] * x, "arrays"),
    "stacked": (lambda x: np.r_[x[1:], x[0]] + np.heaviside(x, 0), "numba"),
    "Numba": (jitted, "numba"),
    "a network": (Field(nn.Tanh(), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.GELU()).eval(), "numba"),
    "a network in float64": (Field(nn.Softplus(), nn.SiLU(), nn.ELU(), nn.LeakyReLU(), nn.Sigmoid()).double(), "numba"),
    "another layer": (Field(nn.LayerNorm(8)).double(), "arrays"),
    "a module": (Pendulums(), "numba"),
    "views of tensors": (swaps_tensors, "numba"),
    "autograd": (by_autograd, "python"),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_a_drift_takes_its_tier(name):
    drift, backend = DRIFTS[name]
    run = ss.simulate(ss.Diffusion(drift, 0.0, dim=4), x0=START, dt=0.25, steps=2, rng=0)
    assert run.backend == backend, run.why_not_compiled

    def in_python(t, x):
        if isinstance(drift, nn.Module):
            dtype = next(drift.parameters()).dtype
            return drift(torch.tensor(t, dtype=dtype), torch.tensor(x, dtype=dtype)).detach().numpy()
        if drift in (swaps_tensors, by_autograd):
            return drift(torch.tensor(x)).numpy()
        return drift(t, x) if ss.integrate.sde.takes_time("drift", drift) else drift(x)

    points = START
    for t in (0.0, 0.25):
        points = points + 0.25 * np.array([in_python(t, x.copy()) for x in points])
    np.testing.assert_allclose(run.final, points, rtol=0, atol=1e-6 if name == "a network" else 1e-10)


def test_dropout_in_training_is_refused():
    with pytest.raises(ss.InputError, match="random numbers, from torch"):
        ss.simulate(ss.Diffusion(Field(nn.Dropout(1e-9)), 0.0, dim=4), x0=START, dt=0.25, steps=2)


FEATURES = RNG.normal(size=(200, 3)).astype(np.float32)
LABELS = (FEATURES[:, 0] > 0).astype(np.int32)
DATA = np.column_stack([FEATURES, LABELS])


def one_row(w, rng):
    i = rng.integers(len(LABELS))
    return (scipy.special.expit(FEATURES[i] @ w) - LABELS[i]) * FEATURES[i]


def some_rows(w, rng):
    rows = rng.choice(len(LABELS), size=8)
    return FEATURES[rows].T @ (1 / (1 + np.exp(-FEATURES[rows] @ w)) - LABELS[rows]) / 8


def hinge(w, rng):
    row = DATA[rng.integers(0, DATA.shape[0])]
    x, y = row[:-1], 2 * row[-1] - 1
    return -y * x if y * (w @ x) < 1 else np.zeros_like(w)


def without_replacement(w, rng):
    rows = rng.choice(len(DATA), 4, replace=False)
    return DATA[rows, :-1].T @ (DATA[rows, :-1] @ w - DATA[rows, -1]) / 4


@pytest.mark.parametrize(
    ("gradient", "backend"),
    [(one_row, "numba"), (some_rows, "numba"), (hinge, "numba"), (without_replacement, "python")],
)
def test_an_objective_on_data_takes_its_tier(gradient, backend):
    objective = ss.Objective(loss=np.sum, gradient=np.ones_like, stochastic_gradient=gradient)
    run = ss.run_optimizer(objective, ss.SGD(lr=0.1, batch_size=2), x0=[0, 0, 0], steps=40, burn_in=0, paths=16, rng=0)
    assert run.backend == backend, run.why_not_compiled
    assert run.final.mean(axis=0).argmax() == 0
