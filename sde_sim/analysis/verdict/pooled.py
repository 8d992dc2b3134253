"""The test for very many independent modes, each known only roughly. It pools their errors e.

The groups of paths give independent, unbiased estimates of each e, so products over distinct groups
estimate its powers free of noise. "agree": by Chebyshev's inequality at most 1% of the modes lie
outside the tolerance t. "disagree": the mean of e²(e² − t²) is positive, which needs modes outside it,
or one mode is outside by more than the largest noise can explain.
"""

import math

import numpy as np
import scipy

from sde_sim.analysis.intervals import RISK
from sde_sim.laws.gaussian import Gaussian
from sde_sim.simulation import Run
from sde_sim.simulation.moments import FEWEST_GROUPS
from sde_sim.simulation.systematic import Transient

from .evidence import AGREE, DISAGREE, INCONCLUSIVE, STRAY_VARIANCE, Directions, Evidence, targets_chain
from .pool import OUTSIDE_SHARE
from .survey import Survey

FEWEST_MODES = 1000  # that move; a mean over fewer is too far from normal
_MODES_SHOWN = 2000


def examine(run: Run, reference: Gaussian, tolerance: float, leftover: Transient) -> Evidence:
    # About the law's own mean the groups are exactly independent. That serves unless the mean is wrong.
    survey = Survey.of(run, reference, about_own_mean=False)
    if not survey.means.rms < tolerance:
        survey = Survey.of(run, reference, about_own_mean=True)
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


def _some_modes(run: Run, reference: Gaussian, moving: int, noise: float) -> Directions:
    stride = -(-moving // _MODES_SHOWN)
    all_move = moving == reference.mean.size
    shown = np.arange(0, moving, stride) if all_move else np.flatnonzero(reference.variances)[::stride]
    simulated = run.estimate.variances[shown]
    reach = math.exp(-scipy.special.ndtri(RISK) * min(noise, 1))
    return Directions(reference.variances[shown], simulated, simulated / reach, simulated * reach)
