"""What either kind of test finds, before it is put into words."""

from dataclasses import dataclass

from sde_sim._support.checks import Array

AGREE = "agree"
DISAGREE = "disagree"
INCONCLUSIVE = "inconclusive"
STRAY_VARIANCE = 1e-6  # of the reference's largest; more than this in a pinned direction is not rounding


@dataclass(frozen=True, eq=False)
class Directions:
    """Variances along the reference's principal axes, with the 99% limits of sampling error."""

    reference: Array
    simulated: Array
    lower: Array
    upper: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    covariance_verdict: str
    mean_verdict: str
    max_relative_error: float
    rms_relative_error: float
    ratio_interval: tuple[float, float] | None
    sampling_error: float
    step_bias: float
    mean_error: float
    mean_interval: tuple[float, float] | None
    pinned: int
    strays: bool  # the run moves where the reference is pinned
    step_limited: bool  # sampling error alone would allow a firm verdict
    shortfall: float  # by what factor the intervals are too wide
    directions: Directions


def verdict(inside: bool, outside: bool) -> str:
    return DISAGREE if outside else AGREE if inside else INCONCLUSIVE


def worst(*verdicts: str) -> str:
    return min(verdicts, key=(DISAGREE, INCONCLUSIVE, AGREE).index)


def targets_chain(reference_gap: float, bias: float) -> bool:
    """Whether the reference is the Euler chain's own law, against which a run has no step bias."""
    return reference_gap < bias / 10
