"""Where an optimizer's mean and second moment balance each other, for a given spread of the paths."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError, OutOfRangeError
from sde_sim.linalg import arrays as linear
from sde_sim.linalg.decomposition import eigvalsh
from sde_sim.optimizers import Optimizer, rule
from sde_sim.problems import Quadratic

_HELD_EDGE = 0.95  # v is never let fall so far that the step comes closer than this to the stability limit


@dataclass(frozen=True, eq=False)
class Balance:
    mean: Array
    gradient: Array  # the mean gradient, any ℓ2 term included
    noise: Array  # S, a minibatch's covariance
    second_moment: Array  # v
    preconditioner: Array  # Q
    held: bool  # v is up only because the step would otherwise be unstable
    converged: bool

    def share(self, part: Array) -> Array:
        """Of v, in each coordinate."""
        return np.divide(part, self.second_moment, out=np.zeros(part.size), where=self.second_moment > 0)


class Landscape:
    """A problem as an optimizer sees it. Its operators are all vectors, or all matrices."""

    def __init__(self, problem: Quadratic, optimizer: Optimizer, *, dense: bool = False) -> None:
        if problem.center_norm is not None:
            raise InputError("What the real optimizer does depends on each weight. Give center, not center_norm.")
        self.problem, self.optimizer = problem, optimizer
        self.rule = rule.Coefficients(*map(float, optimizer._coefficients(1.0 if optimizer._never_settles else np.inf)))
        noise = problem.hessian if problem.noise is None else problem.noise
        self.dense = dense or noise.ndim == 2 or problem.hessian.ndim == 2
        shaped = linear.as_matrix if self.dense else np.asarray
        self.curvature = shaped(linear.total(problem.hessian, np.full(problem.dim, self.rule.l2)))  # G
        self._noise = shaped(noise) / optimizer.batch_size
        self.decay = self.rule.shrink / self.rule.step  # λ where it is decoupled
        if problem.center is not None and self.decay * (reach := np.abs(problem.center).max()) >= 1:
            raise OutOfRangeError(
                f"AdamW cannot rest at this center: it has an entry of size {reach:g}, and weight decay keeps every "
                f"weight within 1 / weight_decay = {1 / self.decay:g}. Lower weight_decay."
            )

    @property
    def stability_limit(self) -> float:
        """The largest eigenvalue of Q G for which a step is stable."""
        return max(2 - self.rule.shrink, 1e-3) * (1 + self.rule.m_keep) / (self.rule.m_take * self.rule.step)

    def stiffness(self, preconditioner: Array) -> Array:
        """The eigenvalues of Q G; for a matrix, only the largest."""
        if not self.dense:
            return preconditioner * self.curvature
        root = np.sqrt(preconditioner)
        return eigvalsh(root[:, None] * self.curvature * root)[-1:]

    @cached_property
    def _least_second_moment(self) -> Array:
        diagonal, c = linear.diagonal_of(self.curvature), self.rule
        reach = self.stiffness(np.divide(1, diagonal, out=np.zeros(diagonal.size), where=diagonal > 0))
        root = np.maximum(diagonal * reach / (_HELD_EDGE * self.stability_limit) - c.eps_outside, 0)
        return np.maximum(root**2 - c.eps_inside, 0.0 if c.eps_inside or c.eps_outside else 1e-100)

    def noise_at(self, mean: Array, spread: Array | None = None) -> Array:
        examples = self.problem._examples
        return self._noise if examples is None else examples.covariance(mean, spread) / self.optimizer.batch_size

    def _rest(self, preconditioner: Array, bias: Array | float) -> tuple[Array, Array]:
        """The mean and the mean gradient that solve Q (gradient + bias) + decay · mean = 0."""
        mean, drag = self.problem._location, self.decay / preconditioner
        if self.problem.center is None:
            system, pull = linear.total(self.curvature, drag), (self.rule.l2 + drag) * mean + bias
            if pull.any():  # without decay the system may be singular
                mean = mean - (np.linalg.solve(system, pull) if self.dense else pull / system)
        return mean, -drag * mean - bias

    def balance(
        self,
        *,
        swing: Array | None = None,
        spread: Array | None = None,
        bias: Array | float = 0.0,
        start: Array | None = None,
        tolerance: float = 1e-3,
        noise_only: bool = False,
    ) -> Balance:
        """Solve v = diag S + gradient² + swing, where swing = diag(G M G) for paths of covariance M = `spread`.

        Without a swing, one is guessed as if the coordinates were independent. `noise_only` takes v = diag S.
        """
        noise = self.noise_at(self.problem._location, spread)
        moment = np.maximum(linear.diagonal_of(noise), self._least_second_moment) if start is None else start
        for _ in range(round(-60 * np.log10(tolerance))):
            preconditioner = 1 / rule.denominator(self.rule, moment)
            mean, gradient = self._rest(preconditioner, bias)
            noise = self.noise_at(mean, spread)
            wanted, held = np.maximum(linear.diagonal_of(noise), 0), False
            if self.optimizer.adaptive and not noise_only:
                guess = wanted * self.rule.step * preconditioner * linear.diagonal_of(self.curvature) / 2
                wanted = wanted + gradient**2 + (guess if swing is None else swing)
                held = bool((wanted < self._least_second_moment).any())
                wanted = np.maximum(wanted, self._least_second_moment)
            converged = bool((np.abs(wanted - moment) <= tolerance * wanted).all())
            if converged:
                break
            moment = np.maximum(wanted, 1e-100 * (self._least_second_moment > 0))
        return Balance(mean, gradient, noise, moment, preconditioner, held, converged)
