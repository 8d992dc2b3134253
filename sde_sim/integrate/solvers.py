"""Steppers, and those among them that solve an SDE.

A solver's `step` is written once, in plain arithmetic. The NumPy and torch ensembles call it on their arrays, and the
Numba ensemble compiles it.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError

from .events import NoiseIncrement
from .sde import SDE

SOLVERS: "dict[str, type[Solver]]" = {}  # by name; a subclass of `Solver` enters itself


class Stepper(ABC):
    """A rule that takes all of an ensemble's paths, the rows of x, one step further.

    A step has two halves: `draw_noise` makes its random input, and `step` is deterministic given that.
    """

    dt: float  # the time that a step takes

    def init(self, x: Array) -> None:  # noqa: B027
        """Set up any state that is carried from step to step, for paths that start at these points."""

    def keep_paths(self, kept: Array) -> None:  # noqa: B027
        """Drop the state of the paths that this mask leaves out."""

    @abstractmethod
    def draw_noise(self, x: Array, rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def step(self, t: float, x: Array, noise: Array) -> Array:
        """Return the points at time t + dt, leaving x as it is."""

    def require_finite(self, x: Array, steps_done: int) -> None:  # noqa: B027
        """Raise `DivergenceError` if a path has run away, unless `step` itself does that."""

    def noise_increment(self, t: float, x: Array) -> NoiseIncrement | None:
        """Describe the noise of a step from x, or return None if the paths do not exist between the steps."""
        return None


class Solver(Stepper):
    """A numerical method for an Itô SDE. Its noise is the Brownian increment dW.

    A subclass sets the four class attributes and writes `step`. So that Numba can compile it, `step` may use only
    `self.sde.drift`, `self.sde.diffusion`, `self.dt`, arithmetic and NumPy's ufuncs.
    """

    name: ClassVar[str]  # what users pass as `method`
    strong_order: ClassVar[float]  # The error of a path is of the order dt^strong_order.
    weak_order: ClassVar[float]  # The error of an expectation is of the order dt^weak_order.
    noises: ClassVar[tuple[str, ...]]  # the values of `SDE.noise` for which those orders hold

    def __init_subclass__(cls) -> None:
        SOLVERS[cls.name] = cls

    def __init__(self, sde: SDE, dt: float) -> None:
        if sde.noise not in self.noises:
            suitable = ", ".join(f'"{name}"' for name, solver in SOLVERS.items() if sde.noise in solver.noises)
            raise InputError(f'The method "{self.name}" does not take {sde.noise} noise. These do: {suitable}.')
        self.sde = sde
        self.dt = dt

    def draw_noise(self, x: Array, rng: np.random.Generator) -> Array:
        mixing = self.sde.mixing
        if mixing is None:
            return rng.normal(0, math.sqrt(self.dt), x.shape)
        return rng.normal(0, math.sqrt(self.dt), (len(x), mixing.shape[1])) @ mixing.T

    def require_finite(self, x: Array, steps_done: int) -> None:
        if not np.isfinite(x).all():
            raise divergence(steps_done)

    def noise_increment(self, t: float, x: Array) -> NoiseIncrement:
        return NoiseIncrement(math.sqrt(self.dt) * self.sde.diffusion(t, x), self.sde.mixing)


class EulerMaruyama(Solver):
    """The Euler–Maruyama method (Maruyama, 1955), which holds both terms fixed over a step."""

    name = "euler"
    strong_order = 0.5
    weak_order = 1.0
    noises = ("additive", "diagonal", "general")

    def step(self, t: float, x: Array, dw: Array) -> Array:
        return x + self.dt * self.sde.drift(t, x) + self.sde.diffusion(t, x) * dw


def divergence(steps_done: int) -> DivergenceError:
    return DivergenceError(
        f"A path was no longer finite by step {steps_done:,}. Lower dt, or check that drift and diffusion give no NaN "
        "wherever a step may land, as a root or a logarithm does below zero."
    )
