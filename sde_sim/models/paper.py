"""The paper's model, Q = H^−½, and its stationary law as Lemma 4 prints it."""

from functools import partial

import numpy as np

from ..errors import InputError
from ..gaussian import Gaussian
from ..optimizers import Optimizer, require_optimizer
from ..problems import Quadratic
from ..process import OrnsteinUhlenbeck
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
    require_optimizer(optimizer)
    if not optimizer.adaptive:
        raise InputError(f"Lemma 4 is about AdamW and Adam+L2. For {optimizer.label}, use sde(...).stationary().")
    require_confinement(problem, optimizer)
    return marked(problem, partial(_printed_law, optimizer=optimizer))


def _printed_law(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    sigma, basis, decay = problem.curvatures, problem._basis, optimizer.weight_decay
    scale = optimizer.lr / (2 * optimizer.batch_size)
    root = np.sqrt(sigma)
    if optimizer.decoupled:
        variances, shrinkage = scale / (root + decay), root / (root + decay)
    else:
        variances, shrinkage = scale * root / (sigma + decay), sigma / (sigma + decay)
    mean = problem._location
    if problem.minimum is not None and mean.any():
        mean = shrinkage * mean if basis is None else basis @ (shrinkage * (basis.T @ mean))
    return Gaussian._of(mean, variances, basis, problem.multiplicities)
