"""What an optimizer needs of a loss, and a way to give any loss heavy-tailed gradient noise."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from sde_sim._support import checks as check
from sde_sim.tracing.program import Value
from sde_sim.tracing.trace import Draws

_LOWEST_TAIL_INDEX = 0.25  # Below this, the draws overflow.


class Problem(ABC):
    """A loss with stochastic gradients. Its methods take rows of points, which may be symbols."""

    @property
    def is_independent(self) -> bool:
        """Whether each entry of a stochastic gradient is known to depend only on its own coordinate and noise."""
        return False

    @abstractmethod
    def loss(self, points: Value) -> Value: ...

    @abstractmethod
    def gradient(self, points: Value) -> Value:
        """Return the exact gradient at each point."""

    @abstractmethod
    def minibatch_gradient(self, points: Value, batch_size: int, rng: Draws) -> Value:
        """Return the gradient of a minibatch that is drawn with replacement, at the symbol for one path's point."""


@dataclass(frozen=True, eq=False)
class HeavyTailed(Problem):
    """Another problem, whose gradient noise is made symmetric α-stable for α = `tail_index`.

    Each minibatch's noise is multiplied by the root of a positive stable number. Gaussian noise of covariance C then
    has the characteristic function exp(−(tᵀCt/2)^(α/2)), in any basis.
    """

    problem: Problem
    tail_index: float

    def loss(self, points: Value) -> Value:
        return self.problem.loss(points)

    def gradient(self, points: Value) -> Value:
        return self.problem.gradient(points)

    def minibatch_gradient(self, points: Value, batch_size: int, rng: Draws) -> Value:
        exact = self.problem.gradient(points)
        noise = self.problem.minibatch_gradient(points, batch_size, rng) - exact
        # The mean of b stable examples shrinks as b^(1/α − 1), and not as b^(−1/2).
        batch_factor = batch_size ** (1 / self.tail_index - 0.5)
        factors = batch_factor * np.sqrt(positive_stable(self.tail_index / 2, len(points), rng))
        return exact + factors[:, None] * noise


def positive_stable(index: float, size: int, rng: Draws) -> Value:
    """Draw numbers whose Laplace transform is exp(−s^index), for an index below 1, by Kanter's (1975) formula."""
    angle = math.pi * (1 - rng.random(size))
    ratio = np.sin((1 - index) * angle) / rng.standard_exponential(size)
    return np.sin(index * angle) / np.sin(angle) ** (1 / index) * ratio ** (1 / index - 1)


def checked_tail_index(value: object) -> float | None:
    return None if value is None else check.number("tail_index", value, least=_LOWEST_TAIL_INDEX, most=2)


def is_heavy(tail_index: float | None) -> TypeGuard[float]:
    """Return whether the tails are heavy. An index of 2 leaves the problem's own noise as it is."""
    return tail_index is not None and tail_index < 2
