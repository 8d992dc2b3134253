"""A run with an event: stepping paths until they have all stopped, or until the steps or the work are spent.

Work is counted in updates of about a nanosecond, as in `integrate.planning.lengths`. So the limits depend on neither
the machine nor the threads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.notes import Notes, unreliable
from sde_sim.errors import InputError
from sde_sim.integrate.driver import Block, Observer
from sde_sim.integrate.events import Event, Stopped, boundaries_met
from sde_sim.integrate.options import RunOptions
from sde_sim.integrate.planning.lengths import WORK_LIMIT
from sde_sim.integrate.run_paths import Layout, run_paths
from sde_sim.integrate.solvers import Solver
from sde_sim.integrate.step_error import (
    LARGEST_QUIET_ERROR,
    StepError,
    coupled_runs,
    extrapolated,
    pilot_budget,
    unknown_step_error,
    until_decided,
)
from sde_sim.integrate.stepper import Stepper
from sde_sim.integrate.traced_steps import TracedEnsemble

NO_END = 2**60  # steps
_DEFAULT_WORK = 3e10  # about half a minute on one core
_FEWEST_COSTED_PATHS = 32  # A tile of fewer is hardly quicker.
_CHECK_GROWTH = 1.1  # The paths are counted whenever the steps have grown by this factor.
_FEWEST_STEPS = 20  # that a path should take on average
_FREE_PILOT_WORK = 5e7  # Exit times are so noisy that a short run's share would decide nothing.
_FEWEST_PILOT_PATHS, _MOST_FIRST_PILOT_PATHS = 16, 256
_MOST_PILOT_VALUES = 2**20  # paths × coordinates


@dataclass(frozen=True, eq=False)
class Passages:
    exit_step: Array  # for each path, from 0; infinite if it never stopped
    boundary: Array  # the one at which each path stopped
    steps: int  # for how long all the paths were watched

    @property
    def mean_steps(self) -> float:
        return float(np.minimum(self.exit_step + 0.5, self.steps).mean())


class _Progress(NamedTuple):
    """How far a block has come."""

    steps: int = 0
    work: Array | float = 0.0  # of each of its groups
    stopped: int = 0  # paths


class FirstPassage(Observer[TracedEnsemble, Passages]):
    """Ends a block once its paths have stopped, or it has taken its steps, or it has spent its share of the work."""

    def __init__(self, steps: float, layout: Layout) -> None:
        self.launcher = launcher = layout.launcher
        self._paths = layout.paths
        step_work = launcher.path_cost * max(layout.paths, _FEWEST_COSTED_PATHS) + launcher.step_cost
        self.most_steps = WORK_LIMIT / step_work  # A longer run is not taken as given, and gets the default work.
        self._steps = int(min(steps, NO_END))
        self._budget = _DEFAULT_WORK / layout.paths if steps > self.most_steps else math.inf  # for each path
        self._exit_step = np.full(layout.paths, np.inf)
        self._boundary = np.zeros(layout.paths, int)
        # These know a block by its first path.
        self._progress: dict[int, _Progress] = {}
        self._ended: dict[int, float] = {}  # the steps for which any paths that are left were watched
        self._share_of_budget = 0.0

    def save_steps(self) -> Iterator[int]:
        step = 0
        while step < self._steps:
            # Machine code takes many steps in the time of one look, while on arrays a stopped path is worth dropping.
            shortest_gap = min(max(3 * step, 16), 256) if self.launcher.backend == "numba" else 1
            step = min(max(step + shortest_gap, int(_CHECK_GROWTH * step)), self._steps)
            yield step

    def observe(self, block: Block, ensemble: TracedEnsemble, step: int) -> None:
        """Note the paths that have stopped, and take them out of the ensemble."""
        first_path, paths = block.paths.start, ensemble.paths
        state = ensemble.state()
        stopped = state["weight"][:, 0] < 1
        exits = {name: values[stopped] for name, values in state.items()}
        self._exit_step[paths[stopped]] = exits["steps"][:, 0] - 1
        self._boundary[paths[stopped]] = boundaries_met(exits)
        remaining = len(paths) - len(exits["x"])
        last = self._progress.get(first_path, _Progress())
        sizes, step_work = self._step_work(block, paths)
        work = last.work + (step - last.steps) * step_work
        self._progress[first_path] = _Progress(step, work, stopped=block.shape[0] - remaining)
        self._share_of_budget = share = float((work / sizes).max() / self._budget)
        if not remaining or step == self._steps or share >= 1:
            self._ended[first_path] = step if remaining else math.inf
        elif remaining < len(paths):
            ensemble.keep(~stopped)

    def _step_work(self, block: Block, running: Array) -> tuple[Array, Array]:
        """Return the size of each group of paths that has a budget of its own, and the work of that group's step."""
        launcher = self.launcher
        if launcher.backend != "numba":
            return np.array([block.shape[0]]), np.array([launcher.path_cost * len(running) + launcher.step_cost])
        # The blocks depend on the threads, and the groups do not. A group that has any paths left pays for a tile.
        sizes, counts = np.diff(block.edges), np.diff(running.searchsorted(block.edges))
        least = np.minimum(sizes * max(_FEWEST_COSTED_PATHS / self._paths, 1), _FEWEST_COSTED_PATHS)
        return sizes, launcher.path_cost * np.maximum(counts, least * (counts > 0))

    def done(self, block: Block) -> bool:
        return block.paths.start in self._ended

    @property
    def share_done(self) -> float:
        share_stopped = sum(each.stopped for each in self._progress.copy().values()) / self._paths
        return min(max(share_stopped, self._share_of_budget), 1.0)

    def result(self) -> Passages:
        steps = int(min(*self._ended.values(), max(each.steps for each in self._progress.values())))
        return Passages(np.where(self._exit_step < steps, self._exit_step, np.inf), self._boundary, steps)


def _watch(steps: float, layout: Layout) -> tuple[FirstPassage]:
    return (FirstPassage(steps, layout),)


def _survival_weights(paths: int, options: RunOptions) -> Array:
    """Return 1 / U for each path, as `Stopped` takes them. A coarse and a fine run get the same."""
    return 1 / (1 - np.random.default_rng(options.key).random(paths))


def first_passage(stepper: Stepper, event: Event, start: Array, steps: float, options: RunOptions) -> FirstPassage:
    """Watch the paths, which are the rows of `start`, for up to this many steps."""
    _, (observer,) = run_paths(
        Stopped(stepper, event, _survival_weights(len(start), options)),
        start,
        partial(_watch, steps),
        paths=len(start),
        steps=int(min(steps, NO_END)),
        options=options,
        activity="Waiting for the paths to leave",
    )
    return observer


def step_notes(pair: list[Solver], event: Event, start: Array, run: FirstPassage, options: RunOptions) -> Notes:
    """Say if the step is too long for the mean time. `pair` has the run's solver, and that for half of its step."""
    passages = run.result()
    if np.isinf(passages.exit_step).all():
        return ()
    try:
        error = _step_error(pair, event, start, passages, run.launcher.path_cost, options.for_pilot())
    except InputError as failure:
        return (unreliable("step-error-unknown", unknown_step_error(failure)),)
    if error.exceeds():
        effect = f"The step size alone changes the mean time by {error.amount}"
        return (unreliable("step-error", f"{effect}, going by a pilot run at half of it. Lower dt."),)
    if passages.mean_steps < _FEWEST_STEPS:
        text = f"A path takes only {passages.mean_steps:.1f} steps on average, which is too coarse. Lower dt."
        return (unreliable("few-steps", text),)
    return ()


def _step_error(
    pair: list[Solver], event: Event, start: Array, passages: Passages, path_cost: float, options: RunOptions
) -> StepError:
    """Measure the error in the mean time, over as long as the run itself watched its paths."""
    until = passages.steps * pair[0].dt

    def measure(paths: int) -> StepError:
        runs = coupled_runs(
            pair,
            start[np.arange(paths) % len(start)],
            lambda solver, layout: _watch(round(until / solver.dt), layout),
            until=until,
            options=options,
            activity="Measuring the step's error",
            stopped=partial(Stopped, event=event, weights=_survival_weights(paths, options)),
        )
        at_dt, at_half = (observer.result() for (observer,) in runs)
        horizon = passages.steps  # Either pilot may have been cut shorter, by the limit on its work.
        for run, steps_in_one in ((at_dt, 1), (at_half, 2)):
            if np.isinf(run.exit_step).any():
                horizon = min(horizon, run.steps // steps_in_one)
        times = np.minimum(at_dt.exit_step + 0.5, horizon)
        finer_times = np.minimum((at_half.exit_step + 0.5) / 2, horizon)
        # Whatever the solver, a Brownian bridge between its steps leaves an error of the first order.
        return extrapolated({"time": ((times - finer_times) / finer_times.mean())[:, None]}, order=1)

    path_work = path_cost * passages.mean_steps
    budget = pilot_budget(len(start) * path_work, _FREE_PILOT_WORK)
    first_paths = int(np.clip(budget / path_work, _FEWEST_PILOT_PATHS, _MOST_FIRST_PILOT_PATHS))
    most_paths = _MOST_PILOT_VALUES / start.shape[1]
    error = until_decided(measure, first_paths, path_work, budget, most_paths)
    if error.estimate > 2 * LARGEST_QUIET_ERROR and not error.exceeds():  # A large error is worth being sure of.
        error = until_decided(measure, first_paths, path_work, 8 * budget, most_paths)
    return error
