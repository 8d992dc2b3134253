"""Moments with error bars. Paths are independent, so groups of them are too, whatever their memory in time."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.linalg.arrays import symmetrised

POOLED_ABOVE = 10_000  # modes; beyond this a verdict is pooled, and a few groups serve


@dataclass(frozen=True, eq=False)
class Moments:
    """Estimates, and one deviation for each group. The squared deviations sum to the squared standard error."""

    mean: Array
    covariance: Array  # variances, or a matrix
    mean_errors: Array
    covariance_errors: Array
    shares: Array  # of the paths, for each group

    @property
    def groups(self) -> int:
        return len(self.shares)

    def part(self, modes: slice) -> "Moments":
        """Some of the independent modes, in float64."""
        errors = (values[:, modes].astype(np.float64) for values in (self.mean_errors, self.covariance_errors))
        return Moments(self.mean[modes], self.covariance[modes], next(errors), next(errors), self.shares)


def group_count(paths: int, size: int, dense: bool) -> int:
    """More groups give steadier error bars, but each holds a copy of the moments."""
    if dense:
        return min(paths, 64 if size <= 128 else 32 if size <= 256 else 16 if size <= 1024 else 8)
    return min(paths, 64 if size <= POOLED_ABOVE else 4)


def pool_paths(means: Array, variances: Array, edges: Array) -> tuple[Array, Array]:
    """From each path's moments over time to each group's."""
    if len(means) == len(edges) - 1:
        return means, variances
    groups = [slice(begin, end) for begin, end in zip(edges[:-1] - edges[0], edges[1:] - edges[0], strict=True)]
    return (
        np.array([means[group].mean(axis=0) for group in groups]),
        np.array([variances[group].mean(axis=0) + means[group].var(axis=0) for group in groups]),
    )


def centre_sums(origin: Array, totals: Array, products: Array, samples: Array) -> tuple[Array, Array]:
    """From each group's sums about an origin to its mean and covariance. Overwrites `products`."""
    shifts = totals / samples[:, None]
    for product, shift, count in zip(products, shifts, samples, strict=True):
        product /= count
        product -= np.outer(shift, shift)
    return origin + shifts, products


def summarise(means: Array, spreads: Array, sizes: Array) -> Moments:
    """Combine the groups. Overwrites `spreads`."""
    groups, shares = len(sizes), sizes / sizes.sum()
    mean = means[0] + np.einsum("g,gi->i", shares, means - means[0])
    deviations = means - mean
    # The factor restores, without bias, what each group loses by centring on its own mean.
    between = groups / max(groups - 1, 1)
    for spread, deviation in zip(spreads, deviations, strict=True):
        spread += between * deviation * (deviation if spread.ndim == 1 else deviation[:, None])
    covariance = np.einsum("g,g...->...", shares, spreads)
    scales = np.sqrt(shares / max(groups - 1, 1))
    for spread, scale in zip(spreads, scales, strict=True):
        spread -= covariance
        spread *= scale
    covariance = np.maximum(covariance, 0) if covariance.ndim == 1 else symmetrised(covariance)
    return Moments(mean, covariance, deviations * scales[:, None], spreads, shares)
