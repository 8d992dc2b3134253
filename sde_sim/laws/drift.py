"""What the linear SDE dx = (forcing − A x) dt + B dW does over one step, and in the long run.

`IndependentDrift` has the formulas for a diagonal A and B, and `CoupledDrift` those for matrices.
Both take the noise as its covariance per unit time, B Bᵀ.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim.linalg import Dense, Diagonal, Operator, symmetrised
from sde_sim.linalg.decomposition import eigh

from .transition import Transition, euler_transition

_SERIES_TERMS = 18  # The last term is below 1e-20 of the first while |A| dt <= 1/4.


def decay_integral(rates: Array, time: float) -> Array:
    """Return the integral of exp(−rate t) from 0 to `time`, also for a rate of zero."""
    is_zero = rates == 0
    return np.where(is_zero, float(time), -np.expm1(-time * rates) / np.where(is_zero, 1.0, rates))


@dataclass(frozen=True, eq=False)
class IndependentDrift:
    """The drift of a process whose coordinates are independent."""

    operator: Diagonal

    @property
    def eigenvalues(self) -> Array:
        return self.operator.values

    @property
    def symmetric_axes(self) -> None:
        """There are no better axes than the coordinates."""

    def lyapunov(self, noise: Operator, dt: float | Array = 0.0) -> Operator:
        """Solve A M + M Aᵀ − dt A M Aᵀ = noise for M.

        M is the stationary covariance of Euler steps of length dt, and at dt = 0 that of the SDE itself.
        """
        rates = self.eigenvalues
        return Diagonal(noise.array / (rates * (2 - dt * rates)))

    def exact_transition(self, forcing: Array, noise: Operator, dt: float) -> Transition:
        """Return the SDE's own transition over the time dt. With the integrals taken from 0 to dt, it has

        Φ = exp(−A dt),    offset = ∫ exp(−A t) forcing,    covariance = ∫ exp(−A t) noise exp(−Aᵀ t).
        """
        rates = self.eigenvalues
        return Transition(
            change=np.expm1(-dt * rates),
            offset=forcing * decay_integral(rates, dt),
            covariance=noise.array * decay_integral(2 * rates, dt),
        )


@dataclass(frozen=True, eq=False)
class CoupledDrift:
    """The drift of any other process, with the methods of `IndependentDrift`.

    It may itself be diagonal, if the noise is what couples the coordinates.
    """

    given: Operator
    similar: Operator | None = None  # a symmetric matrix with the same eigenvalues, which are then far cheaper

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
        """The eigenvalues. A real part that is only rounding is set to zero."""
        if self.given.is_diagonal:
            return self.given.array
        if self.similar is not None:
            values = self.similar.eigenvalues()
        else:
            values = np.linalg.eigvals(self.given.matrix) if self.symmetric_axes is None else self.symmetric_axes[0]
        rounding = len(values) * EPSILON * np.abs(values).max()
        return frozen(np.where(np.abs(values.real) > rounding, values, values - values.real))

    def lyapunov(self, noise: Operator, dt: float | Array = 0.0) -> Operator:
        if self.symmetric_axes is not None:  # Along them each entry stands alone: Mᵢⱼ (aᵢ + aⱼ − dt aᵢ aⱼ) = noiseᵢⱼ.
            rates, basis = self.symmetric_axes
            modal = basis.T @ noise.matrix @ basis / (np.add.outer(rates, rates) - dt * np.outer(rates, rates))
            return Dense(symmetrised(basis @ modal @ basis.T))
        # With K = (I − dt A / 2)⁻¹ the equation is a continuous one, (K A) M + M (K A)ᵀ = K noise Kᵀ.
        # This Cayley transform never forms Φ, so it loses no digits as dt goes to zero.
        drift = self.given.matrix
        cayley = np.linalg.inv(np.eye(len(drift)) - dt / 2 * drift)
        covariance = scipy.linalg.solve_continuous_lyapunov(cayley @ drift, cayley @ noise.matrix @ cayley.T)
        return Dense(symmetrised(covariance))

    def exact_transition(self, forcing: Array, noise: Operator, dt: float) -> Transition:
        """Use scaling and squaring with a Taylor series, which is stable for stiff, singular and defective drifts.

        Over a short time h, the first term is Euler's step. With L = −A h, term k follows from the one before by

            change ← L change / k,    offset ← L offset / k,    covariance ← (L covariance + covariance Lᵀ) / k.
        """
        drift = self.operator
        norm = max(np.linalg.norm(drift.matrix, 1), np.linalg.norm(drift.matrix, np.inf))
        halvings = int(np.ceil(np.log2(max(4 * dt * norm, 1.0))))
        term = step = euler_transition(drift, forcing, Dense(noise.matrix), np.ldexp(dt, -halvings))
        generator = step.change
        for order in range(2, _SERIES_TERMS):
            half = generator @ term.covariance / order
            term = Transition(generator @ term.change / order, generator @ term.offset / order, half + half.T)
            step = Transition(step.change + term.change, step.offset + term.offset, step.covariance + term.covariance)
        return step.power(2**halvings)
