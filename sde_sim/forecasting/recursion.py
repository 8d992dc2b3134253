"""Each mode's mean and covariance, step by step. A mode of curvature h follows

    g = (h + coupled decay) y + ξ          m ← keep·m + take·g
    y ← (1 − factor·decay) y − factor·scale·(lead·g + carry·m)

Shuffling makes an epoch's noise independent draws less their mean. So beside the covariance P goes the response r to
a constant ξ since the epoch began, and the true covariance is P − r rᵀ.
"""

import math
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.jit import compiled


class Chain(NamedTuple):
    """Noise is in units of the snapshot's own, drawn with replacement."""

    keep: float
    take: float
    step_from_grad: float
    step_from_momentum: float
    decay: float
    coupled_decay: float
    epoch: int
    variance: float  # of ξ, before the epoch's mean is taken out
    last_variance: float  # in an epoch's last step
    cancelled: float  # what taking it out removes from every variance and covariance


class Feedback(NamedTuple):
    """How the run changes its own step and noise. Squared gradients are in units of the snapshot's v."""

    square_weight: float
    v_unfilled: float  # β₂^count, if v's bias is corrected
    sensitivity: float
    per_second_moment: float  # 1 / Σ Q v
    noise: float  # tr(Q S)
    resting_pull: float
    per_loss: float  # the noise's relative change for each unit of loss
    deepest_fall: float  # of the mean path's loss, as far as the noise follows it


def _advance(
    curvatures: Array,
    weights: Array,
    shares: Array,
    pulls: Array,
    factors: Array,
    chain: Chain,
    feedback: Feedback,
    noise_loss: Array,
    scales: Array,
) -> None:
    """The first two arguments are (rows, nodes), and each row gets its own `noise_loss`, (steps + 1, rows).

    `shares` make the best estimate of the rows, and `pulls` are the mean gradient's weights at the same nodes.
    """
    rows, nodes = curvatures.shape
    all_h = curvatures.ravel()
    all_weights = weights.ravel()
    all_pulls = pulls.ravel()
    yy, ym, mm, ry, rm, mean_y, mean_m, losses = np.zeros((8, rows * nodes))
    all_shares = np.repeat(shares, nodes)
    second_moment = 1.0
    unfilled = feedback.v_unfilled
    motion = 0.0
    best = 0.0
    fall = 0.0
    for step, factor in enumerate(factors):
        ends = step % chain.epoch == chain.epoch - 1
        level = max(1 + feedback.per_loss * (best + max(fall, -feedback.deepest_fall)), 0.1)
        variance = level * (chain.last_variance if ends else chain.variance)
        constant = math.sqrt(level * chain.cancelled)
        squared_gradient = feedback.noise * (variance - constant**2) + motion + feedback.resting_pull
        unfilled *= (1 - feedback.square_weight) * (unfilled > 1e-12)
        second_moment += (
            feedback.square_weight / (1 - unfilled) * (squared_gradient * feedback.per_second_moment - second_moment)
        )
        scales[step] = 1 / (feedback.sensitivity * math.sqrt(max(second_moment, 1e-12)) + 1 - feedback.sensitivity)
        load = -factor * scales[step] * chain.step_from_grad
        from_m = -factor * scales[step] * chain.step_from_momentum
        remains = 1 - factor * chain.decay
        closing = 1.0 if ends else 0.0
        motion = fall = best = 0.0
        for i in range(rows * nodes):
            h = all_h[i] + chain.coupled_decay
            from_y = remains + load * h
            to_m = chain.take * h
            y_y = from_y * yy[i] + from_m * ym[i]
            y_m = from_y * ym[i] + from_m * mm[i]
            m_y = to_m * yy[i] + chain.keep * ym[i]
            m_m = to_m * ym[i] + chain.keep * mm[i]
            new_ry = from_y * ry[i] + from_m * rm[i] + load * constant
            new_rm = to_m * ry[i] + chain.keep * rm[i] + chain.take * constant
            spread = y_y * from_y + y_m * from_m + variance * load * load
            yy[i] = spread - closing * new_ry * new_ry
            ym[i] = y_y * to_m + y_m * chain.keep + variance * load * chain.take - closing * new_ry * new_rm
            mm[i] = m_y * to_m + m_m * chain.keep + variance * chain.take * chain.take - closing * new_rm * new_rm
            ry[i] = (1 - closing) * new_ry
            rm[i] = (1 - closing) * new_rm
            spread = all_weights[i] * (spread - new_ry * new_ry)
            losses[i] = 0.5 * all_h[i] * spread
            best += all_shares[i] * losses[i]
            motion += all_shares[i] * h * h * spread
            place = from_y * mean_y[i] + from_m * mean_m[i] + load
            mean_m[i] = to_m * mean_y[i] + chain.keep * mean_m[i] + chain.take
            mean_y[i] = place
            fall += all_pulls[i] * place * (1 + (h + chain.decay) * place / 2)
        for row in range(rows):
            total = 0.0
            for node in range(nodes):
                total += losses[row * nodes + node]
            noise_loss[step + 1, row] = total


advance = compiled(_advance, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"})
