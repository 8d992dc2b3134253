"""The form in which the theories see an update: two running means and a division."""

from typing import NamedTuple

import numpy as np

from .rule import Number


class Linearisation(NamedTuple):
    """One step's numbers, or arrays of them over steps. With g the gradient, any ℓ2 term included:

    m ← m_keep·m + m_take·g
    v ← v_keep·v + v_take·g²
    x ← x − lr·m_scale·(m + lookahead·(m − m before)) / (√(v_scale·v + eps_inside) + eps_outside)
    """

    m_keep: Number = 0.0
    m_take: Number = 1.0
    m_scale: Number = 1.0
    lookahead: Number = 0.0
    v_keep: Number = 0.0
    v_take: Number = 0.0
    v_scale: Number = 1.0
    eps_inside: Number = 0.0
    eps_outside: Number = 0.0

    @property
    def lead(self) -> Number:
        """The weight of this step's gradient in the direction."""
        return (1 + self.lookahead) * self.m_take

    @property
    def carry(self) -> Number:
        """The weight in it of m before the step."""
        return (1 + self.lookahead) * self.m_keep - self.lookahead

    @property
    def gain(self) -> Number:
        """How far, in units of lr, a steady preconditioned gradient of 1 moves x in a step."""
        return self.m_take / (1 - self.m_keep)

    def denominator(self, v: Number) -> Number:
        return np.sqrt(self.v_scale * v + self.eps_inside) + self.eps_outside

    def stability_limit(self, shrink: Number) -> Number:
        """The most that lr × a preconditioned curvature may be, if decay alone shrinks x by this share a step."""
        room = np.maximum(2 - shrink, 1e-3) * (1 + self.m_keep)
        return room / (self.lead * (1 + self.m_keep) - self.carry * self.m_take)
