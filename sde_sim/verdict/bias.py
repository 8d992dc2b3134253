"""A step's bias that is known only in size, as a user's own SDE has it.

How far rounding alone may move a run from a law that is right. These are rough bounds, and they only ever
turn a "disagree" into an "inconclusive".
"""

import math
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import EPSILON
from sde_sim.integrate.run import RunRecord
from sde_sim.laws.gaussian import GaussianLaw

from .evidence import AGREE, DISAGREE, INCONCLUSIVE, Evidence
from .workspace import Workspace, library, workspace_for

_SAFETY = 2  # the size is itself an estimate


def despite_step(found: Evidence, verdicts: tuple[str, str], tolerance: float, bias: float) -> tuple[str, str]:
    """The verdicts on the covariance and the mean that stand whichever way the bias points."""
    if not bias or found.strays:
        return verdicts
    errors = found.max_relative_error, found.mean_error
    low, high = found.ratio_interval or (1 - errors[0], 1 + errors[0])
    reaches = max(1 - low, high - 1), (found.mean_interval or errors)[1]
    covariance, mean = (
        INCONCLUSIVE
        if (verdict == AGREE and reach + bias > tolerance)
        or (verdict == DISAGREE and error < tolerance + _SAFETY * bias)
        else verdict
        for verdict, error, reach in zip(verdicts, errors, reaches, strict=True)
    )
    return covariance, mean


_MARGIN = 32  # roundings that may add up


@dataclass(frozen=True)
class Rounding:
    mean: float  # in standard deviations
    variance: float  # relative
    remedy: str

    @property
    def reason(self) -> str:
        return f"Rounding may explain the difference: this problem is beyond the run's precision. {self.remedy}"


def _modal_reach(law: GaussianLaw, workspace: Workspace) -> float:
    """The largest mean, in its mode's standard deviations."""
    reach = 0.0
    for modes in workspace.pieces(law.mean.size):
        variances = workspace.put(law.variances[modes])
        deviations = library(variances).where(variances > 0, variances, math.inf) ** 0.5
        reach = max(reach, float((abs(workspace.put(law.mean[modes])) / deviations).max()))
    return reach


def rounding_of(run: RunRecord, law: GaussianLaw) -> Rounding:
    stiffness, memory = run.errors.conditioning()
    if law.is_diagonal and run.estimate.is_diagonal:
        reach = _modal_reach(law, workspace_for(run))
        in_float64 = in_steps = 0.0
    else:
        variances = law.eigenvalues[law.eigenvalues > 0]
        # An error of the largest scale's size lands on the smallest.
        reach = stiffness * float(np.linalg.norm(law.mean)) / math.sqrt(variances.min())
        spread = float(variances.max() / variances.min())
        in_float64 = EPSILON * (stiffness + variances.size * spread)
        working = float(np.finfo(run.dtype).eps)
        in_steps = working * (min(stiffness, memory) + math.sqrt(spread))
    mean = _MARGIN * EPSILON * reach * math.sqrt(1 + memory / 64)
    if mean > _MARGIN * (in_float64 + in_steps):
        remedy = "The noise is too small beside the mean: shift the minimum towards zero, or raise the noise."
    elif in_steps > 10 * in_float64 and run.dtype == "float32":
        remedy = 'Use dtype="float64".'
    else:
        remedy = "Its scales are too far apart: set a floor, or raise weight_decay."
    return Rounding(mean, mean * mean + _MARGIN * (in_float64 + in_steps), remedy)
