"""The linear SDE that an optimizer follows while its preconditioner stays fixed."""

import math

from .. import _linear as linear
from .._checks import Array
from ..process import OrnsteinUhlenbeck
from .balance import Landscape


def frozen_process(landscape: Landscape, preconditioner: Array, mean: Array, noise: Array) -> OrnsteinUhlenbeck:
    """About a given mean. `noise` is a minibatch's."""
    q = landscape.optimizer._gain * preconditioner
    drift = linear.total(linear.product(q, landscape.curvature), landscape.decay + 0 * mean)
    diffusion = math.sqrt(landscape.optimizer.lr) * linear.product(q, linear.root(noise))
    return OrnsteinUhlenbeck(drift, diffusion, linear.apply(drift, mean), start=landscape.problem._location)
