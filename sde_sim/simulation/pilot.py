"""Default lengths for dynamics that no theory covers, from short trial runs."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sde_sim.errors import InputError

from .arguments import Options
from .dynamics.paths import PathDynamics
from .moments import POOLED_ABOVE
from .planning.lengths import WORK_LIMIT, Lengths, Pace, Request, default_paths
from .protocols import Paths
from .sampling import sample
from .systematic import MeasuredErrors, memories

_PATHS = 64
_FIRST_STEPS = 1024
_SEEN = 12  # relaxation times that a trial must span before its estimate of them is trusted
_SETTLED = 0.01  # the most that may be left of the start


def blind_stride(steps: int) -> int:
    """For a run whose relaxation time is unknown. It is odd, as a rule that takes signs may swing with period two."""
    return min(steps // 32, 7) | 1


def piloted_lengths(
    build: Callable[[Lengths], PathDynamics[Paths]], request: Request, options: Options, cost: float
) -> Lengths:
    """Double a small run until it has settled, and plan from how long its paths remember where they were."""
    # Noise of its own, so that the lengths owe nothing to the luck of the run itself.
    options = replace(options, record_every=None, keep_final=False, key=options.key ^ (2**64 - 1))
    steps = _FIRST_STEPS
    while True:
        dynamics = build(Lengths(paths=_PATHS, steps=steps, burn_in=steps, stride=blind_stride(steps)))
        size = dynamics.start.shape[-1]
        paths = min(_PATHS, default_paths(size, dynamics.coupled))
        if dynamics.start.ndim == 2:
            dynamics.start = dynamics.start[np.linspace(0, len(dynamics.start) - 1, paths).astype(int)]
        dynamics.activity = f"Finding the relaxation time, {steps:,} steps"
        run = sample(dynamics, Lengths(paths=paths, steps=steps, burn_in=steps, stride=blind_stride(steps)), options)
        assert isinstance(run._errors, MeasuredErrors)
        times = memories(run._moments, paths, steps)
        times = np.array([times.min(), times.max()]) if size > POOLED_ABOVE else times
        pace = Pace(decays=1 / times, biases=np.zeros(times.size), size=size, coupled=dynamics.coupled, cost=cost)
        if request.steps is None:
            pace.require_affordable("Give steps and burn_in, or raise lr or weight_decay")
        if steps >= _SEEN * times.max() and run._leftover(mode_by_mode=size > POOLED_ABOVE).size < _SETTLED:
            break
        steps *= 2
        if 2 * steps * paths * size * cost > WORK_LIMIT / 20:
            raise InputError(
                f"The paths had not settled after {steps:,} steps, which is as far as a trial run goes. "
                "Give steps and burn_in, or raise lr or weight_decay."
            )
    lengths = pace.lengths(request, lambda: steps + math.ceil(5 * times.max()))
    return replace(lengths, stride=lengths.stride | 1)
