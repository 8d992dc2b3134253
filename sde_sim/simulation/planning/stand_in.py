"""How fast an optimizer that has a linearisation relaxes, judged from a linear chain with about the same rates.

That chain sets the default lengths, bounds what is left of the start, and weighs the control variates. It never moves
a path.
"""

import math

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import Dense, Diagonal, Operator
from sde_sim.models.prediction.balance import Balance, Landscape
from sde_sim.models.prediction.frozen import frozen_process, push_of
from sde_sim.simulation.control import Response

from .chain import Chain


def stand_in(landscape: Landscape, balance: Balance, *, full_matrix: bool = False) -> Response:
    noise = balance.noise
    # Where the mean gradient fills v, moving against it shrinks v as much as m, and little pulls x back.
    free_share = np.maximum(1 - balance.share(balance.gradient**2), 1e-3)
    preconditioner: Operator = Diagonal(balance.preconditioner * free_share)
    if full_matrix:
        rest = np.maximum(balance.second_moment - noise.diagonal(), 0)
        values, axes = Dense((noise + Diagonal(rest)).matrix).eigen()
        preconditioner = axes.operator(1 / landscape.form.denominator(np.maximum(values, 1e-100)))
    if balance.held:  # at the edge of stability the paths move even without noise
        noise = noise + Diagonal(balance.second_moment)
    return response_of(landscape, preconditioner, balance.mean, noise)


def response_of(landscape: Landscape, preconditioner: Operator, mean: Array, noise: Operator) -> Response:
    return Response(frozen_process(landscape, preconditioner, mean, noise), push_of(landscape, preconditioner))


def chain_of(
    landscape: Landscape, process: OrnsteinUhlenbeck, start: Array, length: float = 1.0, euler_equivalent: float = 0.0
) -> Chain:
    """For steps that are `length` optimizer steps long. Nothing relaxes faster than the momentum forgets."""
    step_size = length * min(landscape.optimizer.lr, (1 - landscape.form.m_keep) / 2 / process.rates.min())
    return Chain(process=process, start=start, method="exact", step_size=step_size, euler_equivalent=euler_equivalent)


def settling_steps(landscape: Landscape, balance: Balance, start: Array) -> int:
    """How long an adaptive optimizer takes to become the linear process.

    It moves at most about lr a step, and its second moment has to forget the gradients of the way.
    """
    if not landscape.optimizer.adaptive:
        return 0
    offsets = np.atleast_2d(start - balance.mean)
    initial = np.square(landscape.curvature.apply(offsets) + balance.gradient).max(axis=0)
    moving = np.maximum(balance.second_moment - balance.noise.diagonal(), 0)
    # Only a bias correction makes v right from the first steps.
    unbuilt = float(landscape.optimizer._linearisation(1.0).v_scale == 1)
    mismatch = balance.share(initial + moving).max() + unbuilt
    # Under decoupled decay the mean follows v, and the mean gradient that it then meets feeds v in turn.
    pull = balance.share(balance.gradient**2)
    row_sums = np.abs(landscape.curvature.array).reshape(pull.size, -1).sum(axis=1)
    stiffness = row_sums * balance.preconditioner
    hold = stiffness + landscape.decay
    feedback = np.divide(pull * stiffness, hold, out=np.zeros(hold.size), where=hold > 0).max()
    lever = np.sqrt(pull / np.maximum(landscape.rates * stiffness, 1e-12) / np.maximum(1 - pull, 1e-6)).max()
    forgetting = math.log1p(10 * mismatch * (1 + 10 * lever)) / (landscape.form.v_take * max(1 - feedback, 1e-4))
    return math.ceil(min(2 * np.abs(offsets / landscape.rates).max() + forgetting, 1e18))
