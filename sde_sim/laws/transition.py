"""One step of a linear Gaussian chain, and the algebra that turns it into many."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.text import summary
from sde_sim._support.workspace import Piece, library
from sde_sim.linalg import Diagonal, Operator, as_operator, symmetrised


@dataclass(frozen=True, repr=False, eq=False)
class Transition:
    """The step x -> x + change x + offset + N(0, covariance). Vectors stand for diagonal matrices.

    It holds `change` = Φ − I rather than Φ, which would lose slow modes to rounding.
    """

    change: Array
    offset: Array
    covariance: Array

    @property
    def matrix(self) -> Array:
        """Φ, the matrix that multiplies x; a vector for a diagonal process."""
        return (as_operator(self.change) + Diagonal(np.ones(len(self.change)))).array

    def _doubled(self) -> "Transition":
        change = as_operator(self.change)
        # Sums are taken in place: for a matrix, fresh memory costs a fifth of the time.
        carried = (change @ as_operator(self.covariance)).array
        carried += self.covariance
        covariance = (as_operator(carried) @ change.T).array
        covariance += carried
        covariance += self.covariance
        doubled = (change @ change).array
        doubled += 2 * self.change
        return Transition(doubled, 2 * self.offset + change.apply(self.offset), symmetrised(covariance))

    def _squared(self, times: int) -> "Transition":
        """2^times of these steps as one."""
        step = self
        for _ in range(times):
            step = step._doubled()
        return step

    def __repr__(self) -> str:
        rows = {"matrix": self.matrix, "offset": self.offset, "covariance": self.covariance}
        return summary("Transition x -> matrix x + offset + N(0, covariance)", rows)


def euler_step(drift: Operator, forcing: Array, noise: Operator, dt: float | Array) -> Transition:
    return Transition(-dt * drift.array, dt * forcing, dt * noise.array)


def decay_integral(rates: Piece, time: float) -> Piece:
    """The integral of exp(−rate t) from 0 to `time`, also at rate 0."""
    xp = library(rates)
    still = rates == 0
    return xp.where(still, float(time), -xp.expm1(-time * rates) / xp.where(still, 1.0, rates))
