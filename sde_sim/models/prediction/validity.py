"""The range in which the linearised optimizer holds.

The limits were set on some thousands of random hostile cases. validation/prediction_range.py tests them on others.
"""

from collections.abc import Iterable

import numpy as np

from sde_sim.errors import OutOfRangeError

from .balance import Balance, Landscape
from .leak import Leak
from .linearised import Fluctuations
from .remainders import Remainders

_EDGE = "The step is at or past the edge of stability: the paths' own motion, not the noise, sets Adam's v"
_PULL = "The noise is too small beside the mean gradient"
_STALL = "AdamW stalls near |x| = 1 / weight_decay. Lower weight_decay or batch_size"
_JITTER = "v is too unsteady to linearise about"
_LEAK = "With collinear features, the jitter of v leaks too much noise into a quiet direction"
_UNTANGLE = "Standardise the columns and drop the redundant ones, lower lr, raise betas[1]"
_STEADY = "Raise betas[1] or alpha; for heavy-tailed minibatches, raise batch_size"
_CURVATURE = "Shuffling does not cancel the noise in the batches' curvature, and here that is too strong to predict"
_OUTLIERS = "A few examples make too much of the noise that shuffling leaves"
_BITE = "An epoch's last batch is so small that its own gradient raises v"
_UNCANCELLED = "The jitter of v keeps an epoch's noise from cancelling"
_GENTLER = "Lower lr, raise batch_size"
_EVEN = "Choose a batch_size that leaves a larger last batch, raise betas[1] or alpha"


def require_in_range(landscape: Landscape, balance: Balance, found: Fluctuations) -> None:
    """SGD's update is linear, so with independent batches its prediction is exact wherever it settles."""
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


def require_small_remainders(landscape: Landscape, balance: Balance, found: Fluctuations, left: Remainders) -> None:
    """For shuffled epochs, where SGD's prediction is not exact either."""
    noise = balance.noise.diagonal()
    added = noise - landscape.noise_at(balance.mean).diagonal()
    spread_noise = np.divide(added, noise, out=np.zeros(noise.size), where=noise > 0).max()
    _require(
        (
            (_CURVATURE, "its share of the noise", spread_noise, 0.05, _GENTLER),
            (
                _CURVATURE,
                "the share of a variance that hangs on single pairs of examples",
                left.pairing,
                0.05,
                _GENTLER,
            ),
            (_OUTLIERS, "the share of its own gradient that a noisy example undoes", left.influence, 0.02, _GENTLER),
        )
    )
    if not landscape.optimizer.adaptive:
        return
    swing = balance.share(found.swing).max()
    share = left.leak.jitter_share
    whole = "the jitter's whole share of a variance"
    _require(
        (
            (_BITE, "the share of that batch's variance that this removes", left.bite, 0.08, _EVEN),
            (_UNCANCELLED, "its share of a variance", left.leak.share, 0.15, _UNTANGLE),
            (_UNCANCELLED, f"{whole} x the motion's share of v", share * swing, 0.08, _UNTANGLE),
            (_OUTLIERS, f"{whole} x the gradients' kurtosis / n", share * left.dominance, 0.03, "Lower weight_decay"),
        )
    )


def _require(limits: Iterable[tuple[str, str, float, float, str]]) -> None:
    for trouble, measure, value, limit, remedy in limits:
        if value > limit:
            raise OutOfRangeError(
                f"{trouble}: {measure} is {value:.3g}, over the limit of {limit:.2g}. {remedy}, or measure with "
                "run_optimizer."
            )
