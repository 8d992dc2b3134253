"""From a problem and an optimizer to a process or a prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, overload

from sde_sim._support import checks as check
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.optimizers import Optimizer, Theory, require_optimizer
from sde_sim.problems import Quadratic, require_problem

from .assembly import require_confinement
from .diagonal import diagonal_sde
from .nonlinear import NonlinearSDE, nonlinear_sde
from .paper import lemma4, paper_sde
from .prediction.settling import predict
from .provenance import marked, warned
from .self_consistent import self_consistent_sde


@dataclass(frozen=True)
class Model:
    build: Callable[..., OrnsteinUhlenbeck | NonlinearSDE]  # from a problem and an optimizer
    noise: str  # the default
    linear: bool = True


MODELS = {
    "paper": Model(paper_sde, "hessian"),
    "diagonal": Model(diagonal_sde, "hessian"),
    "self-consistent": Model(self_consistent_sde, "problem"),
    "nonlinear": Model(nonlinear_sde, "problem", linear=False),
}

__all__ = ["MODELS", "NonlinearSDE", "lemma4", "predict", "sde"]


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
    require_problem(problem)
    process = process_of(problem, optimizer, model, noise)
    return process if isinstance(process, NonlinearSDE) else warned(process)


def process_of(problem: Quadratic, optimizer: Optimizer, model: str, noise: str | None) -> Any:
    """`sde`, with its notes left unspoken."""
    require_optimizer(optimizer)
    chosen = MODELS[check.choice("model", model, MODELS)]
    optimizer._require(Theory.SDE)
    problem = with_models_noise(problem, model, noise)
    require_confinement(problem, optimizer)
    if chosen.linear or not optimizer.adaptive:
        build: Callable[..., Any] = chosen.build if chosen.linear else paper_sde
        return marked(build, problem, optimizer)
    return chosen.build(problem, optimizer)


def with_models_noise(problem: Quadratic, model: str, noise: str | None) -> Quadratic:
    default = MODELS[model].noise if model in MODELS else "problem"
    return problem._with_noise(default if noise is None else noise)
