"""Coordinates in which a reference law is N(0, I). Its pinned directions are left out.

The test of a run against a law in every direction.
"""

import math

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.moments import FEWEST_GROUPS, Moments
from sde_sim.integrate.run import RunRecord
from sde_sim.integrate.systematic_errors import Transient
from sde_sim.laws.gaussian import GaussianLaw
from sde_sim.linalg import COORDINATES, Axes, Diagonal, Operator, as_operator

from .evidence import INCONCLUSIVE, STRAY_VARIANCE, Directions, Evidence, targets_chain, verdict
from .intervals import UNBOUNDED, corrected_length, covariance_limits, length_limits, variance_limits


class ModalFrame:
    """Where the reference and what is set against it share their independent modes."""

    def __init__(self, reference: GaussianLaw) -> None:
        self._moving = reference.eigenvalues > 0
        self._variances = reference.eigenvalues[self._moving]

    def points(self, points: Array) -> Array:
        return points[..., self._moving] / np.sqrt(self._variances)

    def whitened(self, covariance: Operator) -> Operator:
        return Diagonal(covariance.array[self._moving] / self._variances)

    def pinned_variance(self, covariance: Operator) -> float:
        return float(covariance.array[~self._moving].max(initial=0))


class MatrixFrame:
    """For any reference, reached from components along `axes`."""

    def __init__(self, reference: GaussianLaw, axes: Axes) -> None:
        self.whiten, self._pinned = (axes.into(columns.T).T for columns in reference.whitening())

    def points(self, points: Array) -> Array:
        return points @ self.whiten

    def whitened(self, covariance: Operator) -> Operator:
        return covariance.seen_from(self.whiten)

    def pinned_variance(self, covariance: Operator) -> float:
        return float(covariance.seen_from(self._pinned).diagonal().max(initial=0))


Frame = ModalFrame | MatrixFrame


def frame_of(reference: GaussianLaw, other: GaussianLaw, axes: Axes = COORDINATES) -> Frame:
    return ModalFrame(reference) if reference.is_diagonal and other.is_diagonal else MatrixFrame(reference, axes)


def _sampling_limits(moments: Moments, frame: Frame, estimate: Operator) -> list[Operator]:
    """Between which the whitened covariance lies, in every direction."""
    if moments.groups < FEWEST_GROUPS:
        return [0 * estimate, 0 * estimate + Diagonal(np.full(len(estimate.array), UNBOUNDED))]
    if isinstance(frame, MatrixFrame) and not moments.is_diagonal:
        errors = frame.whiten.T @ (moments.covariance_errors @ frame.whiten)
        return [as_operator(limit) for limit in covariance_limits(estimate.matrix, errors)]
    return [frame.whitened(Diagonal(limit)) for limit in variance_limits(moments.covariance, moments.covariance_errors)]


def examine(run: RunRecord, reference: GaussianLaw, tolerance: float, initial_transient: Transient) -> Evidence:
    moments = run.moments
    frame = frame_of(reference, run.estimate, moments.axes)
    variances = reference.eigenvalues[reference.eigenvalues > 0]
    estimate = frame.whitened(moments.covariance_operator)
    ratios = estimate.eigenvalues()
    shift = frame.points(moments.mean - moments.axes.into(reference.mean))
    mean_noise = frame.whitened(moments.mean_noise).eigenvalues()
    continuous, chain = (frame.whitened(law.covariance) for law in run.stationary_laws())
    step_bias = float(np.abs((chain - continuous).eigenvalues()).max())
    bias = float(not targets_chain(np.abs(chain.eigenvalues() - 1).max(), step_bias)) * (chain - continuous)

    lower, upper = _sampling_limits(moments, frame, estimate)
    enough = moments.groups >= FEWEST_GROUPS
    nearest, farthest = length_limits(shift, mean_noise, moments.groups) if enough else (0.0, math.inf)
    sampling_error = float(max((upper - estimate).eigenvalues().max(), (estimate - lower).eigenvalues().max()))

    def judge(lows: Array, highs: Array) -> str:
        inside = lows.min() > 1 - tolerance and highs.max() < 1 + tolerance
        return verdict(inside, lows.max() > 1 + tolerance or highs.min() < 1 - tolerance)

    widened_lower = lower - initial_transient.excess * chain
    highs = (upper + initial_transient.deficit * chain).eigenvalues()
    lows = (widened_lower - bias).eigenvalues()
    travel = initial_transient.shift * math.sqrt(max(chain.eigenvalues().max(), 0.0))
    nearest = max(nearest - travel, 0.0)
    farthest += travel
    covariance_verdict = judge(lows, highs)
    mean_verdict = verdict(farthest < tolerance, nearest > tolerance)

    largest_error = float(np.abs(ratios - 1).max())
    margin = tolerance / 2 if largest_error < sampling_error else max(abs(tolerance - largest_error), tolerance / 10)
    shortfall = max(
        sampling_error / margin if covariance_verdict == INCONCLUSIVE else 0.0,
        (farthest - nearest) / tolerance if mean_verdict == INCONCLUSIVE else 0.0,
    )
    sampling_decides = judge(widened_lower.eigenvalues(), highs) != INCONCLUSIVE
    return Evidence(
        covariance_verdict=covariance_verdict,
        mean_verdict=mean_verdict,
        max_relative_error=largest_error,
        rms_relative_error=float(np.sqrt(np.mean((ratios - 1) ** 2))),
        ratio_interval=(max(float(lows.min()), 0.0), _finite_or_inf(highs.max())),
        sampling_error=_finite_or_inf(sampling_error),
        step_bias=step_bias,
        mean_error=corrected_length(shift, mean_noise),
        mean_interval=(nearest, farthest),
        pinned=reference.mean.size - variances.size,
        strays=frame.pinned_variance(moments.covariance_operator) > STRAY_VARIANCE * variances.max(),
        step_limited=covariance_verdict == INCONCLUSIVE
        and (sampling_decides or bias.eigenvalues().max() > tolerance / 2),
        shortfall=shortfall,
        directions=Directions(variances, *(variances * part.diagonal() for part in (estimate, lower, upper))),
    )


def _finite_or_inf(value: float) -> float:
    return float(value) if value < math.sqrt(UNBOUNDED) else math.inf
