"""A learning rate over the steps of a run."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sde_sim._support.checks import Array

_MOST_STRETCHES = 2**17  # A longer run is read on an even grid, so that a function is not called at every step.


@dataclass(frozen=True, eq=False)
class Rates:
    """The sum of the rates so far, at some steps from 0. Between them the rate is constant."""

    steps: Array
    sums: Array

    @classmethod
    def of_each_step(cls, rates: Array) -> Self:
        return cls(np.arange(len(rates) + 1.0), np.append(0.0, np.cumsum(rates, dtype=float)))

    @classmethod
    def from_samples(cls, at: Array, rates: Array, steps: int) -> Self:
        """Join logged rates by straight lines. Before the first and after the last, the rate is taken as constant."""
        edges = stretch_edges(steps)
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


def stretch_edges(steps: int) -> Array:
    """Cut a run into stretches, of one step each unless it is very long, and return the steps between them."""
    return np.linspace(0, steps, min(steps, _MOST_STRETCHES) + 1).round()
