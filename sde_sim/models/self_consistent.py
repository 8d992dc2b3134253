"""The SDE whose preconditioner is the one that the real optimizer settles at, Q = 1 / (√v + eps)."""

from ..optimizers import Optimizer
from ..problems import Quadratic
from ..process import OrnsteinUhlenbeck
from .frozen import frozen_process
from .prediction import settle_in_range


def self_consistent_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    state = settle_in_range(problem, optimizer)
    return frozen_process(state.landscape, state.balance.preconditioner, state.balance.mean, state.balance.noise)
