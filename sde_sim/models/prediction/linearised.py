"""The stationary covariance of one optimizer step, linearised in (x, m, v) about a balance.

The states are scaled to have no units: x / lr, Q m, and w, the relative change of 1 / Q.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.laws.transition import Transition
from sde_sim.linalg import arrays as linear

from .balance import Balance, Landscape

_Blocks = list[list[Array]]
_PAIRS = list(combinations_with_replacement(range(3), 2))


@dataclass(frozen=True, eq=False)
class Fluctuations:
    covariance: Array  # of x; NaN where the step is unstable
    swing: Array  # diag(G M G), what the motion of x adds to v
    bias: Array  # what the curvature of m / √v adds to the mean gradient
    jitter: Array  # the variance of w


def fluctuations(landscape: Landscape, balance: Balance) -> Fluctuations:
    c, q, curvature = landscape.rule, balance.preconditioner, landscape.curvature
    root = np.sqrt(balance.second_moment + c.eps_inside)
    inverse_root = np.divide(1, root, out=np.zeros(root.size), where=root > 0)
    to_m, to_w, push = c.m_take * q, c.v_take * q * inverse_root / 2, q * balance.gradient

    def system(modes: slice) -> tuple[_Blocks, _Blocks]:
        """Φ − I and the noise covariance of a step, as 3 × 3 blocks."""
        a, b, g, p, noise = to_m[modes], to_w[modes], balance.gradient[modes], push[modes], balance.noise[modes]
        one = np.ones(a.size)
        # ξ² less its mean has this covariance with ξ and with itself, and its mean has this slope in x.
        skew, squares, slopes = 0 * noise, 2 * noise**2, 0 * noise
        if (examples := landscape.problem._examples) is not None:
            (third, fourth), batch = examples.cumulants(balance.mean), float(landscape.optimizer.batch_size)
            skew, squares = third / batch**2, squares + fourth / batch**3
            slopes = examples.variance_slopes(balance.mean) / batch
        m_from_x = linear.product(c.step * a, curvature[modes])
        w_from_x = linear.product(c.step * b, linear.product(2 * g, curvature[modes]) + slopes)
        x_from_x = linear.total(linear.product(p, w_from_x) - m_from_x, -c.shrink * one)
        change = [
            [x_from_x, -c.m_keep * one, c.v_keep * p],
            [m_from_x, (c.m_keep - 1) * one, 0 * one],
            [w_from_x, 0 * one, (c.v_keep - 1) * one],
        ]
        # How the gradient noise ξ, and ξ² less its mean, enter each state.
        loads = [[2 * g * b * p - a, b * p], [a, 0 * one], [2 * g * b, b]]
        sources = {(0, 0): noise, (0, 1): skew, (1, 0): skew.T, (1, 1): squares}

        def between(left: list[Array], right: list[Array]) -> Array:
            terms = [linear.product(linear.product(left[k], part), right[n]) for (k, n), part in sources.items()]
            return np.sum(terms, axis=0)

        return change, [[between(left, right) for right in loads] for left in loads]

    if landscape.dense:
        x, cross, jitter = _solve_matrix(*system(slice(None)))
    else:
        x, cross, jitter = np.concatenate([_solve_modes(*system(modes)) for modes in slices(q.size, 2**13)], axis=1)
    covariance = c.step**2 * x
    return Fluctuations(
        covariance=covariance,
        swing=linear.diagonal_of(linear.product(linear.product(curvature, covariance), curvature)),
        bias=(push * jitter * (1 + inverse_root / (2 * q)) - cross) / q,
        jitter=jitter,
    )


def _solve_matrix(change: _Blocks, noise: _Blocks) -> tuple[Array, Array, Array]:
    """By squaring the step until it has forgotten its start."""
    matrix, covariance = (np.block([[linear.as_matrix(b) for b in row] for row in part]) for part in (change, noise))
    step, size = Transition(matrix, np.zeros(len(matrix)), covariance), len(matrix) // 3
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(64):
            if not 1e-9 < (memory := np.abs(step.matrix).max()) < 1e50:
                break
            step = step._doubled()
    solved = (step.covariance if memory <= 1e-9 else np.full(matrix.shape, np.nan)).reshape(3, size, 3, size)
    return solved[0, :, 0], np.diagonal(solved[1, :, 2]), np.diagonal(solved[2, :, 2])


def _solve_modes(change: _Blocks, noise: _Blocks) -> Array:
    """C M + M Cᵀ + C M Cᵀ = −N for each coordinate, as six equations in the six entries of M."""
    equations = np.zeros((6, 6, change[0][0].size))
    for row, (i, j) in enumerate(_PAIRS):
        for k, n in np.ndindex(3, 3):
            term = change[i][k] * change[j][n] + (i == k) * change[j][n] + (j == n) * change[i][k]
            equations[row, _PAIRS.index((min(k, n), max(k, n)))] += term
    known = -np.array([noise[i][j] for i, j in _PAIRS])
    solved = np.linalg.solve(equations.transpose(2, 0, 1), known.T[..., None])[..., 0].T
    solved[:, solved[0] < 0] = np.nan
    return solved[[_PAIRS.index(pair) for pair in ((0, 0), (1, 2), (2, 2))]]
