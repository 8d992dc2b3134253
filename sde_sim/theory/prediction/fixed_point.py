"""The mean and the second moment v at which an optimizer rests, for a given covariance of the weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError, OutOfRangeError
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.linalg import Diagonal, Operator, alike
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.rule import MomentCoefficients
from sde_sim.problems import Quadratic
from sde_sim.problems.batching import Batching, NoiseFactors
from sde_sim.problems.curvature import Curvature
from sde_sim.theory.assumptions import require_fit

_NEAREST_TO_LIMIT = 0.95  # v is never let fall so far that the step comes closer than this to the stability limit


def shuffled_batching(problem: Quadratic, optimizer: Optimizer) -> Batching | None:
    """Return the shuffled epochs that the optimizer makes of the examples, or None if it draws with replacement."""
    if not optimizer.shuffles:
        return None
    if problem.examples is None:
        raise InputError(
            'sampling="shuffle" needs examples to shuffle, and this problem has only the covariance of their noise. '
            "Build it with Quadratic.from_least_squares(X, y), whose save() keeps them for the commands, and leave "
            'out noise="hessian". Or use sampling="replacement".'
        )
    return Batching(examples=len(problem.examples.targets), batch_size=optimizer.batch_size, sampling="shuffle")


@dataclass(frozen=True, eq=False)
class FixedPoint:
    mean: Array
    gradient: Array  # the mean gradient, any ℓ2 term included
    noise: Operator  # S, a minibatch's covariance
    second_moment: Array  # v
    preconditioner: Array  # Q
    at_stability_limit: bool  # v is up only because the step would otherwise be unstable
    converged: bool

    def fraction_of_v(self, part: Array) -> Array:
        """Return `part` / v in each coordinate, or 0 where v is 0."""
        return np.divide(part, self.second_moment, out=np.zeros(part.size), where=self.second_moment > 0)


def require_weights(problem: Quadratic, optimizer: Optimizer) -> None:
    """Refuse a problem that does not say what each weight is, as a bare spectrum does not."""
    problem.curvature.require_basis("What the real optimizer does")
    if problem.center_norm is not None:
        raise InputError("What the real optimizer does depends on each weight. Give center, not center_norm.")
    require_fit(problem, optimizer)


def in_coordinates(problem: Quadratic, optimizer: Optimizer) -> Quadratic:
    """Return the problem with a coordinate for each entry, or refuse it as `require_weights` does.

    If the coordinates do not matter to the optimizer, each node of a spectrum serves as one.
    """
    if not problem.curvature.has_basis and optimizer.is_rotation_invariant:
        nodes = problem.curvature
        problem = replace(problem, curvature=Curvature(values=nodes.values, signed=nodes.signed, policy=nodes.policy))
    require_weights(problem, optimizer)
    return problem


class RegularisedQuadratic:
    """A quadratic loss together with an optimizer's rates, weight decay and minibatch noise, for each coordinate."""

    def __init__(self, problem: Quadratic, optimizer: Optimizer) -> None:
        require_weights(problem, optimizer)
        self.problem = problem
        self.optimizer = optimizer
        self.batching = shuffled_batching(problem, optimizer)  # None with replacement
        self.factors = NoiseFactors.with_replacement(optimizer.batch_size)
        if self.batching is not None:
            self.factors = self.batching.shuffled_noise_factors()
        self.coefficients = MomentCoefficients(*map(float, optimizer.moment_coefficients()))
        self.scale = np.broadcast_to(optimizer.lr_scales, problem.dim)
        weight_decay = np.broadcast_to(optimizer.weight_decays, problem.dim)
        none = np.broadcast_to(0.0, problem.dim)
        self.decay = weight_decay if optimizer.decoupled else none  # λ, where it bypasses the preconditioner
        self.l2 = none if optimizer.decoupled else weight_decay  # λ, where it joins the gradient
        self.curvature = alike(problem.hessian_operator + Diagonal(self.l2), problem.noise_covariance)[0]  # G
        if problem.center is not None:
            self._require_within_reach(np.abs(problem.center))

    def _require_within_reach(self, sizes: Array) -> None:
        farthest = (self.decay * sizes).argmax()
        if self.decay[farthest] * sizes[farthest] >= 1:
            raise OutOfRangeError(
                f"AdamW cannot rest at this center: it has an entry of size {sizes[farthest]:g}, and weight decay "
                f"keeps that weight within 1 / weight_decay = {1 / self.decay[farthest]:g}. Lower weight_decay."
            )

    @property
    def rates(self) -> Array:
        """Each coordinate's learning rate."""
        return self.optimizer.lr * self.scale

    @property
    def shrink(self) -> Array:
        """The share of x that decoupled decay removes in a step."""
        return self.rates * self.decay

    @cached_property
    def _rates_over_limit(self) -> Array:
        return self.rates / self.coefficients.stability_limit(self.shrink)

    def stiffness(self, preconditioner: Array) -> Array:
        """Return, for each coordinate, the largest eigenvalue of Q G that it takes part in."""
        root = Diagonal(np.sqrt(preconditioner))
        return (root @ self.curvature @ root).bounds()

    def share_of_stability_limit(self, preconditioner: Array) -> Array:
        """Return how near each coordinate's step is to overshooting. The step is stable while all are below 1."""
        return self.stiffness(preconditioner * self._rates_over_limit)

    @cached_property
    def _least_second_moment(self) -> Array:
        """The smallest v that keeps the step stable."""
        eps_inside = self.coefficients.eps_inside
        eps_outside = self.coefficients.eps_outside
        diagonal = self.curvature.diagonal()
        coupling = self.stiffness(np.divide(1, diagonal, out=np.zeros(diagonal.size), where=diagonal > 0))
        root = np.maximum(diagonal * coupling * self._rates_over_limit / _NEAREST_TO_LIMIT - eps_outside, 0)
        return np.maximum(root**2 - eps_inside, 0.0 if eps_inside or eps_outside else 1e-100)

    def noise_at(self, mean: Array, covariance: Operator | None = None) -> Operator:
        """Return S, averaged over weights of this mean and covariance."""
        return self.factors.second * self.problem.noise_at(mean, covariance)

    def _mean_and_gradient(
        self, preconditioner: Array, step_bias: Array | float, gradient_bias: Array | float
    ) -> tuple[Array, Array]:
        """Return the mean and the mean gradient that solve Q (gradient + step_bias) + decay · mean = 0."""
        mean = self.problem.location
        decay_as_l2 = self.decay / preconditioner
        residual = (self.l2 + decay_as_l2) * mean + step_bias + gradient_bias
        if self.problem.center is None and residual.any():  # without decay the system may be singular
            mean = mean - (self.curvature + Diagonal(decay_as_l2)).solve(residual)
        return mean, -decay_as_l2 * mean - step_bias

    def solve_fixed_point(
        self,
        *,
        motion: Array | None = None,
        covariance: Operator | None = None,
        step_bias: Array | float = 0.0,
        gradient_bias: Array | float = 0.0,
        start: Array | None = None,
        tolerance: float = 1e-3,
        noise_only: bool = False,
    ) -> FixedPoint:
        """Solve v = diag S + gradient² + motion by iteration from `start`, for weights of this `covariance`.

        Without a `motion`, it is estimated as if the coordinates were independent. `noise_only` takes v = diag S.
        The two biases are those of `Fluctuations`.
        """
        noise = self.noise_at(self.problem.location, covariance)
        least = self._least_second_moment
        v = np.maximum(noise.diagonal(), least) if start is None else start
        for _ in range(round(-60 * np.log10(tolerance))):
            preconditioner = 1 / self.coefficients.denominator(v)
            mean, gradient = self._mean_and_gradient(preconditioner, step_bias, gradient_bias)
            noise = self.noise_at(mean, covariance)
            next_v = np.maximum(noise.diagonal(), 0)
            at_limit = False
            if self.optimizer.adaptive and not noise_only:
                independent_motion = next_v * self.rates * preconditioner * self.curvature.diagonal() / 2
                next_v = next_v + gradient**2 + (independent_motion if motion is None else motion)
                at_limit = bool((next_v < least).any())
                next_v = np.maximum(next_v, least)
            converged = bool((np.abs(next_v - v) <= tolerance * next_v).all())
            if converged:
                break
            v = np.maximum(next_v, np.where(least > 0, 1e-100, 0.0))
        return FixedPoint(mean, gradient, noise, v, preconditioner, at_limit, converged)


def effective_preconditioner(system: RegularisedQuadratic, preconditioner: Operator) -> Operator:
    """Return the matrix that turns a steady gradient into the velocity of x, momentum and `lr_scale` included."""
    return Diagonal(system.coefficients.gain * system.scale) @ preconditioner


def frozen_process(
    system: RegularisedQuadratic, preconditioner: Operator, mean: Array, noise: Operator
) -> OrnsteinUhlenbeck:
    """Return the linear SDE that the optimizer follows about `mean` while its preconditioner and S stay fixed."""
    q = effective_preconditioner(system, preconditioner)
    drift = q @ system.curvature + Diagonal(system.scale * system.decay)
    diffusion = math.sqrt(system.optimizer.lr) * (q @ noise.root())
    return OrnsteinUhlenbeck(drift.array, diffusion.array, drift.apply(mean), start=system.problem.location)
