"""The mean and covariance of every mode, step by step.

A mode of curvature h has a displacement y and a momentum m, and is driven by the gradient noise ξ. It takes the
`MomentumStep`, with the gradient g = (h + coupled_decay)·y + ξ, and with two factors on the change in y:

    y ← y + factor·(free₀₀·y + scale·(free₀₁·m + load₀·g))
    m ← m + free₁₁·m + load₁·g

`factor` is the schedule's, and `scale` is what a change in the optimizer's v does to the step. Written as
z ← Φ z + B ξ for z = (y, m), the covariance steps by P ← Φ P Φᵀ + B Var ξ Bᵀ.

Shuffling makes an epoch's noise independent draws less their mean. So beside the covariance P under independent draws
goes the response r to a constant ξ since the epoch began, and the true covariance is P − r rᵀ.

The modes are those of the preconditioned Hessian, for the optimizer's preconditioner Q and the gradient noise S. The
learning rate is in `free` and `load`. A probe's *quadrature* is some curvatures h with weights, which stand for the
modes along that probe. The run feeds back into itself, through three numbers that all the modes share:

    noise level = 1 + noise_per_loss·(noise loss + the change in the mean path's loss)        a factor on Var ξ
    v ← v + weight·((tr(Q S)·Var ξ + Σ h² Var y + balanced_by_decay) / Σ Q v₀ − v)            in units of v₀
    scale = 1 / (sensitivity·√v + 1 − sensitivity)                                            (√v₀ + eps) / (√v + eps)

Here v₀ is v at the checkpoint.
"""

import math
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import summing_kernel
from sde_sim.theory.momentum import MomentumStep

_LEAST_NOISE_LEVEL = 0.1  # of the checkpoint's, however far the loss falls


class ModeDynamics(NamedTuple):
    """The coefficients of the recursion. Variances are in units of the snapshot's own, drawn with replacement."""

    momentum: MomentumStep
    coupled_decay: float
    steps_per_epoch: int
    variance: float  # of ξ, before the epoch's mean is taken out
    last_variance: float  # the same in an epoch's last step, whose batch may be short
    cancelled: float  # what taking the mean out removes from every variance and covariance

    @property
    def mean_variance(self) -> float:
        """The variance of ξ, averaged over an epoch."""
        return self.variance + (self.last_variance - self.variance) / self.steps_per_epoch - self.cancelled


class Feedback(NamedTuple):
    """How the run changes its own step, through v, and its own noise, through the loss."""

    square_weight: float  # 1 − β₂
    v_bias: float  # β₂^steps_taken if the optimizer corrects v for it, and otherwise 0
    sensitivity: float  # √v / (√v + eps)
    inverse_second_moment: float  # 1 / Σ Q v₀, where the sum is over the weights
    noise: float  # tr(Q S)
    balanced_by_decay: float  # the squared mean gradient that stays at rest, where it cancels the weight decay
    noise_per_loss: float  # the noise's relative change for each unit of loss
    largest_fall: float  # the noise follows the mean path's loss no further down than this


class Quadratures(NamedTuple):
    """The quadratures of `statistics.Modes`, with a row for each sample, rule and probe."""

    curvatures: Array  # (rows, nodes)
    noise_weights: Array  # (rows, nodes)
    gradient_weights: Array  # (rows, nodes): the mean gradient's, times `shares`, for the path without noise
    shares: Array  # (rows,): each row's weight in the estimate; the others serve only its error bar


def _advance(
    quadratures: Quadratures, factors: Array, step: ModeDynamics, feedback: Feedback, noise_loss: Array, scales: Array
) -> None:
    """Take one step for each of `factors`. Fill `noise_loss`, which is (steps + 1, rows), and `scales`."""
    rows, nodes = quadratures.curvatures.shape
    curvatures = quadratures.curvatures.ravel()
    noise_weights = quadratures.noise_weights.ravel()
    gradient_weights = quadratures.gradient_weights.ravel()
    shares = np.repeat(quadratures.shares, nodes)
    yy, ym, mm, ry, rm, mean_y, mean_m, losses = np.zeros((8, rows * nodes))
    free, load = step.momentum
    decay = -free[0, 0]
    m_from_m = 1 + free[1, 1]
    m_from_g = load[1, 0]
    relative_v = 1.0  # v, over its value at the checkpoint
    v_bias = feedback.v_bias
    motion = 0.0  # what the modes' own displacement adds to the squared gradient
    best_noise_loss = 0.0
    mean_loss_change = 0.0
    for k, factor in enumerate(factors):
        epoch_ends = k % step.steps_per_epoch == step.steps_per_epoch - 1
        loss_change = best_noise_loss + max(mean_loss_change, -feedback.largest_fall)
        noise_level = max(1 + feedback.noise_per_loss * loss_change, _LEAST_NOISE_LEVEL)
        variance = noise_level * (step.last_variance if epoch_ends else step.variance)
        cancelled_std = math.sqrt(noise_level * step.cancelled)

        # v follows the squared gradient, with Adam's bias correction. The step goes as 1 / (√v + eps).
        squared_gradient = feedback.noise * (variance - cancelled_std**2) + motion + feedback.balanced_by_decay
        v_bias = v_bias * (1 - feedback.square_weight) if v_bias > 1e-12 else 0.0  # subnormal numbers are slow
        v_weight = feedback.square_weight / (1 - v_bias)
        relative_v += v_weight * (squared_gradient * feedback.inverse_second_moment - relative_v)
        scales[k] = 1 / (feedback.sensitivity * math.sqrt(max(relative_v, 1e-12)) + 1 - feedback.sensitivity)

        y_from_g = factor * scales[k] * load[0, 0]
        y_from_m = factor * scales[k] * free[0, 1]
        after_decay = 1 - factor * decay
        reset = 1.0 if epoch_ends else 0.0  # a number, since a branch would stop the loop from being vectorised
        motion = mean_loss_change = best_noise_loss = 0.0
        for i in range(rows * nodes):
            h = curvatures[i] + step.coupled_decay
            y_from_y = after_decay + y_from_g * h
            m_from_y = m_from_g * h
            # The step's matrix Φ times P, and then P ← Φ P Φᵀ + the noise.
            y_y = y_from_y * yy[i] + y_from_m * ym[i]
            y_m = y_from_y * ym[i] + y_from_m * mm[i]
            m_y = m_from_y * yy[i] + m_from_m * ym[i]
            m_m = m_from_y * ym[i] + m_from_m * mm[i]
            new_ry = y_from_y * ry[i] + y_from_m * rm[i] + y_from_g * cancelled_std
            new_rm = m_from_y * ry[i] + m_from_m * rm[i] + m_from_g * cancelled_std
            new_yy = y_y * y_from_y + y_m * y_from_m + variance * y_from_g * y_from_g
            # When an epoch ends, r rᵀ is taken out of P, and r starts again.
            yy[i] = new_yy - reset * new_ry * new_ry
            ym[i] = y_y * m_from_y + y_m * m_from_m + variance * y_from_g * m_from_g - reset * new_ry * new_rm
            mm[i] = m_y * m_from_y + m_m * m_from_m + variance * m_from_g * m_from_g - reset * new_rm * new_rm
            ry[i] = (1 - reset) * new_ry
            rm[i] = (1 - reset) * new_rm

            y_variance = noise_weights[i] * (new_yy - new_ry * new_ry)
            losses[i] = 0.5 * curvatures[i] * y_variance
            best_noise_loss += shares[i] * losses[i]
            motion += shares[i] * h * h * y_variance

            # The mean path answers a unit mean gradient, so its loss changes by y + (h + decay) y² / 2.
            # That gradient includes the weight decay, so this curvature does too.
            new_mean = y_from_y * mean_y[i] + y_from_m * mean_m[i] + y_from_g
            mean_m[i] = m_from_y * mean_y[i] + m_from_m * mean_m[i] + m_from_g
            mean_y[i] = new_mean
            mean_loss_change += gradient_weights[i] * new_mean * (1 + (h + decay) * new_mean / 2)
        for row in range(rows):
            total = 0.0
            for node in range(nodes):
                total += losses[row * nodes + node]
            noise_loss[k + 1, row] = total


advance = summing_kernel(_advance)
