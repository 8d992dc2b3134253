"""dx = −S [Q H (x − x*) + λ D x] dt + √(η/b) S Q C^½ dW, assembled from a model's preconditioner Q.

S holds `lr_scale`. It and λ are diagonal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import ROUNDING_ALLOWANCE, Array, frozen
from sde_sim._support.memory import chunks
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, wrap_gaussian
from sde_sim.laws.linear_process import LinearProcess
from sde_sim.linalg import COORDINATES, Axes, Diagonal, Operator, as_operator
from sde_sim.optimizers import Optimizer, OptimizerSettings, Theory, unwrap_optimizer
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic

from .assumptions import require_confinement, with_provenance


@dataclass(frozen=True)
class Preconditioner:
    """Q. Where it would be infinite it is zero, and `flat` projects onto those directions."""

    operator: Operator
    flat: Operator | None = None


def _inverse_roots(values: Array) -> Array:
    roots = np.sqrt(values)
    return np.divide(1, roots, out=roots, where=values != 0)


@dataclass(frozen=True, eq=False)
class _DiagonalInverseRoot(Operator):
    """Worked out a part at a time, so that a large problem never holds it whole."""

    curvatures: Array
    is_diagonal = True

    @property
    def matrix(self) -> Array:
        return self.part(slice(None)).matrix

    def part(self, modes: slice) -> Operator:
        return Diagonal(_inverse_roots(self.curvatures[modes]))


def inverse_root(values: Array, axes: Axes = COORDINATES) -> Preconditioner:
    flat = values == 0
    projector = as_operator(axes.operator(flat.astype(float)).array) if flat.any() else None
    if axes is COORDINATES:
        return Preconditioner(_DiagonalInverseRoot(values), projector)
    return Preconditioner(axes.operator(_inverse_roots(values)), projector)


def spread_over(setting: float | Array, size: int) -> Diagonal:
    return Diagonal(np.broadcast_to(setting, size))


def assemble(
    problem: QuadraticLoss, optimizer: OptimizerSettings, adaptive: Callable[[], Preconditioner]
) -> LinearProcess:
    """`adaptive` gives the model's Q, which SGD does not use."""
    size = problem.curvatures.size
    chosen = (
        adaptive() if optimizer.adaptive else Preconditioner(spread_over(optimizer.moment_coefficients().gain, size))
    )
    drift, diffusion, forcing = _all_terms(problem, optimizer, chosen.operator)
    start = problem.location
    if (flat := chosen.flat) is not None:
        if problem.noise is not None:
            _require_quiet(flat, problem.noise_covariance)
        if not optimizer.decoupled:
            drift = _pinned(drift, flat, optimizer)
            forcing = drift.apply(start) if problem.minimum is None else forcing
            start = start if problem.minimum is None else frozen(start - flat.apply(start))
        elif problem.noise is None:
            diffusion = diffusion + spread_over(optimizer.lr_scale, size) @ flat  # the limit of σ^−½ σ^½
    spread = diffusion.array
    spread *= math.sqrt(optimizer.lr / optimizer.batch_size)
    return LinearProcess.checked(
        frozen(drift.array),
        frozen(spread),
        frozen(forcing) if forcing.any() else None,
        start=start if start.any() else None,
        multiplicities=problem.multiplicities,
    )


def _terms(
    problem: QuadraticLoss, optimizer: OptimizerSettings, q: Operator, modes: slice
) -> tuple[Operator, Operator, Array]:
    """The drift, the diffusion at η/b = 1, and the forcing."""
    location = problem.location[modes]
    scale = spread_over(optimizer.lr_scale, location.size)
    q = q.part(modes)
    pull = scale @ (q @ problem.hessian.part(modes))
    drift = pull + (scale if optimizer.decoupled else scale @ q) @ spread_over(optimizer.weight_decay, location.size)
    diffusion = scale @ (q @ problem.noise_covariance.part(modes).root())
    return drift, diffusion, (drift if problem.minimum is None else pull).apply(location)


def _all_terms(problem: QuadraticLoss, optimizer: OptimizerSettings, q: Operator) -> tuple[Operator, Operator, Array]:
    """Independent modes go in pieces: at large d, fresh memory for the temporaries would be most of the cost."""
    if optimizer.grouped or not all(part.is_diagonal for part in (q, problem.hessian, problem.noise_covariance)):
        return _terms(problem, optimizer, q, slice(None))
    size = problem.curvatures.size
    rates, spreads, forcing = (np.empty(size) for _ in range(3))
    for modes in chunks(size):
        drift, diffusion, forcing[modes] = _terms(problem, optimizer, q, modes)
        rates[modes] = drift.array
        spreads[modes] = diffusion.array
    return Diagonal(rates), Diagonal(spreads), forcing


def _pinned(drift: Operator, flat: Operator, optimizer: OptimizerSettings) -> Operator:
    """An ℓ2 term's rate is infinite where the loss is flat, and the variance zero.

    Any finite rate without noise has the same law. One a little off the other modes' average adds no stiffness
    and shares no eigenspace.
    """
    if optimizer.grouped and not flat.is_diagonal:
        raise InputError(
            f"With settings for each coordinate, this model has no limit for {optimizer.label} along directions of "
            "zero curvature that mix the coordinates. Set a floor (--floor) for the curvature."
        )
    flatness = flat.diagonal()
    moving = max(flatness.size - flatness.sum(), 1.0)
    return drift + (1.1 * drift.diagonal().sum() / moving or 1.0) * flat


def _require_quiet(flat: Operator, noise: Operator) -> None:
    if flat.diagonal_of_product(noise).sum() > ROUNDING_ALLOWANCE**2 * np.abs(noise.array).max():
        raise InputError(
            "The problem's gradient noise acts in directions of zero curvature, where the preconditioner is "
            "infinite. Set a floor (--floor) for the curvature."
        )


def paper_sde(problem: QuadraticLoss, optimizer: OptimizerSettings) -> LinearProcess:
    return assemble(problem, optimizer, lambda: inverse_root(problem.curvatures, problem.curvature.axes))


def lemma4(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    """The stationary law of the paper's SDE, from the printed formulas, with the true mean.

    For curvature σ, learning rate η, batch size b and weight decay λ:

        AdamW     variance η / (2b (√σ + λ))      mean √σ / (√σ + λ) x*
        Adam+ℓ2   variance η √σ / (2b (σ + λ))    mean σ / (σ + λ) x*

    >>> from sde_sim import AdamW
    >>> lemma4(Quadratic.from_diagonal([4.0], minimum=[5.0]), AdamW(lr=0.1, weight_decay=0.5, batch_size=2))
    Gaussian, d = 1, diagonal covariance
      mean       [4]
      variances  [0.01]
    """
    loss = unwrap_quadratic(problem)
    settings = unwrap_optimizer(optimizer)
    settings.require(Theory.LEMMA4)
    if settings.grouped and not loss.hessian.is_diagonal:
        raise InputError(
            "Lemma 4 treats each eigenvector of H alone, and settings for each coordinate couple them. "
            "sde(...).stationary() solves the same SDE."
        )
    return wrap_gaussian(modal_gaussian(loss, settings))


def modal_gaussian(problem: QuadraticLoss, optimizer: OptimizerSettings) -> GaussianLaw:
    """Lemma 4's law, or its like for SGD."""
    require_confinement(problem, optimizer)
    return with_provenance(_printed_law, problem, optimizer)


class ModalLaw(NamedTuple):
    variances: Array  # at lr / batch_size = 1
    shrinkage: Array  # the factor from x* to the mean
    rates: Array


def modal_law(sigma: Array, optimizer: OptimizerSettings, decay: float | Array) -> ModalLaw:
    root = np.sqrt(sigma)
    scale = optimizer.lr_scale
    if optimizer.decoupled:
        rates = root + decay
        variances = scale / 2 / rates
        shrinkage = root / rates
        rates *= scale
        return ModalLaw(variances, shrinkage, rates)
    curvature = sigma + decay
    if not optimizer.adaptive:
        gain = scale * optimizer.moment_coefficients().gain
        return ModalLaw(gain / 2 * sigma / curvature, sigma / curvature, gain * curvature)
    with np.errstate(divide="ignore"):
        return ModalLaw(scale / 2 * root / curvature, sigma / curvature, scale * curvature / root)


def _printed_law(problem: QuadraticLoss, optimizer: OptimizerSettings) -> GaussianLaw:
    axes = problem.curvature.axes
    size = problem.curvatures.size
    shrinks = problem.minimum is not None and problem.location.any()
    components = axes.into(problem.location) if shrinks else None
    variances = np.empty(size)
    shrunk = np.empty(size if shrinks else 0)
    # In pieces, the formulas' temporaries stay in cache.
    for modes in [slice(None)] if optimizer.grouped else chunks(size):
        law = modal_law(problem.curvatures[modes], optimizer, optimizer.weight_decay)
        variances[modes] = law.variances * (optimizer.lr / optimizer.batch_size)
        if components is not None:
            shrunk[modes] = law.shrinkage * components[modes]
    mean = axes.out_of(shrunk) if shrinks else problem.location
    return GaussianLaw(mean, axes.operator(frozen(variances)), problem.multiplicities)
