"""Runs whose result is a running average of the weights, on top of any ensemble."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.driver import Block, PathEnsemble
from sde_sim.integrate.execution import RunPlan
from sde_sim.integrate.moments import VarianceSums
from sde_sim.integrate.options import RunOptions
from sde_sim.integrate.planning.lengths import RunLength
from sde_sim.integrate.systematic_errors import NoLaw
from sde_sim.optimizers.averaging import Average

if TYPE_CHECKING:
    from sde_sim.integrate.backends.numba.cross_moments import RowSums

UNIFORM_NEVER_SETTLES = "A uniform average narrows for as long as it runs, so it has no stationary law."
# What the default lengths grow by, in the average's time constants.
_FURTHER_BURN_IN = 20
_FURTHER_STEPS = 800


class AveragedEnsemble:
    """An ensemble whose points are the running averages of another's."""

    def __init__(self, inner: PathEnsemble, average: Average, block: Block, coupled: bool, thinning: int) -> None:
        self._inner = inner
        self._average = average
        self._block = block
        self._coupled = coupled
        self._thinning = thinning
        self._points = np.array(inner.positions(), float, order="C")
        self._steps_done = 0
        self._observed_from = 0
        self._sums: RowSums | VarianceSums | None = None

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self._inner.advance(1)
            self._steps_done += 1
            self._points += self._average.weight(self._steps_done) * (self._inner.positions() - self._points)
            if self._sums is not None and (self._steps_done - self._observed_from) % self._thinning == 0:
                self._sums.add(self._points)

    def positions(self) -> Array:
        return self._points

    def begin_observing(self) -> None:
        from sde_sim.integrate.backends.numba.cross_moments import RowSums  # Numba is slow to import.

        origin = self._points[0]
        self._sums = RowSums(self._block, origin) if self._coupled else VarianceSums(self._block.edges, origin)
        self._observed_from = self._steps_done

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return self._sums.moments(last)


def lengthened(length: RunLength, average: Average | None, options: RunOptions) -> RunLength:
    """Lengthen what the options leave open, since an average forgets more slowly than the weights do."""
    if average is None or average.decay is None:
        return length
    time = 1 / (1 - average.decay)
    if options.burn_in is None:
        length = replace(length, burn_in=length.burn_in + math.ceil(_FURTHER_BURN_IN * time))
    if options.steps is None:
        length = replace(length, steps=length.steps + math.ceil(_FURTHER_STEPS * time))
    return length


def with_average(plan: RunPlan, average: Average | None) -> RunPlan:
    """Return the plan for the averaged weights. No linear chain describes them, so the run measures its own errors."""
    if average is None:
        return plan
    launcher = plan.launcher
    length = plan.length
    errors = plan.errors if isinstance(plan.errors, NoLaw) else None
    if average.decay is None:
        errors = NoLaw(UNIFORM_NEVER_SETTLES)
    else:
        length = replace(length, hidden_time=max(length.hidden_time, 1 / (1 - average.decay)))

    def launch(block: Block, start: Array, key: int) -> AveragedEnsemble:
        return AveragedEnsemble(launcher.launch(block, start, key), average, block, launcher.coupled, length.thinning)

    # Each step is a call from Python, so more threads would only wait for each other unless the blocks are large.
    capacity = replace(launcher.capacity, smallest_block=max(launcher.capacity.smallest_block, 2**15))
    averaged = replace(launcher, launch=launch, capacity=capacity)
    return replace(plan, launcher=averaged, length=length, errors=errors, average=average)
