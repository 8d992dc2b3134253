"""The verdict on a run."""

import math
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, overload

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.memory import slices
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.integrate.control_variates import CONTROLLED, MOST_GAIN
from sde_sim.integrate.moments import FEWEST_GROUPS, POOLED_ABOVE
from sde_sim.integrate.run import Run, RunRecord, unwrap_run
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, unwrap_gaussian
from sde_sim.linalg.decomposition import decomposing_on

from . import directions as every_direction
from . import pooled
from .bias import despite_step, rounding_of
from .evidence import AGREE, DISAGREE, INCONCLUSIVE, Directions, Evidence, worst

_UNSETTLED = 0.2  # of the tolerance; a larger remainder of the start rules out a firm verdict


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Comparison:
    """Whether a run matches a law. Variance ratios are the run's over the reference's."""

    verdict: str  # "agree", "disagree" or "inconclusive"
    covariance_verdict: str
    mean_verdict: str
    reason: str  # one sentence; for an inconclusive verdict, what to raise
    tolerance: float
    pooled: bool  # over 10,000 modes: errors are pooled, `mean_error` is an RMS and `sampling_error` one mode's
    max_relative_error: float  # the largest |variance ratio − 1| in any direction
    rms_relative_error: float
    ratio_interval: tuple[float, float] | None  # holds every direction's true ratio
    sampling_error: float  # the widest direction's half-interval
    step_bias: float  # the most that the step size adds to a variance ratio
    burn_in_error: float  # the most that the start still adds to a ratio or to the mean
    mean_error: float  # in the worst direction, in the reference's standard deviations
    mean_interval: tuple[float, float] | None
    pinned: int  # directions of zero reference variance, left out
    _directions: Directions

    def __bool__(self) -> bool:
        """Only "agree" is true, so that `assert compare(run, law)` tests the law."""
        return self.verdict == AGREE

    def __repr__(self) -> str:
        def within(interval: tuple[float, float] | None, words: str) -> str:
            return "" if interval is None else f", {words} {interval[0]:.3f} to {interval[1]:.3f}"

        error = (
            f"RMS error {self.rms_relative_error:.2%}"
            if self.pooled
            else f"largest error {self.max_relative_error:.2%}"
        )
        return summary(
            f"{self.verdict}{' (pooled)' * self.pooled}: {self.reason}",
            {
                "covariance": f"{self.covariance_verdict}: {error}" + within(self.ratio_interval, "all ratios in"),
                "mean": f"{self.mean_verdict}: off by {self.mean_error:.3g} sd" + within(self.mean_interval, "truly"),
                "sampling error": f"{self.sampling_error:.2%}",
                "step-size bias": f"{self.step_bias:.2%}",
                "pinned modes": self.pinned or None,
            },
        )


@overload
def compare(run: Run, law: Gaussian, *, tolerance: float = ...) -> Comparison: ...
@overload
def compare(run: object, law: object, *, tolerance: float = ...) -> Any: ...


def compare(run: object, law: object, *, tolerance: float = 0.05) -> Any:
    """Judge a run against a law, in every direction, with 99% confidence over all of them together.

    "agree": every variance ratio is within `tolerance` of 1, and the mean within `tolerance`
    standard deviations. "disagree": one of them is surely not. Otherwise "inconclusive", and
    `reason` says what to raise. Step-size bias, an unfinished burn-in and rounding never refute a law.
    The result is true only if it is "agree".
    Above 10,000 modes the verdict is `pooled`: "agree" then says that at least 99% of the modes are within.

    It also judges the result of `continue_training` against a `forecast`, by the noise loss over each third of the run.

    >>> from sde_sim import OrnsteinUhlenbeck, simulate
    >>> run = simulate(OrnsteinUhlenbeck([2.0], [1.0]), rng=0)
    >>> compare(run, Gaussian([0], [0.25])).verdict, compare(run, Gaussian([0], [0.3])).verdict
    ('agree', 'disagree')
    """
    return compare_results(run, law, check.tolerance(tolerance))


@singledispatch
def compare_results(run: object, law: object, tolerance: float) -> object:
    """Dispatch on the type of the run. A feature whose results can be compared registers that type."""
    if not isinstance(run, Run) or not isinstance(law, Gaussian):
        raise mismatch(run, law)
    return _compare_run(unwrap_run(run), unwrap_gaussian(law), tolerance)


def mismatch(run: object, law: object) -> InputError:
    return InputError(
        "compare takes a run and a Gaussian, or the results of continue_training and forecast, in that order; "
        f"got {type(run).__name__} and {type(law).__name__}."
    )


def _compare_run(run: RunRecord, law: GaussianLaw, tolerance: float) -> Comparison:
    if law.mean.size != run.estimate.mean.size:
        raise InputError(f"The run has {run.estimate.mean.size} coordinates and the law {law.mean.size}.")
    moving = _count_moving(law, pooled.FEWEST_MODES)
    if not moving:
        raise InputError("The law has zero variance in every direction, so there is nothing to compare. Set a floor.")
    is_pooled = law.mean.size > POOLED_ABOVE and law.is_diagonal and run.estimate.is_diagonal
    is_pooled = is_pooled and moving >= pooled.FEWEST_MODES
    with decomposing_on(run.device):
        initial_transient = run.initial_transient(mode_by_mode=is_pooled)
        found = (pooled if is_pooled else every_direction).examine(run, law, tolerance, initial_transient)
    covariance_verdict = DISAGREE if found.strays else found.covariance_verdict
    mean_verdict = found.mean_verdict
    if initial_transient.size > _UNSETTLED * tolerance:
        covariance_verdict = mean_verdict = INCONCLUSIVE
        reason = initial_transient.advice(tolerance / 100, run.burn_in)
    else:
        reason = _reason(run, found, covariance_verdict, tolerance, is_pooled)
    rough_bias = run.errors.rough_step_bias
    standing = despite_step(found, (covariance_verdict, mean_verdict), tolerance, rough_bias)
    if worst(*standing) != worst(covariance_verdict, mean_verdict):
        reason = f"The step size alone may move a variance by {rough_bias:.1%}. Lower dt, and raise steps to match."
    covariance_verdict, mean_verdict = standing
    if worst(covariance_verdict, mean_verdict) != AGREE:
        rounding = rounding_of(run, law)
        blurred = (
            covariance_verdict != AGREE and _within(found.max_relative_error, tolerance, rounding.variance),
            mean_verdict != AGREE and _within(found.mean_error, tolerance, rounding.mean),
        )
        covariance_verdict = INCONCLUSIVE if blurred[0] else covariance_verdict
        mean_verdict = INCONCLUSIVE if blurred[1] else mean_verdict
        if any(blurred) and DISAGREE not in (covariance_verdict, mean_verdict):
            reason = rounding.reason
    return Comparison(
        verdict=worst(covariance_verdict, mean_verdict),
        covariance_verdict=covariance_verdict,
        mean_verdict=mean_verdict,
        reason=reason,
        tolerance=tolerance,
        pooled=is_pooled,
        max_relative_error=found.max_relative_error,
        rms_relative_error=found.rms_relative_error,
        ratio_interval=found.ratio_interval,
        sampling_error=found.sampling_error,
        step_bias=found.step_bias + rough_bias,
        burn_in_error=float(initial_transient.size),
        mean_error=found.mean_error,
        mean_interval=found.mean_interval,
        pinned=found.pinned,
        _directions=found.directions,
    )


def _count_moving(law: GaussianLaw, enough: int) -> int:
    """The directions that have a variance, counted until there are enough."""
    count = 0
    for modes in slices(law.mean.size):
        count += int(np.count_nonzero(law.eigenvalues[modes]))
        if count >= enough:
            break
    return count


def _within(error: float, tolerance: float, rounding: float) -> bool:
    """Whether rounding matters at all, and could account for this error. Past 100% its bound is no bound."""
    return rounding > _UNSETTLED * tolerance and (rounding > 1 or error < tolerance + 2 * rounding)


def _reason(run: RunRecord, found: Evidence, covariance_verdict: str, tolerance: float, is_pooled: bool) -> str:
    percent = f"{100 * tolerance:g}%"
    if covariance_verdict == found.mean_verdict == AGREE:
        if is_pooled:
            return f"Pooled over the modes, at least 99% are within {percent} in variance and {tolerance:g} sd in mean."
        scope = " in the directions that move" * bool(found.pinned)
        scope += ", for one coordinate of each node" * (run.estimate.multiplicities is not None)
        return f"Every variance is within {percent} of the law's, and the mean within {tolerance:g} sd{scope}."
    if found.strays:
        return "The paths move in a direction where the law has no variance."
    faults = {f"a variance is more than {percent} off": covariance_verdict}
    faults[f"the mean is more than {tolerance:g} sd off"] = found.mean_verdict
    if sure := [words for words, verdict in faults.items() if verdict == DISAGREE]:
        return f"With 99% confidence{', pooled over the modes' * is_pooled}, {' and '.join(sure)}."
    if run.moments.groups < FEWEST_GROUPS:
        return f"Error bars need independent paths. Raise paths from {run.paths} to 32 or more."
    if found.step_limited:
        factor = max(2, math.ceil(5 * found.step_bias / tolerance))
        return (
            f"The step size alone moves a variance by up to {found.step_bias:.2%}. "
            f'Lower dt about {factor} times and raise steps to match, or use method="exact".'
        )
    factor = math.ceil(max(min(found.shortfall, 100) ** 2, 2))
    if run.shortcut == CONTROLLED:
        return (
            "The intervals cross the tolerance. A length of your own runs without control variates, so give "
            f"paths={run.paths} and steps={MOST_GAIN * factor * run.steps}."
        )
    times = "1,000 or more" if found.shortfall > 30 else f"about {factor}"
    return f"The intervals cross the tolerance. Raise steps or paths {times} times."


def directions_of(comparison: Comparison) -> Directions:
    """Return the variances along each principal axis, for a plot."""
    return comparison._directions
