"""The paper's model, Q = H^−½, and its stationary law as Lemma 4 prints it."""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array, frozen
from sde_sim._support.memory import chunks
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, wrap_gaussian
from sde_sim.laws.linear_process import LinearProcess
from sde_sim.optimizers import Optimizer, OptimizerSettings, Theory, unwrap_optimizer
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic

from .assembly import assemble, inverse_root, require_confinement
from .caveats import with_provenance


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
