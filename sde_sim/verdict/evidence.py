"""The three verdicts, and the records that pass between the tests and `compare`."""

from dataclasses import dataclass

from sde_sim._support.checks import Array

AGREE = "agree"
DISAGREE = "disagree"
INCONCLUSIVE = "inconclusive"
# Where the law has no variance, a run's variance is more than rounding if it exceeds this share of the law's largest.
NEGLIGIBLE_VARIANCE = 1e-6


def verdict(inside: bool, outside: bool) -> str:
    """Return the verdict on an interval that lies wholly inside the tolerance, wholly outside it, or neither."""
    if outside:
        return DISAGREE
    return AGREE if inside else INCONCLUSIVE


def worst(*verdicts: str) -> str:
    """Return "disagree" if any verdict is, "agree" if all are, and otherwise "inconclusive"."""
    return min(verdicts, key=(DISAGREE, INCONCLUSIVE, AGREE).index)


@dataclass(frozen=True)
class Judgement:
    """The verdicts on a run's covariance and on its mean, and one sentence that explains them."""

    covariance: str
    mean: str
    reason: str

    @property
    def overall(self) -> str:
        return worst(self.covariance, self.mean)


@dataclass(frozen=True, eq=False)
class AxisVariances:
    """The law's and the run's variances along the law's principal axes, with the run's 99% limits. Plots use them."""

    reference: Array
    simulated: Array
    lower: Array
    upper: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """What a statistical test of a run against a law finds. `Comparison` explains the fields that it shares."""

    covariance_verdict: str
    mean_verdict: str
    max_relative_error: float
    rms_relative_error: float
    ratio_interval: tuple[float, float] | None
    sampling_error: float
    step_bias: float
    mean_error: float
    mean_interval: tuple[float, float] | None
    degenerate: int  # the number of directions in which the law has no variance
    leaves_support: bool  # The run moves in one of those directions.
    step_limited: bool  # It is the step size, and not the sampling error, that prevents a firm verdict.
    excess_width: float  # the factor by which the intervals are too wide for a firm verdict
    axis_variances: AxisVariances


def is_chain_law(distance_from_chain: float, step_bias: float) -> bool:
    """Return whether the law under test is that of the Euler chain, against which a run has no step bias.

    The arguments are the largest relative differences of the chain's variances from the law's, and from the SDE's.
    """
    return distance_from_chain < step_bias / 10
