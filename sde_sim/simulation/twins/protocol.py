"""What a stability experiment asks of a pair of models."""

from typing import Protocol

from sde_sim._support.checks import Array
from sde_sim.optimizers.rule import Coefficients


class Twins(Protocol):
    """Two models with equal weights at first, and one pool of training examples."""

    examples: int  # in the pool

    def advance(self, rows: Array, coefficients: Coefficients) -> None:
        """`rows` is (2, steps, batch): the examples of each twin's minibatches."""

    def distances(self) -> tuple[dict[str, float], float]:
        """Between the weights, by layer, and between the second moments."""

    def losses(self, members: Array) -> tuple[float, float]:
        """The first twin's mean loss on these examples of the pool, and on the test set."""

    def least_second_moment(self) -> float: ...

    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        """One example's loss and gradient norm, and how fast the gradient changes over `reach` along itself."""
