"""The journal version's model, Q = diag(H)^−½."""

import numpy as np

from sde_sim._support.checks import EPSILON
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg.arrays import diagonal_of
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic

from .assembly import Preconditioner, assemble, inverse_root


def diagonal_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    return assemble(problem, optimizer, lambda: _preconditioner(problem))


def _preconditioner(problem: Quadratic) -> Preconditioner:
    problem._require_basis('The "diagonal" model')
    diagonal = diagonal_of(problem.hessian)
    if problem.kind == "matrix" and problem.curvatures.min() == 0:
        diagonal = np.where(diagonal > problem.dim * EPSILON * problem.curvatures.max(), diagonal, 0.0)
    return inverse_root(diagonal)
