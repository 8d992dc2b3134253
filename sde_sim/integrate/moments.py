"""Means and covariances with error bars.

The paths of a run are divided into groups. Paths are independent, so the groups are too, however long each path
remembers its past. The spread between the groups' estimates therefore gives the standard error of their average.
"""

from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import memory_limit
from sde_sim._support.notes import Notes
from sde_sim.laws.gaussian import UNKNOWN, Gaussian, Provenance
from sde_sim.linalg import COORDINATES, Axes, Operator, as_operator, symmetrised

POOLED_ABOVE = 10_000  # With more modes than this, a verdict pools their errors, and a few groups are enough.
FEWEST_GROUPS = 4  # for an error bar


@dataclass(frozen=True, eq=False)
class Moments:
    """A run's mean and covariance, and each group's deviation from them.

    The deviations are scaled so that their squares sum to the squared standard error.
    """

    mean: Array
    covariance: Array  # a matrix, or the variances of independent modes
    mean_errors: Array  # the deviations, along a first axis that counts the groups
    covariance_errors: Array
    shares: Array  # each group's share of the paths
    axes: Axes = COORDINATES  # along which all of these are taken

    @property
    def groups(self) -> int:
        return len(self.shares)

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        """The four arrays that grow with the number of modes."""
        return self.mean, self.covariance, self.mean_errors, self.covariance_errors

    @property
    def covariance_operator(self) -> Operator:
        return as_operator(self.covariance)

    @property
    def is_diagonal(self) -> bool:
        return self.covariance.ndim == 1

    @property
    def mean_noise(self) -> Operator:
        """The covariance of the mean's sampling error."""
        errors = self.mean_errors
        return as_operator(np.square(errors).sum(axis=0) if self.is_diagonal else errors.T @ errors)

    def law(self, multiplicities: Array | None = None, provenance: Provenance = UNKNOWN, notes: Notes = ()) -> Gaussian:
        """Return the Gaussian with these moments, in the original coordinates."""
        covariance = self.axes.operator(self.covariance) if self.is_diagonal else self.covariance_operator
        law = Gaussian.unchecked(self.axes.out_of(self.mean), covariance, multiplicities)
        return law.amended(provenance=replace(provenance, probes=None), notes=notes)

    def part(self, modes: slice) -> "Moments":
        """Return the moments of some independent modes, in float64. Coupled coordinates are returned whole."""
        if not self.is_diagonal:
            return self
        mean, variances, mean_errors, errors = (np.asarray(array[..., modes], np.float64) for array in self.arrays)
        return Moments(mean, variances, mean_errors, errors, self.shares)

    def variances_along(self, axes: Axes) -> tuple[Array, Array]:
        """Return the variance along each of these axes of the original coordinates, and the groups' deviations."""
        if self.is_diagonal and axes is COORDINATES and self.axes is COORDINATES:
            return self.covariance, self.covariance_errors
        columns = self.axes.into(axes.columns(self.mean.size).T).T
        if self.is_diagonal:
            return self.covariance @ np.square(columns), self.covariance_errors @ np.square(columns)
        variances = (columns * (self.covariance @ columns)).sum(axis=0)
        return variances, (columns * (self.covariance_errors @ columns)).sum(axis=1)


def group_count(paths: int, size: int, coupled: bool) -> int:
    """Choose the number of groups. More give steadier error bars, but each holds a copy of the moments."""
    if not coupled:
        return min(paths, 64 if size <= POOLED_ABOVE else 4)
    for largest_size, groups in ((128, 64), (256, 32), (1024, 16)):
        if size <= largest_size:
            return min(paths, groups)
    return min(paths, 8)


def even_edges(total: int, parts: int) -> Array:
    """Return the `parts` + 1 edges that divide range(total) as evenly as whole numbers can."""
    whole, rest = divmod(total, parts)
    return whole * np.arange(parts + 1) + rest * np.arange(parts + 1) // parts


def covariance_fits(size: int) -> bool:
    """Return whether the groups' covariance matrices fit in memory, for the whole of a run and for its first half."""
    return 32 * group_count(2**62, size, coupled=True) * size**2 < memory_limit()


def pool_paths(means: Array, variances: Array, edges: Array) -> tuple[Array, Array]:
    """Combine each path's mean and variances over time into each group's. `edges` are those of a `Block`."""
    if len(means) == len(edges) - 1:
        return means, variances
    firsts, sizes = edges[:-1] - edges[0], np.diff(edges)
    group_means = np.add.reduceat(means, firsts) / sizes[:, None]
    between_paths = np.square(means - np.repeat(group_means, sizes, axis=0))
    return group_means, np.add.reduceat(variances + between_paths, firsts) / sizes[:, None]


def centred(origin: Array, totals: Array, products: Array, samples: Array) -> tuple[Array, Array]:
    """Turn each group's sums about an origin into its mean and covariance. This overwrites `products`."""
    shifts = totals / samples[:, None]
    for product, shift, count in zip(products, shifts, samples, strict=True):
        product /= count
        product -= np.outer(shift, shift) if product.ndim == 2 else shift * shift
    return origin + shifts, products


def combine_groups(means: Array, covariances: Array, sizes: Array) -> Moments:
    """Combine the groups' means and covariances. They may be large, so both are overwritten with the deviations."""
    groups = len(sizes)
    shares = sizes / sizes.sum()
    # Averaging about the first group's mean keeps the digits of a small spread about a large mean.
    mean = means[0].copy()
    deviations = means
    deviations -= mean
    correction = np.einsum("g,gi->i", shares, deviations)
    mean += correction
    deviations -= correction
    # Bessel's factor restores, without bias, the variance that each group loses by centring on its own mean.
    bessel = groups / max(groups - 1, 1)
    for group_covariance, deviation in zip(covariances, deviations, strict=True):
        group_covariance += bessel * deviation * (deviation if group_covariance.ndim == 1 else deviation[:, None])
    covariance = np.einsum("g,g...->...", shares, covariances)
    scales = np.sqrt(shares / max(groups - 1, 1)).tolist()
    for group_covariance, deviation, scale in zip(covariances, deviations, scales, strict=True):
        group_covariance -= covariance
        group_covariance *= scale
        deviation *= scale
    covariance = covariance.clip(min=0) if covariance.ndim == 1 else symmetrised(covariance)
    return Moments(mean, covariance, deviations, covariances, shares)
