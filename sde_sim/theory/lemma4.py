"""The paper's model, Q = H^−½, and its stationary law as Lemma 4 prints it."""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array, frozen
from sde_sim._support.workspace import HOST
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.optimizers import Optimizer, Theory, require_optimizer
from sde_sim.problems import Quadratic, require_problem

from .assembly import assemble, inverse_root, require_confinement
from .caveats import with_provenance


def paper_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    return assemble(problem, optimizer, lambda: inverse_root(problem.curvatures, problem._curvature.axes))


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
    require_problem(problem)
    require_optimizer(optimizer)
    optimizer._require(Theory.LEMMA4)
    if optimizer._grouped and not problem._hessian.is_diagonal:
        raise InputError(
            "Lemma 4 treats each eigenvector of H alone, and settings for each coordinate couple them. "
            "sde(...).stationary() solves the same SDE."
        )
    return modal_gaussian(problem, optimizer)


def modal_gaussian(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    """Lemma 4's law, or its like for SGD."""
    require_confinement(problem, optimizer)
    return with_provenance(_printed_law, problem, optimizer)


class ModalLaw(NamedTuple):
    variances: Array  # at lr / batch_size = 1
    shrinkage: Array  # the factor from x* to the mean
    rates: Array


def modal_law(sigma: Array, optimizer: Optimizer, decay: float | Array) -> ModalLaw:
    root = np.sqrt(sigma)
    scale = optimizer._scale
    if optimizer.decoupled:
        rates = root + decay
        variances = scale / 2 / rates
        shrinkage = root / rates
        rates *= scale
        return ModalLaw(variances, shrinkage, rates)
    curvature = sigma + decay
    if not optimizer.adaptive:
        gain = scale * optimizer._moment_coefficients().gain
        return ModalLaw(gain / 2 * sigma / curvature, sigma / curvature, gain * curvature)
    with np.errstate(divide="ignore"):
        return ModalLaw(scale / 2 * root / curvature, sigma / curvature, scale * curvature / root)


def _printed_law(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    axes = problem._curvature.axes
    size = problem.curvatures.size
    shrinks = problem.minimum is not None and problem._location.any()
    components = axes.into(problem._location) if shrinks else None
    variances = np.empty(size)
    shrunk = np.empty(size if shrinks else 0)
    # In pieces, the formulas' temporaries stay in cache.
    for modes in [slice(None)] if optimizer._grouped else HOST.pieces(size):
        law = modal_law(problem.curvatures[modes], optimizer, optimizer._decay)
        variances[modes] = law.variances * (optimizer.lr / optimizer.batch_size)
        if components is not None:
            shrunk[modes] = law.shrinkage * components[modes]
    mean = axes.out_of(shrunk) if shrinks else problem._location
    return Gaussian._of(mean, axes.operator(frozen(variances)), problem.multiplicities)
