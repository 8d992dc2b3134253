"""Weights that the loss does not depend on, such as a dead unit's. They have no curvature and no noise."""

from dataclasses import replace

import numpy as np

from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import as_operator
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic
from sde_sim.problems.least_squares import Examples


def dead_weights(problem: Quadratic) -> Array:
    """A floor that was put under their curvature does not bring a center's weights to life."""
    curvature = problem._curvature.given if problem._place.is_center else problem.hessian
    flat = np.abs(curvature).reshape(len(curvature), -1).max(axis=1)
    noise = problem._loss.covariance.diagonal()
    rounding = 0.0 if problem._hessian.is_diagonal else flat.size * EPSILON
    return (flat <= rounding * flat.max()) & (noise <= rounding * noise.max())


def where_dead_weights_rest(problem: Quadratic, optimizer: Optimizer) -> Quadratic:
    """No gradient can balance their decay, so a center has them at zero."""
    decaying = dead_weights(problem) & (optimizer._decay > 0)
    if not problem._place.is_center or not decaying.any():
        return problem
    return replace(problem, _place=replace(problem._place, point=frozen(np.where(decaying, 0.0, problem._location))))


class LivePart:
    """A problem and an optimizer without those weights, which act on no other."""

    def __init__(self, problem: Quadratic, optimizer: Optimizer) -> None:
        dead = dead_weights(problem)
        if dead.all():
            raise InputError("The problem has no curvature and no noise, so there is nothing to predict.")
        self._live = np.flatnonzero(~dead)
        self._resting = np.where(optimizer._decay > 0, 0.0, problem._location)
        self.problem = problem
        self.optimizer = optimizer
        self.notes: tuple[str, ...] = ()
        if dead.any():
            self.problem = self._restricted(problem)
            self.optimizer = replace(
                optimizer, **{name: getattr(optimizer, name).array[self._live] for name in optimizer._lengths}
            )
        if optimizer.adaptive and not optimizer.decoupled and (dead & (optimizer._decay > 0)).any():
            self.notes = (
                f"Weights with no curvature and no noise ({dead.sum():,} here) are given no variance. "
                f"{optimizer.label} may keep them rattling within about lr of zero.",
            )

    def _entries(self, array: Array) -> tuple[Array, ...]:
        return np.ix_(*[self._live] * array.ndim)

    def _restricted(self, problem: Quadratic) -> Quadratic:
        hessian = frozen(problem.hessian[self._entries(problem.hessian)])
        examples = problem._examples
        return replace(
            problem,
            noise=None if problem.noise is None else problem.noise[self._entries(problem.noise)],
            _curvature=problem._curvature.of(hessian, "abs", None),
            _place=replace(problem._place, point=problem._location[self._live]),
            _examples=examples and Examples(examples.features[:, self._live], examples.targets),
        )

    def among_all(self, values: Array, others: Array | float = 0.0) -> Array:
        """A vector or a matrix over the live weights, with `others` for the dead ones."""
        if len(values) == self._resting.size:
            return values
        whole = np.full((self._resting.size,) * values.ndim, others)
        whole[self._entries(values)] = values
        return whole

    def whole_law(self, law: Gaussian) -> Gaussian:
        """Decay takes a dead weight to zero. Without decay it stays where it is."""
        if law.mean.size == self._resting.size:
            return law
        covariance = as_operator(self.among_all(law._covariance.array))
        return Gaussian._of(self.among_all(law.mean, self._resting), covariance)
