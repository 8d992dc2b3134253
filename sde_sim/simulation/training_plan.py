"""Planning a run of an optimizer or of the nonlinear SDE.

A linear process with about the same rates stands in for it. The stand-in sets the lengths and judges
what is left of the start; it never moves a path.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import arrays as linear
from sde_sim.models.prediction.balance import Balance, Landscape
from sde_sim.models.prediction.frozen import frozen_process
from sde_sim.optimizers import rule

from .backends.protocol import Step
from .plan import Plan, Request, require_affordable, with_lengths

_SDE_BIAS = 0.01  # of the fastest mode's variance, at the default step
_SDE_MEMORY = 0.25  # the most that a default step takes of the momentum's time constant


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingPlan(Plan):
    gradient: Step  # the minibatch gradient as change·x + offset + spread·z

    def step(self, modes: slice = slice(None)) -> Step:
        return Step(self.gradient.change[modes], self.gradient.offset[modes], self.gradient.spread[modes], self.stride)


def gradient_step(landscape: Landscape, gradient_at_location: Array | float, length: float = 1.0) -> Step:
    """Noise averaged over `length` optimizer steps."""
    problem = landscape.problem
    hessian = linear.as_matrix(problem.hessian) if landscape.dense else problem.hessian
    offset = gradient_at_location - linear.apply(hessian, problem._location)
    return Step(hessian, offset, linear.root(landscape.noise_at(problem._location) / length), 1)


def stand_in(landscape: Landscape, balance: Balance, *, full_matrix: bool = False) -> OrnsteinUhlenbeck:
    noise, gradient = balance.noise, balance.gradient
    # Where the mean gradient fills v, moving against it shrinks v as much as m, and little pulls x back.
    preconditioner = balance.preconditioner * np.maximum(1 - balance.share(gradient**2), 1e-3)
    if full_matrix:
        rest = np.maximum(balance.second_moment - np.diagonal(noise), 0)
        values, basis = linear.covariance_eigh(linear.total(noise, rest))
        preconditioner = linear.from_eigen(1 / rule.denominator(landscape.rule, np.maximum(values, 1e-100)), basis)
    if balance.held:  # at the edge of stability the paths move even without noise
        noise = linear.total(noise, balance.second_moment)
    return frozen_process(landscape, preconditioner, balance.mean, noise)


def settling_steps(landscape: Landscape, balance: Balance, start: Array) -> int:
    """How long an adaptive optimizer takes to become the linear process: it moves at most about lr a step,
    and its second moment has to forget the gradients of the way."""
    c, offsets = landscape.rule, np.atleast_2d(start - balance.mean)
    if not landscape.optimizer.adaptive:
        return 0
    initial = np.square(linear.apply(landscape.curvature, offsets) + balance.gradient).max(axis=0)
    moving = np.maximum(balance.second_moment - linear.diagonal_of(balance.noise), 0)
    # Only a bias correction makes v right from the first steps.
    unbuilt = float(landscape.optimizer._coefficients(1.0).v_scale == 1)
    mismatch = balance.share(initial + moving).max() + unbuilt
    # Under decoupled decay the mean follows v, and the mean gradient that it then meets feeds v in turn.
    pull = balance.share(balance.gradient**2)
    stiffness = linear.apply(np.abs(landscape.curvature), np.ones(pull.size)) * balance.preconditioner
    feedback = (pull * stiffness / (stiffness + landscape.decay)).max() if pull.any() else 0.0
    lever = np.sqrt(pull / np.maximum(c.step * stiffness, 1e-12) / np.maximum(1 - pull, 1e-6)).max()
    forgetting = math.log1p(10 * mismatch * (1 + 10 * lever)) / (c.v_take * max(1 - feedback, 1e-4))
    return math.ceil(min(2 * np.abs(offsets).max() / c.step + forgetting, 1e18))


def default_sde_length(landscape: Landscape, balance: Balance) -> float:
    """In optimizer steps. Momentum smooths the noise, so the variance's bias is of second order."""
    c = landscape.rule
    fastest = c.step * landscape.stiffness(balance.preconditioner).max() + c.shrink
    accurate = math.sqrt(4 * _SDE_BIAS / (max(fastest, 1e-300) * c.m_take))
    return min(accurate, _SDE_MEMORY / c.m_take)


def plan_training(
    landscape: Landscape, process: OrnsteinUhlenbeck | str, request: Request, length: float = 1.0, **fields: Any
) -> Plan:
    """`process` is the stand-in, or the reason why there is none. A step is `length` optimizer steps."""
    step_size, fields["optimizer"] = landscape.optimizer.lr * length, landscape.optimizer.name
    if not isinstance(process, str) and process.rates.min() <= 0:
        process = (
            "Some direction has no curvature and no weight decay to hold it, so there is no stationary law. "
            "Set a floor or a weight_decay."
        )
    if isinstance(process, str):
        if request.steps is None:
            raise InputError(f"{process} To run it all the same, give steps.")
        still = OrnsteinUhlenbeck(0 * landscape.curvature, 0.0)
        plan = TrainingPlan(process=still, method="exact", step_size=step_size, never_settles=process, **fields)
        return with_lengths(plan, replace(request, burn_in=request.burn_in or 0))
    # Nothing relaxes faster than the momentum forgets.
    step_size = min(step_size, length * (1 - landscape.rule.m_keep) / 2 / process.rates.min())
    plan = TrainingPlan(process=process, method="exact", step_size=step_size, **fields)
    if request.steps is None:
        require_affordable(plan, "Give steps, or raise lr or weight_decay")
    return with_lengths(plan, request)
