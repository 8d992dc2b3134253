"""Solvers: the steppers of an SDE."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError
from sde_sim.tracing.program import Value
from sde_sim.tracing.trace import Draws
from sde_sim.tracing.user_function import UserFunction

from .brownian import Brownian, Increment
from .noise_kinds import noise_at, noise_by_its_form, points_near_start
from .sde import SDE
from .stepper import NoiseIncrement, State, Stepper

SOLVERS: dict[str, type[Solver]] = {}  # by name; a subclass of `Solver` enters itself
_SENSES = {"ito": "Ito's", "stratonovich": "Stratonovich's"}


class Orders(NamedTuple):
    """A solver's orders of convergence, for one kind of noise."""

    strong: float  # The error of a path is of the order dt^strong.
    weak: float  # The error of an expectation is of the order dt^weak.


class Solver(Stepper):
    """A numerical method for an SDE.

    A subclass sets the class attributes and writes `step`, which is traced. It may use NumPy's arithmetic, `self.dt`,
    and the `drift`, `diffusion` and `times` of `self.sde`. Defining the class makes its `name` a `method` of
    `simulate`.

    Its public members are the attributes below, and the methods that have an example.

    Attributes
    ----------
    name : str
        What users pass as `method`.
    orders : dict
        It maps each kind of noise that the method takes to its `Orders` for smooth functions. The kinds are "additive",
        "diagonal", "commutative" and "general".
    calculus : {"ito", "stratonovich"}
        The sense in which it converges, which does not matter for additive noise.
    uses_levy_area : bool
        Whether `step` reads `noise.levy_area` as well as `noise.dw`.
    """

    name: ClassVar[str]
    orders: ClassVar[dict[str, Orders]]
    calculus: ClassVar[str] = "ito"
    uses_levy_area: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):  # A subclass must not take its parent's place.
            SOLVERS[cls.name] = cls

    def __init__(self, sde: SDE, dt: float, brownian: Brownian | None = None, start_time: float = 0.0) -> None:
        self.sde = sde
        self.dt = dt
        self.brownian = brownian or Brownian(self.uses_levy_area)
        self.start_time = start_time
        self.size, self.substeps, self.given = sde.dim, self.brownian.substeps, self.brownian.increments

    @abstractmethod
    def step(self, t: float, x: Array, noise: Increment) -> Array:
        """Return the points at the time t + dt, as x + ..., so that float32 can keep a small change."""

    def take_step(self, shared: Value, state: State, draws: Draws) -> State:
        return {"x": self.step(shared[0], state["x"], self.brownian.increment(self.dt, self.sde.noises, draws))}

    def identity(self) -> tuple[Hashable, list[UserFunction]] | None:
        sde, brownian = self.sde, self.brownian
        terms = sde.drift.key, sde.diffusion.key
        if None in terms or type(self).__module__ != __name__:  # A user's own `step` may read anything.
            return None
        noise = sde.noises, sde.has_matrix, brownian.has_levy_area, brownian.substeps, self.given is None
        return (type(self), self.dt, sde.dim, terms, noise), sde.functions

    def time_at(self, steps_done: Value) -> Value:
        return self.start_time + steps_done * self.dt

    @property
    def is_independent(self) -> bool:  # type: ignore[override]
        return self.sde.is_independent

    @cached_property
    def noise(self) -> str:
        """The kind of noise near the start."""
        return noise_by_its_form(self.sde) or noise_at(self.sde, 0.0, points_near_start(self.sde, self.dt))

    @property
    def weak_order(self) -> float:
        weak_orders = {orders.weak for orders in self.orders.values()}
        return weak_orders.pop() if len(weak_orders) == 1 else self.orders[self.noise].weak

    @classmethod
    def suits(cls, noise: str, calculus: str) -> bool:
        return noise in cls.orders and (calculus == cls.calculus or noise == "additive")

    def require_suitable(self, noise: str) -> None:
        calculus = self.sde.calculus
        if self.suits(noise, calculus):
            return
        if noise in self.orders:
            reason = f"converges in {_SENSES[self.calculus]} sense, and this SDE is in {_SENSES[calculus]}"
        else:
            kind = "noise that does not commute" if noise == "general" else f"{noise} noise that depends on x"
            reason = f"takes only {' or '.join(self.orders)} noise, and this SDE has {kind}"
        suitable = " or ".join(f'"{name}"' for name, solver in SOLVERS.items() if solver.suits(noise, calculus))
        raise InputError(f'The method "{self.name}" {reason}. Use method={suitable}.')

    def verify(self, times: Array, points: Array) -> None:
        """Test the kind of noise again along the run, unless it is known or does not matter."""
        if self.suits("general", self.sde.calculus) or noise_by_its_form(self.sde):
            return
        for t in np.unique(times):  # With the start among them, the points differ even if the paths are few.
            self.require_suitable(noise_at(self.sde, t, np.vstack([points[times == t], self.sde.start[:1]])))

    def divergence(self, step: int, before: Array) -> DivergenceError:
        if self.given is not None:
            check.real_array("increments", self.given)  # They are looked at only now, since that takes a pass.
        # Some solvers call the functions at the step's end too.
        times = (self.time_at(step - 1), self.time_at(step)) if len(before) else ()
        cause = next(filter(None, (self.sde.not_finite(t, before) for t in times)), None)
        if cause is None:
            cause = "a step may be unstable, or may land where drift or diffusion gives NaN, as a root does below zero"
        return DivergenceError(
            f"A path was no longer finite at step {step:,}: {cause}. Lower dt, or define the functions there too."
        )

    def noise_increment(self, shared: Value, x: Value) -> NoiseIncrement:
        root = math.sqrt(self.dt) * self.sde.diffusion(shared[0], x)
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
        # The drift is usually the last to be ready, so it is added last.
        return x + sde.times(sde.diffusion(t, x), noise.dw) + self.dt * sde.drift(t, x)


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


def choose_solver(method: str | None, sde: SDE, dt: float, increments: Array | None = None) -> Solver:
    """Return the solver that `method` names, if it suits the SDE. By default it is the simplest for the calculus."""
    if method == "exact":
        raise InputError('A Diffusion has no exact transition. Use method="euler".')
    kind = SOLVERS[check.choice("method", method or ("euler" if sde.calculus == "ito" else "heun"), SOLVERS)]
    solver = kind(sde, dt, Brownian(kind.uses_levy_area, increments=increments))
    if not kind.suits("general", sde.calculus):
        solver.require_suitable(solver.noise)
    return solver
