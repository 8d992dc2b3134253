"""Moments with error bars. Paths are independent, so groups of them are too, whatever their memory in time."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.workspace import HOST, Piece, Workspace, library, workspace_of
from sde_sim.laws.gaussian import UNKNOWN, Gaussian, Provenance
from sde_sim.linalg import COORDINATES, Axes, Operator, as_operator, symmetrised

POOLED_ABOVE = 10_000  # modes; beyond this a verdict is pooled, and a few groups serve
FEWEST_GROUPS = 4  # for an error bar


@dataclass(frozen=True, eq=False)
class Moments:
    """Estimates, and one deviation for each group. The squared deviations sum to the squared standard error."""

    mean: Array
    covariance: Array  # variances, or a matrix
    mean_errors: Array
    covariance_errors: Array
    shares: Array  # of the paths, for each group
    axes: Axes = COORDINATES  # along which all these are taken

    @property
    def groups(self) -> int:
        return len(self.shares)

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        """All that grows with the modes."""
        return self.mean, self.covariance, self.mean_errors, self.covariance_errors

    @property
    def spread(self) -> Operator:
        return as_operator(self.covariance)

    @property
    def mean_noise(self) -> Operator:
        """The covariance of the mean's error."""
        errors = self.mean_errors
        return as_operator(np.square(errors).sum(axis=0) if self.spread.is_diagonal else errors.T @ errors)

    def law(self, multiplicities: Array | None = None, provenance: Provenance = UNKNOWN) -> Gaussian:
        """In the original coordinates."""
        covariance = self.axes.operator(self.covariance) if self.spread.is_diagonal else self.spread
        return Gaussian._of(self.axes.out_of(self.mean), covariance, multiplicities, replace(provenance, probes=None))

    def part(self, modes: slice, workspace: Workspace = HOST) -> "Moments":
        """Some of the independent modes, in float64. Coupled ones are never divided."""
        if not self.spread.is_diagonal:
            return self
        mean, covariance, mean_errors, errors = (workspace.put(values[..., modes]) for values in self.arrays)
        return Moments(mean, covariance, mean_errors, errors, self.shares)

    def variances_along(self, axes: Axes) -> tuple[Array, Array]:
        """The variance along each of these axes of the original coordinates, and each group's deviation in it."""
        if self.spread.is_diagonal and axes is COORDINATES and self.axes is COORDINATES:
            return self.covariance, self.covariance_errors
        columns = self.axes.into(axes.columns(self.mean.size).T).T
        if self.spread.is_diagonal:
            return self.covariance @ np.square(columns), self.covariance_errors @ np.square(columns)
        variances = (columns * (self.covariance @ columns)).sum(axis=0)
        return variances, (columns * (self.covariance_errors @ columns)).sum(axis=1)


def group_count(paths: int, size: int, dense: bool) -> int:
    """More groups give steadier error bars, but each holds a copy of the moments."""
    if dense:
        return min(paths, 64 if size <= 128 else 32 if size <= 256 else 16 if size <= 1024 else 8)
    return min(paths, 64 if size <= POOLED_ABOVE else 4)


def pool_paths(means: Piece, variances: Piece, edges: Array) -> tuple[Piece, Piece]:
    """From each path's moments over time to each group's."""
    if len(means) == len(edges) - 1:
        return means, variances
    centres = []
    spreads = []
    for begin, end in pairwise((edges - edges[0]).tolist()):
        centre = means[begin:end].mean(0)
        centres.append(centre)
        spreads.append(variances[begin:end].mean(0) + ((means[begin:end] - centre) ** 2).mean(0))
    xp = library(means)
    return xp.stack(centres), xp.stack(spreads)


def centre_sums(origin: Array, totals: Array, products: Array, samples: Array) -> tuple[Array, Array]:
    """From each group's sums about an origin to its mean and covariance. Overwrites `products`."""
    shifts = totals / samples[:, None]
    for product, shift, count in zip(products, shifts, samples, strict=True):
        product /= count
        product -= np.outer(shift, shift)
    return origin + shifts, products


def summarise(means: Piece, spreads: Piece, sizes: Array) -> Moments:
    """Combine the groups, in their own workspace. Overwrites `means` and `spreads`."""
    xp = library(means)
    groups = len(sizes)
    shares = sizes / sizes.sum()
    weights = workspace_of(means).put(shares)
    mean = 1 * means[0]
    deviations = means
    deviations -= mean
    correction = xp.einsum("g,gi->i", weights, deviations)
    mean += correction
    deviations -= correction
    # The factor restores, without bias, what each group loses by centring on its own mean.
    between = groups / max(groups - 1, 1)
    for spread, deviation in zip(spreads, deviations, strict=True):
        spread += between * deviation * (deviation if spread.ndim == 1 else deviation[:, None])
    covariance = xp.einsum("g,g...->...", weights, spreads)
    scales = np.sqrt(shares / max(groups - 1, 1)).tolist()
    for spread, deviation, scale in zip(spreads, deviations, scales, strict=True):
        spread -= covariance
        spread *= scale
        deviation *= scale
    covariance = covariance.clip(min=0) if covariance.ndim == 1 else symmetrised(covariance)
    return Moments(mean, covariance, deviations, spreads, shares)
