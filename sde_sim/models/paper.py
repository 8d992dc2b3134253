"""The paper's model, Q = H^−½, and its stationary law as Lemma 4 prints it."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.optimizers import Optimizer, require_optimizer
from sde_sim.problems import Quadratic, require_problem

from .assembly import assemble, inverse_root, require_confinement
from .provenance import marked


def paper_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    return assemble(problem, optimizer, lambda: inverse_root(problem.curvatures, problem._basis))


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
    if not optimizer.adaptive:
        raise InputError(f"Lemma 4 is about AdamW and Adam+L2. For {optimizer.label}, use sde(...).stationary().")
    return modal_gaussian(problem, optimizer)


def modal_gaussian(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    """Lemma 4's law, or its like for SGD."""
    require_confinement(problem, optimizer)
    return marked(_printed_law, problem, optimizer)


def modal_law(sigma: Array, optimizer: Optimizer, decay: float | Array) -> tuple[Array, Array, Array]:
    """Each mode's variance at lr / batch_size = 1, the factor from x* to its mean, and its rate."""
    root = np.sqrt(sigma)
    if optimizer.decoupled:
        return 0.5 / (rates := root + decay), root / rates, rates
    curvature = sigma + decay
    if not optimizer.adaptive:
        return optimizer._gain / 2 * sigma / curvature, sigma / curvature, optimizer._gain * curvature
    with np.errstate(divide="ignore"):
        return root / 2 / curvature, sigma / curvature, curvature / root


def _printed_law(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    basis, (variances, shrinkage) = problem._basis, modal_law(problem.curvatures, optimizer, optimizer.weight_decay)[:2]
    variances *= optimizer.lr / optimizer.batch_size
    mean = problem._location
    if problem.minimum is not None and mean.any():
        mean = shrinkage * mean if basis is None else basis @ (shrinkage * (basis.T @ mean))
    return Gaussian._of(mean, variances, basis, problem.multiplicities)
