"""The range in which the linearised optimizer holds.

The limits were set on some thousands of random hostile cases. validation/prediction_range.py tests them on others.
"""

from collections.abc import Iterable

import numpy as np

from sde_sim.errors import OutOfRangeError

from .balance import Balance, Landscape
from .leak import Leak
from .linearised import Fluctuations

_EDGE = "The step is at or past the edge of stability: the paths' own motion, not the noise, sets Adam's v"
_PULL = "The noise is too small beside the mean gradient"
_STALL = "AdamW stalls near |x| = 1 / weight_decay. Lower weight_decay or batch_size"
_JITTER = "v is too unsteady to linearise about"
_LEAK = "With collinear features, the jitter of v leaks too much noise into a quiet direction"
_UNTANGLE = "Standardise the columns and drop the redundant ones, lower lr, raise betas[1]"
_STEADY = "Raise betas[1] or alpha; for heavy-tailed minibatches, raise batch_size"


def require_in_range(landscape: Landscape, balance: Balance, found: Fluctuations) -> None:
    """SGD's update is linear, so its prediction is exact wherever it settles."""
    if not landscape.optimizer.adaptive:
        return
    c = landscape.form
    # Where eps outweighs √v, what v is made of does not matter.
    sensitivity = balance.preconditioner * np.sqrt(balance.second_moment + c.eps_inside)
    pull = (sensitivity * balance.share(balance.gradient**2)).max()
    swing = 1.0 if balance.held else balance.share(found.swing).max()
    jitter = 2 * np.sqrt(np.abs(found.jitter).max())  # v's standard deviation over its mean
    spread_noise = balance.share((balance.noise - landscape.noise_at(balance.mean)).diagonal()).max()
    limits = (
        (_PULL, "the mean gradient's share of v", pull, 0.95, _STALL),
        (_EDGE, "its share", swing, 0.6, "Lower lr or batch_size"),
        (_JITTER, "the share that each step replaces", c.v_take, 0.0501, _STEADY),
        (_JITTER, "its relative standard deviation", jitter, 0.23, _STEADY),
        (_JITTER, "the motion's share of it x (1 - beta2) / (1 - beta1)", swing * c.v_take / c.m_take, 0.05, _STEADY),
        (_PULL, "the mean gradient's share of v x v's relative standard deviation", pull * jitter, 0.03, _STEADY),
        ("The noise hangs on where the paths are", "that part's share of v", spread_noise, 0.05, "Lower lr"),
    )
    _require(limits)


def require_small_leak(balance: Balance, found: Fluctuations, leak: Leak) -> None:
    """The leak's own errors are of the order of v's jitter, and of the motion's share of v."""
    swing = balance.share(found.swing).max()
    jitter = 2 * np.sqrt(found.jitter.max())
    motion = "the motion's share of v"
    _require(
        (
            (_LEAK, f"its share of a variance x {motion}", leak.share * swing, 0.025, _UNTANGLE),
            (_LEAK, "its share of a variance x v's relative standard deviation", leak.share * jitter, 0.06, _UNTANGLE),
            (_LEAK, f"the jitter's whole share of a variance x {motion}", leak.jitter_share * swing, 0.08, _UNTANGLE),
        )
    )


def _require(limits: Iterable[tuple[str, str, float, float, str]]) -> None:
    for trouble, measure, value, limit, remedy in limits:
        if value > limit:
            raise OutOfRangeError(
                f"{trouble}: {measure} is {value:.3g}, over the limit of {limit:.2g}. {remedy}, or measure with "
                "run_optimizer."
            )
