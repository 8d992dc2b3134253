"""The linear SDE that an optimizer follows while its preconditioner stays fixed."""

import math

from sde_sim._support.checks import Array
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import arrays as linear

from .balance import Landscape


def frozen_process(landscape: Landscape, preconditioner: Array, mean: Array, noise: Array) -> OrnsteinUhlenbeck:
    """About a given mean. `noise` is a minibatch's."""
    q = landscape.optimizer._gain * preconditioner
    drift = linear.total(linear.product(q, landscape.curvature), landscape.decay + 0 * mean)
    diffusion = math.sqrt(landscape.optimizer.lr) * linear.product(q, linear.root(noise))
    return OrnsteinUhlenbeck(drift, diffusion, linear.apply(drift, mean), start=landscape.problem._location)
