"""The pooled test's pass over the modes. It runs in the run's workspace, and only sums come back."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sde_sim._support.workspace import Piece
from sde_sim.analysis.totals import Arguments, Index, Terms, totals
from sde_sim.laws.gaussian import Gaussian
from sde_sim.simulation import Run
from sde_sim.simulation.moments import FEWEST_GROUPS

from .pool import Pool, pool_terms


@dataclass(frozen=True, kw_only=True)
class Survey:
    means: Pool  # errors of the mean, in standard deviations
    raw: Pool  # relative errors of the variances
    unbiased: Pool  # the same, less the step size's bias
    largest_error: float  # of a variance about the run's own mean
    step_bias: float
    chain_gap: float  # between the reference's variances and the chain's
    stray: float  # the largest variance where the reference has none

    @classmethod
    def of(cls, run: Run, reference: Gaussian, *, about_own_mean: bool) -> Self:
        def arguments(modes: slice) -> Arguments:
            centre = workspace.put(reference.mean[modes])
            variances = workspace.put(reference.variances[modes])
            settled = run._settled_variances(modes, workspace)
            return *_four_groups(run, modes), centre, variances, *settled, float(about_own_mean)

        workspace = run._workspace
        sums, maxima = totals(_terms, arguments, reference.mean.size, workspace)
        count = round(sums[0])
        largest_error, step_bias, chain_gap, stray = maxima[:4].tolist()
        parts = zip(np.split(sums[1:], 3), np.split(maxima[4:], 3), strict=True)
        means, raw, unbiased = (Pool.of(count, *part) for part in parts)
        return cls(
            means=means,
            raw=raw,
            unbiased=unbiased,
            largest_error=largest_error,
            step_bias=step_bias,
            chain_gap=chain_gap,
            stray=stray,
        )


def _four_groups(run: Run, modes: slice) -> tuple[Piece, Piece, Piece, Piece, Piece, Piece]:
    """The mean and the variance, the groups' errors in each, their scales, and what no group shows of the mean's noise.

    Fewer groups give no verdict, but their errors are still reported. They stand as four that are all the average.
    """
    workspace = run._workspace
    part = run._moments.part(modes, workspace)
    nothing = workspace.put(np.broadcast_to(0.0, (FEWEST_GROUPS, len(part.mean))))
    if part.groups < FEWEST_GROUPS:
        return part.mean, part.covariance, nothing, nothing, nothing[:, 0], (part.mean_errors**2).sum(0)
    scales = workspace.put(np.sqrt((part.groups - 1) / part.shares))
    return (*part.arrays, scales, nothing[0])


def _terms(
    i: Index,
    mean: Piece,
    variance: Piece,
    mean_errors: Piece,
    variance_errors: Piece,
    scales: Piece,
    hidden_noise: Piece,
    centre: Piece,
    reference: Piece,
    continuous: Piece,
    chain: Piece,
    about_own_mean: float,
) -> tuple[Terms, Terms]:
    """Pinned modes give zeros, but for how far they stray."""
    pinned = reference[i] <= 0
    moving = reference[i] / (reference[i] + pinned)  # 1 or 0, in float64 for torch too
    precision = moving / (reference[i] + pinned)
    whitening = precision**0.5
    shift = (mean[i] - centre[i]) * whitening
    error = variance[i] * precision - moving
    hidden = hidden_noise[i] * precision

    def of_group(group: int) -> tuple[Piece, Piece, Piece]:
        """Its error in the mean, in the variance about the run's mean, and in the variance that is judged."""
        deviation = scales[group] * mean_errors[group, i] * whitening
        own = error + scales[group] * variance_errors[group, i] * precision
        offset = shift + deviation
        return offset, own, own if about_own_mean else own - hidden - 4 / 3 * deviation * deviation + offset * offset

    a, b, c, d = of_group(0), of_group(1), of_group(2), of_group(3)
    bias = (chain[i] - continuous[i]) * precision
    means = pool_terms(a[0], b[0], c[0], d[0])
    raw = pool_terms(a[2], b[2], c[2], d[2])
    unbiased = pool_terms(a[2] - bias, b[2] - bias, c[2] - bias, d[2] - bias)
    sizes = abs(a[1] + b[1] + c[1] + d[1]) / 4, bias, abs(chain[i] * precision - moving), variance[i] * pinned
    counted = (moving,)
    return counted + means[0] + raw[0] + unbiased[0], sizes + means[1] + raw[1] + unbiased[1]
