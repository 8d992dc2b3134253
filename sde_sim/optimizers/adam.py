"""Adam (Kingma and Ba, 2015), with either kind of weight decay, and AMSGrad (Reddi, Kale and Kumar, 2018)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.text import warn
from sde_sim.errors import ConventionWarning

from .base import Adaptive, checked_betas, denominator
from .rule import Coefficients, MomentCoefficients, Number, Theory, Values
from .settings import Setting

FORGOTTEN = 40  # after this many time constants a bias correction is 1 to rounding


def decayed_gradient(c: Coefficients, x: Number, gradient: Number) -> Number:
    """Return the gradient with the ℓ2 term, which is zero for AdamW."""
    return gradient + c.coupled * c.weight_decay * x


def move(c: Coefficients, x: Number, direction: Number) -> Number:
    """Return the change in x, with the decoupled decay, which is zero for Adam+ℓ2."""
    return -(c.lr * c.decoupled * c.weight_decay * x + c.lr * c.m_scale * direction)


def _moments(c: Coefficients, x: Number, gradient: Number, m: Number, v: Number) -> tuple[Number, Number]:
    gradient = decayed_gradient(c, x, gradient)
    return c.beta1 * m + c.grad_weight * gradient, c.beta2 * v + c.square_weight * gradient * gradient


def _amsgrad(c: Coefficients, x: Number, gradient: Number, m: Number, v: Number, max_v: Number) -> tuple[Number, ...]:
    m, v = _moments(c, x, gradient, m, v)
    max_v = np.maximum(max_v, v)
    return move(c, x, m / denominator(c, max_v)), m, v, max_v


def decay_switches(decoupled: bool) -> dict[str, float]:
    """Return the kind of decay as numbers and not as a branch, so that one compiled kernel serves both."""
    return {"decoupled": float(decoupled), "coupled": float(not decoupled)}


@dataclass(frozen=True, kw_only=True)
class Adam(Adaptive):
    """What AdamW and Adam+ℓ2 share."""

    _schedulable = ("lr", "betas")

    betas: tuple[float, float] = (0.9, 0.999)
    amsgrad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(betas=checked_betas(self.betas), amsgrad=check.flag("amsgrad", self.amsgrad))
        beta1, beta2 = self.betas
        if beta1 < 0.5 and beta2 <= 0.2:
            warn(
                f"betas = {self.betas} look like the AdamW paper's convention, whose betas are one minus PyTorch's. "
                f"Here they are always PyTorch's: you may mean ({1 - beta1 if beta1 else 0:g}, {1 - beta2:g}).",
                ConventionWarning,
            )

    @staticmethod
    def update(c: Coefficients, x: Number, gradient: Number, m: Number, v: Number) -> tuple[Number, ...]:
        m, v = _moments(c, x, gradient, m, v)
        return move(c, x, m / denominator(c, v)), m, v

    def update_function(self) -> Callable[..., Number]:
        return _amsgrad if self.amsgrad else self.update

    def update_coefficients(self, count: Number) -> Values:
        return {**super().update_coefficients(count), **decay_switches(self.decoupled)}

    def moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        betas: Number = self.betas
        beta1, beta2 = betas
        if self.convention == "paper":
            # The first step's moments are the gradient and its square.
            beta1, beta2 = (np.where(count > 1, beta, 0.0) for beta in betas)
            m_scale = v_scale = 1.0
        else:
            m_scale = 1 / (1 - beta1**count)
            v_scale = 1 / (1 - beta2**count)
        return MomentCoefficients(
            beta1=beta1,
            grad_weight=1 - beta1,
            m_scale=m_scale,
            beta2=beta2,
            square_weight=1 - beta2,
            v_scale=v_scale,
            eps_inside=self._eps_inside,
            eps_outside=self._eps_outside,
        )

    @property
    def steady_after(self) -> float:
        return FORGOTTEN / (1 - float(np.max(self.betas)))

    @property
    def theories(self) -> frozenset[Theory]:
        return frozenset() if self.amsgrad else frozenset(Theory)

    @property
    def full_label(self) -> str:
        return f"{self.label} with amsgrad" if self.amsgrad else self.label


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`torch.optim.AdamW`: x ← (1 − lr·weight_decay) x − lr·m / (√v + eps).

    m and v are bias-corrected running means of the gradient and of its square.

    Parameters
    ----------
    lr : float, default 0.001
        The learning rate.
    weight_decay : float or array_like, default 0.01
        One value, or one for each coordinate.
    betas : (float, float), default (0.9, 0.999)
        The decay rates of m and v. They are PyTorch's in either convention.
    eps : float, default 1e-8
        Keeps the denominator from zero.
    amsgrad : bool, default False
        Whether to divide by the largest v so far.
    convention : {"torch", "paper"}, default "torch"
        "paper" takes √(v + eps) and no bias correction, and starts m and v from the first gradient.
    lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
    >>> AdamW(batch_size=64).weight_decay
    0.01
    """

    name = "adamw"
    label = "AdamW"
    decoupled = True
    _torch_name = "AdamW"

    weight_decay: Setting = 1e-2


@dataclass(frozen=True, kw_only=True)
class AdamL2(Adam):
    """`torch.optim.Adam`: weight_decay·x joins the gradient, and then x ← x − lr·m / (√v + eps).

    Parameters
    ----------
    weight_decay : float or array_like, default 0
        The strength of the ℓ2 penalty: one value, or one for each coordinate.
    lr, betas, eps, amsgrad, convention
        See `AdamW`.
    lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
    >>> AdamL2(weight_decay=0.1, batch_size=64).betas
    (0.9, 0.999)
    """

    name = "adam-l2"
    label = "Adam+L2"
    _torch_name = "Adam"
