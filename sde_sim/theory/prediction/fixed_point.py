"""The epochs that an optimizer makes of a problem's examples.

Where an optimizer's mean and second moment balance each other, for a given spread of the paths.

The linear SDE that an optimizer follows while its preconditioner stays fixed.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError, OutOfRangeError
from sde_sim.laws.linear_process import LinearProcess
from sde_sim.linalg import Diagonal, Operator, alike
from sde_sim.optimizers import OptimizerSettings
from sde_sim.optimizers.rule import MomentCoefficients
from sde_sim.problems import QuadraticLoss
from sde_sim.problems.batching import Batching, NoiseFactors
from sde_sim.theory.assumptions import require_fit


def shuffled_batching(problem: QuadraticLoss, optimizer: OptimizerSettings) -> Batching | None:
    """None for batches that are drawn with replacement."""
    if not optimizer.shuffles:
        return None
    if problem.examples is None:
        raise InputError(
            'sampling="shuffle" needs examples to shuffle, and this problem has only the covariance of their noise. '
            "Build it with Quadratic.from_least_squares(X, y), whose save() keeps them for the commands, and leave "
            'out noise="hessian". Or use sampling="replacement".'
        )
    return Batching(examples=len(problem.examples.targets), batch_size=optimizer.batch_size, sampling="shuffle")


_HELD_EDGE = 0.95  # v is never let fall so far that the step comes closer than this to the stability limit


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
        """Of v, in each coordinate."""
        return np.divide(part, self.second_moment, out=np.zeros(part.size), where=self.second_moment > 0)


def require_weights(problem: QuadraticLoss, optimizer: OptimizerSettings) -> None:
    problem.curvature.require_basis("What the real optimizer does")
    if problem.center_norm is not None:
        raise InputError("What the real optimizer does depends on each weight. Give center, not center_norm.")
    require_fit(problem, optimizer)


class RegularisedQuadratic:
    """A problem as an optimizer with a linearisation sees it."""

    def __init__(self, problem: QuadraticLoss, optimizer: OptimizerSettings) -> None:
        require_weights(problem, optimizer)
        self.problem = problem
        self.optimizer = optimizer
        self.epoch = shuffled_batching(problem, optimizer)
        self.factors = (
            self.epoch.shuffled_noise_factors() if self.epoch else NoiseFactors.with_replacement(optimizer.batch_size)
        )
        self.coefficients = MomentCoefficients(*map(float, optimizer.moment_coefficients()))
        self.scale = np.broadcast_to(optimizer.lr_scale, problem.dim)
        self.decay = np.broadcast_to(
            optimizer.weight_decay * optimizer.decoupled, problem.dim
        )  # λ where it is decoupled
        self.l2 = np.broadcast_to(optimizer.weight_decay * (not optimizer.decoupled), problem.dim)
        self.curvature = alike(problem.hessian + Diagonal(self.l2), problem.noise_covariance)[0]  # G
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
    def _load(self) -> Array:
        """Each coordinate's rate over its stability limit."""
        return self.rates / self.coefficients.stability_limit(self.shrink)

    def stiffness(self, preconditioner: Array) -> Array:
        """For each coordinate, the largest eigenvalue of Q G that it takes part in."""
        root = Diagonal(np.sqrt(preconditioner))
        return (root @ self.curvature @ root).bounds()

    def edge(self, preconditioner: Array) -> Array:
        """The step is stable while this is below 1."""
        return self.stiffness(preconditioner * self._load)

    @cached_property
    def _least_second_moment(self) -> Array:
        form = self.coefficients
        diagonal = self.curvature.diagonal()
        reach = self.stiffness(np.divide(1, diagonal, out=np.zeros(diagonal.size), where=diagonal > 0))
        root = np.maximum(diagonal * reach * self._load / _HELD_EDGE - form.eps_outside, 0)
        return np.maximum(root**2 - form.eps_inside, 0.0 if form.eps_inside or form.eps_outside else 1e-100)

    def noise_at(self, mean: Array, spread: Operator | None = None) -> Operator:
        return self.factors.second * self.problem.noise_at(mean, spread)

    def _rest(self, preconditioner: Array, bias: Array | float, tilt: Array | float) -> tuple[Array, Array]:
        """The mean and the mean gradient that solve Q (gradient + bias) + decay · mean = 0.

        The batches' gradients exceed the loss's by `tilt` on average.
        """
        mean = self.problem.location
        drag = self.decay / preconditioner
        pull = (self.l2 + drag) * mean + bias + tilt
        if self.problem.center is None and pull.any():  # without decay the system may be singular
            mean = mean - (self.curvature + Diagonal(drag)).solve(pull)
        return mean, -drag * mean - bias

    def solve_fixed_point(
        self,
        *,
        swing: Array | None = None,
        spread: Operator | None = None,
        bias: Array | float = 0.0,
        tilt: Array | float = 0.0,
        start: Array | None = None,
        tolerance: float = 1e-3,
        noise_only: bool = False,
    ) -> FixedPoint:
        """Solve v = diag S + gradient² + swing, where swing = diag(G M G) for paths of covariance M = `spread`.

        Without a swing, one is guessed as if the coordinates were independent. `noise_only` takes v = diag S.
        """
        noise = self.noise_at(self.problem.location, spread)
        least = self._least_second_moment
        moment = np.maximum(noise.diagonal(), least) if start is None else start
        for _ in range(round(-60 * np.log10(tolerance))):
            preconditioner = 1 / self.coefficients.denominator(moment)
            mean, gradient = self._rest(preconditioner, bias, tilt)
            noise = self.noise_at(mean, spread)
            wanted = np.maximum(noise.diagonal(), 0)
            held = False
            if self.optimizer.adaptive and not noise_only:
                motion = (
                    wanted * self.rates * preconditioner * self.curvature.diagonal() / 2 if swing is None else swing
                )
                wanted = wanted + gradient**2 + motion
                held = bool((wanted < least).any())
                wanted = np.maximum(wanted, least)
            converged = bool((np.abs(wanted - moment) <= tolerance * wanted).all())
            if converged:
                break
            moment = np.maximum(wanted, 1e-100 * (least > 0))
        return FixedPoint(mean, gradient, noise, moment, preconditioner, held, converged)


def effective_preconditioner(landscape: RegularisedQuadratic, preconditioner: Operator) -> Operator:
    """How fast a steady gradient moves x."""
    return Diagonal(landscape.coefficients.gain * landscape.scale) @ preconditioner


def frozen_process(
    landscape: RegularisedQuadratic, preconditioner: Operator, mean: Array, noise: Operator
) -> LinearProcess:
    """About a given mean. `noise` is a minibatch's."""
    q = effective_preconditioner(landscape, preconditioner)
    drift = q @ landscape.curvature + Diagonal(landscape.scale * landscape.decay)
    diffusion = math.sqrt(landscape.optimizer.lr) * (q @ noise.root())
    return LinearProcess.checked(drift.array, diffusion.array, drift.apply(mean), start=landscape.problem.location)
