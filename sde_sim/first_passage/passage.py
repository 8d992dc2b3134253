"""A run with an event: stepping paths until they have all stopped, or until the steps or the work are spent.

Work is counted in updates of about a nanosecond, as in `integrate.planning.lengths`. So the limits depend on neither
the machine nor the threads.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import Launcher
from sde_sim.integrate.driver import Block, Observer
from sde_sim.integrate.ensemble import numpy_launcher
from sde_sim.integrate.events import LossLevel, Stopping, StoppingEnsemble
from sde_sim.integrate.execution import even_edges
from sde_sim.integrate.options import RunOptions
from sde_sim.integrate.planning.lengths import WORK_LIMIT
from sde_sim.integrate.solvers import Solver
from sde_sim.integrate.terms import PYTHON_CALL, ConstantTerm
from sde_sim.integrate.traced_steps import TracedStep, trace_solver
from sde_sim.integrate.verification import SAMPLED_PATHS, Sample
from sde_sim.optimizer_runs.stepper import OptimizerRoute
from sde_sim.problems import Problem, Quadratic
from sde_sim.problems.objective import ObjectiveLoss
from sde_sim.problems.problem import HeavyTailed
from sde_sim.tracing.machine_code import calls_ufunc

_DEFAULT_WORK = 3e10  # about half a minute on one core
_TILE = 128  # paths that the Numba ensemble steps together
_CHECK_GROWTH = 1.1  # The paths are counted whenever the steps have grown by this factor.
NO_END = 2**62  # steps
_KEPT_SAMPLES = 12

# What things cost, in updates.
_FUSED_DRAW = 2
_FUSED_OPERATION = 0.15
_FUSED_UFUNC = 5  # an operation that is not arithmetic, such as a sine
_NUMPY_COORDINATE = 40
_NUMPY_STEP = 4e4  # however few paths are left


@dataclass(frozen=True, eq=False)
class Passages:
    exit_step: Array  # for each path, from 0; infinite if it never stopped
    boundary: Array  # the one at which each path stopped
    steps: int  # for how long the paths were watched
    samples: list[Sample]  # some points that the paths went through

    @property
    def mean_steps(self) -> float:
        return float(np.minimum(self.exit_step + 0.5, self.steps).mean())


@dataclass(frozen=True, eq=False)
class PassagePlan:
    launcher: Launcher[StoppingEnsemble]
    path_cost: float  # of one step of one path

    @classmethod
    def for_solver(cls, solver: Solver, stopping: Stopping, threads: int) -> Self:
        from sde_sim.integrate.backends.numba.ensemble import numba_launcher  # Numba is slow to import.

        sde = solver.sde
        traced = trace_solver(solver, with_diffusion=True)
        fused = numba_launcher(solver, traced, sde.dim, threads, stopping=stopping)
        if traced is not None and fused is not None:
            return cls(fused, _fused_cost(traced, sde.dim))
        cost = _NUMPY_COORDINATE * sde.dim + 2 * (sde.drift.cost + sde.diffusion.cost)
        if sde.has_matrix:
            cost += sde.dim * sde.noises / (8 if isinstance(sde.diffusion, ConstantTerm) else 0.25)
        if isinstance(stopping.event, LossLevel) and _is_called_for_each_path(stopping.event.problem):
            cost += 2 * PYTHON_CALL  # for the loss and its gradient
        return cls(numpy_launcher(solver, sde.dim, sde.route, stopping=stopping), cost)

    @classmethod
    def for_optimizer(cls, route: OptimizerRoute, stopping: Stopping, size: int, threads: int) -> Self:
        launcher = route.launcher(size, threads, stopping)
        if launcher.backend == "numba":
            assert route.traced_step is not None
            return cls(launcher, _fused_cost(route.traced_step, size))
        problem = route.problem.problem if isinstance(route.problem, HeavyTailed) else route.problem
        is_gaussian = isinstance(problem, Quadratic) and problem.examples is None
        evaluations = 2 if is_gaussian else route.batch_size + 1  # the gradients, and then the event
        cost = _NUMPY_COORDINATE * size
        if isinstance(problem, Quadratic) and not problem.hessian_operator.is_diagonal:
            cost += size**2 // 16
        if _is_called_for_each_path(problem):
            cost += PYTHON_CALL
        return cls(launcher, evaluations * cost)

    @property
    def is_compiled(self) -> bool:
        return self.launcher.backend == "numba"

    def work(self, steps: float, path_steps: float) -> float:
        """Return the cost of this many steps, whose numbers of paths add up to `path_steps`."""
        return self.path_cost * path_steps + (0 if self.is_compiled else _NUMPY_STEP * steps)

    def most_steps(self, paths: int) -> float:
        """Return the longest run that is taken as the user gave it. A longer one gets the default work."""
        return WORK_LIMIT / self.work(1, max(paths, _TILE))

    def run(
        self, start: Array, steps: float, options: RunOptions, activity: str = "Waiting for the paths to leave"
    ) -> Passages:
        """Watch the paths, which are the rows of `start`, for up to this many steps."""
        paths, size = start.shape
        budget = math.inf
        if steps > self.most_steps(paths):
            if self.is_compiled:  # Its blocks cannot share a budget, so each gets the steps that all could afford.
                steps = min(steps, math.ceil(_DEFAULT_WORK / self.path_cost / max(paths, _TILE)))
            else:
                steps = min(steps, math.ceil(_DEFAULT_WORK / self.path_cost))
                budget = _DEFAULT_WORK
        tiles = -(-paths // _TILE)
        edges = np.minimum(_TILE * even_edges(tiles, min(self.launcher.capacity.workers, tiles)), paths)
        blocks = [Block(slice(0, size), edges[index : index + 2]) for index in range(len(edges) - 1)]
        observer = _FirstPassage(self, (paths, size), int(steps), budget)
        self.launcher.run(start, blocks, [observer], steps=int(steps), options=options, activity=activity)
        return observer.result()


def _fused_cost(step: TracedStep, size: int) -> float:
    operations = sum(_FUSED_UFUNC if calls_ufunc(each) else _FUSED_OPERATION for each in step.program.operations)
    return (operations + _FUSED_DRAW * len(step.uniform_streams) * step.draws) * (size if step.entrywise else 1)


def _is_called_for_each_path(problem: Problem) -> bool:
    return isinstance(problem, ObjectiveLoss) and not problem.objective.vectorised


class _FirstPassage(Observer[StoppingEnsemble, Passages]):
    """Ends a block once its paths have stopped, or it has taken `steps` steps, or it has spent the budget."""

    def __init__(self, plan: PassagePlan, shape: tuple[int, int], steps: int, budget: float) -> None:
        self._plan = plan
        self._steps = steps
        self._budget = budget
        self._exit_step = np.empty(shape[0])
        self._boundary = np.empty(shape[0], int)
        self._samples: list[Sample] = []
        self._steps_watched = 0
        self._share_of_budget = 0.0
        self._lock = threading.Lock()
        # These two know a block by its first path.
        self._ended_blocks: set[int] = set()
        self._stopped_paths: dict[int, int] = {}

    def save_steps(self) -> Iterator[int]:
        step = 0
        while step < self._steps:
            shortest_gap = min(max(3 * step, 4), 256) if self._plan.is_compiled else 1
            step = min(max(step + shortest_gap, int(_CHECK_GROWTH * step)), self._steps)
            yield step

    def observe(self, block: Block, ensemble: StoppingEnsemble, step: int) -> None:
        active = ensemble.count_active()
        self._stopped_paths[block.paths.start] = block.shape[0] - active
        self._share_of_budget = self._plan.work(step, ensemble.exits.path_steps) / self._budget
        if active and block.paths.start == 0:
            self._samples.append(Sample(step, ensemble.positions()[:SAMPLED_PATHS].copy()))
        if active and step < self._steps and self._share_of_budget < 1:
            return
        self._exit_step[block.paths] = ensemble.exits.exit_step
        self._boundary[block.paths] = ensemble.exits.boundary
        with self._lock:
            self._ended_blocks.add(block.paths.start)
            self._steps_watched = max(self._steps_watched, step)

    def done(self, block: Block) -> bool:
        return block.paths.start in self._ended_blocks

    @property
    def share_done(self) -> float:
        share_stopped = sum(self._stopped_paths.copy().values()) / len(self._exit_step)
        return min(max(share_stopped, self._share_of_budget), 1.0)

    def result(self) -> Passages:
        samples = self._samples[:: max(len(self._samples) // _KEPT_SAMPLES, 1)]
        return Passages(self._exit_step, self._boundary, self._steps_watched, samples)
