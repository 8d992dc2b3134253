"""What the AdamW paper's Theorems 1 to 3 prescribe, with the side conditions that their proofs need.

The paper's β₁ and β₂ are one minus PyTorch's. Here they are called shares, and optimizers carry PyTorch's betas.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from sde_sim._support import checks as check
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.optimizers import AdamW

UNPROVEN = "The guarantee is unproven for weight_decay > 0: the lemma that it rests on is false there."
_SUMMED = 1000  # terms; an integral gives the rest


@dataclass(frozen=True, kw_only=True)
class Constants:
    """∇F is L-Lipschitz (`smoothness`), and F(x₀) − min F is `initial_gap`. One example's gradient has no entry
    above c∞ (`gradient_bound`), and total variance σ² (`noise_variance`). For Theorem 3, ‖∇F‖² ≥ 2μ (F − min F).

    >>> Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1).pl_constant is None
    True
    """

    smoothness: float
    gradient_bound: float
    noise_variance: float
    initial_gap: float
    pl_constant: float | None = None  # μ

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if name != "pl_constant" or value is not None}
        vars(self).update({name: check.number(name, value, above=0) for name, value in given.items()})


@dataclass(frozen=True, repr=False, kw_only=True)
class Prescription:
    optimizer: AdamW  # in the paper's convention; with a schedule, at its first step
    steps: int
    target: float  # ε, on the root mean square of the gradient
    constants: Constants
    notes: tuple[str, ...]  # the side conditions that bind, and whether the guarantee is proven
    _shift: float | None = None  # the rate and the share fall as 1 / √(step + shift)

    @property
    def schedule(self) -> dict[str, Any] | None:
        """For `run_optimizer` and `twin_runs`."""
        if (shift := self._shift) is None:
            return None
        lr = self.optimizer.lr
        first, second = self.optimizer.betas
        return {
            "lr": lambda step: lr * math.sqrt(shift / (step + shift)),
            "betas": lambda step: (1 - (1 - first) * math.sqrt(shift / (step + shift)), second),
        }

    def __repr__(self) -> str:
        falling = "" if self._shift is None else f", falling as 1 / sqrt(step + {self._shift:.4g})"
        rows = {
            "lr": f"{self.optimizer.lr:.4g}{falling}",
            "1 - betas[0]": f"{1 - self.optimizer.betas[0]:.4g}{falling}",
        }
        return "\n".join([summary(f"{self.steps:,} steps for a gradient of {self.target:.4g}", rows), *self.notes])


class _Setting:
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
        self.low, self.high = math.sqrt(eps), math.hypot(constants.gradient_bound, math.sqrt(eps))  # c₁ and c₂
        self.noise = constants.noise_variance / batch_size
        self.rate_per_share = self.low**1.5 / (2 * constants.smoothness * math.sqrt(self.high))
        self.rate_cap = eps / (2 * self.high * (constants.smoothness + decay * self.low))
        if decay > 0 and (excess := (1 - beta2) * constants.gradient_bound**2 / eps) >= 1:
            raise InputError(
                f"With weight decay the proof assumes (1 - beta2) gradient_bound^2 / eps < 1, and it is {excess:.3g}. "
                "Raise beta2 or eps."
            )

    def prescribe(
        self, rate: float, share: float, steps: float, notes: list[str], shift: float | None = None
    ) -> Prescription:
        if 1 - share == 1:
            raise InputError(
                f"The prescribed 1 - betas[0] is {share:.2g}, below float64's rounding. Raise eps or target."
            )
        settings: dict[str, Any] = vars(self._base) | {
            "lr": rate,
            "betas": (1 - share, self._base.betas[1]),
            "convention": "paper",
        }
        return Prescription(
            optimizer=AdamW(**settings),
            steps=math.ceil(steps),
            target=self.target,
            constants=self.constants,
            notes=(*notes, *[UNPROVEN] * (self._base.weight_decay != 0)),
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
    """A constant rate that meets Equation 4 with ε = `target`. `eps` is the paper's δ, and `beta2` is PyTorch's.

    With c₁ = √δ and c₂ = √(c∞² + δ): β₁ = c₁ b ε² / (3 c₂ σ²), η = β₁ c₁^1.5 / (2 L √c₂), and
    T = max(6 c₂ Δ / (η ε²), 3 c₂ σ² / (c₁ β₁ b ε²)). The proof also needs β₁ ≤ 1 and η ≤ c₁² / (2 c₂ (L + λ c₁)).

    >>> theorem1(Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1), target=0.5, eps=1).steps
    1370
    """
    s = _Setting(constants, target, eps, batch_size, weight_decay, beta2)
    wanted = s.low * target**2 / (3 * s.high * s.noise)
    share = min(wanted, 1.0)
    rate = min(share * s.rate_per_share, s.rate_cap)
    steps = max(6 * s.high * constants.initial_gap / rate, 3 * s.high * s.noise / (s.low * share)) / target**2
    notes = ["1 - betas[0] is held at 1."] * (wanted > 1) + ["lr is held at the descent condition's cap."] * (
        rate == s.rate_cap
    )
    return s.prescribe(rate, share, steps, notes)


def theorem2(
    constants: Constants,
    *,
    target: float,
    eps: float,
    batch_size: int = 1,
    weight_decay: float = 0.0,
    beta2: float = 0.999,
) -> Prescription:
    """A falling rate: β₁ = γ / √(k + k₀) and η = β₁ c₁^1.5 / (2 L √c₂), with γ = max(1, (c₂ / c₁)^¼ √(L Δ) / σ).

    The paper has k₀ = 1, which breaks both side conditions; k₀ = γ² (c₂ / c₁) (1 + λ c₁ / L)² is the least that keeps
    them. The steps are the fewest that meet its Equation 14. The arguments are `theorem1`'s.

    >>> constants = Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1)
    >>> round(theorem2(constants, target=0.5, eps=1).optimizer.lr, 4)
    0.3536
    """
    s = _Setting(constants, target, eps, batch_size, weight_decay, beta2)
    gamma = max(
        1.0,
        (s.high / s.low) ** 0.25 * math.sqrt(constants.smoothness * constants.initial_gap / constants.noise_variance),
    )
    share = s.rate_cap / s.rate_per_share
    shift = (gamma / share) ** 2
    return s.prescribe(s.rate_cap, share, _falling_steps(s, gamma, shift), [], shift)


def _falling_steps(s: _Setting, gamma: float, shift: float) -> int:
    """The first T with [2 c₂ Δ + (c₂ σ² / (c₁ b)) (η₀ / β₁,₀ + Σ η β₁)] / Σ η ≤ ε²."""
    roots = np.cumsum((np.arange(_SUMMED) + shift) ** -0.5)

    def meets(steps: int) -> bool:
        first = _SUMMED + shift - 0.5
        last = max(steps, _SUMMED) + shift - 0.5
        shares = gamma * (roots[min(steps, _SUMMED) - 1] + 2 * (last - first) / (math.sqrt(last) + math.sqrt(first)))
        squares = gamma**2 * (scipy.special.psi(steps + shift) - scipy.special.psi(shift))
        noise = s.high * s.noise / s.low * s.rate_per_share * (1 + squares)
        return bool(2 * s.high * s.constants.initial_gap + noise <= s.target**2 * s.rate_per_share * shares)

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
    """Stages that each halve F − min F, down to `target`, under the PŁ condition.

    Stage j is Theorem 1, or with `falling` Theorem 2, for ε² = μ εⱼ / 2, where εⱼ = Δ / 2ʲ.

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
