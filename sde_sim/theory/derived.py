"""Each model's stationary law, derived from the problem without the code that assembles its SDE.

A simulation that is tested against this tests that code too, and not only the integrator.
"""

import numpy as np

from sde_sim.laws.gaussian import GaussianLaw
from sde_sim.linalg import Dense, Diagonal, Operator, symmetrised
from sde_sim.optimizers import OptimizerSettings
from sde_sim.problems import QuadraticLoss

from .lemma4 import modal_gaussian

INTEGRATOR_ONLY = (
    "Only the integrator was tested: no independent formula exists for this model here, so the run was compared "
    "with its own SDE's stationary law."
)


def is_modal(problem: QuadraticLoss, optimizer: OptimizerSettings, model: str) -> bool:
    """Whether the Hessian's own decomposition gives the law. The problem has the noise that the model is to use."""
    if model not in ("paper", "diagonal") or optimizer.grouped or problem.noise is not None:
        return False
    return model == "paper" or problem.curvature.kind == "diagonal" or not optimizer.adaptive


def derived_law(problem: QuadraticLoss, optimizer: OptimizerSettings, model: str) -> GaussianLaw | None:
    """With T = Q^½, the drift is T K T⁻¹ for a symmetric K, whose eigenbasis solves the Lyapunov equation."""
    if is_modal(problem, optimizer, model):
        return modal_gaussian(problem, optimizer)
    noise = problem.noise_covariance
    has_limits = problem.curvatures.min() == 0 or noise.is_singular()
    if model not in ("paper", "diagonal") or optimizer.grouped or has_limits:
        return None
    one = np.ones(problem.curvatures.size)
    half = _root_of_preconditioner(problem, optimizer, model)
    decay = Diagonal(optimizer.weight_decay * one)
    symmetric = half @ problem.hessian @ half + (decay if optimizer.decoupled else half @ decay @ half)
    rates, axes = symmetric.eigen()
    if rates.min() == 0:
        return None
    source = optimizer.lr * float(optimizer.lr_scale) / optimizer.batch_size * (half @ noise @ half)
    covariance: Operator
    if source.is_diagonal and symmetric.is_diagonal:
        covariance = half @ Diagonal(source.array / (2 * rates)) @ half
    else:
        basis = axes.columns(one.size)
        frame = half.matrix @ basis
        covariance = Dense(symmetrised(frame @ (source.seen_from(basis).matrix / np.add.outer(rates, rates)) @ frame.T))
    mean = problem.location
    if problem.minimum is not None:
        mean = half.apply(symmetric.solve(half.apply(problem.hessian.apply(mean))))
    return GaussianLaw(mean, covariance, problem.multiplicities)


def _root_of_preconditioner(problem: QuadraticLoss, optimizer: OptimizerSettings, model: str) -> Operator:
    if not optimizer.adaptive:
        return Diagonal(np.full(problem.curvatures.size, (1 - vars(optimizer.given)["momentum"]) ** -0.5))
    if model == "paper":
        return problem.curvature.axes.operator(problem.curvatures**-0.25)
    return Diagonal(problem.hessian.diagonal() ** -0.25)
