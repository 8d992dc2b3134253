"""The SDE whose preconditioner is the one that the real optimizer settles at, Q = 1 / (√v + eps)."""

import math

from .. import _linear as linear
from .._checks import Array
from ..optimizers import Optimizer
from ..problems import Quadratic
from ..process import OrnsteinUhlenbeck
from .balance import Landscape
from .prediction import settle_in_range


def self_consistent_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    state = settle_in_range(problem, optimizer)
    return frozen_process(state.landscape, state.balance.preconditioner, state.balance.mean, state.balance.noise)


def frozen_process(landscape: Landscape, preconditioner: Array, mean: Array, noise: Array) -> OrnsteinUhlenbeck:
    """The family's SDE for a preconditioner that stays fixed, about a given mean. `noise` is a minibatch's."""
    q = landscape.optimizer._gain * preconditioner
    drift = linear.total(linear.product(q, landscape.curvature), landscape.decay + 0 * mean)
    diffusion = math.sqrt(landscape.optimizer.lr) * linear.product(q, linear.root(noise))
    return OrnsteinUhlenbeck(drift, diffusion, linear.apply(drift, mean), start=landscape.problem._location)
