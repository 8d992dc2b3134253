"""Control variates, which take much of the sampling error out of a run's moments.

Let n be the sum of the noise that a path meets between two observations. Three things are known of n exactly, whatever
the update rule does with it: its mean is 0, its covariance is the one that it was drawn with, and it is independent of
the point x at the earlier observation. A run's own averages miss these by chance. A linear surrogate x → Φ x + R n says
what those misses have done to the moments of x, and that is subtracted. The subtracted terms have mean zero for any Φ
and R, so a wrong surrogate can widen the error bars, but cannot move the expected estimate.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.moments import Moments
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.laws.transition import Transition
from sde_sim.linalg import Operator, as_operator, symmetrised

CONTROLLED = "control variates"  # as `Run.shortcut` names them
MOST_GAIN = 16  # A run with them is at most this many times shorter than a plain one.


class Surrogate(NamedTuple):
    """A linear SDE that moves roughly as an optimizer does."""

    process: OrnsteinUhlenbeck
    noise_gain: Operator  # A step's gradient noise ξ adds −dt × noise_gain @ ξ to x.


@dataclass(frozen=True, kw_only=True, eq=False)
class ControlVariates:
    """The methods take the joint moments of (x, n), in which x has the first half of the coordinates."""

    change: Array  # Φ − I
    response: Array  # R
    lasting_response: Array  # (I − Φ)⁻¹ R
    noise_covariance: Array  # of n

    @classmethod
    def from_surrogate(cls, surrogate: Surrogate, step_noise: Array, dt: float, thinning: int) -> Self:
        """`step_noise` is the covariance of one step's gradient noise. Observations are `thinning` steps apart."""
        process = surrogate.process
        change = as_operator(process.transition(thinning * dt).change).matrix
        lasting_response = -np.linalg.solve(process.drift_operator.matrix, surrogate.noise_gain.matrix) / thinning
        return cls(
            change=change,
            response=-change @ lasting_response,
            lasting_response=lasting_response,
            noise_covariance=thinning * step_noise,
        )

    def corrected(self, joint: Moments) -> Moments:
        """Return the corrected moments of x.

        The correction is linear, so each group's deviation takes it too, and the error bars stay the run's own.
        """
        size = len(self.change)
        covariance = joint.covariance.copy()
        covariance[size:, size:] -= self.noise_covariance
        return Moments(
            mean=self._corrected_mean(joint.mean),
            covariance=symmetrised(self._corrected_covariance(covariance)),
            mean_errors=self._corrected_mean(joint.mean_errors),
            covariance_errors=self._corrected_covariance(joint.covariance_errors),
            shares=joint.shares,
        )

    def gain(self, joint: Moments) -> float:
        """Return the factor by which the correction shrinks the squared errors, of the mean or covariance if less."""
        size = len(self.change)
        plain = Moments(
            mean=joint.mean[:size],
            covariance=joint.covariance[:size, :size],
            mean_errors=joint.mean_errors[:, :size],
            covariance_errors=joint.covariance_errors[:, :size, :size],
            shares=joint.shares,
        )
        whitening = plain.law().whitening().matrix
        if whitening.size == 0:
            return 0.0
        before = _worst_squared_errors(plain, whitening)
        after = _worst_squared_errors(self.corrected(joint), whitening)
        return float(np.min(before / after))

    def _corrected_mean(self, joint: Array) -> Array:
        size = len(self.change)
        return np.asarray(joint[..., :size] - joint[..., size:] @ self.lasting_response.T)

    def _corrected_covariance(self, joint: Array) -> Array:
        size = len(self.change)
        transition = np.eye(size) + self.change
        cross = self.response @ joint[..., size:, :size] @ transition.T
        forcing = cross + cross.swapaxes(-1, -2) + self.response @ joint[..., size:, size:] @ self.response.T
        return np.asarray(joint[..., :size, :size] - Transition(self.change, covariance=forcing).stationary())


def _worst_squared_errors(moments: Moments, whitening: Array) -> Array:
    """Return the squared standard errors of the covariance and of the mean, each in its worst direction."""
    errors = whitening.T @ moments.covariance_errors @ whitening
    of_covariance = np.linalg.norm((errors @ errors).sum(axis=0), 2)
    return np.array([of_covariance, np.linalg.norm(moments.mean_errors @ whitening, 2) ** 2])
