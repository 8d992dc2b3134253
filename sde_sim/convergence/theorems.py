"""What the AdamW paper's Theorems 1 to 3 prescribe, with the side conditions that their proofs need.

The paper's β₁ and β₂ are one minus PyTorch's. The formulas here use the paper's, and the code calls its β₁
`grad_weight`. The optimizers that are returned carry PyTorch's betas.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from sde_sim._support import checks as check
from sde_sim._support.notes import Note, info, unreliable
from sde_sim._support.result import Result, Summary
from sde_sim.errors import InputError
from sde_sim.optimizers import AdamW

_UNPROVEN = unreliable(
    "unproven", "The guarantee is unproven for weight_decay > 0: the lemma that it rests on is false there."
)
_SUMMED = 1000  # terms; an integral gives the rest


@dataclass(frozen=True, repr=False, kw_only=True)
class Constants(Result):
    """What the convergence theorems assume about the loss F and its gradient noise.

    Parameters
    ----------
    smoothness : float
        L, the Lipschitz constant of ∇F.
    gradient_bound : float
        c∞, a bound on every entry of one example's gradient.
    noise_variance : float
        σ², the total variance of one example's gradient.
    initial_gap : float
        Δ = F(x₀) − min F.
    pl_constant : float, optional
        For Theorem 3, the μ of the Polyak-Łojasiewicz condition ‖∇F‖² ≥ 2μ (F − min F).

    Examples
    --------
    >>> Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1).pl_constant is None
    True
    """

    smoothness: float
    gradient_bound: float
    noise_variance: float
    initial_gap: float
    pl_constant: float | None = None  # μ

    def __post_init__(self) -> None:
        vars(self).update({name: check.number(name, value, above=0) for name, value in self._given().items()})

    def _given(self) -> dict[str, float]:
        names = ["smoothness", "gradient_bound", "noise_variance", "initial_gap"]
        if self.pl_constant is not None:
            names.append("pl_constant")
        return {name: getattr(self, name) for name in names}

    def _summary(self) -> Summary:
        return "Constants of the convergence theorems", self._given()


@dataclass(frozen=True, repr=False, kw_only=True)
class Prescription(Result):
    """The optimizer and the number of steps that a theorem asks for. `run` tries it.

    The notes name the side conditions that bind, and say if the guarantee is unproven.
    """

    optimizer: AdamW  # in the paper's convention; with a schedule, at its first step
    steps: int
    target: float  # ε, on the root mean square of the gradient
    constants: Constants
    _shift: float | None = None  # k₀: the rate and the paper's β₁ fall as 1 / √(step + shift)

    @property
    def schedule(self) -> dict[str, Any] | None:
        """The falling settings as a `schedule` for `run_optimizer` and `twin_runs`, or None if they are constant."""
        if (shift := self._shift) is None:
            return None
        lr = self.optimizer.lr
        beta1, beta2 = self.optimizer.betas
        return {
            "lr": lambda step: lr * math.sqrt(shift / (step + shift)),
            "betas": lambda step: (1 - (1 - beta1) * math.sqrt(shift / (step + shift)), beta2),
        }

    def _summary(self) -> Summary:
        falling = "" if self._shift is None else f", falling as 1 / sqrt(step + {self._shift:.4g})"
        rows = {
            "lr": f"{self.optimizer.lr:.4g}{falling}",
            "1 - betas[0]": f"{1 - self.optimizer.betas[0]:.4g}{falling}",
        }
        return f"{self.steps:,} steps for a gradient of {self.target:.4g}", rows


class _Setting:
    """The checked arguments of a theorem, and the constants that all three derive from them."""

    def __init__(
        self, constants: Constants, target: float, eps: float, batch_size: int, decay: float, beta2: float
    ) -> None:
        if not isinstance(constants, Constants):
            raise InputError(f"Expected convergence.Constants, got {constants!r}.")
        self.constants = constants
        self.target = check.number("target", target, above=0)
        self._base = AdamW(
            weight_decay=decay, betas=(0.9, beta2), eps=check.number("eps", eps, above=0), batch_size=batch_size
        )
        # The denominator of a step lies between c₁ and c₂.
        self.c1 = math.sqrt(eps)
        self.c2 = math.hypot(constants.gradient_bound, self.c1)
        self.noise = constants.noise_variance / batch_size
        self.rate_per_grad_weight = self.c1**1.5 / (2 * constants.smoothness * math.sqrt(self.c2))
        self.rate_cap = eps / (2 * self.c2 * (constants.smoothness + decay * self.c1))
        if decay > 0 and (excess := (1 - beta2) * constants.gradient_bound**2 / eps) >= 1:
            raise InputError(
                f"With weight decay the proof assumes (1 - beta2) gradient_bound^2 / eps < 1, and it is {excess:.3g}. "
                "Raise beta2 or eps."
            )

    def prescribe(
        self, rate: float, grad_weight: float, steps: float, notes: list[Note], shift: float | None = None
    ) -> Prescription:
        if 1 - grad_weight == 1:
            raise InputError(
                f"The prescribed 1 - betas[0] is {grad_weight:.2g}, below float64's rounding. Raise eps or target."
            )
        if self._base.weight_decay != 0:
            notes = [*notes, _UNPROVEN]
        return Prescription(
            optimizer=replace(self._base, lr=rate, betas=(1 - grad_weight, self._base.betas[1]), convention="paper"),
            steps=math.ceil(steps),
            target=self.target,
            constants=self.constants,
            notes=tuple(notes),
            _shift=shift,
        )


def theorem1(
    constants: Constants,
    *,
    target: float,
    eps: float,
    batch_size: int = 1,
    weight_decay: float = 0.0,
    beta2: float = 0.999,
) -> Prescription:
    """Return a constant rate and a number of steps that meet the paper's Equation 4.

    With c₁ = √δ and c₂ = √(c∞² + δ): β₁ = c₁ b ε² / (3 c₂ σ²), η = β₁ c₁^1.5 / (2 L √c₂), and
    T = max(6 c₂ Δ / (η ε²), 3 c₂ σ² / (c₁ β₁ b ε²)). The proof also needs β₁ ≤ 1 and η ≤ c₁² / (2 c₂ (L + λ c₁)).

    Parameters
    ----------
    constants : Constants
        What is known of the loss.
    target : float
        ε, the root mean square of the gradient that is to be reached.
    eps : float
        The paper's δ, which stands inside the root: √(v + δ).
    batch_size : int, default 1
        b, the number of examples in a minibatch.
    weight_decay : float, default 0
        λ. The guarantee is proven only for 0.
    beta2 : float, default 0.999
        PyTorch's ``betas[1]``.

    Returns
    -------
    Prescription

    Examples
    --------
    >>> theorem1(Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1), target=0.5, eps=1).steps
    1370
    """
    setting = _Setting(constants, target, eps, batch_size, weight_decay, beta2)
    wanted = setting.c1 * target**2 / (3 * setting.c2 * setting.noise)
    grad_weight = min(wanted, 1.0)
    rate = min(grad_weight * setting.rate_per_grad_weight, setting.rate_cap)
    steps = (
        max(6 * setting.c2 * constants.initial_gap / rate, 3 * setting.c2 * setting.noise / (setting.c1 * grad_weight))
        / target**2
    )
    notes = []
    if wanted > 1:
        notes.append(info("no-momentum", "1 - betas[0] is held at 1."))
    if rate == setting.rate_cap:
        notes.append(info("capped-rate", "lr is held at the descent condition's cap."))
    return setting.prescribe(rate, grad_weight, steps, notes)


def theorem2(
    constants: Constants,
    *,
    target: float,
    eps: float,
    batch_size: int = 1,
    weight_decay: float = 0.0,
    beta2: float = 0.999,
) -> Prescription:
    """Return a falling rate, and the fewest steps that meet the paper's Equation 14.

    At step k, β₁ = γ / √(k + k₀) and η = β₁ c₁^1.5 / (2 L √c₂), with γ = max(1, (c₂ / c₁)^¼ √(L Δ) / σ) and the c₁ and
    c₂ of `theorem1`. The paper has k₀ = 1, which breaks both side conditions. The least that keeps them is
    k₀ = γ² (c₂ / c₁) (1 + λ c₁ / L)².

    Parameters
    ----------
    constants : Constants
        What is known of the loss.
    target : float
        ε, the root mean square of the gradient that is to be reached.
    eps : float
        The paper's δ, which stands inside the root: √(v + δ).
    batch_size : int, default 1
        b, the number of examples in a minibatch.
    weight_decay : float, default 0
        λ. The guarantee is proven only for 0.
    beta2 : float, default 0.999
        PyTorch's ``betas[1]``.

    Returns
    -------
    Prescription

    Examples
    --------
    >>> constants = Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1)
    >>> round(theorem2(constants, target=0.5, eps=1).optimizer.lr, 4)
    0.3536
    """
    setting = _Setting(constants, target, eps, batch_size, weight_decay, beta2)
    gamma = max(
        1.0,
        (setting.c2 / setting.c1) ** 0.25
        * math.sqrt(constants.smoothness * constants.initial_gap / constants.noise_variance),
    )
    grad_weight = setting.rate_cap / setting.rate_per_grad_weight
    shift = (gamma / grad_weight) ** 2
    return setting.prescribe(setting.rate_cap, grad_weight, _falling_steps(setting, gamma, shift), [], shift)


def _falling_steps(setting: _Setting, gamma: float, shift: float) -> int:
    """Return the first T with [2 c₂ Δ + (c₂ σ² / (c₁ b)) (η₀ / β₁,₀ + Σ η β₁)] / Σ η ≤ ε²."""
    # With β₁ = γ / √(k + k₀) at step k, Σ β₁² is γ² (ψ(T + k₀) − ψ(k₀)), where ψ is the digamma function. Σ β₁ has no
    # closed form, so its first terms are summed, and the rest are the integral 2γ (√last − √first).
    roots = np.cumsum((np.arange(_SUMMED) + shift) ** -0.5)

    def meets(steps: int) -> bool:
        first = _SUMMED + shift - 0.5
        last = max(steps, _SUMMED) + shift - 0.5
        sum_of_weights = gamma * (
            roots[min(steps, _SUMMED) - 1] + 2 * (last - first) / (math.sqrt(last) + math.sqrt(first))
        )
        sum_of_squares = gamma**2 * (scipy.special.psi(steps + shift) - scipy.special.psi(shift))
        noise = setting.c2 * setting.noise / setting.c1 * setting.rate_per_grad_weight * (1 + sum_of_squares)
        return bool(
            2 * setting.c2 * setting.constants.initial_gap + noise
            <= setting.target**2 * setting.rate_per_grad_weight * sum_of_weights
        )

    # Double, and then bisect.
    low = 0
    high = 1
    while not meets(high):
        low = high
        high = 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if meets(middle) else (middle, high)
    return high


def theorem3(
    constants: Constants,
    *,
    target: float,
    eps: float,
    batch_size: int = 1,
    weight_decay: float = 0.0,
    beta2: float = 0.999,
    falling: bool = False,
) -> tuple[Prescription, ...]:
    """Return stages that each halve F − min F, under the Polyak-Łojasiewicz condition.

    Stage j is Theorem 1 or 2 for ε² = μ εⱼ / 2, where εⱼ = Δ / 2ʲ.

    Parameters
    ----------
    constants : Constants
        What is known of the loss.
    target : float
        The F − min F that is to be reached.
    eps : float
        The paper's δ, which stands inside the root: √(v + δ).
    batch_size : int, default 1
        b, the number of examples in a minibatch.
    weight_decay : float, default 0
        λ. The guarantee is proven only for 0.
    beta2 : float, default 0.999
        PyTorch's ``betas[1]``.
    falling : bool, default False
        Whether each stage has Theorem 2's falling rate, in place of Theorem 1's constant one.

    Returns
    -------
    tuple of Prescription

    Examples
    --------
    >>> constants = Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1, pl_constant=1)
    >>> len(theorem3(constants, target=0.1, eps=1))
    4
    """
    _Setting(constants, target, eps, batch_size, weight_decay, beta2)
    if constants.pl_constant is None:
        raise InputError("Theorem 3 assumes the PL condition. Give pl_constant.")
    count = max(math.ceil(math.log2(constants.initial_gap / target)), 1)
    goals = (math.sqrt(constants.pl_constant * constants.initial_gap / 2 ** (j + 1)) for j in range(1, count + 1))
    stage = theorem2 if falling else theorem1
    return tuple(
        stage(constants, target=goal, eps=eps, batch_size=batch_size, weight_decay=weight_decay, beta2=beta2)
        for goal in goals
    )
