"""One step of the mean and covariance of an optimizer's state, on a quadratic.

The state is x (less the problem's location), the momentum m, the second moment v and the average of x. SGD's step is
linear in them, so its recursion is exact. An adaptive rule's step is linearised about the means, as in an extended
Kalman filter, and the mean of its direction keeps the terms of second order.

The recursion is written once. `independent.py` runs it on symbols, to compile it, and `coupled.py` on matrices.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sde_sim.optimizers.rule import MomentCoefficients, Number

_LEAST_V = 1e-100  # A coordinate with no gradient and no noise must not give 0 / 0.


@dataclass(frozen=True)
class Structure:
    """Which parts of the state there are. What is left out costs nothing."""

    momentum: bool
    adaptive: bool
    averaged: bool
    v_fluctuates: bool  # If not, v is the same on every path.

    @property
    def variables(self) -> tuple[str, ...]:
        present = {"x": True, "m": self.momentum, "v": self.adaptive, "average": self.averaged}
        return tuple(name for name in present if present[name])

    @property
    def reported(self) -> str:
        """The variable whose law is asked for."""
        return "average" if self.averaged else "x"


class StepSettings(NamedTuple):
    """What changes from step to step."""

    lr: Number
    average_weight: Number
    rule: MomentCoefficients


class ModeSettings(NamedTuple):
    """What differs from coordinate to coordinate."""

    lr_scale: Number
    decay: Number  # the weight decay, if it is decoupled, and otherwise zero
    location: Number


class JointMoments(Protocol):
    """The means and covariances of some named random vectors. Factors act coordinate by coordinate."""

    means: dict[str, Number]

    def covariance(self, first: str, second: str) -> Number:
        """Return the covariance of two vectors' entries, for each coordinate."""

    def assign(self, name: str, mean: Number, factors: Mapping[str, Number]) -> None:
        """Give a vector this mean, and as its deviation the sum of factor × deviation over the named vectors."""

    def draw_gradient(self) -> None:
        """Make "g" a minibatch's gradient at "x", with any ℓ2 term."""

    def add_squared_deviation(self, weight: Number) -> None:
        """Add to "v" the noise that weight × (g − E g)² has if g is Gaussian."""


def take_step(state: JointMoments, structure: Structure, step: StepSettings, modes: ModeSettings) -> None:
    rule = step.rule
    state.draw_gradient()
    numerator = {"g": rule.step_from_grad}
    if structure.momentum:
        numerator["m"] = rule.step_from_momentum
    mean = sum(factor * state.means[name] for name, factor in numerator.items())
    direction = numerator
    if structure.adaptive:
        _update_second_moment(state, structure, rule)
        mean, direction = _preconditioned(state, rule, mean, numerator)

    rate = step.lr * modes.lr_scale
    length = -step.lr * rule.m_scale * modes.lr_scale
    x = state.means["x"]
    factors = {"x": 1 - rate * modes.decay} | {name: length * factor for name, factor in direction.items()}
    state.assign("x", x - rate * modes.decay * (x + modes.location) + length * mean, factors)
    if structure.momentum:
        _combine(state, "m", {"m": rule.beta1, "g": rule.grad_weight})
    if structure.averaged:
        _combine(state, "average", {"average": 1 - step.average_weight, "x": step.average_weight})


def _combine(state: JointMoments, name: str, factors: Mapping[str, Number]) -> None:
    state.assign(name, sum(factor * state.means[other] for other, factor in factors.items()), factors)


def _update_second_moment(state: JointMoments, structure: Structure, rule: MomentCoefficients) -> None:
    gradient = state.means["g"]
    mean = rule.beta2 * state.means["v"] + rule.square_weight * (gradient * gradient + state.covariance("g", "g"))
    if not structure.v_fluctuates:
        state.means["v"] = mean
        return
    state.assign("v", mean, {"v": rule.beta2, "g": 2 * rule.square_weight * gradient})
    state.add_squared_deviation(rule.square_weight)


def _preconditioned(
    state: JointMoments, rule: MomentCoefficients, mean: Number, numerator: Mapping[str, Number]
) -> tuple[Number, dict[str, Number]]:
    """Return the mean of q(v) × numerator, and its deviation as factors. q is one over the rule's denominator."""
    inverse_root = 1 / np.sqrt(np.maximum(rule.v_scale * state.means["v"] + rule.eps_inside, _LEAST_V))
    q = inverse_root / (1 + rule.eps_outside * inverse_root)
    slope = -0.5 * rule.v_scale * inverse_root * q  # q′ / q
    bend = slope * (slope - 0.25 * rule.v_scale * inverse_root * inverse_root)  # q″ / 2q
    with_v = sum(factor * state.covariance(name, "v") for name, factor in numerator.items())
    corrected = mean * (1 + bend * state.covariance("v", "v")) + slope * with_v
    return q * corrected, {name: q * factor for name, factor in numerator.items()} | {"v": q * slope * mean}
