"""The SDE whose preconditioner is the one that the real optimizer settles at, Q = 1 / (√v + eps)."""

from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic

from .prediction.settling import settle_in_range


def self_consistent_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    return settle_in_range(problem, optimizer).frozen_process()
