"""The test of a run against a law in every direction."""

import math

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.analysis.intervals import (
    FEWEST_GROUPS,
    UNBOUNDED,
    corrected_length,
    covariance_limits,
    length_limits,
    variance_limits,
)
from sde_sim.analysis.systematic import Transient, settled_laws, whitener
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import arrays as linear
from sde_sim.linalg.decomposition import eigvalsh
from sde_sim.simulation import Run

from .evidence import INCONCLUSIVE, STRAY_VARIANCE, Directions, Evidence, targets_chain, verdict


class _Frame:
    """Coordinates in which the reference is N(0, I), reached from the simulated ones."""

    def __init__(self, run: Run, reference: Gaussian) -> None:
        basis, values = run._plan.basis, reference.eigenvalues
        self.variances, self._moving = values[values > 0], values > 0
        self.mean = reference.mean if basis is None else reference.mean @ basis
        self.diagonal = run._moments.covariance.ndim == 1 and basis is None and reference.is_diagonal
        if not self.diagonal:
            self._whiten, self._pinned = (axes if basis is None else basis.T @ axes for axes in whitener(reference))

    def points(self, points: Array) -> Array:
        return points[..., self._moving] / np.sqrt(self.variances) if self.diagonal else points @ self._whiten

    def variance_of(self, covariance: Array) -> Array:
        if self.diagonal:
            return covariance[self._moving] / self.variances
        return self._whiten.T @ linear.product(covariance, self._whiten)

    def pinned_variance(self, covariance: Array) -> float:
        if self.diagonal:
            return float(covariance[~self._moving].max(initial=0))
        return float((self._pinned * linear.product(covariance, self._pinned)).sum(axis=0).max(initial=0))


def _spectrum(operator: Array) -> Array:
    return operator if operator.ndim == 1 else eigvalsh(operator)


def examine(run: Run, reference: Gaussian, tolerance: float, leftover: Transient) -> Evidence:
    frame, moments = _Frame(run, reference), run._moments
    dense = moments.covariance.ndim == 2
    estimate = frame.variance_of(moments.covariance)
    ratios, shift = _spectrum(estimate), frame.points(moments.mean - frame.mean)
    errors = moments.mean_errors
    mean_noise = _spectrum(frame.variance_of(errors.T @ errors if dense else np.square(errors).sum(axis=0)))
    continuous, chain = (frame.variance_of(law._operator) for law in settled_laws(run._plan))
    step_bias = float(np.abs(_spectrum(chain - continuous)).max())
    bias = (chain - continuous) * (not targets_chain(np.abs(_spectrum(chain) - 1).max(), step_bias))

    if moments.groups < FEWEST_GROUPS:
        lower, upper = 0 * estimate, linear.total(0 * estimate, np.full(len(estimate), UNBOUNDED))
        nearest, farthest = 0.0, math.inf
    else:
        if dense:
            lower, upper = covariance_limits(estimate, frame.variance_of(moments.covariance_errors))
        else:
            lower, upper = map(frame.variance_of, variance_limits(moments.covariance, moments.covariance_errors))
        nearest, farthest = length_limits(shift, mean_noise, moments.groups)
    sampling_error = float(max(_spectrum(upper - estimate).max(), _spectrum(estimate - lower).max()))

    def judge(lows: Array, highs: Array) -> str:
        inside = lows.min() > 1 - tolerance and highs.max() < 1 + tolerance
        return verdict(inside, lows.max() > 1 + tolerance or highs.min() < 1 - tolerance)

    widened_lower, highs = lower - leftover.excess * chain, _spectrum(upper + leftover.deficit * chain)
    lows = _spectrum(widened_lower - bias)
    travel = leftover.shift * math.sqrt(max(_spectrum(chain).max(), 0.0))
    nearest, farthest = max(nearest - travel, 0.0), farthest + travel
    covariance_verdict, mean_verdict = judge(lows, highs), verdict(farthest < tolerance, nearest > tolerance)

    largest_error, distance = float(np.abs(ratios - 1).max()), corrected_length(shift, mean_noise)
    margin = tolerance / 2 if largest_error < sampling_error else max(abs(tolerance - largest_error), tolerance / 10)
    shortfall = max(
        sampling_error / margin if covariance_verdict == INCONCLUSIVE else 0.0,
        (farthest - nearest) / tolerance if mean_verdict == INCONCLUSIVE else 0.0,
    )
    sampling_decides = judge(_spectrum(widened_lower), highs) != INCONCLUSIVE
    return Evidence(
        covariance_verdict=covariance_verdict,
        mean_verdict=mean_verdict,
        max_relative_error=largest_error,
        rms_relative_error=float(np.sqrt(np.mean((ratios - 1) ** 2))),
        ratio_interval=(max(float(lows.min()), 0.0), _finite_or_inf(highs.max())),
        sampling_error=_finite_or_inf(sampling_error),
        step_bias=step_bias,
        mean_error=distance,
        mean_interval=(nearest, farthest),
        pinned=reference.mean.size - frame.variances.size,
        strays=frame.pinned_variance(moments.covariance) > STRAY_VARIANCE * frame.variances.max(),
        step_limited=covariance_verdict == INCONCLUSIVE and (sampling_decides or _spectrum(bias).max() > tolerance / 2),
        shortfall=shortfall,
        directions=Directions(
            *(frame.variances * part for part in (1.0, *map(linear.diagonal_of, (estimate, lower, upper))))
        ),
    )


def _finite_or_inf(value: float) -> float:
    return float(value) if value < math.sqrt(UNBOUNDED) else math.inf
