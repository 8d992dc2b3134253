"""signSGD (Bernstein, Wang, Azizzadenesheli and Anandkumar, 2018)."""

from dataclasses import dataclass

import numpy as np

from .base import Optimizer
from .rule import Coefficients, Number


@dataclass(frozen=True, kw_only=True)
class SignSGD(Optimizer):
    """signSGD: x ← x − lr (sign(g) + weight_decay·x), which is `Lion` without its momentum.

    Parameters
    ----------
    lr : float, default 0.0001
        The learning rate.
    weight_decay, lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
    >>> SignSGD(batch_size=64).lr
    0.0001
    """

    name = "sign-sgd"
    label = "signSGD"
    decoupled = True

    lr: float = 1e-4

    @staticmethod
    def update(c: Coefficients, x: Number, gradient: Number) -> Number:
        return -c.lr * (np.sign(gradient) + c.weight_decay * x)
