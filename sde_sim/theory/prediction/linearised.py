"""The stationary covariance of one optimizer step, linearised in (x, m, v) about a balance.

The states are scaled to have no units: x / lr, Q m, and w, the relative change of 1 / Q.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement
from operator import add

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
    covariance: Operator  # of x; NaN where the step is unstable
    swing: Array  # diag(G M G), what the motion of x adds to v
    bias: Array  # what the curvature of m / √v adds to the mean gradient
    jitter: Array  # the variance of w
    # Shuffling ties a batch to the state that it meets.
    overlap: Array | float = 0.0  # what the covariance of its noise with its own Hessian times x adds to v
    tilt: Array | float = 0.0  # what the covariance of its curvature with x adds to the mean gradient


class LinearStep:
    """Φ − I and the noise covariance of a step, as 3 × 3 blocks."""

    def __init__(self, landscape: RegularisedQuadratic, balance: FixedPoint) -> None:
        self._landscape = landscape
        self._balance = balance
        self.shape = landscape.problem.noise_shape(balance.mean)
        root = np.sqrt(balance.second_moment + landscape.coefficients.eps_inside)
        self.inverse_root = np.divide(1, root, out=np.zeros(root.size), where=root > 0)

    def loads(self, modes: slice) -> list[list[Array]]:
        """For each state, how the gradient noise ξ enters it, and how ξ² less its mean does."""
        form = self._landscape.coefficients
        scale = self._landscape.scale[modes]
        q = self._balance.preconditioner[modes]
        gradient = self._balance.gradient[modes]
        to_w = form.square_weight * q * self.inverse_root[modes] / 2
        w_to_x = scale * q * gradient
        return [
            [2 * gradient * to_w * w_to_x - form.step_from_grad * scale * q, to_w * w_to_x],
            [form.grad_weight * q, np.zeros(q.size)],
            [2 * gradient * to_w, to_w],
        ]

    def load_matrices(self) -> list[Array]:
        """From ξ to all the states, and from ξ²."""
        return [np.vstack([*map(np.diag, loads)]) for loads in zip(*self.loads(slice(None)), strict=True)]

    def blocks(self, modes: slice) -> tuple[_Blocks, _Blocks]:
        form = self._landscape.coefficients
        lr = self._landscape.optimizer.lr
        factors = self._landscape.factors
        scale = self._landscape.scale[modes]
        curvature = self._landscape.curvature.part(modes)
        q = self._balance.preconditioner[modes]
        gradient = self._balance.gradient[modes]
        one = np.ones(q.size)
        loads = self.loads(modes)
        to_w = loads[2][1]
        w_to_x = scale * q * gradient

        slopes = factors.second * self.shape.slopes.part(modes)
        w_from_x = Diagonal(lr * to_w) @ (Diagonal(2 * gradient) @ curvature + slopes)
        pull = Diagonal(lr * form.step_from_grad * scale * q) @ curvature + Diagonal(
            lr * scale * self._landscape.decay[modes]
        )
        change: _Blocks = [
            [
                Diagonal(w_to_x) @ w_from_x - pull,
                Diagonal(-form.step_from_momentum * scale),
                Diagonal(form.beta2 * w_to_x),
            ],
            [Diagonal(lr * form.grad_weight * q) @ curvature, Diagonal((form.beta1 - 1) * one), Diagonal(0 * one)],
            [w_from_x, Diagonal(0 * one), Diagonal((form.beta2 - 1) * one)],
        ]

        # The gradient noise ξ, and ξ² less its mean: their covariances.
        noise = self._balance.noise.part(modes)
        skew = factors.third * self.shape.third.part(modes)
        squares = as_operator(2 * factors.unevenness * noise.array**2) + factors.fourth * self.shape.fourth.part(modes)
        sources = {(0, 0): noise, (0, 1): skew, (1, 0): skew.T, (1, 1): squares}

        def between(left: list[Array], right: list[Array]) -> Operator:
            return reduce(add, (Diagonal(left[k]) @ part @ Diagonal(right[n]) for (k, n), part in sources.items()))

        return change, [[between(left, right) for right in loads] for left in loads]

    def fluctuations_of(self, x: Array, cross: Array, jitter: Array) -> Fluctuations:
        """From the covariance of x, that of each m with its w, and the variances of w."""
        q = self._balance.preconditioner
        curvature = self._landscape.curvature
        covariance = as_operator(self._landscape.optimizer.lr**2 * x)
        return Fluctuations(
            covariance=covariance,
            swing=(curvature @ covariance).diagonal_of_product(curvature),
            bias=self._balance.gradient * jitter * (1 + self.inverse_root / (2 * q)) - cross / q,
            jitter=jitter,
        )


def fluctuations(landscape: RegularisedQuadratic, balance: FixedPoint) -> Fluctuations:
    step = LinearStep(landscape, balance)
    if landscape.curvature.is_diagonal:
        pieces = [_solve_modes(*step.blocks(modes)) for modes in slices(landscape.problem.dim, 2**13)]
        return step.fluctuations_of(*np.concatenate(pieces, axis=1))
    return step.fluctuations_of(*parts_of(lyapunov_by_doubling(*map(assembled, step.blocks(slice(None))))))


def parts_of(settled: Array) -> tuple[Array, Array, Array]:
    """What `fluctuations_of` takes, from the covariance of all the states."""
    size = len(settled) // 3
    solved = settled.reshape(3, size, 3, size)
    return solved[0, :, 0], np.diagonal(solved[1, :, 2]), np.diagonal(solved[2, :, 2])


def assembled(blocks: _Blocks) -> Array:
    return np.block([[block.matrix for block in row] for row in blocks])


def _solve_modes(change: _Blocks, noise: _Blocks) -> Array:
    """C M + M Cᵀ + C M Cᵀ = −N for each coordinate, as six equations in the six entries of M."""
    c = [[block.array for block in row] for row in change]
    equations = np.zeros((6, 6, c[0][0].size))
    for row, (i, j) in enumerate(_PAIRS):
        for k, n in np.ndindex(3, 3):
            term = c[i][k] * c[j][n] + (i == k) * c[j][n] + (j == n) * c[i][k]
            equations[row, _PAIRS.index((min(k, n), max(k, n)))] += term
    known = -np.array([noise[i][j].array for i, j in _PAIRS])
    solved = np.linalg.solve(equations.transpose(2, 0, 1), known.T[..., None])[..., 0].T
    solved[:, solved[0] < 0] = np.nan
    return solved[[_PAIRS.index(pair) for pair in ((0, 0), (1, 2), (2, 2))]]
