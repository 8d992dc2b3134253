"""Watching a process or an optimizer until its paths stop: on the fastest route that verifies, and with a pilot run."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.integrate.events import Event, Stopping
from sde_sim.integrate.options import RunOptions, core_count
from sde_sim.integrate.sde import SDE, Diffusion, linear_as_diffusion
from sde_sim.integrate.solvers import Solver, choose_solver
from sde_sim.integrate.step_error import StepError, extrapolated, until_decided
from sde_sim.integrate.verification import SAMPLED_PATHS, Sample, fastest_verified, verify_solver
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.optimizer_runs.stepper import OptimizerRoute
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.schedule import OptimizerSpec, Schedule
from sde_sim.problems import Problem

from .passage import NO_END, PassagePlan, Passages

_FEWEST_STEPS = 20  # that a path should take on average
_FIRST_PILOT_PATHS = 256
_FEWEST_PILOT_PATHS = 16
_FREE_WORK = 2e8  # updates that a pilot may always spend


class Watched(NamedTuple):
    plan: PassagePlan
    passages: Passages
    notes: list[str]


@dataclass(frozen=True, eq=False)
class OptimizerWatch:
    problem: Problem
    optimizer: Optimizer
    event: Event
    start: Array  # a row for each path
    options: RunOptions

    def run(self, steps: float) -> Watched:
        paths, size = self.start.shape
        stopping = Stopping(self.event, np.ones(paths))

        def run(route: OptimizerRoute) -> Watched:
            route.verify([Sample(0, self.start[:SAMPLED_PATHS])])
            plan = PassagePlan.for_optimizer(route, stopping, size, self.options.threads or core_count())
            passages = plan.run(self.start, steps, self.options)
            route.verify(passages.samples)
            return Watched(plan, passages, [])

        advice = "Lower lr, or check that the gradients are finite."
        spec = OptimizerSpec.from_schedule(Schedule(self.optimizer), NO_END, advice=advice)
        plain = OptimizerRoute(self.problem, spec, self.optimizer.batch_size)
        return fastest_verified(run, plain.accelerated(self.start, may_compile=True), plain)


@dataclass(frozen=True, eq=False)
class ProcessWatch:
    process: Diffusion | OrnsteinUhlenbeck
    method: str | None
    dt: float
    event: Event
    start: Array  # a row for each path
    options: RunOptions

    @property
    def takes_exact_steps(self) -> bool:
        is_diagonal = isinstance(self.process, OrnsteinUhlenbeck) and self.process.is_diagonal
        return is_diagonal and self.method in (None, "exact")

    def run(self, steps: float) -> Watched:
        def run(sde: SDE) -> Watched:
            solver = choose_solver(None if self.takes_exact_steps else self.method, sde)(sde, self.dt)
            verify_solver(solver, [Sample(0, sde.probes)])
            plan, passages = self._watch(solver, self.start, steps, self.options)
            verify_solver(solver, [sample for sample in passages.samples if sample.step < steps])
            return Watched(plan, passages, self._step_notes(solver, plan, passages))

        plain = self._sde(self.dt)
        return fastest_verified(run, plain.accelerated(may_compile=True), plain)

    def _sde(self, dt: float) -> SDE:
        if isinstance(self.process, Diffusion):
            return SDE.plain(self.process, self.start, dt)
        linear = self.process
        if self.takes_exact_steps and linear.multiplicities is None:
            # With these coefficients, an Euler step is the exact transition.
            exact = linear.transition(dt)
            linear = OrnsteinUhlenbeck(-exact.change / dt, np.sqrt(exact.covariance / dt), exact.offset / dt)
        return SDE.plain(linear_as_diffusion(linear), self.start, dt)

    def _watch(self, solver: Solver, start: Array, steps: float, options: RunOptions) -> tuple[PassagePlan, Passages]:
        generator = np.random.default_rng(options.key)
        stopping = Stopping(self.event, survival_weights=1 / (1 - generator.random(len(start))))
        options = replace(options, key=int(generator.integers(2**64, dtype=np.uint64)))
        plan = PassagePlan.for_solver(solver, stopping, options.threads or core_count())
        return plan, plan.run(start, steps, options)

    def _step_notes(self, solver: Solver, plan: PassagePlan, passages: Passages) -> list[str]:
        if np.isinf(passages.exit_step).all():
            return []
        try:
            error = self._step_error(solver, plan, passages)
        except InputError as failure:
            return [f"The step's error is not known, because a pilot run with other noise failed. {failure}"]
        if error.is_large:
            amount = f"about {error.value:.0%}" if error.value < 1 else "over 100%"
            return [
                f"The step size alone changes the mean time by {amount}, going by a pilot run at half of it. Lower dt."
            ]
        if passages.mean_steps < _FEWEST_STEPS:
            return [f"A path takes only {passages.mean_steps:.1f} steps on average, which is too coarse. Lower dt."]
        return []

    def _step_error(self, solver: Solver, plan: PassagePlan, passages: Passages) -> StepError:
        """Measure the error in the mean time, over as long as the run itself watched its paths."""
        half = self.dt / 2
        fine_sde = self._sde(half).accelerated(may_compile=False) if self.takes_exact_steps else solver.sde
        coarse = solver.on_coarse_path()
        fine = type(solver)(fine_sde, half).on_fine_path()
        options = self.options.for_pilot()

        def measure(paths: int) -> StepError:
            start = np.resize(self.start, (paths, self.start.shape[1]))
            _, at_dt = self._watch(coarse, start, passages.steps, options)
            _, at_half = self._watch(fine, start, 2 * passages.steps, options)
            horizon = passages.steps  # Either pilot may have been cut shorter, by the limit on its work.
            for run, steps_in_one in ((at_dt, 1), (at_half, 2)):
                if np.isinf(run.exit_step).any():
                    horizon = min(horizon, run.steps // steps_in_one)
            times = np.minimum(at_dt.exit_step + 0.5, horizon)
            finer_times = np.minimum((at_half.exit_step + 0.5) / 2, horizon)
            # Whatever the solver, a Brownian bridge between its steps leaves an error of the first order.
            return extrapolated({"time": ((times - finer_times) / finer_times.mean())[:, None]}, order=1)

        # A pilot's path costs three of the run's, and in all it may cost about as much as the run.
        affordable = max(len(self.start), _FREE_WORK / (plan.path_cost * passages.mean_steps)) / 3
        first_paths = int(np.clip(affordable, _FEWEST_PILOT_PATHS, _FIRST_PILOT_PATHS))
        return until_decided(measure, first_paths, min(affordable, math.ceil(2**20 / self.start.shape[1])))
