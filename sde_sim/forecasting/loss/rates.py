"""A learning rate over the steps of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError

Rate = ArrayLike | Callable[[int], float]  # what users pass as `lr`
_MOST_CALLS = 2**17  # of a function. In a longer run it is read on an even grid.


@dataclass(frozen=True, eq=False)
class Rates:
    """The sum of the rates so far, at some steps from 0. Between them the rate is constant."""

    steps: Array
    sums: Array

    @classmethod
    def of_each_step(cls, rates: Array) -> Self:
        return cls(np.arange(len(rates) + 1.0), np.append(0.0, np.cumsum(rates, dtype=float)))

    @classmethod
    def from_function(cls, rate: Callable[[int], float], steps: int) -> Self:
        edges = _edges(steps)
        middles = ((edges[:-1] + edges[1:] - 1) // 2).astype(int).tolist()
        return cls.from_stretches(edges, checked_rates([rate(step) for step in middles], len(middles)))

    @classmethod
    def from_samples(cls, at: Array, rates: Array, steps: int) -> Self:
        """Join logged rates by straight lines. Before the first and after the last, the rate is taken as constant."""
        edges = _edges(steps)
        return cls.from_stretches(edges, np.interp((edges[:-1] + edges[1:] + 1) / 2, at, rates))

    @classmethod
    def from_stretches(cls, edges: Array, rates: Array) -> Self:
        return cls(edges, np.append(0.0, np.cumsum(rates * np.diff(edges))))

    @property
    def last_step(self) -> int:
        return int(self.steps[-1])

    def means(self, edges: Array) -> Array:
        """Return the mean rate between each two of these steps."""
        return np.maximum(np.diff(np.interp(edges, self.steps, self.sums)) / np.diff(edges), 0)

    def before(self, steps: Array) -> Array:
        """Return the rate of the step that led to each of these."""
        ends = np.maximum(steps, 1)
        return np.maximum(np.interp(ends, self.steps, self.sums) - np.interp(ends - 1, self.steps, self.sums), 0)

    def then(self, start: int, later: "Rates") -> "Rates":
        """Return these rates up to the step `start`, and the later ones from there."""
        kept = self.steps < start
        so_far = np.interp(start, self.steps, self.sums)
        return Rates(np.append(self.steps[kept], start + later.steps), np.append(self.sums[kept], so_far + later.sums))


def _edges(steps: int) -> Array:
    return np.linspace(0, steps, min(steps, _MOST_CALLS) + 1).round()


def checked_rates(lr: ArrayLike, count: int) -> Array:
    """Return one rate for each of `count` steps. One number stands for all."""
    if hasattr(lr, "optimizer"):
        raise InputError(f"lr is a {type(lr).__name__}. Give the rate itself: a number, an array or a function.")
    rates = check.vector("lr", lr, count)
    if rates.min() < 0:
        raise InputError(f"lr must be at least 0, but is {rates.min():g} at entry {rates.argmin():,}.")
    return rates
