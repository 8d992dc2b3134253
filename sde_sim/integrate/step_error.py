"""Runs at several step sizes on the same Brownian paths, and the pilot that measures a step's error by them.

The pilot runs at dt and at dt/2. The shared paths make the difference between the two far less noisy than either. For a
method of weak order p, the error at dt is that difference over 1 − 2⁻ᵖ (Richardson's extrapolation). The pilot may
spend about an eighth of the run's work, and stops sooner once it can tell on which side of 5% the error lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.notes import Notes, info, unreliable
from sde_sim.errors import InputError

from .brownian import Brownian
from .driver import Block, PointObserver
from .observers import Trajectories
from .options import RunOptions
from .planning.lengths import RunLength
from .run_paths import Layout, Observers, run_paths
from .solvers import Solver
from .stepper import Stepper

LARGEST_QUIET_ERROR = 0.05
_WARNED_ERROR = 0.25  # Coarse steps are often meant, so a smaller error is only noted in the result.
_FALSE_ALARM = 0.005  # for all the quantities together
_GROWTH = 8  # of the paths, from one round to the next
_SHARE_OF_RUN = 0.12  # of its work, which a pilot may spend
_FREE_WORK = 1e6  # updates that it may always spend
_ROUND_WORK = 2e6  # that a round takes in Python, however small it is
_PILOT_COST = 3.5  # of a pilot's path, in the run's: a coarse step with twice the noise, and two fine ones
_FEWEST_PATHS, _MOST_FIRST_PATHS = 16, 2048
_WANTED_STEPS = 1000  # A pilot repeats a shorter run whole, and of a longer one only the end.
_FEWEST_STEPS = 16
_SHARE_OF_STEPS = 16
_LOOKS = 32
_SUMMARY_COST = 15  # of working out the differences, for each coordinate of each path
_MOST_VALUES = 2**16  # paths × coordinates, unless the fewest paths have more


def coupled_runs(
    solvers: Sequence[Solver],
    start: Array,
    watch: Callable[[Solver, Layout], Observers],
    *,
    until: float,
    options: RunOptions,
    activity: str,
    stopped: Callable[[Solver], Stepper] = lambda solver: solver,
) -> list[Observers]:
    """Run each solver for the time `until`, all on the same Brownian paths, and return its observers.

    `start` has a row for each path. Each step must be a multiple of the shortest. `stopped` may add an event.
    """
    shortest = min(solver.dt for solver in solvers)
    has_levy_area = any(solver.uses_levy_area for solver in solvers)
    results = []
    for solver in solvers:
        brownian = Brownian(has_levy_area, substeps=round(solver.dt / shortest))
        stepper = stopped(type(solver)(solver.sde, solver.dt, brownian, solver.start_time))
        length = {"paths": len(start), "steps": round(until / solver.dt)}
        results.append(
            run_paths(stepper, start, partial(watch, solver), **length, options=options, activity=activity)[1]
        )
    return results


class StepError(NamedTuple):
    """The largest relative error that the pilot is sure of, among the quantities that it looked at."""

    estimate: float
    least: float  # the lower end of its confidence interval
    quantity: str
    is_decided: bool  # whether the pilot knows on which side of 5% the errors lie

    @property
    def value(self) -> float:
        """The estimate, or 0 if it does not stand out from the pilot's own noise."""
        return self.estimate if self.least > 0 else 0.0

    def exceeds(self, limit: float = LARGEST_QUIET_ERROR) -> bool:
        """Return whether the estimate is above the limit, and the error is surely at least half of it."""
        return self.value > limit and self.least > limit / 2

    @property
    def amount(self) -> str:
        return f"about {self.value:.0%}" if self.value < 1 else "over 100%"


def unknown_step_error(failure: InputError) -> str:
    return f"The step's error is not known, because a pilot run with other noise failed. {failure}"


def extrapolated(differences: dict[str, Array], order: float) -> StepError:
    """Return the error at dt from each path's relative difference between dt and dt/2, as (paths, quantities)."""
    errors = np.hstack(list(differences.values())) / (1 - 2**-order)
    paths, count = errors.shape
    sizes = np.abs(errors.mean(axis=0))
    quantile = -scipy.special.stdtrit(paths - 1, _FALSE_ALARM / count)
    margins = quantile * errors.std(axis=0, ddof=1) / math.sqrt(paths)
    surest = int((sizes - margins).argmax())
    least = sizes[surest] - margins[surest]
    is_decided = least > LARGEST_QUIET_ERROR or (sizes + margins).max() < LARGEST_QUIET_ERROR
    name = list(differences)[surest * len(differences) // count]  # Each has as many quantities.
    return StepError(float(sizes[surest]), float(least), name, bool(is_decided))


def pilot_budget(run_work: float, free_work: float = _FREE_WORK) -> float:
    """Return the work, counted as the run's own steps are, that a pilot may spend."""
    return max(_SHARE_OF_RUN * run_work, free_work) / _PILOT_COST


def first_round(budget: float, path_work: float, most_paths: float) -> int:
    """Return the paths of the first round. A small budget goes on it whole, since each round has a cost of its own."""
    affordable = min(budget, max(budget / _GROWTH, _FREE_WORK / _PILOT_COST)) / path_work
    return max(int(min(affordable, most_paths)) // _FEWEST_PATHS, 1) * _FEWEST_PATHS


def until_decided(
    measure: Callable[[int], StepError], paths: int, path_work: float, budget: float, most_paths: float
) -> StepError:
    """Measure with ever more paths, for as long as the budget allows a round that is much larger than the last."""
    while True:
        error = measure(paths)
        budget -= paths * path_work + 2 * _ROUND_WORK / _PILOT_COST
        further = int(min(budget / path_work, _GROWTH * paths, most_paths))
        if error.is_decided or further < 3 * paths:
            return error
        paths = further


class MomentPilot(Trajectories):
    """The pilot for `simulate`. It looks at each coordinate's mean and variance, over time and at the end.

    As an observer of the run, it keeps the points from which it will start.
    """

    def __init__(self, solver: Solver, length: RunLength, options: RunOptions, layout: Layout) -> None:
        self._solver = solver
        self._burn_in = length.burn_in
        self._options = replace(options.for_pilot(), progress=options.progress and None)
        self._path_cost, step_cost = layout.launcher.path_cost, layout.launcher.step_cost
        total = length.total_steps
        # A tile of fewer than four paths is no quicker than one of four.
        self._budget = pilot_budget(total * (max(length.paths, 4) * self._path_cost + step_cost))
        wanted = min(total, max(total // _SHARE_OF_STEPS, _WANTED_STEPS))
        if step_cost:  # On arrays a step is dear however few the paths are, so half of the budget is kept for them.
            wanted = min(wanted, max(int(self._budget / 2 / step_cost), _FEWEST_STEPS))
        most_paths = min(_MOST_FIRST_PATHS, _MOST_VALUES / layout.size)
        self._first_paths = first_round(
            self._budget, wanted * self._path_cost + _SUMMARY_COST * layout.size, most_paths
        )
        steps = int(self._budget / (self._first_paths * self._path_cost + step_cost))
        self._length = min(wanted, max(steps, _FEWEST_STEPS))
        self._budget -= self._length * step_cost
        super().__init__([total - self._length], min(self._first_paths, length.paths), layout.size)

    def review(self) -> tuple[float, Notes]:
        """Return the largest relative error that the step size is known to leave, and any note on it."""
        try:
            error = self._measure(self.result()[0])
        except InputError as failure:
            return 0.0, (info("step-error-unknown", unknown_step_error(failure)),)
        if not error.exceeds():
            return error.value, ()
        amount = error.amount + (" of the paths' spread" if error.quantity == "mean" else "")
        text = (
            f"The step size alone moves a {error.quantity} by {amount}, going by a pilot run at half of it. Lower dt."
        )
        return error.value, ((unreliable if error.exceeds(_WARNED_ERROR) else info)("step-error", text),)

    def _measure(self, starts: Array) -> StepError:
        solver, (first_step,), size = self._solver, self.steps, starts.shape[1]
        pair = [
            type(solver)(solver.sde, dt, start_time=solver.time_at(first_step)) for dt in (solver.dt, solver.dt / 2)
        ]
        first_look = max(self._burn_in - first_step, 0)
        span = self._length - first_look
        count = min(span, _LOOKS, max(span // 8, 4))  # Recording a step costs about as much as taking it.
        looks = [first_look + -(-span * look // count) for look in range(1, count + 1)]
        origin = starts.mean(axis=0)

        def watch(level: Solver, layout: Layout) -> tuple[_PathMoments]:
            return (_PathMoments(looks if level is pair[0] else [2 * look for look in looks], origin, layout.paths),)

        def measure(paths: int) -> StepError:
            points = starts[np.arange(paths) % len(starts)]
            until = self._length * solver.dt
            runs = coupled_runs(
                pair, points, watch, until=until, options=self._options, activity="Measuring the step's error"
            )
            at_dt, at_half = (observer.result() for (observer,) in runs)
            return extrapolated(
                _moment_differences(at_dt, at_half, starts, from_start=first_look == 0), solver.weak_order
            )

        return until_decided(
            measure,
            self._first_paths,
            self._length * self._path_cost + _SUMMARY_COST * size,
            self._budget,
            8 * _MOST_VALUES / size,
        )


class _PathMoments(PointObserver[Array]):
    """Finds each path's mean and mean square about an origin, and its end. The result stacks the three."""

    def __init__(self, steps: list[int], origin: Array, paths: int) -> None:
        self.steps = steps
        self._origin = origin
        self._sums = np.zeros((3, paths, origin.size))

    def observe(self, block: Block, indices: slice, points: Array) -> None:
        means, squares, ends = self._sums[:, block.paths]
        deviations = points - self._origin
        ends[:] = deviations[-1]
        means += deviations.sum(axis=0) / len(self.steps)
        squares += np.square(deviations, out=deviations).sum(axis=0) / len(self.steps)

    def result(self) -> Array:
        return self._sums


def _moment_differences(coarse: Array, fine: Array, starts: Array, *, from_start: bool) -> dict[str, Array]:
    """Return each path's part in the relative differences of the means and the variances, over time and at the end.

    A mean is judged by the paths' spread. If they are watched `from_start`, that includes how far they have come.
    """

    def parts_of_variances(sums: Array) -> Array:
        means, squares, ends = sums
        centre = means.mean(axis=0)
        return np.array([squares - 2 * means * centre + centre**2, (ends - ends.mean(axis=0)) ** 2])

    fine_parts = parts_of_variances(fine)
    differences = parts_of_variances(coarse) - fine_parts
    fine_variances = fine_parts.mean(axis=1, keepdims=True)
    # Where paths draw together or have no noise, their own variance is no fair scale. Nor is rounding.
    rounding = 1e-12 * fine[1].mean(axis=0) + (1e-9 * starts.mean(axis=0)) ** 2 + 1e-300
    scales = np.maximum(fine_variances, starts.var(axis=0) / 2 if from_start else 0.0) + rounding
    # This is the delta method: a ratio's noise is that of its numerator, less its own value times the denominator's.
    ratios = differences.mean(axis=1, keepdims=True) / scales
    variances = (differences - ratios * (fine_parts - fine_variances)) / scales
    travel = fine[2].mean(axis=0) if from_start else 0.0
    means = (coarse - fine)[[0, 2]] / np.sqrt(np.maximum.accumulate(scales) + travel**2)
    return {"variance": np.hstack(list(variances)), "mean": np.hstack(list(means))}
