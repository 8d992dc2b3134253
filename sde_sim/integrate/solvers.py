"""Steppers, and those among them that solve an SDE.

A solver's `step` is written once, in plain arithmetic. The NumPy and torch ensembles call it on their arrays. For the
Numba ensemble it is traced, together with the drift and the diffusion, and compiled.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError

from .brownian import Brownian, CoarseBrownian, Increment
from .events import NoiseIncrement
from .sde import SDE

SOLVERS: dict[str, type[Solver]] = {}  # by name; a subclass of `Solver` enters itself
_SENSES = {"ito": "Ito's", "stratonovich": "Stratonovich's"}
_SEARCHED_POINTS = 128  # for the function that a path has taken out of its domain


class Stepper(ABC):
    """A rule that takes all of an ensemble's paths, the rows of x, one step further.

    A step has two halves: `draw_noise` makes its random input, and `step` is deterministic given that.
    """

    dt: float  # the time that a step takes
    start_time = 0.0

    def init(self, x: Array) -> None:  # noqa: B027
        """Set up any state that is carried from step to step, for paths that start at these points."""

    def keep_paths(self, kept: Array) -> None:  # noqa: B027
        """Drop the state of the paths that this mask leaves out."""

    def time_at(self, steps_done: Any) -> Any:
        return self.start_time + steps_done * self.dt

    @abstractmethod
    def draw_noise(self, step: int, x: Array, rng: np.random.Generator) -> Any: ...

    @abstractmethod
    def step(self, t: float, x: Array, noise: Any) -> Array:
        """Return the points at time t + dt, leaving x as it is."""

    @abstractmethod
    def divergence(self, step: int, before: Array) -> DivergenceError:
        """Return the error for paths that were at these points, and were no longer finite after this step."""

    def noise_increment(self, t: float, x: Array) -> NoiseIncrement | None:
        """Describe the noise of a step from x, or return None if the paths do not exist between the steps."""
        return None


class Orders(NamedTuple):
    strong: float  # The error of a path is of the order dt^strong.
    weak: float  # The error of an expectation is of the order dt^weak.


class Solver(Stepper):
    """A numerical method for an SDE.

    A subclass sets the class attributes and writes `step`. So that it can be traced, `step` may use only arithmetic,
    NumPy's ufuncs, `self.dt`, and the `drift`, `diffusion` and `times` of `self.sde`.
    """

    name: ClassVar[str]  # what users pass as `method`
    orders: ClassVar[dict[str, Orders]]  # for each kind of noise that it takes, if the terms are smooth
    calculus: ClassVar[str] = "ito"  # the sense in which it converges, which does not matter for additive noise
    uses_levy_area: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        SOLVERS[cls.name] = cls

    def __init__(self, sde: SDE, dt: float, brownian: Brownian | None = None, start_time: float = 0.0) -> None:
        self.sde = sde
        self.dt = dt
        self.brownian = brownian or Brownian(dt, self.uses_levy_area)
        self.start_time = start_time

    @abstractmethod
    def step(self, t: float, x: Array, noise: Increment) -> Array: ...

    @classmethod
    def suits(cls, noise: str, calculus: str) -> bool:
        return noise in cls.orders and (calculus == cls.calculus or noise == "additive")

    @classmethod
    def require_suitable(cls, sde: SDE, t: float, points: Array) -> None:
        """Refuse an SDE whose noise, as it shows at these points, the method does not solve."""
        if cls.suits("general", sde.calculus):
            return
        noise = sde.noise_at(t, points)
        if cls.suits(noise, sde.calculus):
            return
        if noise in cls.orders:
            reason = f"converges in {_SENSES[cls.calculus]} sense, and this SDE is in {_SENSES[sde.calculus]}"
        else:
            kind = "noise that does not commute" if noise == "general" else f"{noise} noise that depends on x"
            reason = f"takes only {' or '.join(cls.orders)} noise, and this SDE has {kind}"
        suitable = " or ".join(f'"{name}"' for name, solver in SOLVERS.items() if solver.suits(noise, sde.calculus))
        raise InputError(f'The method "{cls.name}" {reason}. Use method={suitable}.')

    @property
    def weak_order(self) -> float:
        weak_orders = {orders.weak for orders in self.orders.values()}
        return weak_orders.pop() if len(weak_orders) == 1 else self.orders[self.sde.noise].weak

    def on_coarse_path(self, start_time: float = 0.0) -> Self:
        """Return this solver on the Brownian paths that `on_fine_path`, at half the step, has for the same seed."""
        brownian = CoarseBrownian(self.dt, self.uses_levy_area, keeps_its_paths=True)
        return type(self)(self.sde, self.dt, brownian, start_time)

    def on_fine_path(self, start_time: float = 0.0) -> Self:
        return type(self)(self.sde, self.dt, Brownian(self.dt, self.uses_levy_area, keeps_its_paths=True), start_time)

    def init(self, x: Array) -> None:
        self._paths = len(x)
        self._active = np.arange(len(x))

    def keep_paths(self, kept: Array) -> None:
        self._active = self._active[kept]

    def draw_noise(self, step: int, x: Array, rng: np.random.Generator) -> Increment:
        if self.brownian.keeps_its_paths:
            normals = rng.standard_normal((self.brownian.draws, self._paths, self.sde.noises))[:, self._active]
        else:
            normals = rng.standard_normal((self.brownian.draws, len(x), self.sde.noises))
        return self.brownian.increment(step, list(normals))

    def divergence(self, step: int, before: Array) -> DivergenceError:
        cause = None
        if before.shape[1] == self.sde.dim:
            cause = self.sde.not_finite(self.time_at(step - 1), before[:_SEARCHED_POINTS])
        if cause is None:
            cause = "a step may be unstable, or may land where drift or diffusion gives NaN, as a root does below zero"
        return DivergenceError(
            f"A path was no longer finite at step {step:,}: {cause}. Lower dt, or define the functions there too."
        )

    def noise_increment(self, t: float, x: Array) -> NoiseIncrement:
        root = math.sqrt(self.dt) * self.sde.diffusion(t, x)
        return NoiseIncrement(root if self.sde.has_matrix else np.broadcast_to(root, x.shape), self.sde.has_matrix)


class EulerMaruyama(Solver):
    """The Euler–Maruyama method (Maruyama, 1955), which holds both terms fixed over a step."""

    name = "euler"
    orders: ClassVar = {
        "additive": Orders(strong=1, weak=1),
        "diagonal": Orders(strong=0.5, weak=1),
        "commutative": Orders(strong=0.5, weak=1),
        "general": Orders(strong=0.5, weak=1),
    }

    def step(self, t: float, x: Array, noise: Increment) -> Array:
        sde = self.sde
        return x + self.dt * sde.drift(t, x) + sde.times(sde.diffusion(t, x), noise.dw)


class Milstein(Solver):
    """Milstein's (1974) method, with differences in place of the diffusion's derivatives.

    It adds ½ Σ (gⱼ·∇) gₖ (dWⱼ dWₖ − δⱼₖ dt) to Euler's step. As in Kloeden and Platen's (1992) section 11.1, the
    derivative along a column gⱼ is taken over the distance √dt gⱼ. Noise that does not commute would also need the
    Lévy areas between pairs of Brownian motions.
    """

    name = "milstein"
    orders: ClassVar = {
        "additive": Orders(strong=1, weak=1),
        "diagonal": Orders(strong=1, weak=1),
        "commutative": Orders(strong=1, weak=1),
    }

    def step(self, t: float, x: Array, noise: Increment) -> Array:
        sde = self.sde
        dw = noise.dw
        root_dt = math.sqrt(self.dt)
        diffusion = sde.diffusion(t, x)

        def derivative_along(direction: Array) -> Array:
            return (sde.diffusion(t, x + root_dt * direction) - diffusion) * (1 / root_dt)

        moved = x + self.dt * sde.drift(t, x) + sde.times(diffusion, dw)
        if not sde.has_matrix:
            return moved + 0.5 * derivative_along(diffusion) * (dw * dw - self.dt)
        for j in range(sde.noises):
            derivative = derivative_along(diffusion[..., j])
            moved = moved + 0.5 * (sde.times(derivative, dw) * dw[:, j, None] - self.dt * derivative[..., j])
        return moved


class Heun(Solver):
    """The stochastic Heun method (Rümelin, 1982): the trapezoidal rule, with Euler's step as the predictor."""

    name = "heun"
    calculus = "stratonovich"
    orders: ClassVar = {
        "additive": Orders(strong=1, weak=2),
        "diagonal": Orders(strong=1, weak=1),
        "commutative": Orders(strong=1, weak=1),
        "general": Orders(strong=0.5, weak=1),
    }

    def step(self, t: float, x: Array, noise: Increment) -> Array:
        sde = self.sde

        def euler_change(t: float, x: Array) -> Array:
            return self.dt * sde.drift(t, x) + sde.times(sde.diffusion(t, x), noise.dw)

        first = euler_change(t, x)
        return x + 0.5 * (first + euler_change(t + self.dt, x + first))


class StochasticRungeKutta(Solver):
    """Rößler's (2010) method SRA1 for additive noise, which takes the drift twice in a step."""

    name = "srk"
    orders: ClassVar = {"additive": Orders(strong=1.5, weak=2)}
    uses_levy_area = True

    def step(self, t: float, x: Array, noise: Increment) -> Array:
        sde = self.sde
        dt = self.dt
        mean_w = 0.5 * noise.dw + noise.levy_area  # the mean over the step of W, less its value at the start
        early = sde.diffusion(t, x)
        late = sde.diffusion(t + dt, x)
        first = sde.drift(t, x)
        second = sde.drift(t + 0.75 * dt, x + 0.75 * dt * first + 1.5 * sde.times(late, mean_w))
        return x + dt / 3 * (first + 2 * second) + sde.times(early, mean_w) + sde.times(late, noise.dw - mean_w)


def choose_solver(method: str | None, sde: SDE) -> type[Solver]:
    """Return the solver that `method` names, if it suits the SDE. By default it is the simplest for the calculus."""
    if method == "exact":
        raise InputError('A Diffusion has no exact transition. Use method="euler".')
    if method is None:
        return EulerMaruyama if sde.calculus == "ito" else Heun
    solver = SOLVERS[check.choice("method", method, SOLVERS)]
    solver.require_suitable(sde, 0.0, sde.probes)
    return solver
