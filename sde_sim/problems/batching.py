"""Which examples make up each step's minibatch, and what that does to the gradient noise.

Of n examples with cumulants κₖ, the mean of a batch of b has the cumulants

    with replacement:  κₖ / b^(k − 1)
    shuffled:          κₖ · variance · skew^(k − 2),  variance = (n − b) / (b (n − 1)),  skew = (n − 2b) / (b (n − 2))
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import SAMPLINGS, Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

ENDLESS = 2**40  # the number of examples that stands for a stream's


class NoiseFactors(NamedTuple):
    """The factors that turn one example's cumulants into a minibatch's, on average over the steps."""

    second: float
    third: float
    fourth: float
    unevenness: float = 1.0  # the mean square of the steps' variances, over their squared mean

    @classmethod
    def with_replacement(cls, batch_size: int) -> "NoiseFactors":
        batch = float(batch_size)
        return cls(1 / batch_size, batch**-2, batch**-3)


@dataclass(frozen=True, kw_only=True)
class Batching:
    """Minibatches that are drawn with replacement, or cut from shuffled epochs.

    An epoch is cut as a DataLoader cuts it: the last batch takes what is left, unless it is dropped.
    """

    examples: int
    batch_size: int
    sampling: str
    drop_last: bool = False

    def __post_init__(self) -> None:
        vars(self).update(batch_size=check.count("batch_size", self.batch_size))
        check.choice("sampling", self.sampling, SAMPLINGS)
        check.count("The number of examples", self.examples)
        if self.shuffled and self.drop_last and self.batch_size > self.examples:
            raise InputError(
                f"batch_size = {self.batch_size:,} is more than the {self.examples:,} examples, so with drop_last "
                "an epoch has no batch. Lower batch_size."
            )

    def require_noise(self) -> None:
        if self.examples < 2:
            raise InputError("data holds one example, so its batches have no noise. Pass the training set.")

    @property
    def shuffled(self) -> bool:
        return self.sampling == "shuffle"

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch. With replacement every step begins afresh, so it is 1."""
        if not self.shuffled:
            return 1
        whole, rest = divmod(self.examples, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    @property
    def largest_size(self) -> int:
        return min(self.batch_size, self.examples) if self.shuffled else self.batch_size

    @property
    def last_size(self) -> int:
        """The size of an epoch's last batch."""
        left = self.examples - (self.steps_per_epoch - 1) * self.batch_size
        return min(left, self.batch_size) if self.shuffled else self.batch_size

    def rows(self, rng: np.random.Generator) -> Iterator[Array]:
        """Yield the indices of each step's examples, without end, from the start of an epoch."""
        require_memory(8 * self.batch_size, f"A batch of {self.batch_size:,} examples")
        while not self.shuffled:
            yield rng.integers(self.examples, size=self.batch_size)
        while True:
            order = rng.permutation(self.examples)
            for step in range(self.steps_per_epoch):
                yield order[step * self.batch_size : (step + 1) * self.batch_size]

    @property
    def covariance_between_batches(self) -> float:
        """The covariance of two batches' means within a shuffled epoch, for examples of unit variance.

        It is negative, because an example that one batch takes is missing from the other.
        """
        return -1 / max(self.examples - 1, 1)

    def variance(self, size: int) -> float:
        """Return the variance of the mean of a shuffled batch of this size, for examples of unit variance."""
        return -self.covariance_between_batches * (self.examples - size) / size

    def skew(self, size: int) -> float:
        """Return the slope of the square of a shuffled batch's mean on the mean of its squares."""
        return (self.examples - 2 * size) / (size * max(self.examples - 2, 1))

    def shuffled_noise_factors(self) -> NoiseFactors:
        """Return them exactly, except that the fourth is right only to leading order in 1 / examples."""
        shares = ((self.largest_size, 1 - 1 / self.steps_per_epoch), (self.last_size, 1 / self.steps_per_epoch))
        second, third, fourth = (
            sum(share * self.variance(size) * self.skew(size) ** power for size, share in shares) for power in range(3)
        )
        mean_square = sum(share * self.variance(size) ** 2 for size, share in shares)
        return NoiseFactors(second, third, fourth, mean_square / second**2 if second else 1.0)

    def __str__(self) -> str:
        if self.examples == ENDLESS:
            return f"batches of {self.batch_size:,} from a stream"
        if not self.shuffled:
            return f"batches of {self.batch_size:,} drawn with replacement from {self.examples:,} examples"
        text = f"shuffled epochs of {self.examples:,} examples in batches of {self.batch_size:,}"
        if self.steps_per_epoch > 1 and self.last_size < self.batch_size:
            text += f", the last of {self.last_size:,}"
        return text
