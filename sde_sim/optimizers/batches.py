"""How minibatches are drawn, and what that makes of one example's noise."""

from dataclasses import dataclass
from typing import NamedTuple


class NoiseFactors(NamedTuple):
    """From one example's cumulants to a minibatch's, on average over the steps."""

    second: float
    third: float
    fourth: float
    unevenness: float = 1.0  # the mean square of the steps' variances, over their squared mean

    @classmethod
    def with_replacement(cls, batch_size: int) -> "NoiseFactors":
        batch = float(batch_size)
        return cls(1 / batch_size, batch**-2, batch**-3)


@dataclass(frozen=True)
class Epoch:
    """One pass over the examples in a fresh order, cut as a DataLoader cuts it: the last batch takes what is left."""

    examples: int
    batch_size: int

    @property
    def steps(self) -> int:
        return -(-self.examples // self.batch_size)

    @property
    def full(self) -> int:
        """The size of every batch but the last."""
        return min(self.batch_size, self.examples)

    @property
    def last(self) -> int:
        return self.examples - (self.steps - 1) * self.full

    @property
    def between(self) -> float:
        """The covariance of two batches' means, for examples of unit variance. What one takes, the other lacks."""
        return -1 / max(self.examples - 1, 1)

    def variance(self, batch: int) -> float:
        """Of one batch's mean, likewise."""
        return -self.between * (self.examples - batch) / batch

    def skew(self, batch: int) -> float:
        """The slope of the square of a batch's mean on the mean of its squares."""
        return (self.examples - 2 * batch) / (batch * max(self.examples - 2, 1))

    def factors(self) -> NoiseFactors:
        """The fourth is right to leading order in 1 / examples, and the others exactly."""
        shares = ((self.full, 1 - 1 / self.steps), (self.last, 1 / self.steps))
        second, third, fourth = (
            sum(share * self.variance(batch) * self.skew(batch) ** power for batch, share in shares)
            for power in range(3)
        )
        mean_square = sum(share * self.variance(batch) ** 2 for batch, share in shares)
        return NoiseFactors(second, third, fourth, mean_square / second**2 if second else 1.0)
