"""What the jitter of v does in directions where the gradient has little or no noise, as with collinear features.

A step is Q (1 − w) m, where w is the relative jitter of 1 / Q. Along such a direction m has no part, so the paths
move there by w alone, and two products that the linearised step lacks come to matter:

- w times m, taken coordinate by coordinate, leaks the other directions' noise into it.
- The square of the paths' own motion adds to the square of the noise in driving w.

Each one's autocovariance follows from the linear step's by Isserlis's theorem, and then drives that same step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import Dense, Operator

from .balance import Balance, Landscape
from .linearised import Fluctuations, LinearStep, assembled, stationary

_NEGLIGIBLE = 0.005  # of the noise in any direction
_BLOCKS_PER_OCTAVE = 4
_OCTAVES = 40
_FORGOTTEN = 1e-6
_FEWEST_LAGS = 256  # a mode that lasts longer moves too little to drive w


@dataclass(frozen=True, eq=False)
class Leak:
    covariance: Operator  # of x, with the two products
    share: float  # of the variance that w times m accounts for, in the direction where that is largest


def least_correlated_noise(noise: Operator) -> float:
    """The smallest eigenvalue of the noise's correlation matrix, over the coordinates that have any."""
    if noise.is_diagonal:
        return 1.0
    deviations = np.sqrt(np.maximum(noise.diagonal(), 0))
    noisy = np.flatnonzero(deviations)
    correlations = noise.matrix[np.ix_(noisy, noisy)] / np.outer(deviations[noisy], deviations[noisy])
    return float(Dense(correlations).eigenvalues().min(initial=1.0))


def leak_of(landscape: Landscape, balance: Balance, found: Fluctuations) -> Leak | None:
    """None where the noise reaches every direction, so that the products are lost beside it."""
    jitter = found.jitter.max()
    if not jitter > 0 or jitter < _NEGLIGIBLE * least_correlated_noise(balance.noise) or balance.noise.is_diagonal:
        return None
    step = LinearStep(landscape, balance)
    change, noise = map(assembled, step.blocks(slice(None)))
    from_noise, from_squares = (
        np.vstack([*map(np.diag, loads)]) for loads in zip(*step.loads(slice(None)), strict=True)
    )
    lr = landscape.optimizer.lr
    size = len(change) // 3

    squares = _squares_of_motion(landscape, balance, change, stationary(change, noise), from_noise)
    noise += from_squares @ squares @ from_squares.T
    settled = stationary(change, noise)
    leaked = Dense(lr**2 * stationary(change, _leaked_noise(change, settled, landscape.scale))[:size, :size])
    covariance = Dense(lr**2 * settled[:size, :size]) + leaked
    whiten = Gaussian._of(balance.mean, covariance)._whitener()[0]
    return Leak(covariance, leaked.seen_from(whiten).eigenvalues().max(initial=0.0))


def _squares_of_motion(
    landscape: Landscape, balance: Balance, change: Array, settled: Array, from_noise: Array
) -> Array:
    """What the motion of x adds to the covariance of g², summed over the lags that v remembers."""
    size = len(change) // 3
    form = landscape.form
    noise = balance.noise.matrix
    to_gradient = landscape.optimizer.lr * landscape.curvature.matrix
    with_gradient = settled[:, :size] @ to_gradient.T
    total = 2 * ((noise + to_gradient @ with_gradient[:size]) ** 2 - noise**2)
    lagged = with_gradient + change @ with_gradient + from_noise @ noise  # of the state with an earlier gradient
    for lag in range(1, max(_FEWEST_LAGS, math.ceil(6 / (1 - form.m_keep)))):
        squared = form.v_keep**lag * (to_gradient @ lagged[:size]) ** 2
        total += 2 * (squared + squared.T)
        lagged += change @ lagged
    return total


def _leaked_noise(change: Array, settled: Array, scale: Array) -> Array:
    """The white noise, over (x, m, w), that leaves the same covariance as the product does.

    `change` is Φ − I, `settled` the linear step's stationary covariance, and `scale` each coordinate's `lr_scale`.
    """
    size = scale.size
    x, m, w = (slice(i * size, (i + 1) * size) for i in range(3))
    weights = np.outer(scale, scale)

    def of_product(lagged: Array) -> Array:
        """From the covariances of the later (m, w) with the earlier ones, to those of their product."""
        return weights * (lagged[m, m] * lagged[w, w] + lagged[m, w] * lagged[w, m])

    # The first columns carry the response to a push on x, and the others the covariance with the earlier m and w.
    first = np.hstack([np.eye(3 * size, size), settled[:, size:]])
    carried = np.zeros((3 * size, size))
    for count, mean in _over_lags(change, first):
        carried += count * mean[:, x] @ of_product(mean).T
        if np.abs(mean[w, w]).max() <= _FORGOTTEN * settled[w, w].max():
            break
    noise = np.zeros(settled.shape)
    noise[:, x] += carried
    noise[x, :] += carried.T
    noise[x, x] += of_product(settled)
    return noise


def _over_lags(change: Array, first: Array) -> Iterator[tuple[int, Array]]:
    """Lags from 1 on, in blocks that widen: how many each has, and its mean of Φ^lag @ first.

    m's autocovariance sums to nearly zero, as x is held. Exact means over the blocks keep that cancellation.
    """
    current = first + change @ first
    mean_power = np.eye(len(change))
    for octave in range(_OCTAVES):
        for _ in range(_BLOCKS_PER_OCTAVE * (1 if octave else 2)):
            yield 2**octave, mean_power @ current
            current = current + change @ current
        mean_power = mean_power + change @ mean_power / 2
        change = 2 * change + change @ change
