"""The nonlinear Adam SDE of Malladi, Lyu, Panigrahi and Arora (2022), with weight decay added."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.linalg.arrays import diagonal_of
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.adam import Adam
from sde_sim.optimizers.rule import Coefficients
from sde_sim.problems import Quadratic

from .prediction.balance import Landscape


@dataclass(frozen=True, repr=False, eq=False)
class NonlinearSDE:
    """A process in (x, m, u) for `simulate`. It has no closed form, and a run of it holds x alone.

    In time t = steps × η, with cᵢ = (1 − βᵢ) / η, γᵢ = 1 − exp(−cᵢ t) and S = C(x) / b:

        dx = −[(m / γ₁) / (√(u / γ₂) + eps) + λ x] dt
        dm = c₁ (∇F − m) dt + c₁ √η S^½ dW
        du = c₂ (diag S − u) dt

    That is AdamW; Adam+ℓ2 adds λ x to ∇F instead. u omits the mean gradient, so the noise must dominate it.
    """

    problem: Quadratic
    optimizer: Adam

    @property
    def dim(self) -> int:
        return self.problem.dim

    @property
    def start(self) -> Array:
        """Where x begins; m and u begin at zero."""
        return self.problem._location

    def _coefficients(self, count: Any, length: float) -> Coefficients:
        """The update rule for solver step `count`, which is `length` optimizer steps long.

        m and u decay exactly, and x then moves with their new values, so t = 0 is never evaluated.
        """
        settled = self.optimizer._coefficients(np.inf)
        first, second = settled.m_take * length, settled.v_take * length
        corrected = self.optimizer.convention == "torch"
        m_take, v_take = (np.where(corrected | (count > 1), -np.expm1(-rate), 1.0) for rate in (first, second))
        m_built, v_built = (-np.expm1(-rate * count) if corrected else 1.0 for rate in (first, second))
        moments = {"m_keep": 1 - m_take, "m_take": m_take, "v_keep": 1 - v_take, "v_take": v_take}
        step, shrink = length * settled.step / m_built, length * settled.shrink
        return settled._replace(step=step, shrink=shrink, v_scale=1 / v_built, **moments)

    def __repr__(self) -> str:
        return summary(f"Nonlinear Adam SDE in (x, m, u), d = {self.dim:,}", {"optimizer": self.optimizer})


def nonlinear_sde(problem: Quadratic, optimizer: Optimizer) -> NonlinearSDE:
    if not isinstance(optimizer, Adam):
        raise InputError(f'The "nonlinear" model is for AdamW and Adam+L2, not {optimizer.label}.')
    problem._require_basis('The "nonlinear" model')
    landscape = Landscape(problem, optimizer)
    quiet = (diagonal_of(landscape.noise_at(problem._location)) <= 0) & (diagonal_of(landscape.curvature) > 0)
    if quiet.any():
        raise InputError(
            f'The "nonlinear" model holds where noise dominates the gradient, and coordinate {quiet.argmax()} has '
            "no noise. Use run_optimizer."
        )
    return NonlinearSDE(problem, optimizer)
