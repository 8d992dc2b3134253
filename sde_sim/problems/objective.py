"""A loss that the user gives as functions: `Objective`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.tracing.program import Value
from sde_sim.tracing.trace import Draws
from sde_sim.tracing.user_function import UserFunction

from .problem import Problem


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Any loss F, given as Python functions. It has no dimension of its own, so a run on it needs `x0`.

    Where it can be, `stochastic_gradient` is compiled together with the optimizer. Every run checks the compiled code
    against the function itself.

    Parameters
    ----------
    loss : callable
        `loss(x)` returns F(x).
    gradient : callable
        `gradient(x)` returns ∇F(x).
    stochastic_gradient : callable
        `stochastic_gradient(x, rng)` returns the gradient of one example, drawn with that NumPy Generator.
    vectorised : bool, default False
        Whether each function takes all the paths at once, as the rows of x.

    Examples
    --------
    >>> noisy = lambda x, rng: x + rng.uniform(-1, 1, x.shape)
    >>> Objective(loss=lambda x: x @ x / 2, gradient=lambda x: x, stochastic_gradient=noisy).vectorised
    False
    """

    loss: Callable[[Array], ArrayLike]
    gradient: Callable[[Array], ArrayLike]
    stochastic_gradient: Callable[[Array, np.random.Generator], ArrayLike]
    vectorised: bool = False

    def __post_init__(self) -> None:
        for name in ("loss", "gradient", "stochastic_gradient"):
            if not callable(getattr(self, name)):
                raise InputError(f"{name} must be a function, got {getattr(self, name)!r}.")


@dataclass(frozen=True, eq=False)
class ObjectiveLoss(Problem):
    """An `Objective` as a `Problem`. Each function is tried at `point` when it is first needed."""

    objective: Objective
    point: Array
    device: str = "cpu"  # where tensors would be

    def _function(self, name: str, shape: tuple[int, ...]) -> UserFunction:
        function, vectorised = getattr(self.objective, name), self.objective.vectorised
        takes_rng = name == "stochastic_gradient"
        return UserFunction(
            name, function, self.point, shape=shape, takes_rng=takes_rng, vectorised=vectorised, device=self.device
        )

    @cached_property
    def loss_function(self) -> UserFunction:
        return self._function("loss", ())

    @cached_property
    def _gradient(self) -> UserFunction:
        return self._function("gradient", self.point.shape)

    @cached_property
    def _stochastic_gradient(self) -> UserFunction:
        function = self._function("stochastic_gradient", self.point.shape)
        if self.objective.vectorised:
            _require_own_noise(function)
        return function

    @property
    def is_independent(self) -> bool:
        return self._stochastic_gradient.is_entrywise

    def loss(self, points: Value) -> Value:
        return self.loss_function(0.0, points)

    def gradient(self, points: Value) -> Value:
        return self._gradient(0.0, points)

    def minibatch_gradient(self, points: Value, batch_size: int, rng: Draws) -> Value:
        return self._stochastic_gradient(0.0, points, rng, batch_size)


def _require_own_noise(gradient: UserFunction) -> None:
    """Refuse a vectorised gradient that gives every path the same noise, for then the paths are copies of one."""
    rng = np.random.default_rng(0)
    copies = np.tile(gradient.point, (64, 1))
    first, second = (gradient.in_python(0.0, copies, rng) for _ in range(2))
    is_random = np.abs(first - second).max(axis=0) > 0
    if (is_random & (np.ptp(first, axis=0) == 0) & (np.ptp(second, axis=0) == 0)).any():
        raise InputError(
            "stochastic_gradient gives every path the same random numbers. With vectorised=True, draw for each "
            "row of x, as in rng.normal(size=x.shape)."
        )
