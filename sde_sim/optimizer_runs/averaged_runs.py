"""Runs whose result is a running average of the weights: their lengths and their errors."""

import math
from dataclasses import replace

from sde_sim.integrate.execution import RunPlan
from sde_sim.integrate.options import RunOptions
from sde_sim.integrate.planning.lengths import RunLength
from sde_sim.integrate.systematic_errors import NoLaw
from sde_sim.optimizers.averaging import Average

UNIFORM_NEVER_SETTLES = "A uniform average narrows for as long as it runs, so it has no stationary law."
# What the default lengths grow by, in the average's time constants.
_FURTHER_BURN_IN = 20
_FURTHER_STEPS = 800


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
    length = plan.length
    errors = plan.errors if isinstance(plan.errors, NoLaw) else None
    if average.decay is None:
        errors = NoLaw(UNIFORM_NEVER_SETTLES)
    else:
        length = replace(length, hidden_time=max(length.hidden_time, 1 / (1 - average.decay)))

    return replace(plan, length=length, errors=errors, average=average.given)
