"""The test for very many independent modes, each known only roughly. It pools their errors e.

The groups of paths give independent, unbiased estimates of each e, so products over distinct groups
estimate its powers free of noise. "agree": by Chebyshev's inequality at most 1% of the modes lie
outside the tolerance t. "disagree": the mean of e²(e² − t²) is positive, which needs modes outside it,
or one mode is outside by more than the largest noise can explain.
"""

import math
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from statistics import NormalDist

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece, workspace_of
from sde_sim.analysis.intervals import RISK
from sde_sim.laws.gaussian import Gaussian
from sde_sim.simulation import Run
from sde_sim.simulation.moments import FEWEST_GROUPS, Moments
from sde_sim.simulation.systematic import Transient

from .evidence import AGREE, DISAGREE, INCONCLUSIVE, STRAY_VARIANCE, Directions, Evidence, targets_chain, verdict

OUTSIDE_SHARE = 0.01
FEWEST_MODES = 1000  # that move; a mean over fewer is too far from normal
_Z = -NormalDist().inv_cdf(RISK / 4)  # not SciPy: loading its special functions would slow `--help`
_NOISIEST = 0.25  # a typical standard error beyond which estimates are too skewed to refute anything
_MODES_SHOWN = 2000


@dataclass
class _Pool:
    """Sums over the modes of the estimates of e, e² and e⁴, and of their products."""

    count: int = 0
    totals: Array = field(default_factory=lambda: np.zeros(3))
    products: Array = field(default_factory=lambda: np.zeros((3, 3)))
    noise: float = 0.0  # the sum of squared standard errors
    noisiest: float = 0.0
    largest: float = 0.0  # of the estimates of |e|

    def add(self, errors: Piece) -> None:
        """`errors` has a row for each of the four groups."""
        a, b, c, d = errors
        left, right = a + b, c + d
        ab, cd = a * b, c * d
        first = (left + right) * (1 / 4)
        second = (ab + cd + left * right) * (1 / 6)
        powers = (first, second, ab * cd)
        self.count += len(first)
        self.totals += [float(power.sum()) for power in powers]
        for i, j in combinations_with_replacement(range(3), 2):
            self.products[i, j] += float(powers[i] @ powers[j])
            self.products[j, i] = self.products[i, j]
        noise = first * first - second
        self.noise += float(noise.sum())
        self.noisiest = max(self.noisiest, float(noise.max()))
        self.largest = max(self.largest, _largest_size(first))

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
        lone = self.largest > limit - 2 * scipy.special.ndtri(RISK / self.count) * math.sqrt(self.noisiest)
        outside = lone or (excess > excess_reach and self.typical_noise < _NOISIEST)
        return verdict(max(spread, 0) + reach < allowed, outside)


class _Survey:
    """One pass over the modes, in the run's workspace. Only these sums come back from it."""

    def __init__(self, run: Run, reference: Gaussian, *, about_own_mean: bool) -> None:
        self._about_own_mean = about_own_mean
        self.means = _Pool()
        self.raw = _Pool()
        self.unbiased = _Pool()
        self.largest_error = 0.0  # of a variance about the run's own mean
        self.step_bias = 0.0
        self.chain_gap = 0.0  # between the reference's variances and the chain's
        self.stray = 0.0  # the largest variance where the reference has none
        workspace = run._workspace
        for modes in workspace.pieces(reference.mean.size):
            self._add(
                run._moments.part(modes, workspace),
                workspace.put(reference.mean[modes]),
                workspace.put(reference.variances[modes]),
                *run._settled_variances(modes, workspace),
            )

    def _add(self, moments: Moments, centre: Piece, variances: Piece, continuous: Piece, chain: Piece) -> None:
        parts = (*_by_group(moments, centre), variances, continuous, chain)
        if not variances.min() > 0:
            moving = variances > 0
            self.stray = max(self.stray, float(moments.covariance[~moving].max()))
            if not moving.any():
                return
            parts = tuple(part[..., moving] for part in parts)
        shifts, own, second_moments, variances, continuous, chain = parts
        precisions = 1 / variances
        biases = (chain - continuous) * precisions
        self.step_bias = max(self.step_bias, float(biases.max()))
        self.chain_gap = max(self.chain_gap, _largest_size(chain * precisions - 1))
        self.largest_error = max(self.largest_error, _largest_size(own.mean(0) * precisions - 1))
        shifts *= precisions**0.5
        self.means.add(shifts)
        errors = own if self._about_own_mean else second_moments
        errors *= precisions
        errors -= 1
        self.raw.add(errors)
        errors -= biases
        self.unbiased.add(errors)


def _largest_size(values: Piece) -> float:
    return float(abs(values).max())


def examine(run: Run, reference: Gaussian, tolerance: float, leftover: Transient) -> Evidence:
    # About the law's own mean the groups are exactly independent. That serves unless the mean is wrong.
    survey = _Survey(run, reference, about_own_mean=False)
    if not survey.means.rms < tolerance:
        survey = _Survey(run, reference, about_own_mean=True)
    means, raw, unbiased = survey.means, survey.raw, survey.unbiased
    step_bias = survey.step_bias

    enough = run._moments.groups >= FEWEST_GROUPS
    mean_verdict = means.judge(tolerance, leftover.shift) if enough else INCONCLUSIVE
    slack = max(leftover.excess, leftover.deficit) + min(means.rms, tolerance) ** 2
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


def _by_group(moments: Moments, centre: Piece) -> tuple[Piece, ...]:
    """Each group's mean less the centre, its variance, and its second moment about the centre."""
    groups = moments.groups
    workspace = workspace_of(centre)
    scales = workspace.put(np.sqrt((groups - 1) / moments.shares)[:, None])
    deviations = scales * moments.mean_errors
    shifts = moments.mean - centre + deviations
    variances = scales * moments.covariance_errors
    variances += moments.covariance
    # In place, since fresh arrays would push the piece out of the cache.
    second_moments = deviations
    second_moments *= deviations
    second_moments *= -groups / max(groups - 1, 1)
    second_moments += variances
    second_moments += shifts * shifts
    if groups < FEWEST_GROUPS:  # no verdict follows, but the errors are still reported
        shares = workspace.put(np.tile(moments.shares, (4, 1)))
        return tuple(shares @ part for part in (shifts, variances, second_moments))
    return shifts, variances, second_moments


def _some_modes(run: Run, reference: Gaussian, moving: int, noise: float) -> Directions:
    stride = -(-moving // _MODES_SHOWN)
    all_move = moving == reference.mean.size
    shown = np.arange(0, moving, stride) if all_move else np.flatnonzero(reference.variances)[::stride]
    simulated = run.estimate.variances[shown]
    reach = math.exp(-scipy.special.ndtri(RISK) * min(noise, 1))
    return Directions(reference.variances[shown], simulated, simulated / reach, simulated * reach)
