"""A user's problem as the plain array path takes it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Objective, Problem, Quadratic, require_problem
from sde_sim.problems.objective import ObjectiveLoss
from sde_sim.problems.problem import HeavyTailed, is_heavy
from sde_sim.theory.prediction.fixed_point import require_weights
from sde_sim.theory.prediction.predict import gradient_at_location

from .options import starting_points


@dataclass(frozen=True, eq=False)
class _QuadraticProblem(Problem):
    """Its loss is zero at `start`, where its gradient is `tilt`."""

    quadratic: Quadratic
    tilt: Array | float
    start: Array

    def loss(self, points: Array) -> Array:
        return np.asarray(self.quadratic._loss.loss(points) + (self.tilt * (points - self.start)).sum(axis=1))

    def gradient(self, points: Array) -> Array:
        return self.quadratic._loss.gradient(points) + self.tilt

    def example_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        return self.quadratic._loss.example_gradients(points, rng) + self.tilt

    def gradients(self, points: Array, batch: int, rng: np.random.Generator) -> Array:
        if self.quadratic._examples is not None:
            return super().gradients(points, batch, rng)
        exact = self.gradient(points)
        return np.asarray(exact + (self.example_gradients(points, rng) - exact) / math.sqrt(batch))


def array_problem(
    problem: Quadratic | Objective,
    optimizer: Optimizer,
    x0: ArrayLike | None,
    paths: int | None,
    tail_index: float | None,
) -> tuple[Problem, Array, int | None]:
    """Also where the paths start, and how many that implies."""
    found: Problem
    if isinstance(problem, Objective):
        if x0 is None:
            raise InputError("An Objective has no start and no dimension of its own. Give x0.")
        if optimizer._shuffles:
            raise InputError(
                'sampling="shuffle" needs examples to shuffle, and an Objective draws its own in stochastic_gradient. '
                'Use sampling="replacement", or Quadratic.from_least_squares(X, y).'
            )
        points = np.atleast_1d(check.real_array("x0", x0))
        start, paths = starting_points(points, np.zeros(points.shape[-1]), paths)
        optimizer._require_size(start.shape[-1])
        found = ObjectiveLoss(problem, start)
    else:
        require_problem(problem)
        require_weights(problem, optimizer)
        if optimizer._shuffles:
            raise InputError('escape and tail_index draw independent batches. Use sampling="replacement".')
        start, paths = starting_points(x0, problem._location, paths)
        found = _QuadraticProblem(problem, gradient_at_location(problem, optimizer), problem._location)
    return HeavyTailed(found, tail_index, found.start) if is_heavy(tail_index) else found, start, paths
