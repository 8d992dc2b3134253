"""One step of a linear Gaussian chain, and the algebra that turns it into many."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.text import summary
from sde_sim.linalg import arrays as linear

_SERIES_TERMS = 18  # the last term is below 1e-20 of the first while |A| h <= 1/4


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
        return linear.total(self.change, np.ones(len(self.change)))

    def _doubled(self) -> "Transition":
        carried = self.covariance + linear.product(self.change, self.covariance)
        carried = carried + linear.product(carried, self.change.T)
        return Transition(
            2 * self.change + linear.product(self.change, self.change),
            2 * self.offset + linear.apply(self.change, self.offset),
            linear.symmetrised(self.covariance + carried),
        )

    def _squared(self, times: int) -> "Transition":
        """2^times of these steps as one."""
        step = self
        for _ in range(times):
            step = step._doubled()
        return step

    def __repr__(self) -> str:
        rows = {"matrix": self.matrix, "offset": self.offset, "covariance": self.covariance}
        return summary("Transition x -> matrix x + offset + N(0, covariance)", rows)


def euler_step(drift: Array, forcing: Array, noise: Array, dt: float | Array) -> Transition:
    return Transition(-dt * drift, dt * forcing, dt * noise)


def exact_step(drift: Array, forcing: Array, noise: Array, dt: float) -> Transition:
    """The SDE's own transition over dt. `noise` is the diffusion times its transpose."""
    if drift.ndim == 1:
        return Transition(
            np.expm1(-dt * drift), forcing * decay_integral(drift, dt), noise * decay_integral(2 * drift, dt)
        )
    # A Taylor series over a short step, then squaring: stable for stiff, singular and defective drifts.
    size = 4 * dt * max(np.linalg.norm(drift, 1), np.linalg.norm(drift, np.inf))
    halvings = int(np.ceil(np.log2(max(size, 1.0))))
    term = step = euler_step(drift, forcing, noise, np.ldexp(dt, -halvings))
    generator = step.change
    for order in range(2, _SERIES_TERMS):
        spread = generator @ term.covariance / order
        term = Transition(generator @ term.change / order, generator @ term.offset / order, spread + spread.T)
        step = Transition(step.change + term.change, step.offset + term.offset, step.covariance + term.covariance)
    return step._squared(halvings)


def decay_integral(rates: Array, time: float) -> Array:
    """The integral of exp(−rate t) from 0 to `time`, also at rate 0."""
    return np.divide(-np.expm1(-time * rates), rates, out=np.full(rates.shape, float(time)), where=rates != 0)
