"""The journal version's model, Q = diag(H)^−½.

The SDE whose preconditioner is the one that the real optimizer settles at, Q = 1 / (√v + eps).

From a problem and an optimizer to a process or a prediction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from sde_sim._support import checks as check
from sde_sim.laws.gaussian import GaussianLaw, Provenance
from sde_sim.laws.linear_process import LinearProcess
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck, wrap_process
from sde_sim.linalg import Dense, Diagonal, Operator, symmetrised
from sde_sim.optimizers import Optimizer, OptimizerSettings, Theory, unwrap_optimizer
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic, wrap_quadratic

from .assumptions import checkpoint_notes, emit_warnings, require_confinement, with_provenance
from .lemma4 import Preconditioner, assemble, inverse_root, modal_gaussian, paper_sde
from .nonlinear import NonlinearModel, NonlinearSDE, nonlinear_sde
from .prediction.predict import settle_in_range, with_inactive_weights_at_rest


def diagonal_sde(problem: QuadraticLoss, optimizer: OptimizerSettings) -> LinearProcess:
    return assemble(problem, optimizer, lambda: _preconditioner(problem))


def _preconditioner(problem: QuadraticLoss) -> Preconditioner:
    problem.curvature.require_basis('The "diagonal" model')
    return inverse_root(problem.curvature.diagonal())


_LEAST_SHARE = 0.9  # of predict's variance
_TOO_NARROW = (
    "In some direction the gradient has little noise, and the jitter of v moves the real optimizer there. This SDE "
    "holds v fixed, so it has only {share:.0%} of that variance. predict includes it."
)


def self_consistent_sde(problem: QuadraticLoss, optimizer: OptimizerSettings) -> LinearProcess:
    problem = with_inactive_weights_at_rest(problem, optimizer)
    state = settle_in_range(problem, optimizer)
    process = state.frozen_process()
    if state.leak is None and problem.checkpoint is None:
        return process
    law = state.law()
    notes = () if state.leak is None else _narrowness(process, law)
    notes += checkpoint_notes(problem, state.resting_gradient, law)
    return process.with_provenance(Provenance(notes=notes), ())


def _narrowness(process: LinearProcess, predicted: GaussianLaw) -> tuple[str, ...]:
    share = process.stationary().covariance.seen_from(predicted.whitening().matrix).eigenvalues().min(initial=1.0)
    return (_TOO_NARROW.format(share=max(share, 0.0)),) if share < _LEAST_SHARE else ()


@dataclass(frozen=True)
class Model:
    build: Callable[..., LinearProcess | NonlinearModel]  # from a problem and an optimizer
    noise: str  # the default
    linear: bool = True


MODELS = {
    "paper": Model(paper_sde, "hessian"),
    "diagonal": Model(diagonal_sde, "hessian"),
    "self-consistent": Model(self_consistent_sde, "problem"),
    "nonlinear": Model(nonlinear_sde, "problem", linear=False),
}


@overload
def sde(
    problem: Quadratic,
    optimizer: Optimizer,
    *,
    model: Literal["paper", "diagonal", "self-consistent"] = ...,
    noise: str | None = ...,
) -> OrnsteinUhlenbeck: ...
@overload
def sde(problem: Quadratic, optimizer: Optimizer, *, model: str, noise: str | None = ...) -> Any: ...
def sde(problem: Quadratic, optimizer: Optimizer, *, model: str = "paper", noise: str | None = None) -> Any:
    """The SDE dx = −[Q H (x − x*) + λ D x] dt + √(η/b) Q C^½ dW. One optimizer step is time η.

    D is I for AdamW and Q otherwise. For SGD, Q = I / (1 − momentum) in every model. Settings for each
    coordinate make λ diagonal, and `lr_scale` multiplies that coordinate's drift and diffusion.

    - "paper": Q = H^−½, and C = H unless `noise="problem"`.
    - "diagonal": Q = diag(H)^−½, and C likewise.
    - "self-consistent": Q = 1 / (√v + eps) with `predict`'s v, and the problem's C unless `noise="hessian"`.
    - "nonlinear": Adam's SDE in (x, m, u), for `simulate` only. C is as for "self-consistent".

    >>> from sde_sim import AdamW
    >>> sde(Quadratic.from_diagonal([4.0, 9.0]), AdamW(weight_decay=0.5, batch_size=1)).rates
    array([2.5, 3.5])
    """
    process = build_sde(unwrap_quadratic(problem), unwrap_optimizer(optimizer), model, noise)
    return wrap_sde(process if isinstance(process, NonlinearModel) else emit_warnings(process))


def wrap_sde(process: LinearProcess | NonlinearModel) -> OrnsteinUhlenbeck | NonlinearSDE:
    if isinstance(process, NonlinearModel):
        return NonlinearSDE(wrap_quadratic(process.problem), process.optimizer.given)
    return wrap_process(process)


def build_sde(problem: QuadraticLoss, optimizer: OptimizerSettings, model: str, noise: str | None) -> Any:
    """`sde`, with its notes left unspoken."""
    chosen = MODELS[check.choice("model", model, MODELS)]
    optimizer.require(Theory.SDE)
    problem = with_models_noise(problem, model, noise)
    require_confinement(problem, optimizer)
    if chosen.linear or not optimizer.adaptive:
        build: Callable[..., Any] = chosen.build if chosen.linear else paper_sde
        return with_provenance(build, problem, optimizer)
    return chosen.build(problem, optimizer)


def with_models_noise(problem: QuadraticLoss, model: str, noise: str | None) -> QuadraticLoss:
    default = MODELS[model].noise if model in MODELS else "problem"
    return problem.with_noise(default if noise is None else noise)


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
