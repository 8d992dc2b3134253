"""The journal version's model, Q = diag(H)^−½."""

import numpy as np

from .._checks import EPSILON
from .._linear import diagonal_of
from ..optimizers import Optimizer
from ..problems import Quadratic
from ..process import OrnsteinUhlenbeck
from .assembly import Preconditioner, assemble, inverse_root


def diagonal_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    return assemble(problem, optimizer, lambda: _preconditioner(problem))


def _preconditioner(problem: Quadratic) -> Preconditioner:
    problem._require_basis('The "diagonal" model')
    diagonal = diagonal_of(problem.hessian)
    if problem.kind == "matrix" and problem.curvatures.min() == 0:
        diagonal = np.where(diagonal > problem.dim * EPSILON * problem.curvatures.max(), diagonal, 0.0)
    return inverse_root(diagonal)
