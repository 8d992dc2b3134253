"""Confidence statements that hold in every direction at once. Variances and the mean get half the 1% each."""

import math

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim.linalg import symmetrised
from sde_sim.linalg.decomposition import eigh, eigvalsh

ALPHA = 0.005
UNBOUNDED = 1e12  # stands for an infinite limit inside matrix algebra


def t_quantile(groups: int, tail: float) -> float:
    return float(-scipy.special.stdtrit(groups - 1, tail))


def ratio_limits(relative_errors: Array) -> tuple[Array, Array]:
    """From an error relative to the estimate to limits on truth / estimate. Sample variances are skewed."""
    return np.exp(-relative_errors), 1 / np.maximum(1 - relative_errors, 1 / UNBOUNDED)


def variance_limits(variances: Array, errors: Array) -> tuple[Array, Array]:
    """Bonferroni t intervals for independent modes."""
    reach = t_quantile(len(errors), ALPHA / (2 * variances.size)) * np.linalg.norm(errors, axis=0)
    lower, upper = ratio_limits(np.divide(reach, variances, out=np.zeros(variances.size), where=variances > 0))
    return lower * variances, upper * variances


def covariance_limits(covariance: Array, errors: Array) -> tuple[Array, Array]:
    """L and U with uᵀ L u ≤ uᵀ M u ≤ uᵀ U u for all u together.

    The error E is shaped by R = (mean of E²)^½, so that slow directions get wider intervals. The norm
    of R^−½ E R^−½ is a supremum of Gaussians: it exceeds its median, found by flipping the groups'
    signs, by more than z deviations of one direction no more often than a normal exceeds z (Borell).
    """
    values, basis = eigh(covariance)
    values = np.maximum(values, max(values[-1], 1.0) / UNBOUNDED)
    whitened = _congruent(errors, basis / np.sqrt(values))
    stacked = whitened.reshape(-1, len(values))
    shape, axes = eigh(stacked.T @ stacked)
    shape = np.sqrt(np.maximum(shape, max(shape[-1], 1 / UNBOUNDED) / UNBOUNDED))
    scaled = _congruent(whitened, axes / np.sqrt(shape))
    # The signs are part of the method, not of the experiment, so a verdict depends on the run alone.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (63 if len(values) <= 128 else 7, len(errors)))
    median = np.median([np.abs(eigvalsh(np.tensordot(flip, scaled, 1))).max() for flip in signs])
    deviation = np.linalg.norm(np.diagonal(scaled, axis1=1, axis2=2), axis=0).max()
    reach = (median + t_quantile(len(errors), ALPHA) * deviation) * shape
    # With so few samples that some direction is unknown, one never visited would look certain.
    if reach.max() >= 1:
        return 0 * covariance, UNBOUNDED * np.eye(len(values))
    frame = (basis * np.sqrt(values)) @ axes
    lower, upper = (symmetrised((frame * limit) @ frame.T) for limit in ratio_limits(reach))
    return lower, upper


def _congruent(matrices: Array, frame: Array) -> Array:
    return frame.T @ matrices @ frame


def corrected_length(shift: Array, noise: Array) -> float:
    """The length of a vector, which is its largest component in any direction, without what noise adds to it."""
    return math.sqrt(max(float(shift @ shift - noise.sum()), 0.0))


def length_limits(shift: Array, noise: Array, groups: int) -> tuple[float, float]:
    """Limits on the length of a vector whose error covariance has the eigenvalues `noise`.

    The squared length, less its noise, is a shifted non-central chi-square; Birgé's bounds on that are inverted.
    """
    squared = float(shift @ shift - noise.sum())
    spectrum = noise * (t_quantile(groups, ALPHA / 2) / scipy.special.ndtri(ALPHA / 2)) ** 2
    level = math.log(2 / ALPHA)
    largest = float(spectrum.max())
    total = float(spectrum @ spectrum)
    step = 4 * level * largest

    def solve(centre: float, side: int) -> float:
        """The length whose square lies 2 √(level (total + 2 largest length²)) to one side of the centre."""
        half_width = math.sqrt(step**2 + 2 * step * centre + 4 * level * total)
        return math.sqrt(max(centre + step + side * half_width, 0.0))

    reduced = squared - step / 2
    return solve(reduced, -1) if reduced > 0 else 0.0, solve(max(squared, 0.0), 1)
