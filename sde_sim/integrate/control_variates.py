"""Control variates: taking the luck of the noise out of a run's moments.

Between two observations a path meets noise whose sum is n. Three things are known of n exactly, whatever the rule
does with it: its mean is 0, its covariance is the one it was drawn with, and it is independent of the point x at
which the stretch began. A run's own averages miss these by chance. A linear chain x → Φ x + R n says what that chance
has done to the moments of x, and this is subtracted. The subtracted terms have mean zero for any Φ and R, so a wrong
chain widens the error bars and cannot move the expected estimate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.linalg import Operator, as_operator, symmetrised

from .moments import Moments

CONTROLLED = "control variates"  # as a run names the shortcut
MOST_GAIN = 16  # times fewer steps than a plain run's
_FORGOTTEN = 10  # relaxation times, after which the sum over the past is cut off


class Response(NamedTuple):
    """Roughly how the paths move: as `process` does, with a step's gradient noise ξ adding −dt·push·ξ."""

    process: OrnsteinUhlenbeck
    push: Operator


@dataclass(frozen=True, kw_only=True, eq=False)
class Control:
    """It reads the joint moments of (x, n), which have twice the coordinates."""

    keep: Array  # Φ
    response: Array  # R
    lasting_response: Array  # (I − Φ)⁻¹ R
    noise: Array  # the covariance of n
    doublings: int

    @classmethod
    def of(cls, response: Response, noise: Array, dt: float, thinning: int) -> Self:
        """`noise` is the covariance of one step's."""
        process = response.process
        change = as_operator(process.transition(thinning * dt).change).matrix
        lasting = -np.linalg.solve(process._drift.operator.matrix, response.push.matrix) / thinning
        return cls(
            keep=np.eye(len(change)) + change,
            response=-change @ lasting,
            lasting_response=lasting,
            noise=thinning * noise,
            doublings=math.ceil(math.log2(1 + _FORGOTTEN / (process.rates.min() * thinning * dt))),
        )

    def plain(self, joint: Moments) -> Moments:
        size = len(self.keep)
        return Moments(
            mean=joint.mean[:size],
            covariance=joint.covariance[:size, :size],
            mean_errors=joint.mean_errors[:, :size],
            covariance_errors=joint.covariance_errors[:, :size, :size],
            shares=joint.shares,
        )

    def corrected(self, joint: Moments) -> Moments:
        """The correction is linear, so each group's deviation takes it too, and the error bars stay the run's own."""
        size = len(self.keep)
        covariance = joint.covariance.copy()
        covariance[size:, size:] -= self.noise
        return Moments(
            mean=self._mean(joint.mean),
            covariance=symmetrised(self._covariance(covariance)),
            mean_errors=self._mean(joint.mean_errors),
            covariance_errors=self._covariance(joint.covariance_errors),
            shares=joint.shares,
        )

    def _mean(self, joint: Array) -> Array:
        size = len(self.keep)
        return np.asarray(joint[..., :size] - joint[..., size:] @ self.lasting_response.T)

    def _covariance(self, joint: Array) -> Array:
        size = len(self.keep)
        crossed = self.response @ joint[..., size:, :size] @ self.keep.T
        luck = crossed + crossed.swapaxes(-1, -2) + self.response @ joint[..., size:, size:] @ self.response.T
        keep = self.keep
        for _ in range(self.doublings):
            luck += keep @ luck @ keep.T
            keep = keep @ keep
        return np.asarray(joint[..., :size, :size] - luck)
