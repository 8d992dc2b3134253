"""A loss that the user gives as functions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array
from sde_sim.errors import InputError

from .problem import Problem


@dataclass(frozen=True, kw_only=True)
class Objective:
    """F(x), ∇F(x), and `stochastic_gradient(x, rng)`: one example's gradient, drawn with that NumPy Generator.

    With `vectorised`, each takes all the paths at once, as the rows of x.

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
    """An objective learns its dimension from where it starts."""

    objective: Objective
    start: Array

    def loss(self, points: Array) -> Array:
        return self._on_rows("loss", points.shape[:1], points)

    def gradient(self, points: Array) -> Array:
        return self._on_rows("gradient", points.shape, points)

    def example_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        return self._on_rows("stochastic_gradient", points.shape, points, rng)

    def _on_rows(self, name: str, shape: tuple[int, ...], points: Array, *arguments: np.random.Generator) -> Array:
        function = getattr(self.objective, name)
        points = points.copy()  # the function may work in place
        if self.objective.vectorised:
            values = np.array(function(points, *arguments), float)
        else:
            values = np.array([function(x, *arguments) for x in points], float)
        if values.squeeze().shape != tuple(length for length in shape if length > 1):
            raise InputError(f"{name} gave shape {values.shape} for {len(points)} points in d = {points.shape[1]}.")
        return values.reshape(shape)
