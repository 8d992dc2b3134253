"""One step of a linear Gaussian chain, and the algebra that turns it into many.

What a drift A does to noise: over a time, and for ever. One class for independent modes, one for coupled ones.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim._support.text import summary
from sde_sim._support.workspace import Piece, library
from sde_sim.linalg import Dense, Diagonal, Operator, as_operator, symmetrised
from sde_sim.linalg.decomposition import eigh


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


_SERIES_TERMS = 18  # the last term is below 1e-20 of the first while |A| h <= 1/4


@dataclass(frozen=True, eq=False)
class IndependentDrift:
    operator: Diagonal

    @property
    def eigenvalues(self) -> Array:
        return self.operator.values

    @property
    def symmetric_axes(self) -> None:
        """There are no better axes than the coordinates."""

    def lyapunov(self, noise: Operator, dt: float | Array = 0.0) -> Operator:
        """Solve A M + M Aᵀ − dt A M Aᵀ = noise, which at dt = 0 is the SDE's own equation."""
        rates = self.eigenvalues
        return Diagonal(noise.array / (rates * (2 - dt * rates)))

    def exact_step(self, forcing: Array, noise: Operator, dt: float) -> Transition:
        """The SDE's own transition over dt."""
        rates = self.eigenvalues
        covariance = noise.array * decay_integral(2 * rates, dt)
        change = library(rates).expm1(-dt * rates)
        return Transition(change, forcing * decay_integral(rates, dt), covariance)


@dataclass(frozen=True, eq=False)
class CoupledDrift:
    """The methods are `IndependentDrift`'s. The noise may be all that couples the modes."""

    given: Operator

    @property
    def operator(self) -> Dense:
        return Dense(self.given.matrix)

    @cached_property
    def symmetric_axes(self) -> tuple[Array, Array] | None:
        """The eigenvalues and eigenvectors, if the drift is symmetric up to the rounding of its assembly."""
        drift = self.given.matrix
        asymmetry = np.abs(drift - drift.T).max()
        if asymmetry > 1e-10 * np.abs(drift).max():
            return None
        values, basis = eigh(symmetrised(drift))
        return (values, basis) if asymmetry <= 1e-7 * np.abs(values).min() else None

    @cached_property
    def eigenvalues(self) -> Array:
        if self.given.is_diagonal:
            return self.given.array
        values = np.linalg.eigvals(self.given.matrix) if self.symmetric_axes is None else self.symmetric_axes[0]
        noise_floor = len(values) * EPSILON * np.abs(values).max()
        return frozen(np.where(np.abs(values.real) > noise_floor, values, values - values.real))

    def lyapunov(self, noise: Operator, dt: float | Array = 0.0) -> Operator:
        if self.symmetric_axes is not None:
            rates, basis = self.symmetric_axes
            modal = basis.T @ noise.matrix @ basis / (np.add.outer(rates, rates) - dt * np.outer(rates, rates))
            return Dense(symmetrised(basis @ modal @ basis.T))
        # The Cayley transform never forms Φ, so small steps lose no digits.
        drift = self.given.matrix
        cayley = np.linalg.inv(np.eye(len(drift)) - dt / 2 * drift)
        covariance = scipy.linalg.solve_continuous_lyapunov(cayley @ drift, cayley @ noise.matrix @ cayley.T)
        return Dense(symmetrised(covariance))

    def exact_step(self, forcing: Array, noise: Operator, dt: float) -> Transition:
        """A Taylor series over a short step, then squaring: stable for stiff, singular and defective drifts."""
        drift = self.operator
        size = 4 * dt * max(np.linalg.norm(drift.matrix, 1), np.linalg.norm(drift.matrix, np.inf))
        halvings = int(np.ceil(np.log2(max(size, 1.0))))
        term = step = euler_step(drift, forcing, Dense(noise.matrix), np.ldexp(dt, -halvings))
        generator = step.change
        for order in range(2, _SERIES_TERMS):
            spread = generator @ term.covariance / order
            term = Transition(generator @ term.change / order, generator @ term.offset / order, spread + spread.T)
            step = Transition(step.change + term.change, step.offset + term.offset, step.covariance + term.covariance)
        return step._squared(halvings)


Drift = IndependentDrift | CoupledDrift
