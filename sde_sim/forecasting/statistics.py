"""What is measured at a checkpoint.

Q is the preconditioner with each group's rate folded in, G the Gauss-Newton matrix, and S the covariance of a
minibatch's gradient, drawn with replacement. The modes are those of A = Q^½ G Q^½.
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
        return f"{self.value:.4g}" + f" +/- {self.error:.2g}" * bool(self.error)


@dataclass(frozen=True, kw_only=True)
class Update:
    """The optimizer."""

    label: str
    rates: tuple[float, ...]  # of its groups
    form: MomentCoefficients  # once its bias corrections have died out
    corrected: bool  # v is divided by 1 − β₂^count
    decoupled: bool
    count: int  # the steps that it has taken; 0 if it does not count them

    @property
    def adaptive(self) -> bool:
        return bool(self.form.square_weight)


@dataclass(frozen=True, kw_only=True, eq=False)
class Noise:
    """Squared gradients are weighted by Q, and summed over the weights."""

    total: Estimate  # tr(Q S)
    layers: dict[str, Estimate]  # their shares of it
    fresh: Estimate  # the share that differs when the same examples come again, which shuffling cannot cancel
    pull_noise: float  # how much of S is left in the mean gradient
    resting_pull: float  # the part of the squared mean gradient that balances decoupled weight decay
    second_moment: float  # v; 0 for SGD
    sensitivity: float  # √v / (√v + eps)
    decay: float  # the share of a weight that decay removes in a step, weighted by the noise
    decay_spread: float  # its mean absolute deviation
    scale: Estimate  # tr C / |mean gradient|²
    loss: Estimate


@dataclass(frozen=True, kw_only=True, eq=False)
class Modes:
    """Quadratures of A's spectrum, with the axes (sample, rule, probe, node).

    The samples are the whole curvature sample and a part of it. The rules are Gauss's and Gauss-Radau's.
    The last probe is the mean gradient with weight decay's pull, and the others are noise.
    A probe's weights add up to its squared length.
    """

    nodes: Array
    weights: Array
    sizes: tuple[int, int]  # of the samples, in examples
    exact: bool  # the whole sample is all the data, and nothing in the model is random
