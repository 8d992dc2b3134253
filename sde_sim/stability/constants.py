"""The constants of the stability paper, and the assumptions under which its theorems hold."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.optimizers import Optimizer, Theory, unwrap_optimizer
from sde_sim.optimizers.schedule import Changes, Schedule


@dataclass(frozen=True, repr=False, kw_only=True)
class Constants:
    """For n `examples`: ‖∇f‖ ≤ μ (`lipschitz`), ∇f is L-Lipschitz (`smoothness`), |f| ≤ M, and v ≥ λ₁ (`least_v`).

    >>> Constants(examples=30, lipschitz=1, smoothness=2, loss_bound=3)
    n = 30, mu = 1, L = 2, M = 3, least v = 0
    """

    examples: int
    lipschitz: float
    smoothness: float
    loss_bound: float
    least_v: float = 0.0
    estimated: bool = False

    def __post_init__(self) -> None:
        positive = {
            name: check.number(name, getattr(self, name), above=0) for name in ("lipschitz", "smoothness", "loss_bound")
        }
        vars(self).update(
            positive,
            examples=check.count("examples", self.examples),
            least_v=check.number("least_v", self.least_v, least=0),
        )

    def __repr__(self) -> str:
        values = f"mu = {self.lipschitz:.3g}, L = {self.smoothness:.3g}, M = {self.loss_bound:.3g}"
        label = " (estimates from a run, not guarantees)" * self.estimated
        return f"n = {self.examples:,}, {values}, least v = {self.least_v:.3g}{label}"


def assume(holds: Any, assumption: str) -> None:
    if not np.all(holds):
        raise InputError(f"This bound assumes {assumption}.")


class Terms:
    """The paper's U, V, W, Y and Z, and the step sizes η and shares α = 1 − β of steps 1 to T."""

    def __init__(self, constants: Constants, optimizer: Optimizer, steps: int, schedule: Changes | None) -> None:
        if not isinstance(constants, Constants):
            raise InputError(f"Expected stability.Constants, such as a twin run's estimates, got {constants!r}.")
        settings = unwrap_optimizer(optimizer, settling=False)
        settings.require(Theory.STABILITY)
        assume(not settings.grouped, "one learning rate and one weight decay for all the weights")
        assume(
            getattr(optimizer, "convention", "") == "paper",
            'eps inside the root and no bias correction: convention="paper"',
        )
        assume(optimizer.batch_size == 1, "one example a step: batch_size=1")
        assume(optimizer.decoupled or not optimizer.weight_decay, "that any weight decay is decoupled, as in AdamW")
        self.steps = check.count("steps", steps)
        require_memory(400 * self.steps, f"A bound over {self.steps:,} steps")
        varying, counts = Schedule(settings, schedule, self.steps).settings_over(0, self.steps)
        c = varying.moment_coefficients(counts)
        assume(c.beta1 == 0, "no momentum: betas[0] = 0")
        self.counts = np.arange(1, self.steps + 1)
        self.eta = np.broadcast_to(varying.lr * settings.lr_scale, self.steps)
        self.alpha = np.broadcast_to(c.square_weight, self.steps)
        self.decay = float(settings.weight_decay)
        assume(self.eta * self.decay <= 1 + 1e-12, "lr x weight_decay <= 1")
        self._floor = constants.least_v + c.eps_inside
        self._mu = constants.lipschitz
        assume(self._floor > 1e-150, "least_v + eps > 0")
        self._shared = 1 - 1 / constants.examples  # the chance that the twins draw the same example
        self._smoothness = constants.smoothness
        self.W = 2 * self._shared * constants.smoothness * self._mu
        self.Y = 2 * self._mu / math.sqrt(self._floor)
        self.Z = 2 * self._mu**2

    def U(self, alpha: float | Array) -> Any:
        return self._shared * self._smoothness / math.sqrt(self._floor) * (1 + self._mu**2 * alpha / self._floor)

    def V(self, alpha: float | Array) -> Any:
        return self._shared * self._mu * (1 - alpha) / (2 * self._floor**1.5)

    def decaying_steps(self) -> tuple[float, float, float, float]:
        """For η = c / t: c, the exponent p = c √D₁, D₂, and ln E."""
        assume(self.decay == 0, "no weight decay; adamw_bound and recursion allow it")
        c = float(self.eta[0])
        assume(
            c > 0 and np.allclose(self.eta * self.counts, c, rtol=1e-9, atol=0),
            "lr = c / t at step t, as paper_schedule gives",
        )
        exponent = c * math.hypot(self.U(1.0), self.V(0.0))
        return c, exponent, math.hypot(self.W, 1) + (self.W**2 + 1) / 2, math.pi**2 / 12 * exponent * exponent


def paper_schedule(optimizer: Optimizer, *, alpha: float | None = None) -> dict[str, Any]:
    """The schedule of Theorem 4: lr / t at step t from 1, and with `alpha` in (0, 1] also β = 1 − alpha / t.

    >>> from sde_sim import RMSprop
    >>> paper_schedule(RMSprop(lr=0.5, batch_size=1))["lr"](1)
    0.25
    """
    settings = unwrap_optimizer(optimizer, settling=False)
    schedule: dict[str, Any] = {"lr": lambda step: optimizer.lr / (step + 1)}
    if alpha is None:
        return schedule
    share = check.number("alpha", alpha, above=0, most=1)
    if "betas" in settings.builtin_schedulable:
        return schedule | {"betas": lambda step: (vars(optimizer)["betas"][0], 1 - share / (step + 1))}
    return schedule | {"alpha": lambda step: 1 - share / (step + 1)}
