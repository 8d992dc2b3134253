"""An optimizer on any `Problem`, as a stepper. Only its update rule is compiled, and its gradients come from Python."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.optimizers import OptimizerSettings
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec
from sde_sim.problems import Objective, Problem, Quadratic, unwrap_quadratic
from sde_sim.problems.objective import ObjectiveLoss
from sde_sim.problems.problem import HeavyTailed, is_heavy
from sde_sim.theory.prediction.fixed_point import require_weights
from sde_sim.theory.prediction.predict import gradient_at_location

from .options import RunOptions
from .solvers import Stepper


class OptimizerStepper(Stepper):
    """Its noise is each path's minibatch gradient, and its time counts the steps."""

    dt = 1.0

    def __init__(self, problem: Problem, spec: OptimizerSpec, batch_size: int) -> None:
        self._problem = problem
        self._spec = spec
        self._batch_size = batch_size
        self.lr = 0.0  # that of the latest step

    def init(self, x: Array) -> None:
        from .backends.numba.optimizer.rules import OptimizerState  # Numba is slow to import.

        paths, self._size = x.shape
        self._coefficients = CoefficientTable(self._spec)
        self._state = OptimizerState(self._spec.rule, np.tile(self._spec.groups(slice(0, self._size)), paths))

    def state(self, name: str) -> Array:
        """Return one of the rule's named states, such as Adam's "v", with a row for each path."""
        return self._state.state[name].reshape(-1, self._size)

    def keep_paths(self, kept: Array) -> None:
        self._state.keep(np.repeat(kept, self._size))

    def draw_noise(self, x: Array, rng: np.random.Generator) -> Array:
        return self._problem.minibatch_gradient(x, self._batch_size, rng)

    def step(self, t: float, x: Array, gradient: Array) -> Array:
        moved = x.copy()

        def take_one_step(table: Array, _: int) -> int:
            self.lr = table[0, 0]
            return self._state.move(table, 0, moved.ravel(), gradient.ravel(), self._coefficients.divergence_distance)

        self._coefficients.advance(1, take_one_step)
        return moved


def problem_and_start(
    subject: Quadratic | Objective,
    optimizer: OptimizerSettings,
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
    else:
        quadratic = unwrap_quadratic(subject)
        require_weights(quadratic, optimizer)
        if optimizer.shuffles:
            raise InputError('escape and tail_index draw independent batches. Use sampling="replacement".')
        start, options = options.with_start(x0, quadratic.location)
        problem = replace(quadratic, gradient_at_location=gradient_at_location(quadratic, optimizer))
    if is_heavy(tail_index):
        problem = HeavyTailed(problem, tail_index)
    return problem, start, options
