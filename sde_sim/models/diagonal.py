"""The journal version's model, Q = diag(H)^−½."""

from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic

from .assembly import Preconditioner, assemble, inverse_root


def diagonal_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    return assemble(problem, optimizer, lambda: _preconditioner(problem))


def _preconditioner(problem: Quadratic) -> Preconditioner:
    problem._curvature.require_basis('The "diagonal" model')
    return inverse_root(problem._curvature.diagonal())
