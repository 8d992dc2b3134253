"""An optimizer's step along one mode, while its preconditioner stays fixed.

With the coefficients of `MomentCoefficients`, a gradient g moves the displacement x and the momentum m by

    x ← x − shrink·x − step_from_momentum·m − step_from_grad·g
    m ← beta1·m + grad_weight·g

Here g and m include the rate and the preconditioner, and `shrink` is the share of x that decoupled decay removes.
Along a mode of curvature h the gradient is g = h x + ξ, where ξ is the noise.
"""

from typing import NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.transition import Transition
from sde_sim.optimizers.rule import MomentCoefficients

X, M = 0, 1  # the parts of the state


class MomentumStep(NamedTuple):
    """That step, as z ← z + free z + load g for the state z = (x, m)."""

    free: Array  # (2, 2), or a stack with one for each `shrink`
    load: Array  # (2, 1)

    @classmethod
    def of(cls, rule: MomentCoefficients, shrink: float | Array) -> Self:
        free = np.zeros((*np.shape(shrink), 2, 2))
        free[..., X, X] = -shrink
        free[..., X, M] = -rule.step_from_momentum
        free[..., M, M] = rule.beta1 - 1
        return cls(free, np.array([[-rule.step_from_grad], [rule.grad_weight]]))

    def along(self, curvatures: Array) -> Transition:
        """Return a stack with each mode's step. Its offset is that of ξ = 1, and its covariance that of Var ξ = 1."""
        change = self.free + curvatures[..., None, None] * (self.load * [1, 0])
        return Transition(change, np.broadcast_to(self.load, (*curvatures.shape, 2, 1)), self.load @ self.load.T)
