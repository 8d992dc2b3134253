"""Default lengths for dynamics that no theory covers, from short trial runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.rule import as_table, is_builtin
from sde_sim.optimizers.schedule import Schedule
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems.batching import Epoch

from .driver import PathEnsemble
from .dynamics.paths import PathDynamics
from .execution import sample
from .moments import POOLED_ABOVE
from .options import Options
from .planning.lengths import WORK_LIMIT, MixingEstimate, Request, RunLength, default_paths
from .planning.surrogate import in_whole_epochs
from .run import Run
from .systematic_errors import integrated_autocorrelation_times

_PATHS = 64
_FIRST_STEPS = 1024
_SEEN = 12  # relaxation times that a trial must span before its estimate of them is trusted
_PROBED_STEPS = 5040
_MUCH_LATER = 720_720 * 10**6  # steps; a multiple of any likely period
_SETTLED = 0.01  # the most that may be left of the start

Build = Callable[[RunLength], PathDynamics[PathEnsemble]]


@dataclass(frozen=True)
class Shuffling:
    """Shuffled paths hide their slow modes, which get little noise. The same rule with replacement shows them."""

    epoch: Epoch
    with_replacement: Build

    def relaxation_times(self, lengths: RunLength, options: Options) -> Array:
        run = _trial(self.with_replacement(lengths), lengths, options)
        return integrated_autocorrelation_times(run._moments, run.paths, run.steps)


def safe_stride(optimizer: Optimizer, thinning: int) -> int:
    """A stride must not fall in step with the rule. Signs may swing with period two, and a user's rule with any."""
    return thinning | 1 if is_builtin(optimizer.update) else 1


def blind_stride(optimizer: Optimizer, steps: int) -> int:
    """For a run whose relaxation time is unknown."""
    return safe_stride(optimizer, min(steps // 32, 7))


def _is_steady_from(optimizer: Optimizer, first: int) -> bool:
    """Whether the rule moves as far at this count as it does much later. Paths cannot show a change yet to come."""
    if is_builtin(optimizer.update):
        return True
    from .backends.numba.optimizer.rules import OptimizerState

    training = OptimizerSpec.of(Schedule(optimizer), 0)
    gradients = np.random.default_rng(0).normal(size=(_PROBED_STEPS, 1))

    def distance(count: int) -> float:
        mover = OptimizerState(training.rule, training.groups(slice(0, 1)))
        table = as_table(training.coefficients(count, _PROBED_STEPS))
        points = np.ones(gradients.shape)
        for step, (x, gradient) in enumerate(zip(points, gradients, strict=True)):
            mover.move(table, step, x, gradient)
        return float(np.linalg.norm(points - 1))

    return math.isclose(distance(first), distance(first + _MUCH_LATER), rel_tol=0.01)


def _trial(dynamics: PathDynamics[PathEnsemble], lengths: RunLength, options: Options) -> Run:
    # Noise of its own, so that the lengths owe nothing to the luck of the run itself.
    options = replace(options, record_every=None, max_lag=None, keep_final=False, key=options.key ^ (2**64 - 1))
    paths = min(_PATHS, default_paths(dynamics.start.shape[-1], dynamics.coupled))
    if dynamics.start.ndim == 2:
        dynamics.start = dynamics.start[np.linspace(0, len(dynamics.start) - 1, paths).astype(int)]
    dynamics.activity = f"Finding the relaxation time, {lengths.steps:,} steps"
    return sample(dynamics, replace(lengths, paths=paths), options)


def piloted_lengths(
    optimizer: Optimizer, build: Build, request: Request, options: Options, cost: float, shuffling: Shuffling | None
) -> RunLength:
    """Double a small run until it has settled, and plan from how long its paths remember where they were."""
    steps = _FIRST_STEPS if shuffling is None else max(_FIRST_STEPS, 2 * shuffling.epoch.steps)
    while True:
        trial = RunLength(paths=_PATHS, steps=steps, burn_in=steps, thinning=blind_stride(optimizer, steps))
        hidden = np.empty(0)
        if shuffling is not None:
            hidden = shuffling.relaxation_times(trial, options)
            trial = replace(in_whole_epochs(trial, shuffling.epoch), least_memory=hidden.max())
        dynamics = build(trial)
        size = dynamics.start.shape[-1]
        run = _trial(dynamics, trial, options)
        times = np.append(integrated_autocorrelation_times(run._moments, run.paths, steps), hidden)
        times = np.array([times.min(), times.max()]) if size > POOLED_ABOVE else times
        pace = MixingEstimate(
            decays=1 / times, biases=np.zeros(times.size), size=size, coupled=dynamics.coupled, cost=cost
        )
        if request.steps is None:
            pace.require_affordable("Give steps and burn_in, or raise lr or weight_decay")
        settled = (
            steps >= _SEEN * times.max() and run._initial_transient(mode_by_mode=size > POOLED_ABOVE).size < _SETTLED
        )
        if settled and _is_steady_from(optimizer, steps):
            break
        steps *= 2
        if 2 * steps * run.paths * size * cost > WORK_LIMIT / 20:
            raise InputError(
                f"The paths had not settled after {steps:,} steps, which is as far as a trial run goes. "
                "Give steps and burn_in, or raise lr or weight_decay. "
                "A rule that changes with c.count may never settle."
            )
    lengths = pace.lengths(request, lambda: steps + math.ceil(5 * times.max()))
    return replace(lengths, thinning=safe_stride(optimizer, lengths.thinning), least_memory=trial.least_memory)
