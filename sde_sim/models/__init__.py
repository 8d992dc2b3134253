"""From a problem and an optimizer to a process."""

import numpy as np

from .. import _checks as check
from ..optimizers import Optimizer, require_optimizer
from ..problems import Quadratic
from ..process import OrnsteinUhlenbeck
from .assembly import Preconditioner, assemble, require_confinement
from .diagonal import diagonal_preconditioner
from .paper import lemma4, paper_preconditioner

MODELS = {"paper": paper_preconditioner, "diagonal": diagonal_preconditioner}

__all__ = ["MODELS", "lemma4", "sde"]


def sde(problem: Quadratic, optimizer: Optimizer, *, model: str = "paper", noise: str = "hessian") -> OrnsteinUhlenbeck:
    """The SDE dx = −[Q H (x − x*) + λ D x] dt + √(η/b) Q C^½ dW. One optimizer step is time η.

    D is I for AdamW and Q otherwise. `model="paper"` takes Q = H^−½, and `"diagonal"` takes
    Q = diag(H)^−½; for SGD, Q = I / (1 − momentum) in both. C = H, as in the paper, unless
    `noise="problem"`.

    >>> from sde_sim import AdamW
    >>> sde(Quadratic.from_diagonal([4.0, 9.0]), AdamW(weight_decay=0.5, batch_size=1)).rates
    array([2.5, 3.5])
    """
    require_optimizer(optimizer)
    check.choice("model", model, MODELS)
    check.choice("noise", noise, ("hessian", "problem"))
    require_confinement(problem, optimizer)
    if optimizer.adaptive:
        preconditioner = MODELS[model](problem, optimizer)
    else:
        preconditioner = Preconditioner(np.full(problem.curvatures.size, optimizer._gain))
    return assemble(problem, optimizer, preconditioner, problem.noise if noise == "problem" else None)
