"""The KL divergence and the Wasserstein-2 distance between two Gaussians, from their means and covariances."""

import math
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.linalg import COORDINATES, Operator

_SAME_SUPPORT = 1e-9  # A smaller share of a law's size, outside the other's support, is taken for rounding.


class Divergence(NamedTuple):
    """The two terms of a KL divergence, in nats."""

    from_mean: float
    from_covariance: float


def kl_divergence(shift: Array, first: Operator, second: Operator, counts: Array) -> Divergence:
    """Return KL(N(shift, first) ‖ N(0, second)), where entry i stands for counts[i] coordinates.

    It is finite only if the two laws have the same support, and is then taken within it.
    """
    variances, axes = second.eigen()
    support = variances > 0
    components = axes.into(shift)
    spreads = axes.variances(first)
    rounding = 0.0 if axes is COORDINATES else _SAME_SUPPORT
    size = math.sqrt(shift @ shift + variances.max())
    from_mean = float((components[support] ** 2 / variances[support]) @ counts[support]) / 2
    if (np.abs(components[~support]) > rounding * size).any():
        from_mean = math.inf
    if (spreads[~support] > rounding * spreads.max()).any():
        return Divergence(from_mean, math.inf)
    if not support.any():
        return Divergence(from_mean, 0.0)
    if first.is_diagonal and second.is_diagonal:
        ratios = spreads[support] / variances[support]
    else:
        frame = axes.columns(shift.size)[:, support] / np.sqrt(variances[support])
        # The singular values of a root keep the digits of small ratios, which the eigenvalues would lose.
        own_variances, own_axes = first.eigen()
        root = own_axes.into(frame.T) * np.sqrt(own_variances)
        ratios = np.linalg.svd(root, compute_uv=False) ** 2
        if np.count_nonzero(own_variances) < ratios.size:
            return Divergence(from_mean, math.inf)
    if ratios.min() == 0:
        return Divergence(from_mean, math.inf)
    return Divergence(from_mean, float((ratios - 1 - np.log(ratios)) @ counts[support]) / 2)


def wasserstein_distance(shift: Array, first: Operator, second: Operator, counts: Array) -> float:
    """Return W₂, whose square is ‖shift‖² + tr(A + B − 2 (A^½ B A^½)^½) (Olkin and Pukelsheim, 1982)."""
    if first.is_diagonal and second.is_diagonal:
        return math.sqrt((shift**2 + (np.sqrt(first.array) - np.sqrt(second.array)) ** 2) @ counts)
    # The trace is the least ‖A^½ − B^½ U‖² over rotations U. As a norm it does not cancel for two close laws.
    root, other_root = first.root().matrix, second.root().matrix
    left, _, right = np.linalg.svd(other_root @ root)
    return math.sqrt(shift @ shift + np.square(root - other_root @ left @ right).sum())
