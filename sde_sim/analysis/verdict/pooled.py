"""The test for very many independent modes, each known only roughly. It pools their errors e.

The groups of paths give independent, unbiased estimates of each e, so products over distinct groups
estimate its powers free of noise. "agree": by Chebyshev's inequality at most 1% of the modes lie
outside the tolerance t. "disagree": the mean of e²(e² − t²) is positive, which needs modes outside it,
or one mode is outside by more than the largest noise can explain.
"""

import math
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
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
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, errors: Array) -> None:
        """`errors` has a row for each of the four groups."""
        a, b, c, d = errors
        first = (a + b + c + d) / 4
        second = (a * b + c * d + (a + b) * (c + d)) / 6
        powers = np.array([first, second, a * b * c * d])
        self.count += first.size
        self.totals += powers.sum(axis=1)
        self.products += np.einsum("in,jn->ij", powers, powers)
        noise = first**2 - second
        self.noise, self.noisiest = self.noise + noise.sum(), noise.max(initial=self.noisiest)
        self.lowest, self.highest = first.min(initial=self.lowest), first.max(initial=self.highest)

    def mean_of(self, *weights: float) -> tuple[float, float]:
        """The mean of a combination of e, e² and e⁴, and the reach of its interval."""
        w = np.array(weights)
        mean = float(w @ self.totals) / self.count
        return mean, _Z * math.sqrt(max(w @ self.products @ w / self.count - mean**2, 0.0) / self.count)

    @property
    def rms(self) -> float:
        return math.sqrt(max(self.totals[1] / self.count, 0.0))

    @property
    def largest(self) -> float:
        return float(max(self.highest, -self.lowest))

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


def examine(run: Run, reference: Gaussian, tolerance: float, leftover: Transient) -> Evidence:
    means = _Pool()
    about_own_mean = (_Pool(), _Pool())
    about_reference = (_Pool(), _Pool())
    step_bias = chain_gap = stray = 0.0
    for modes in slices(reference.mean.size, 2**14):
        moments = run._moments.part(modes)
        moving = reference.variances[modes] > 0
        stray = moments.covariance[~moving].max(initial=stray)
        variances = reference.variances[modes][moving]
        centre = reference.mean[modes]
        continuous, chain = (law.variances[moving] / variances for law in run._settled_laws(modes))
        step_bias = (chain - continuous).max(initial=step_bias)
        chain_gap = np.abs(chain - 1).max(initial=chain_gap)
        shifts, own, second_moments = (values[:, moving] for values in _by_group(moments, centre))
        means.add(shifts / np.sqrt(variances))
        for (raw, unbiased), values in ((about_own_mean, own), (about_reference, second_moments)):
            raw.add(errors := values / variances - 1)
            unbiased.add(errors - (chain - continuous))

    enough = run._moments.groups >= FEWEST_GROUPS
    mean_verdict = means.judge(tolerance, leftover.shift) if enough else INCONCLUSIVE
    # About the law's own mean the groups are exactly independent. That serves unless the mean is wrong.
    raw, unbiased = about_reference if means.rms < tolerance else about_own_mean
    slack = max(leftover.excess, leftover.deficit) + min(means.rms, tolerance) ** 2
    sampled = raw.judge(tolerance, slack) if enough else INCONCLUSIVE
    step_limited = not targets_chain(chain_gap, step_bias) and enough and unbiased.judge(tolerance, slack) != sampled
    undecided = [pool for pool, found in ((raw, sampled), (means, mean_verdict)) if found not in (AGREE, DISAGREE)]
    widths = [2 * pool.allowed_and_spread(tolerance)[2] / (OUTSIDE_SHARE * tolerance**2) for pool in undecided]
    return Evidence(
        covariance_verdict=INCONCLUSIVE if step_limited else sampled,
        mean_verdict=mean_verdict,
        max_relative_error=about_own_mean[0].largest,
        rms_relative_error=raw.rms,
        ratio_interval=None,
        sampling_error=raw.typical_noise if enough else math.inf,
        step_bias=float(step_bias),
        mean_error=means.rms,
        mean_interval=None,
        pinned=reference.mean.size - means.count,
        strays=stray > STRAY_VARIANCE * reference.variances.max(),
        step_limited=step_limited or (sampled == INCONCLUSIVE and step_bias > tolerance / 5 and max(widths) < 1),
        shortfall=math.sqrt(max(widths, default=0.0)),
        directions=_some_modes(run, reference, raw.typical_noise),
    )


def _by_group(moments: Moments, centre: Array) -> tuple[Array, ...]:
    """Each group's mean less the centre, its variance, and its second moment about the centre."""
    groups = moments.groups
    scales = np.sqrt((groups - 1) / moments.shares)[:, None]
    deviations = scales * moments.mean_errors
    shifts = moments.mean - centre + deviations
    variances = moments.covariance + scales * moments.covariance_errors
    second_moments = variances - groups / max(groups - 1, 1) * deviations**2 + shifts**2
    if groups < FEWEST_GROUPS:  # no verdict follows, but the errors are still reported
        return tuple(np.tile(moments.shares @ part, (4, 1)) for part in (shifts, variances, second_moments))
    return shifts, variances, second_moments


def _some_modes(run: Run, reference: Gaussian, noise: float) -> Directions:
    moving = np.flatnonzero(reference.variances)
    shown = moving[:: -(-moving.size // _MODES_SHOWN)]
    simulated = run.estimate.variances[shown]
    reach = math.exp(-scipy.special.ndtri(RISK) * min(noise, 1))
    return Directions(reference.variances[shown], simulated, simulated / reach, simulated * reach)
