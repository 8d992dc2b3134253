"""The linear SDE that an optimizer follows while its preconditioner stays fixed."""

import math

from sde_sim._support.checks import Array
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import Diagonal, Operator

from .balance import Landscape


def push_of(landscape: Landscape, preconditioner: Operator) -> Operator:
    """How fast a steady gradient moves x."""
    return Diagonal(landscape.form.gain * landscape.scale) @ preconditioner


def frozen_process(landscape: Landscape, preconditioner: Operator, mean: Array, noise: Operator) -> OrnsteinUhlenbeck:
    """About a given mean. `noise` is a minibatch's."""
    q = push_of(landscape, preconditioner)
    drift = q @ landscape.curvature + Diagonal(landscape.scale * landscape.decay)
    diffusion = math.sqrt(landscape.optimizer.lr) * (q @ noise.root())
    return OrnsteinUhlenbeck(drift.array, diffusion.array, drift.apply(mean), start=landscape.problem._location)
