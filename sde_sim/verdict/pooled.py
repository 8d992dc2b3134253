"""The errors e of many modes, pooled, and the verdict that they support.

The pooled test's pass over the modes. It runs in the run's workspace, and only sums come back.

The test for very many independent modes, each known only roughly. It pools their errors e.

The groups of paths give independent, unbiased estimates of each e, so products over distinct groups
estimate its powers free of noise. "agree": by Chebyshev's inequality at most 1% of the modes lie
outside the tolerance t. "disagree": the mean of e²(e² − t²) is positive, which needs modes outside it,
or one mode is outside by more than the largest noise can explain.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim.integrate.moments import FEWEST_GROUPS, Moments
from sde_sim.integrate.run import RunRecord
from sde_sim.integrate.systematic_errors import Transient
from sde_sim.laws.gaussian import GaussianLaw

from .evidence import AGREE, DISAGREE, INCONCLUSIVE, STRAY_VARIANCE, Directions, Evidence, targets_chain, verdict
from .intervals import ALPHA
from .totals import Arguments, Index, Terms, totals
from .workspace import Piece, workspace_for

OUTSIDE_SHARE = 0.01
_Z = -NormalDist().inv_cdf(ALPHA / 4)  # not SciPy: loading its special functions would slow `--help`
_NOISIEST = 0.25  # a typical standard error beyond which estimates are too skewed to refute anything


def pool_terms(a: Piece, b: Piece, c: Piece, d: Piece) -> tuple[Terms, Terms]:
    """What a `Pool` sums and what it keeps the largest of, from four groups' estimates of e."""
    first = (a + b + c + d) * (1 / 4)
    second = (a * b + c * d + (a + b) * (c + d)) * (1 / 6)
    fourth = (a * b) * (c * d)
    noise = first * first - second
    products = first * first, first * second, first * fourth, second * second, second * fourth, fourth * fourth
    return (noise, first, second, fourth) + products, (noise, abs(first))  # noqa: RUF005  (Numba has no unpacking here)


@dataclass(frozen=True)
class Pool:
    """Sums over the modes of the estimates of e, e² and e⁴, and of their products."""

    count: int
    totals: Array
    products: Array
    noise: float  # the sum of squared standard errors
    noisiest: float
    largest: float  # of the estimates of |e|

    @classmethod
    def of(cls, count: int, sums: Array, maxima: Array) -> Self:
        """From the totals of `pool_terms`."""
        products = sums[4:][np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])]
        return cls(count, sums[1:4], products, float(sums[0]), *maxima.tolist())

    def mean_of(self, *weights: float) -> tuple[float, float]:
        """The mean of a combination of e, e² and e⁴, and the reach of its interval."""
        w = np.array(weights)
        mean = float(w @ self.totals) / self.count
        return mean, _Z * math.sqrt(max(w @ self.products @ w / self.count - mean**2, 0.0) / self.count)

    @property
    def rms(self) -> float:
        return math.sqrt(max(self.totals[1] / self.count, 0.0))

    @property
    def typical_noise(self) -> float:
        return math.sqrt(max(self.noise / self.count, 0.0))

    def allowed_and_spread(self, tolerance: float) -> tuple[float, float, float]:
        """The most variance of e that Chebyshev allows, the variance found, and the reach of its interval."""
        centre, centre_reach = self.mean_of(1, 0, 0)
        spread, reach = self.mean_of(-2 * centre, 1, 0)
        return OUTSIDE_SHARE * max(tolerance - abs(centre) - centre_reach, 0) ** 2, spread + centre**2, reach

    def judge(self, tolerance: float, slack: float) -> str:
        allowed, spread, reach = self.allowed_and_spread(tolerance - slack)
        limit = tolerance + slack
        excess, excess_reach = self.mean_of(0, -(limit**2), 1)
        # Twice the normal quantile, since a variance's upper tail is longer than a normal's.
        lone = self.largest > limit - 2 * scipy.special.ndtri(ALPHA / self.count) * math.sqrt(self.noisiest)
        outside = lone or (excess > excess_reach and self.typical_noise < _NOISIEST)
        return verdict(max(spread, 0) + reach < allowed, outside)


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
    def of(cls, run: RunRecord, reference: GaussianLaw, *, about_own_mean: bool) -> Self:
        def arguments(modes: slice) -> Arguments:
            centre = workspace.put(reference.mean[modes])
            variances = workspace.put(reference.variances[modes])
            settled = map(workspace.put, run.stationary_variances(modes))
            return *_four_groups(run, modes), centre, variances, *settled, float(about_own_mean)

        workspace = workspace_for(run)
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


def _four_groups(run: RunRecord, modes: slice) -> tuple[Piece, Piece, Piece, Piece, Piece, Piece]:
    """The mean and the variance, the groups' errors in each, their scales, and what no group shows of the mean's noise.

    Fewer groups give no verdict, but their errors are still reported. They stand as four that are all the average.
    """
    workspace = workspace_for(run)
    part = Moments(*map(workspace.put, run.moments.part(modes).arrays), run.moments.shares)  # type: ignore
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


FEWEST_MODES = 1000  # that move; a mean over fewer is too far from normal
_MODES_SHOWN = 2000


def examine(run: RunRecord, reference: GaussianLaw, tolerance: float, initial_transient: Transient) -> Evidence:
    # About the law's own mean the groups are exactly independent. That serves unless the mean is wrong.
    survey = Survey.of(run, reference, about_own_mean=False)
    if not survey.means.rms < tolerance:
        survey = Survey.of(run, reference, about_own_mean=True)
    means, raw, unbiased = survey.means, survey.raw, survey.unbiased
    step_bias = survey.step_bias

    enough = run.moments.groups >= FEWEST_GROUPS
    mean_verdict = means.judge(tolerance, initial_transient.shift) if enough else INCONCLUSIVE
    slack = max(initial_transient.excess, initial_transient.deficit) + min(means.rms, tolerance) ** 2
    sampled = raw.judge(tolerance, slack) if enough else INCONCLUSIVE
    biased = not targets_chain(survey.chain_gap, step_bias)
    step_limited = biased and enough and unbiased.judge(tolerance, slack) != sampled
    undecided = [pool for pool, found in ((raw, sampled), (means, mean_verdict)) if found not in (AGREE, DISAGREE)]
    widths = [2 * pool.allowed_and_spread(tolerance)[2] / (OUTSIDE_SHARE * tolerance**2) for pool in undecided]
    return Evidence(
        covariance_verdict=INCONCLUSIVE if step_limited else sampled,
        mean_verdict=mean_verdict,
        max_relative_error=survey.largest_error,
        rms_relative_error=raw.rms,
        ratio_interval=None,
        sampling_error=raw.typical_noise if enough else math.inf,
        step_bias=step_bias,
        mean_error=means.rms,
        mean_interval=None,
        pinned=reference.mean.size - means.count,
        strays=survey.stray > 0 and survey.stray > STRAY_VARIANCE * reference.variances.max(),
        step_limited=step_limited or (sampled == INCONCLUSIVE and step_bias > tolerance / 5 and max(widths) < 1),
        shortfall=math.sqrt(max(widths, default=0.0)),
        directions=_some_modes(run, reference, means.count, raw.typical_noise),
    )


def _some_modes(run: RunRecord, reference: GaussianLaw, moving: int, noise: float) -> Directions:
    stride = -(-moving // _MODES_SHOWN)
    all_move = moving == reference.mean.size
    shown = np.arange(0, moving, stride) if all_move else np.flatnonzero(reference.variances)[::stride]
    simulated = run.estimate.variances[shown]
    reach = math.exp(-scipy.special.ndtri(ALPHA) * min(noise, 1))
    return Directions(reference.variances[shown], simulated, simulated / reach, simulated * reach)
