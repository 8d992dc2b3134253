"""The test of a run against a law in every direction.

It works in whitened coordinates, in which the law is N(0, I). There the eigenvalues of the run's covariance span the
ratios of its variance to the law's over all directions, and the length of its mean is the largest error in any
direction, in standard deviations. Degenerate directions, in which the law has no variance, are left out.

The *chain* is the process as the run steps it. Euler's steps only inflate a linear SDE's covariance, by the *bias*.
"""

import math

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.moments import FEWEST_GROUPS, Moments
from sde_sim.integrate.run import Run
from sde_sim.integrate.systematic_errors import Transient
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import COORDINATES, Axes, Diagonal, Operator, as_operator

from .evidence import INCONCLUSIVE, NEGLIGIBLE_VARIANCE, AxisVariances, Evidence, is_chain_law, verdict
from .intervals import UNBOUNDED, covariance_limits, debiased_length, length_limits, variance_limits


class DiagonalWhitener:
    """Whitens by rescaling each coordinate. The law and all that is whitened must be diagonal."""

    def __init__(self, law: Gaussian) -> None:
        self._support = law.eigenvalues > 0
        self._variances = law.eigenvalues[self._support]

    def vector(self, vector: Array) -> Array:
        return vector[..., self._support] / np.sqrt(self._variances)

    def covariance(self, covariance: Operator) -> Operator:
        return Diagonal(covariance.array[self._support] / self._variances)

    def variance_outside_support(self, covariance: Operator) -> float:
        return float(covariance.array[~self._support].max(initial=0))


class MatrixWhitener:
    """Whitens for any law. Vectors and covariances are given by their components along `axes`."""

    def __init__(self, law: Gaussian, axes: Axes) -> None:
        whitening = law.whitening()
        self.matrix = axes.into(whitening.matrix.T).T
        self._degenerate = axes.into(whitening.degenerate.T).T

    def vector(self, vector: Array) -> Array:
        return vector @ self.matrix

    def covariance(self, covariance: Operator) -> Operator:
        return covariance.in_basis(self.matrix)

    def variance_outside_support(self, covariance: Operator) -> float:
        return float(covariance.in_basis(self._degenerate).diagonal().max(initial=0))


Whitener = DiagonalWhitener | MatrixWhitener


def choose_whitener(law: Gaussian, other: Gaussian, axes: Axes = COORDINATES) -> Whitener:
    """Return the cheapest map that makes `law` standard normal and can be applied to `other`."""
    if law.is_diagonal and other.is_diagonal:
        return DiagonalWhitener(law)
    return MatrixWhitener(law, axes)


def examine_every_direction(run: Run, law: Gaussian, tolerance: float, transient: Transient) -> Evidence:
    """Put 99% intervals about the run's covariance and mean, and hold them against the tolerance."""
    moments = run.moments
    whiten = choose_whitener(law, run.estimate, moments.axes)
    continuous, chain = (whiten.covariance(stationary.covariance_operator) for stationary in run.stationary_laws())

    # The covariance's interval is the sampling error, widened by the initial transient and then by the step's bias.
    # With the sampling limits L and U, the chain's covariance C and the bias B ≥ 0, the SDE's covariance M has
    #     L − excess · C − B  ≤  M  ≤  U + deficit · C.
    estimate = whiten.covariance(moments.covariance_operator)
    ratios = estimate.eigenvalues()
    lower, upper = _sampling_limits(moments, whiten, estimate)
    sampling_error = float(max((upper - estimate).eigenvalues().max(), (estimate - lower).eigenvalues().max()))
    bias = chain - continuous
    step_bias = float(np.abs(bias.eigenvalues()).max())
    if is_chain_law(np.abs(chain.eigenvalues() - 1).max(), step_bias):  # The caller's law allows for the step.
        bias = 0.0 * bias
    lower_before_bias = lower - transient.excess * chain
    lower_ratios = (lower_before_bias - bias).eigenvalues()
    upper_ratios = (upper + transient.deficit * chain).eigenvalues()
    covariance_verdict = _judge_ratios(lower_ratios, upper_ratios, tolerance)

    # The mean's interval is the sampling error, widened by the initial transient.
    shift = whiten.vector(moments.mean - moments.axes.into(law.mean))
    # These are the principal variances of the mean's sampling error.
    mean_noise = whiten.covariance(moments.mean_noise).eigenvalues()
    nearest, farthest = 0.0, math.inf
    if moments.groups >= FEWEST_GROUPS:
        nearest, farthest = length_limits(shift, mean_noise, moments.groups)
    # The transient's shift is in the chain's standard deviations, and the interval in the law's.
    transient_shift = transient.shift * math.sqrt(max(chain.eigenvalues().max(), 0.0))
    nearest = max(nearest - transient_shift, 0.0)
    farthest += transient_shift
    mean_verdict = verdict(inside=farthest < tolerance, outside=nearest > tolerance)

    # If a verdict is inconclusive, find what stands in its way.
    largest_error = float(np.abs(ratios - 1).max())
    step_limited = False
    excess_width = 0.0  # the factor by which the intervals would have to shrink
    if covariance_verdict == INCONCLUSIVE:
        firm_without_bias = _judge_ratios(lower_before_bias.eigenvalues(), upper_ratios, tolerance) != INCONCLUSIVE
        step_limited = firm_without_bias or bias.eigenvalues().max() > tolerance / 2
        excess_width = sampling_error / _decisive_half_width(largest_error, sampling_error, tolerance)
    if mean_verdict == INCONCLUSIVE:
        excess_width = max(excess_width, (farthest - nearest) / tolerance)

    variances = law.eigenvalues[law.eigenvalues > 0]
    outside_support = whiten.variance_outside_support(moments.covariance_operator)
    return Evidence(
        covariance_verdict=covariance_verdict,
        mean_verdict=mean_verdict,
        max_relative_error=largest_error,
        rms_relative_error=float(np.sqrt(np.mean((ratios - 1) ** 2))),
        ratio_interval=(max(float(lower_ratios.min()), 0.0), _inf_if_unbounded(upper_ratios.max())),
        sampling_error=_inf_if_unbounded(sampling_error),
        step_bias=step_bias,
        mean_error=debiased_length(shift, mean_noise),
        mean_interval=(nearest, farthest),
        degenerate=law.mean.size - variances.size,
        leaves_support=outside_support > NEGLIGIBLE_VARIANCE * variances.max(),
        step_limited=step_limited,
        excess_width=excess_width,
        axis_variances=AxisVariances(
            reference=variances,
            simulated=variances * estimate.diagonal(),
            lower=variances * lower.diagonal(),
            upper=variances * upper.diagonal(),
        ),
    )


def _sampling_limits(moments: Moments, whiten: Whitener, estimate: Operator) -> tuple[Operator, Operator]:
    """Return the limits between which the whitened covariance lies, in every direction."""
    if moments.groups < FEWEST_GROUPS:
        zero = 0 * estimate
        return zero, zero + Diagonal(np.full(len(estimate.array), UNBOUNDED))
    if isinstance(whiten, MatrixWhitener) and not moments.is_diagonal:
        # Each group of paths gives one deviation of the covariance, so these are (groups, d, d).
        errors = whiten.matrix.T @ (moments.covariance_errors @ whiten.matrix)
        lower, upper = covariance_limits(estimate.matrix, errors)
        return as_operator(lower), as_operator(upper)
    lower, upper = variance_limits(moments.covariance, moments.covariance_errors)
    return whiten.covariance(Diagonal(lower)), whiten.covariance(Diagonal(upper))


def _judge_ratios(lower: Array, upper: Array, tolerance: float) -> str:
    """Return the verdict on the variance ratios, given the eigenvalues of their lower and upper limits."""
    return verdict(
        inside=lower.min() > 1 - tolerance and upper.max() < 1 + tolerance,
        outside=lower.max() > 1 + tolerance or upper.min() < 1 - tolerance,
    )


def _decisive_half_width(largest_error: float, sampling_error: float, tolerance: float) -> float:
    """Guess the sampling error at which a longer run would give a firm verdict."""
    if largest_error < sampling_error:  # The error may be all noise.
        return tolerance / 2
    # The interval must fit between the error and the tolerance. The floor keeps the advice finite at the very edge.
    return max(abs(tolerance - largest_error), tolerance / 10)


def _inf_if_unbounded(value: float) -> float:
    """Return inf for a limit that came from `UNBOUNDED`, the huge number that stands for it, and was then rescaled."""
    return float(value) if value < math.sqrt(UNBOUNDED) else math.inf
