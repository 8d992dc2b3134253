"""Weights that the loss does not depend on, such as a dead unit's. They have no curvature and no noise."""

from dataclasses import replace

import numpy as np

from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import GaussianLaw
from sde_sim.linalg import as_operator
from sde_sim.optimizers import OptimizerSettings
from sde_sim.problems import QuadraticLoss
from sde_sim.problems.least_squares import Examples


def dead_weights(problem: QuadraticLoss) -> Array:
    """A floor that was put under their curvature does not bring a center's weights to life."""
    curvature = problem.curvature.given if problem.is_center else problem.hessian.array
    flat = np.abs(curvature).reshape(len(curvature), -1).max(axis=1)
    noise = problem.noise_covariance.diagonal()
    rounding = 0.0 if problem.hessian.is_diagonal else flat.size * EPSILON
    return (flat <= rounding * flat.max()) & (noise <= rounding * noise.max())


def where_dead_weights_rest(problem: QuadraticLoss, optimizer: OptimizerSettings) -> QuadraticLoss:
    """No gradient can balance their decay, so a center has them at zero."""
    decaying = dead_weights(problem) & (optimizer.weight_decay > 0)
    if not problem.is_center or not decaying.any():
        return problem
    return replace(problem, location=frozen(np.where(decaying, 0.0, problem.location)))


class LivePart:
    """A problem and an optimizer without those weights, which act on no other."""

    def __init__(self, problem: QuadraticLoss, optimizer: OptimizerSettings) -> None:
        dead = dead_weights(problem)
        if dead.all():
            raise InputError("The problem has no curvature and no noise, so there is nothing to predict.")
        self._live = np.flatnonzero(~dead)
        self._resting = np.where(optimizer.weight_decay > 0, 0.0, problem.location)
        self.problem = problem
        self.optimizer = optimizer
        self.notes: tuple[str, ...] = ()
        if dead.any():
            self.problem = self._restricted(problem)
            self.optimizer = optimizer.with_settings(
                **{name: getattr(optimizer, name)[self._live] for name in optimizer.per_coordinate}
            )
        if optimizer.adaptive and not optimizer.decoupled and (dead & (optimizer.weight_decay > 0)).any():
            self.notes = (
                f"Weights with no curvature and no noise ({dead.sum():,} here) are given no variance. "
                f"{optimizer.label} may keep them rattling within about lr of zero.",
            )

    def _entries(self, array: Array) -> tuple[Array, ...]:
        return np.ix_(*[self._live] * array.ndim)

    def _restricted(self, problem: QuadraticLoss) -> QuadraticLoss:
        hessian = frozen(problem.hessian.array[self._entries(problem.hessian.array)])
        examples = problem.examples
        return replace(
            problem,
            noise=None if problem.noise is None else problem.noise[self._entries(problem.noise)],
            curvature=problem.curvature.from_given(hessian, "abs", None),
            location=problem.location[self._live],
            examples=examples and Examples(examples.features[:, self._live], examples.targets),
        )

    def among_all(self, values: Array, others: Array | float = 0.0) -> Array:
        """A vector or a matrix over the live weights, with `others` for the dead ones."""
        if len(values) == self._resting.size:
            return values
        whole = np.full((self._resting.size,) * values.ndim, others)
        whole[self._entries(values)] = values
        return whole

    def whole_law(self, law: GaussianLaw) -> GaussianLaw:
        """Decay takes a dead weight to zero. Without decay it stays where it is."""
        if law.mean.size == self._resting.size:
            return law
        covariance = as_operator(self.among_all(law.covariance.array))
        return GaussianLaw(self.among_all(law.mean, self._resting), covariance)
