"""What an optimizer needs of a loss."""

from abc import ABC, abstractmethod

import numpy as np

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
