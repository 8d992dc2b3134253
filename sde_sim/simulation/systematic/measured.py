"""Systematic errors that a run measures of itself, where no theory says how fast it relaxes.

Two things show an unfinished burn-in. Paths that remember for long have time averages that differ widely, which
is the method of batch means. And a law that still moves differs between the run's halves, as in Geweke's (1992) test.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Workspace
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import Axes
from sde_sim.simulation.moments import FEWEST_GROUPS, Moments
from sde_sim.simulation.planning.lengths import Lengths

from .base import SystematicErrors, Transient

_SHORTEST_RUN = 8  # relaxation times; a shorter run takes them for less than they are
_FALSE_ALARM = 1e-3
_ROUNDING = 1e-13  # of the mean; a smaller spread is not motion


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasuredErrors(SystematicErrors):
    kind = "measured"

    memory: float  # the longest relaxation time, in steps
    distance: float  # from the start to the mean, in standard deviations
    mean_drift: float  # of the first half from the whole, beyond sampling error
    variance_drift: float
    delay: int  # steps during which the settings still change
    rough_step_bias: float = 0.0

    @classmethod
    def of(cls, whole: Moments, first_half: Moments, start: Array, lengths: Lengths, delay: int) -> Self:
        axes, moving = _moving_axes(whole)
        if whole.groups < FEWEST_GROUPS or not moving.any():
            return cls(memory=lengths.steps, distance=0.0, mean_drift=0.0, variance_drift=0.0, delay=delay)
        variances, variance_errors = (part[..., moving] for part in whole.variances_along(axes))
        early, early_errors = (part[..., moving] for part in first_half.variances_along(axes))

        def standardised(points: Array) -> Array:
            return axes.into(points)[..., moving] / np.sqrt(variances)

        shifts = standardised(first_half.mean - whole.mean)
        return cls(
            memory=max(float(memories(whole, lengths.paths, lengths.steps).max()), lengths.least_memory),
            distance=float(np.abs(standardised(start - whole.mean)).max()),
            mean_drift=_beyond_noise(shifts, standardised(first_half.mean_errors - whole.mean_errors)),
            variance_drift=_beyond_noise(early / variances - 1, (early_errors - variance_errors) / variances),
            delay=delay,
        )

    def settled_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        """The run itself is the best guess at its law."""
        law = moments.part(modes).law()
        return law, law

    def leftover(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> Transient:
        def averaged(time: float) -> float:
            """The mean of exp(−k / time) over the sampled steps."""
            return math.exp(-max(burn_in - self.delay, 0) / time) * -math.expm1(-steps / time) * time / steps

        too_short = steps < _SHORTEST_RUN * self.memory
        unknown = 1.0 if too_short else min(max(self.delay - burn_in, 0) / steps, 1.0)
        drifting = max(self.mean_drift, self.variance_drift) > 0
        return Transient(
            shift=max(self.distance * averaged(self.memory), self.mean_drift),
            excess=max(self.distance**2 * averaged(self.memory / 2), self.variance_drift),
            deficit=max(averaged(self.memory / 2), self.variance_drift, unknown),
            elapsed=max(burn_in + drifting * steps, self.delay),
            slowest=1 / self.memory,
            lower_bound=too_short,
        )


def _moving_axes(moments: Moments) -> tuple[Axes, Array]:
    """The principal axes of the paths, and which of them have a spread."""
    variances, axes = moments.spread.eigen()
    return axes, variances > np.square(_ROUNDING * axes.into(moments.mean))


def memories(moments: Moments, paths: int, steps: int) -> Array:
    """The integrated autocorrelation time along each axis that moves, in steps. It cannot exceed about steps / 2."""
    axes, moving = _moving_axes(moments)
    if not moving.any():
        return np.ones(1)
    variances = axes.variances(moments.spread)[moving]
    mean_noise = np.square(axes.into(moments.mean_errors)[:, moving], dtype=float).sum(axis=0)
    return np.maximum(paths * steps * mean_noise / (2 * variances), 0.5)


def _beyond_noise(changes: Array, errors: Array) -> float:
    """How much of the largest change, or of their root mean square, sampling error cannot explain."""
    groups, count = errors.shape
    noise = np.square(errors, dtype=float).sum(axis=0)
    reach = -scipy.special.stdtrit(groups - 1, _FALSE_ALARM / (2 * count))
    largest = (np.abs(changes) - reach * np.sqrt(noise)).max()
    # Laurent and Massart's (2000) bound on a sum of squared normals, doubled as their variances are estimates.
    level = -math.log(_FALSE_ALARM)
    allowance = 4 * (math.sqrt(level * (noise @ noise)) + level * noise.max())
    pooled = (changes @ changes - noise.sum() - allowance) / count
    return float(max(largest, math.sqrt(max(pooled, 0.0))))
