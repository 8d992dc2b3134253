"""The statistics that are measured at a checkpoint.

Q is the optimizer's diagonal preconditioner with each group's rate folded in, G the Gauss-Newton matrix of the loss,
and S the covariance of a minibatch's gradient, drawn with replacement. A *mode* is an eigenvector of Q^½ G Q^½.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sde_sim._support.checks import Array
from sde_sim.optimizers.rule import MomentCoefficients


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error

    def __str__(self) -> str:
        if math.isinf(self.value):
            return "unbounded"
        if not self.error:
            return f"{self.value:.4g}"
        return f"{self.value:.4g} +/- {self.error:.2g}"


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """The optimizer's settings at the checkpoint."""

    label: str
    rates: tuple[float, ...]  # one for each parameter group
    coefficients: MomentCoefficients  # once the bias corrections have died out
    bias_corrected: bool  # v is divided by 1 − β₂^steps_taken
    decoupled: bool  # weight decay bypasses the preconditioner, as in AdamW
    steps_taken: int  # 0 if the optimizer does not count them

    @property
    def adaptive(self) -> bool:
        return bool(self.coefficients.square_weight)


@dataclass(frozen=True, kw_only=True, eq=False)
class NoiseStatistics:
    """The gradient noise at the checkpoint. Squared gradients are weighted by Q, and summed over the weights."""

    total: Estimate  # tr(Q S)
    layers: dict[str, Estimate]  # each layer's share of the total
    uncancelled_fraction: Estimate  # the share that differs when the same examples come again, as with dropout
    noise_in_mean: float  # the covariance of the measured mean gradient, as a multiple of S
    balanced_by_decay: float  # the part of the squared mean gradient that balances decoupled weight decay
    second_moment: float  # Σ Q v, which is 0 for SGD
    sensitivity: float  # √v / (√v + eps)
    decay: float  # the share of a weight that decay removes in a step, averaged with the noise as weight
    decay_spread: float  # the mean absolute deviation of that share
    scale: Estimate  # the gradient noise scale: one example's total variance over |mean gradient|²
    loss: Estimate


@dataclass(frozen=True, kw_only=True, eq=False)
class Modes:
    """Lanczos quadratures of the modes' spectrum, with the axes (sample, rule, probe, node).

    The samples are the whole curvature sample and a subset of it. The rules are Gauss's and Gauss-Radau's.
    The last probe is the mean gradient with weight decay, and the others are draws of the noise.
    A probe's weights add up to its squared length.
    """

    nodes: Array
    weights: Array
    sizes: tuple[int, int]  # of the two samples, in examples
    exact: bool  # the whole sample is all the data, and nothing in the model is random
