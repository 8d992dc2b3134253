"""One step of the mean and covariance of an optimizer's state, on a quadratic.

The state is x (less the problem's location), the momentum m, the second moment v and the average of x. SGD's step is
linear in them, so its recursion is exact. An adaptive rule's step is linearised about the means, as in an extended
Kalman filter, and the mean of its direction keeps the terms of second order. A cruder recursion, in which v is the
same on every path, shows where that matters too much to be trusted.

With the coefficients of `MomentCoefficients`, the step of one path is

    n  = step_from_momentum·m + step_from_grad·g                the numerator, for a minibatch's gradient g
    v′ = β₂ v + square_weight·g²
    x′ = x − lr·lr_scale·(decay·(x + location) + m_scale·q(v′)·n)        with q = 1 / denominator, which is 1 for SGD
    m′ = β₁ m + grad_weight·g

The recursion is written once. `independent.py` runs it on symbols, to compile it, and `coupled.py` on matrices.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sde_sim.optimizers.rule import MomentCoefficients, Number

_LEAST_V = 1e-100  # A coordinate with no gradient and no noise must not give 0 / 0.
_KEPT_BY_MOMENTUM = 0.7  # Momentum makes some of the nonlinear part last. This share was fitted to real runs.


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
    v_concentration: Number  # the sum of the squared shares that the gradients so far have in v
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
        """Add to "v" the noise of weight × (g − E g)²."""

    def add_residual(self, variance: Number) -> None:
        """Add to "x" a noise of this variance that is uncorrelated with every other vector."""


class _Direction(NamedTuple):
    """A random vector, as its mean, its deviation in terms of named vectors, and the variance of what that leaves."""

    mean: Number
    factors: dict[str, Number]
    residual: Number = None


def take_step(state: JointMoments, structure: Structure, step: StepSettings, modes: ModeSettings) -> None:
    """Advance the moments by one step. It is traced, so it may branch on `structure` but on no number."""
    rule = step.rule
    state.draw_gradient()
    numerator = {"g": rule.step_from_grad}
    if structure.momentum:
        numerator["m"] = rule.step_from_momentum
    direction = _Direction(sum(factor * state.means[name] for name, factor in numerator.items()), numerator)
    if structure.adaptive:
        _update_second_moment(state, structure, rule)
        direction = _preconditioned(state, structure, step, direction)

    shrink = step.lr * modes.lr_scale * modes.decay
    length = -step.lr * rule.m_scale * modes.lr_scale
    x = state.means["x"]
    mean = x - shrink * (x + modes.location) + length * direction.mean
    state.assign("x", mean, {"x": 1 - shrink} | _scaled(direction.factors, length))
    if direction.residual is not None:
        state.add_residual(length * length * direction.residual)
    if structure.momentum:
        _combine(state, "m", {"m": rule.beta1, "g": rule.grad_weight})
    if structure.averaged:
        _combine(state, "average", {"average": 1 - step.average_weight, "x": step.average_weight})


def _combine(state: JointMoments, name: str, factors: Mapping[str, Number]) -> None:
    state.assign(name, sum(factor * state.means[other] for other, factor in factors.items()), factors)


def _update_second_moment(state: JointMoments, structure: Structure, rule: MomentCoefficients) -> None:
    """Step v. With ḡ = E g and δg = g − ḡ, the square is g² = ḡ² + 2 ḡ δg + δg², and its mean is ḡ² + Var g."""
    gradient = state.means["g"]
    mean = rule.beta2 * state.means["v"] + rule.square_weight * (gradient * gradient + state.covariance("g", "g"))
    if not structure.v_fluctuates:
        state.means["v"] = mean
        return
    state.assign("v", mean, {"v": rule.beta2, "g": 2 * rule.square_weight * gradient})
    state.add_squared_deviation(rule.square_weight)


def _preconditioned(state: JointMoments, structure: Structure, step: StepSettings, numerator: _Direction) -> _Direction:
    """Return q(v) × numerator, where q is one over the rule's denominator.

    About the mean of v, q(v) = q·(1 + slope·δv + bend·δv²). For the numerator n = n̄ + δn, and in units of q,

        mean       = n̄ (1 + bend·Var v) + slope·Cov(n, v)
        deviation  = δn + slope·n̄·δv
    """
    rule = step.rule
    inverse_root = 1 / np.sqrt(np.maximum(rule.v_scale * state.means["v"] + rule.eps_inside, _LEAST_V))
    q = inverse_root / (1 + rule.eps_outside * inverse_root)
    if not structure.v_fluctuates:
        return _Direction(q * numerator.mean, _scaled(numerator.factors, q))

    def with_numerator(name: str) -> Number:
        return sum(factor * state.covariance(source, name) for source, factor in numerator.factors.items())

    slope = -0.5 * rule.v_scale * inverse_root * q  # q′ / q
    bend = slope * (slope - 0.25 * rule.v_scale * inverse_root * inverse_root)  # q″ / 2q
    v_variance = state.covariance("v", "v")
    mean = numerator.mean * (1 + bend * v_variance) + slope * with_numerator("v")
    from_v = slope * numerator.mean
    own_variance = sum(factor * with_numerator(name) for name, factor in numerator.factors.items())
    variance = own_variance + from_v * (2 * with_numerator("v") + from_v * v_variance)

    # While v holds few gradients, the direction is nearly a sign. Its mean square is then that for a fixed v, and only
    # part of it is linear in the noise. The rest is taken as white.
    total = variance + step.v_concentration * (numerator.mean**2 + own_variance - mean**2 - variance)
    linear_share = 1 / (1 + (1 - _KEPT_BY_MOMENTUM * rule.beta1) * slope * slope * v_variance)
    factors = _scaled(numerator.factors | {"v": from_v}, q * np.sqrt(linear_share))
    return _Direction(q * mean, factors, q * q * np.maximum(total - linear_share * variance, 0))


def _scaled(factors: Mapping[str, Number], scale: Number) -> dict[str, Number]:
    return {name: scale * factor for name, factor in factors.items()}
