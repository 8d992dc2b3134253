"""An optimizer on any `Problem`, as a stepper, and the choice of the fastest way to run it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, agree
from sde_sim.errors import DivergenceError, InputError
from sde_sim.integrate.backends.protocol import Launcher
from sde_sim.integrate.ensemble import numpy_launcher
from sde_sim.integrate.events import Stopping, StoppingEnsemble
from sde_sim.integrate.options import RunOptions
from sde_sim.integrate.solvers import Stepper
from sde_sim.integrate.traced_steps import TracedStep, trace_optimizer, trace_rule
from sde_sim.integrate.verification import FastPathDiffers, Sample, verify_rule
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec
from sde_sim.problems import Objective, Problem, Quadratic, checked_quadratic
from sde_sim.problems.objective import ObjectiveLoss, TracedGradient
from sde_sim.problems.problem import HeavyTailed, is_heavy
from sde_sim.theory.prediction.fixed_point import require_weights
from sde_sim.theory.prediction.predict import gradient_at_location


class OptimizerStepper(Stepper):
    """Its noise is each path's minibatch gradient, and its time counts the steps."""

    dt = 1.0

    def __init__(self, problem: Problem, spec: OptimizerSpec, batch_size: int) -> None:
        self._problem = problem
        self._spec = spec
        self._batch_size = batch_size
        self.lr = 0.0  # that of the latest step

    def init(self, x: Array) -> None:
        from .kernels.rules import OptimizerState  # Numba is slow to import.

        paths, self._size = x.shape
        self._coefficients = CoefficientTable(self._spec)
        self._state = OptimizerState(self._spec.rule, np.tile(self._spec.groups(slice(0, self._size)), paths))

    def state(self, name: str) -> Array:
        """Return one of the rule's named states, such as Adam's "v", with a row for each path."""
        return self._state.state[name].reshape(-1, self._size)

    def keep_paths(self, kept: Array) -> None:
        self._state.keep(np.repeat(kept, self._size))

    def draw_noise(self, step: int, x: Array, rng: np.random.Generator) -> Array:
        return self._problem.minibatch_gradient(x, self._batch_size, rng)

    def step(self, t: float, x: Array, gradient: Array) -> Array:
        moved = x.copy()

        def take_one_step(table: Array, _: int) -> int:
            self.lr = table[0, 0]
            return self._state.move(table, 0, moved.ravel(), gradient.ravel(), self._coefficients.divergence_distance)

        self._coefficients.advance(1, take_one_step)
        return moved

    def divergence(self, step: int, before: Array) -> DivergenceError:
        return self._spec.divergence(step)


@dataclass(frozen=True, eq=False)
class OptimizerRoute:
    """One way to run an optimizer on a problem: with plain calls, with a compiled gradient, or with a traced step."""

    problem: Problem
    spec: OptimizerSpec
    batch_size: int
    traced: TracedGradient | None = None
    traced_step: TracedStep | None = None

    def accelerated(self, start: Array, *, may_compile: bool) -> Self:
        """Return the route with an Objective's gradient traced, or else compiled if that is worth Numba's seconds."""
        from sde_sim.tracing.untraced import compile_gradient  # Numba is slow to import.

        loss = self.problem
        if not isinstance(loss, ObjectiveLoss):
            return self
        points = np.atleast_2d(start)[:1]
        traced = TracedGradient.from_loss(loss, points.shape[1])
        if traced is not None and (step := trace_optimizer(traced, self.spec, self.batch_size)):
            return replace(self, traced=traced, traced_step=step)
        if not may_compile or loss.objective.vectorised:
            return self
        loop = compile_gradient(loss.objective.stochastic_gradient)
        if loop is None:
            return self
        try:
            loop(np.array(points), 1, np.random.default_rng(0))
        except Exception:  # Numba compiles at the first call, and its errors have no common base.
            return self
        return replace(self, problem=ObjectiveLoss(loss.objective, loop))

    def launcher(self, size: int, threads: int, stopping: Stopping | None = None) -> Launcher[StoppingEnsemble]:
        from sde_sim.integrate.backends.numba.ensemble import numba_launcher

        stepper = OptimizerStepper(self.problem, self.spec, self.batch_size)
        fused = numba_launcher(stepper, self.traced_step, size, threads, stopping=stopping)
        backend = "arrays+numba" if self.is_compiled else "arrays"
        independent = self.traced is not None and self.traced.entrywise
        return fused or numpy_launcher(stepper, size, backend, independent=independent, stopping=stopping)

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.problem, ObjectiveLoss) and self.problem.compiled_gradient is not None

    def verify(self, samples: list[Sample]) -> None:
        """Check at these points that the gradient and the update are what Python gives."""
        rng = np.random.default_rng(0)

        def gradient(points: Array) -> Array:
            return self.problem.minibatch_gradient(points, self.batch_size, rng)

        for _, points in samples:
            if not self._gradients_agree(points):
                raise FastPathDiffers
        verify_rule(self.spec, samples, gradient, trace_rule(self.spec) if self.traced else None)

    def _gradients_agree(self, points: Array) -> bool:
        if self.traced is not None:
            try:
                return agree(*self.traced.with_same_draws(points))
            except ValueError:  # It asked for other draws than in its trace. A real error will show in the plain run.
                return False
        if isinstance(self.problem, ObjectiveLoss) and self.is_compiled:
            routes = self.problem, ObjectiveLoss(self.problem.objective)
            compiled, plain = (route.minibatch_gradient(points, 2, np.random.default_rng(0)) for route in routes)
            return agree(compiled, plain)
        return True


def problem_and_start(
    subject: Quadratic | Objective,
    optimizer: Optimizer,
    x0: ArrayLike | None,
    tail_index: float | None,
    options: RunOptions,
) -> tuple[Problem, Array, RunOptions]:
    """Check what the user gave for an `OptimizerStepper`. The options come back with the paths that x0 implies."""
    problem: Problem
    if isinstance(subject, Objective):
        if x0 is None:
            raise InputError("An Objective has no start and no dimension of its own. Give x0.")
        if optimizer.shuffles:
            raise InputError(
                'sampling="shuffle" needs examples to shuffle, and an Objective draws its own in stochastic_gradient. '
                'Use sampling="replacement", or Quadratic.from_least_squares(X, y).'
            )
        points = np.atleast_1d(check.real_array("x0", x0))
        start, options = options.with_start(points, np.zeros(points.shape[-1]))
        optimizer.require_size(start.shape[-1])
        problem = ObjectiveLoss(subject)
        problem.require_own_noise(np.atleast_2d(start)[0])
    else:
        quadratic = checked_quadratic(subject)
        require_weights(quadratic, optimizer)
        if optimizer.shuffles:
            raise InputError('escape and tail_index draw independent batches. Use sampling="replacement".')
        start, options = options.with_start(x0, quadratic.location)
        problem = replace(quadratic, gradient_at_location=gradient_at_location(quadratic, optimizer))
    if is_heavy(tail_index):
        problem = HeavyTailed(problem, tail_index)
    return problem, start, options
