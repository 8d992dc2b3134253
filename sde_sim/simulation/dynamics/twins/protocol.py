"""What a stability experiment asks of a pair of models."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.backends.training import Training

SECOND_MOMENT = "v"  # the state that the stability paper follows; for a rule without it, it counts as zero


class Twins(Protocol):
    """Two models with equal weights at first, and one pool of training examples."""

    examples: int  # in the pool

    def advance(self, rows: Array, table: Array) -> None:
        """`rows` is (2, steps, batch): the examples of each twin's minibatches."""

    def distances(self) -> tuple[dict[str, float], float]:
        """Between the weights, by layer, and between the second moments."""

    def losses(self, members: Array) -> tuple[float, float]:
        """The first twin's mean loss on these examples of the pool, and on the test set."""

    def least_second_moment(self) -> float: ...

    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        """One example's loss and gradient norm, and how fast the gradient changes over `reach` along itself."""


MakeTwins = Callable[[Training, np.random.Generator], Twins]
