"""The stationary covariance of one optimizer step, linearised in (x, m, v) about a fixed point.

The states are scaled to have no units: x / lr, Q m, and w, the relative change of 1 / Q. The step is z ← Φ z + noise,
and its noise has two *sources*: the gradient noise ξ, and ξ² less its mean, which drives v.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement
from operator import add
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.linalg import Diagonal, Operator, as_operator
from sde_sim.linalg.lyapunov import lyapunov_by_doubling

from .fixed_point import FixedPoint, RegularisedQuadratic

_Blocks = list[list[Operator]]
_PAIRS = list(combinations_with_replacement(range(3), 2))


@dataclass(frozen=True, eq=False)
class Fluctuations:
    """What the fluctuations about a fixed point amount to. The arrays have one entry for each coordinate."""

    covariance: Operator  # M; it is NaN where the step is unstable
    motion: Array  # diag(G M G), which adds to v
    step_bias: Array  # what the curvature of m / √v adds to the mean step, as a gradient
    w_variance: Array
    # Shuffling makes a batch depend on the state that it meets.
    noise_motion_covariance: Array | float = 0.0  # what the covariance of its noise with G x adds to v
    gradient_bias: Array | float = 0.0  # what the covariance of its curvature with x adds to the mean gradient


class StateMoments(NamedTuple):
    """The parts of the covariance of (x, m, w) that are needed."""

    x: Array  # a matrix, or its diagonal
    m_with_w: Array  # for each coordinate
    w: Array  # for each coordinate


class LinearStep:
    """Φ − I and the noise covariance of a step, as 3 × 3 blocks."""

    def __init__(self, system: RegularisedQuadratic, point: FixedPoint) -> None:
        self._system = system
        self._point = point
        self.shape = system.problem.noise_shape(point.mean)
        root = np.sqrt(point.second_moment + system.coefficients.eps_inside)
        self.inverse_root = np.divide(1, root, out=np.zeros(root.size), where=root > 0)

    def loads(self, modes: slice) -> list[list[Array]]:
        """Return, for each of the three states, the factors with which the two sources enter it."""
        coefficients = self._system.coefficients
        scale = self._system.scale[modes]
        q = self._point.preconditioner[modes]
        gradient = self._point.gradient[modes]
        to_w = coefficients.square_weight * q * self.inverse_root[modes] / 2
        w_to_x = scale * q * gradient
        return [
            [2 * gradient * to_w * w_to_x - coefficients.step_from_grad * scale * q, to_w * w_to_x],
            [coefficients.grad_weight * q, np.zeros(q.size)],
            [2 * gradient * to_w, to_w],
        ]

    def load_matrices(self) -> list[Array]:
        """Return the matrix from each of the two sources to all the states."""
        return [np.vstack([*map(np.diag, loads)]) for loads in zip(*self.loads(slice(None)), strict=True)]

    def blocks(self, modes: slice) -> tuple[_Blocks, _Blocks]:
        """Return Φ − I and the covariance of a step's noise, for these coordinates."""
        coefficients = self._system.coefficients
        lr = self._system.optimizer.lr
        factors = self._system.factors
        scale = self._system.scale[modes]
        curvature = self._system.curvature.part(modes)
        q = self._point.preconditioner[modes]
        gradient = self._point.gradient[modes]
        one = np.ones(q.size)
        loads = self.loads(modes)
        to_w = loads[2][1]
        w_to_x = scale * q * gradient

        slopes = factors.second * self.shape.slopes.part(modes)
        w_from_x = Diagonal(lr * to_w) @ (Diagonal(2 * gradient) @ curvature + slopes)
        decay = Diagonal(lr * scale * self._system.decay[modes])
        drift = Diagonal(lr * coefficients.step_from_grad * scale * q) @ curvature + decay
        change: _Blocks = [
            [
                Diagonal(w_to_x) @ w_from_x - drift,
                Diagonal(-coefficients.step_from_momentum * scale),
                Diagonal(coefficients.beta2 * w_to_x),
            ],
            [
                Diagonal(lr * coefficients.grad_weight * q) @ curvature,
                Diagonal((coefficients.beta1 - 1) * one),
                Diagonal(0 * one),
            ],
            [w_from_x, Diagonal(0 * one), Diagonal((coefficients.beta2 - 1) * one)],
        ]

        # The covariances of the two sources.
        noise = self._point.noise.part(modes)
        skew = factors.third * self.shape.third.part(modes)
        squares = as_operator(2 * factors.unevenness * noise.array**2) + factors.fourth * self.shape.fourth.part(modes)
        sources = {(0, 0): noise, (0, 1): skew, (1, 0): skew.T, (1, 1): squares}

        def between(left: list[Array], right: list[Array]) -> Operator:
            return reduce(add, (Diagonal(left[k]) @ part @ Diagonal(right[n]) for (k, n), part in sources.items()))

        return change, [[between(left, right) for right in loads] for left in loads]

    def summarise(self, moments: StateMoments) -> Fluctuations:
        q = self._point.preconditioner
        curvature = self._system.curvature
        covariance = as_operator(self._system.optimizer.lr**2 * moments.x)
        return Fluctuations(
            covariance=covariance,
            motion=(curvature @ covariance).diagonal_of_product(curvature),
            step_bias=self._point.gradient * moments.w * (1 + self.inverse_root / (2 * q)) - moments.m_with_w / q,
            w_variance=moments.w,
        )


def fluctuations(system: RegularisedQuadratic, point: FixedPoint) -> Fluctuations:
    """Return the fluctuations about a fixed point, for batches that are drawn with replacement."""
    step = LinearStep(system, point)
    if system.curvature.is_diagonal:
        pieces = [_solve_modes(*step.blocks(modes)) for modes in slices(system.problem.dim, 2**13)]
        return step.summarise(StateMoments(*np.concatenate(pieces, axis=1)))
    return step.summarise(state_moments(lyapunov_by_doubling(*map(assembled, step.blocks(slice(None))))))


def state_moments(state_covariance: Array) -> StateMoments:
    size = len(state_covariance) // 3
    solved = state_covariance.reshape(3, size, 3, size)
    return StateMoments(solved[0, :, 0], np.diagonal(solved[1, :, 2]), np.diagonal(solved[2, :, 2]))


def assembled(blocks: _Blocks) -> Array:
    return np.block([[block.matrix for block in row] for row in blocks])


def _solve_modes(change: _Blocks, noise: _Blocks) -> Array:
    """Solve C Z + Z Cᵀ + C Z Cᵀ = −N for each coordinate, as six equations in the six entries of Z.

    C is `change` and N is `noise`. The rows of the result are those of `StateMoments`.
    """
    c = [[block.array for block in row] for row in change]
    identity = np.eye(3)
    equations = np.zeros((6, 6, c[0][0].size))
    for row, (i, j) in enumerate(_PAIRS):
        for k, n in np.ndindex(3, 3):
            term = c[i][k] * c[j][n] + identity[i, k] * c[j][n] + identity[j, n] * c[i][k]
            equations[row, _PAIRS.index((min(k, n), max(k, n)))] += term
    known = -np.array([noise[i][j].array for i, j in _PAIRS])
    solved = np.linalg.solve(equations.transpose(2, 0, 1), known.T[..., None])[..., 0].T
    solved[:, solved[0] < 0] = np.nan
    return solved[[_PAIRS.index(pair) for pair in ((0, 0), (1, 2), (2, 2))]]
