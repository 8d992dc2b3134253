"""A loss that the user gives as functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array
from sde_sim.errors import InputError

from .problem import Problem


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Any loss F, given as Python functions. It has no dimension of its own, so a run on it needs `x0`.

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


@dataclass(frozen=True, eq=False)
class ObjectiveLoss(Problem):
    """An `Objective` as a `Problem`: it calls the user's functions on every path, and checks what they return."""

    objective: Objective

    def loss(self, points: Array) -> Array:
        return self._call("loss", points.shape[:1], points)

    def gradient(self, points: Array) -> Array:
        return self._call("gradient", points.shape, points)

    def minibatch_gradient(self, points: Array, batch_size: int, rng: np.random.Generator) -> Array:
        gradients = (self._call("stochastic_gradient", points.shape, points, rng) for _ in range(batch_size))
        return np.divide(sum(gradients), batch_size)

    def _call(self, name: str, shape: tuple[int, ...], points: Array, *arguments: np.random.Generator) -> Array:
        function = getattr(self.objective, name)
        points = points.copy()  # The function may work in place.
        if self.objective.vectorised:
            values = np.array(function(points, *arguments), float)
        else:
            values = np.array([function(x, *arguments) for x in points], float)
        if values.squeeze().shape != tuple(length for length in shape if length > 1):
            raise InputError(f"{name} gave shape {values.shape} for {len(points)} points in d = {points.shape[1]}.")
        return values.reshape(shape)
