"""What an optimizer needs of a loss.

Symmetric α-stable gradient noise.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array


class Problem(ABC):
    """A loss with stochastic gradients. Methods take all the paths at once, as the rows of `points`."""

    start: Array  # where paths begin, unless they are told

    @property
    def dim(self) -> int:
        return int(self.start.shape[-1])

    @abstractmethod
    def loss(self, points: Array) -> Array: ...

    @abstractmethod
    def gradient(self, points: Array) -> Array:
        """Without noise."""

    @abstractmethod
    def example_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        """For each path, the gradient of one random example."""

    def gradients(self, points: Array, batch: int, rng: np.random.Generator) -> Array:
        """For each path, that of a minibatch drawn with replacement."""
        return np.divide(sum(self.example_gradients(points, rng) for _ in range(batch)), batch)


_HEAVIEST = 0.25  # below this, draws overflow


def checked_tail_index(value: object) -> float | None:
    return None if value is None else check.number("tail_index", value, least=_HEAVIEST, most=2)


def is_heavy(tail_index: float | None) -> TypeGuard[float]:
    """An index of 2 leaves the problem's own noise as it is."""
    return tail_index is not None and tail_index < 2


def positive_stable(index: float, size: int, rng: np.random.Generator) -> Array:
    """With Laplace transform exp(−s^index), for an index below 1, by Kanter's (1975) formula."""
    angle = math.pi * (1 - rng.random(size))
    rest = np.sin((1 - index) * angle) / rng.standard_exponential(size)
    return np.asarray(np.sin(index * angle) / np.sin(angle) ** (1 / index) * rest ** (1 / index - 1))


@dataclass(frozen=True, eq=False)
class HeavyTailed(Problem):
    """Another problem, with each minibatch's noise multiplied by the root of a positive stable number.

    Gaussian noise of covariance C then has the characteristic function exp(−(tᵀCt/2)^(α/2)), in any basis.
    """

    problem: Problem
    index: float
    start: Array

    def loss(self, points: Array) -> Array:
        return self.problem.loss(points)

    def gradient(self, points: Array) -> Array:
        return self.problem.gradient(points)

    def example_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        return self.gradients(points, 1, rng)

    def gradients(self, points: Array, batch: int, rng: np.random.Generator) -> Array:
        """The mean of b stable examples shrinks as b^(1/α − 1), and not as b^(−1/2)."""
        exact = self.problem.gradient(points)
        noise = self.problem.gradients(points, batch, rng) - exact
        factors = batch ** (1 / self.index - 0.5) * np.sqrt(positive_stable(self.index / 2, len(points), rng))
        return np.asarray(exact + factors[:, None] * noise)
