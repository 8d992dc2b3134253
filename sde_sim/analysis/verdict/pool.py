"""The errors e of many modes, pooled, and the verdict that they support."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece
from sde_sim.analysis.intervals import RISK
from sde_sim.analysis.totals import Terms

from .evidence import verdict

OUTSIDE_SHARE = 0.01
_Z = -NormalDist().inv_cdf(RISK / 4)  # not SciPy: loading its special functions would slow `--help`
_NOISIEST = 0.25  # a typical standard error beyond which estimates are too skewed to refute anything


def pool_terms(a: Piece, b: Piece, c: Piece, d: Piece) -> tuple[Terms, Terms]:
    """What a `Pool` sums and what it keeps the largest of, from four groups' estimates of e."""
    first = (a + b + c + d) * (1 / 4)
    second = (a * b + c * d + (a + b) * (c + d)) * (1 / 6)
    fourth = (a * b) * (c * d)
    noise = first * first - second
    products = first * first, first * second, first * fourth, second * second, second * fourth, fourth * fourth
    return (noise, first, second, fourth) + products, (noise, abs(first))  # noqa: RUF005  (Numba has no unpacking here)


@dataclass(frozen=True)
class Pool:
    """Sums over the modes of the estimates of e, e² and e⁴, and of their products."""

    count: int
    totals: Array
    products: Array
    noise: float  # the sum of squared standard errors
    noisiest: float
    largest: float  # of the estimates of |e|

    @classmethod
    def of(cls, count: int, sums: Array, maxima: Array) -> Self:
        """From the totals of `pool_terms`."""
        products = sums[4:][np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])]
        return cls(count, sums[1:4], products, float(sums[0]), *maxima.tolist())

    def mean_of(self, *weights: float) -> tuple[float, float]:
        """The mean of a combination of e, e² and e⁴, and the reach of its interval."""
        w = np.array(weights)
        mean = float(w @ self.totals) / self.count
        return mean, _Z * math.sqrt(max(w @ self.products @ w / self.count - mean**2, 0.0) / self.count)

    @property
    def rms(self) -> float:
        return math.sqrt(max(self.totals[1] / self.count, 0.0))

    @property
    def typical_noise(self) -> float:
        return math.sqrt(max(self.noise / self.count, 0.0))

    def allowed_and_spread(self, tolerance: float) -> tuple[float, float, float]:
        """The most variance of e that Chebyshev allows, the variance found, and the reach of its interval."""
        centre, centre_reach = self.mean_of(1, 0, 0)
        spread, reach = self.mean_of(-2 * centre, 1, 0)
        return OUTSIDE_SHARE * max(tolerance - abs(centre) - centre_reach, 0) ** 2, spread + centre**2, reach

    def judge(self, tolerance: float, slack: float) -> str:
        allowed, spread, reach = self.allowed_and_spread(tolerance - slack)
        limit = tolerance + slack
        excess, excess_reach = self.mean_of(0, -(limit**2), 1)
        # Twice the normal quantile, since a variance's upper tail is longer than a normal's.
        lone = self.largest > limit - 2 * scipy.special.ndtri(RISK / self.count) * math.sqrt(self.noisiest)
        outside = lone or (excess > excess_reach and self.typical_noise < _NOISIEST)
        return verdict(max(spread, 0) + reach < allowed, outside)
