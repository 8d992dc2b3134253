"""dx = −[Q H (x − x*) + λ D x] dt + √(η/b) Q C^½ dW, assembled from a model's preconditioner Q."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import ROUNDING_ALLOWANCE, Array, frozen
from sde_sim.errors import InputError
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import arrays as linear
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic

UNCONFINED = (
    "Some curvatures are zero and weight_decay is 0, so nothing holds those modes and there is no stationary law. "
    "Set a floor (--floor) for the curvature, or a positive weight_decay (--weight-decay)."
)


@dataclass(frozen=True)
class Preconditioner:
    """Q. Where it would be infinite it is zero, and `flat` projects onto those directions."""

    operator: Array
    flat: Array | None = None


def inverse_root(values: Array, basis: Array | None = None) -> Preconditioner:
    flat = values == 0
    inverse = np.divide(1, np.sqrt(values), out=np.zeros(values.size), where=~flat)
    projector = linear.from_eigen(flat.astype(float), basis) if flat.any() else None
    return Preconditioner(linear.from_eigen(inverse, basis), projector)


def require_confinement(problem: Quadratic, optimizer: Optimizer) -> None:
    if optimizer.weight_decay == 0 and problem.curvatures.min() == 0:
        raise InputError(UNCONFINED)


def assemble(problem: Quadratic, optimizer: Optimizer, adaptive: Callable[[], Preconditioner]) -> OrnsteinUhlenbeck:
    """`adaptive` gives the model's Q, which SGD does not use."""
    fixed = np.broadcast_to(optimizer._gain, problem.curvatures.shape)
    preconditioner = adaptive() if optimizer.adaptive else Preconditioner(fixed)
    q, flat, noise = preconditioner.operator, preconditioner.flat, problem.noise
    pull = linear.product(q, problem.hessian)
    drift = linear.total(pull, optimizer.weight_decay * (np.ones(len(q)) if optimizer.decoupled else q))
    root = linear.from_eigen(np.sqrt(problem.curvatures), problem._basis) if noise is None else linear.root(noise)
    diffusion = linear.product(q, root)
    start = problem._location
    if flat is not None:
        if noise is not None:
            _require_quiet(flat, noise)
        if not optimizer.decoupled:
            # The rate there is infinite and the variance zero. Any finite rate without noise has the same law.
            # One a little off the other modes' average adds no stiffness and shares no eigenspace.
            moving = max(len(q) - linear.diagonal_of(flat).sum(), 1.0)
            drift = linear.total(drift, (1.1 * linear.diagonal_of(drift).sum() / moving or 1.0) * flat)
            start = start if problem.minimum is None else frozen(start - linear.apply(flat, start))
        elif noise is None:
            diffusion = linear.total(diffusion, flat)  # the limit of σ^−½ σ^½
    forcing = linear.apply(drift if problem.minimum is None else pull, problem._location)
    diffusion *= math.sqrt(optimizer.lr / optimizer.batch_size)
    return OrnsteinUhlenbeck(
        frozen(drift),
        frozen(diffusion),
        frozen(forcing) if forcing.any() else None,
        start=start if start.any() else None,
        multiplicities=problem.multiplicities,
    )


def _require_quiet(flat: Array, noise: Array) -> None:
    if linear.diagonal_of(linear.product(flat, noise)).sum() > ROUNDING_ALLOWANCE**2 * np.abs(noise).max():
        raise InputError(
            "The problem's gradient noise acts in directions of zero curvature, where the preconditioner is "
            "infinite. Set a floor (--floor) for the curvature."
        )
