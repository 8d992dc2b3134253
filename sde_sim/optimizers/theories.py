"""The results that hold for some update rules and not for others.

The form in which the theories see an update: two running means and a division.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from .rule import Number

_MEASURE = 'It can only be measured: by run_optimizer, by reality, or by a sweep with simulate="optimizer".'


class Theory(Enum):
    """Each value is the refusal for a rule that the theory does not cover."""

    LEMMA4 = "Lemma 4 is about AdamW and Adam+L2, not {name}. "
    SDE = "The SDE models are derived for Adam, RMSprop and SGD, not for {name}. " + _MEASURE
    NONLINEAR_SDE = 'The "nonlinear" model is for AdamW and Adam+L2, not {name}.'
    PREDICTION = "predict needs an update that is smooth and forgets its past, and has none for {name}. " + _MEASURE
    FULL_MATRIX = '{name} has no preconditioner with a matrix form. Leave out preconditioner="full".'
    STABILITY = "This bound assumes a running mean v of g²: AdamW, AdamL2 or RMSprop, not {name}."

    def refusal(self, name: str, covered: "frozenset[Theory]") -> str:
        words = self.value.format(name=name)
        if self is not Theory.LEMMA4:
            return words
        return words + ("Use sde(...).stationary()." if Theory.SDE in covered else _MEASURE)


FOR_INDEPENDENT_BATCHES = {
    Theory.LEMMA4: "Lemma 4 assumes independent batches",
    Theory.SDE: "The SDE models assume independent batches",
    Theory.STABILITY: "The stability bounds assume independent batches",
}


class MomentCoefficients(NamedTuple):
    """One step's numbers, or arrays of them over steps. With g the gradient, any ℓ2 term included:

    m ← beta1·m + grad_weight·g
    v ← beta2·v + square_weight·g²
    x ← x − lr·m_scale·(m + lookahead·(m − m before)) / (√(v_scale·v + eps_inside) + eps_outside)
    """

    beta1: Number = 0.0
    grad_weight: Number = 1.0
    m_scale: Number = 1.0
    lookahead: Number = 0.0
    beta2: Number = 0.0
    square_weight: Number = 0.0
    v_scale: Number = 1.0
    eps_inside: Number = 0.0
    eps_outside: Number = 0.0

    @property
    def step_from_grad(self) -> Number:
        """The weight of this step's gradient in the direction."""
        return (1 + self.lookahead) * self.grad_weight

    @property
    def step_from_momentum(self) -> Number:
        """The weight in it of m before the step."""
        return (1 + self.lookahead) * self.beta1 - self.lookahead

    @property
    def gain(self) -> Number:
        """How far, in units of lr, a steady preconditioned gradient of 1 moves x in a step."""
        return self.grad_weight / (1 - self.beta1)

    def denominator(self, v: Number) -> Number:
        return np.sqrt(self.v_scale * v + self.eps_inside) + self.eps_outside

    def stability_limit(self, shrink: Number) -> Number:
        """The most that lr × a preconditioned curvature may be, if decay alone shrinks x by this share a step."""
        room = np.maximum(2 - shrink, 1e-3) * (1 + self.beta1)
        return room / (self.step_from_grad * (1 + self.beta1) - self.step_from_momentum * self.grad_weight)
