"""What the jitter of v does in directions where the gradient has little or no noise, as with collinear features.

A step is Q (1 − w) m, where w is the relative jitter of 1 / Q. Along such a direction m has no part, so the paths
move there by w alone, and two products that the linearised step lacks come to matter:

- w times m, taken coordinate by coordinate, leaks the other directions' noise into it.
- The square of the paths' own motion adds to the square of the noise in driving w, and falls as w rises.

Each one's autocovariance follows from the linear step's by Isserlis's theorem, and then drives that same step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.gaussian import GaussianLaw
from sde_sim.linalg import Dense, Operator
from sde_sim.linalg.lyapunov import lyapunov_by_doubling

from .fixed_point import FixedPoint, RegularisedQuadratic
from .linearised import Fluctuations, LinearStep, assembled

COLLINEAR_BELOW = 0.1  # an eigenvalue of the noise's correlation matrix
_NEGLIGIBLE = 0.005  # of the noise in any direction
_BLOCKS_PER_OCTAVE = 4
_OCTAVES = 40
_FORGOTTEN = 1e-6
_FEWEST_LAGS = 256  # a mode that lasts longer moves too little to drive w


@dataclass(frozen=True, eq=False)
class Leak:
    covariance: Operator  # of x, with the two products
    share: float  # of the variance that w times m accounts for, in the direction where that is largest
    jitter_share: float  # likewise, of all that w does


def smallest_correlation_eigenvalue(noise: Operator) -> float:
    """The smallest eigenvalue of the noise's correlation matrix, over the coordinates that have any."""
    if noise.is_diagonal:
        return 1.0
    deviations = np.sqrt(np.maximum(noise.diagonal(), 0))
    noisy = np.flatnonzero(deviations)
    correlations = noise.matrix[np.ix_(noisy, noisy)] / np.outer(deviations[noisy], deviations[noisy])
    return float(Dense(correlations).eigenvalues().min(initial=1.0))


def leak_of(landscape: RegularisedQuadratic, balance: FixedPoint, found: Fluctuations) -> Leak | None:
    """None where the noise reaches every direction.

    The products are then no larger than others of their order, which are left out and partly cancel them.
    """
    jitter = found.jitter.max()
    quietest = smallest_correlation_eigenvalue(balance.noise) if jitter > 0 else 1.0
    if quietest >= COLLINEAR_BELOW or jitter < _NEGLIGIBLE * quietest:
        return None
    step = LinearStep(landscape, balance)
    change, noise = map(assembled, step.blocks(slice(None)))
    from_noise, from_squares = step.load_matrices()
    lr = landscape.optimizer.lr
    size = len(change) // 3

    motion = _Motion(landscape, balance, change, lyapunov_by_doubling(change, noise), from_noise)
    noise += from_squares @ (motion.squares() + motion.heavy_tails()) @ from_squares.T
    change[:, 2 * size :] += from_squares @ motion.feedback()
    settled = lyapunov_by_doubling(change, noise)
    leaked = Dense(lr**2 * lyapunov_by_doubling(change, _leaked_noise(change, settled, landscape.scale))[:size, :size])
    covariance = Dense(lr**2 * settled[:size, :size]) + leaked
    whiten = GaussianLaw(balance.mean, covariance).whitening().matrix
    steady = slice(0, 2 * size)  # x and m alone
    direct = from_noise[steady] @ balance.noise.matrix @ from_noise[steady].T
    without_w = Dense(lr**2 * lyapunov_by_doubling(change[steady, steady], direct)[:size, :size])
    return Leak(
        covariance=covariance,
        share=leaked.seen_from(whiten).eigenvalues().max(initial=0.0),
        jitter_share=1 - without_w.seen_from(whiten).eigenvalues().min(initial=1.0),
    )


def lags_of_motion(landscape: RegularisedQuadratic) -> int:
    return max(_FEWEST_LAGS, math.ceil(6 / (1 - landscape.coefficients.beta1)))


class _Motion:
    """The part of the gradient that the paths' own motion makes, and what its square does to v."""

    def __init__(
        self, landscape: RegularisedQuadratic, balance: FixedPoint, change: Array, settled: Array, from_noise: Array
    ) -> None:
        self._landscape = landscape
        self._balance = balance
        self._change = change
        self._settled = settled
        self._from_noise = from_noise
        self._size = len(change) // 3
        self._to_gradient = landscape.optimizer.lr * landscape.curvature.matrix
        self._noise = balance.noise.matrix
        self._covariance = self._to_gradient @ settled[: self._size, : self._size] @ self._to_gradient.T

    def _in_gradients(self, columns: Array) -> Iterator[Array]:
        """What columns over (x, m, w) become in the gradient, one step later, two steps later and so on."""
        for _ in range(lags_of_motion(self._landscape)):
            yield self._to_gradient @ columns[: self._size]
            columns = columns + self._change @ columns

    def squares(self) -> Array:
        """What it adds to the covariance of g², summed over the lags that v remembers."""
        with_gradient = self._settled[:, : self._size] @ self._to_gradient.T
        after_step = with_gradient + self._change @ with_gradient + self._from_noise @ self._noise
        total = 2 * ((self._noise + self._covariance) ** 2 - self._noise**2)
        for lag, lagged in enumerate(self._in_gradients(after_step), 1):
            squared = self._landscape.coefficients.beta2**lag * lagged**2
            total += 2 * (squared + squared.T)
        return total

    def heavy_tails(self) -> Array | float:
        """An outlying example raises g² once by itself, and again through the motion that it sets off."""
        examples = self._landscape.problem.examples
        if examples is None:
            return 0.0
        batch = self._landscape.optimizer.batch_size
        deviations = examples.deviations(self._balance.mean)
        in_all = deviations**2
        gaussian = self._covariance**2  # exact if one mode makes the motion, as the stiffest nearly does
        for response in self._in_gradients(self._from_noise):
            in_all += (deviations @ response.T) ** 2
            squared = (response @ self._noise) ** 2
            gaussian += squared + squared.T
        added = np.cov(in_all.T, bias=True) - np.cov((deviations**2).T, bias=True)
        return added / float(batch) ** 3 - 2 / batch * gaussian

    def feedback(self) -> Array:
        """∂ E gᵢ² / ∂ wⱼ. A larger v shortens the steps, which calms the motion and so lowers v again."""
        size = self._size
        pushes = np.eye(3 * size, size) * self._landscape.scale
        both = self._in_gradients(np.hstack([pushes, self._settled[:, size : 2 * size]]))
        return sum((2 * pair[:, :size] * pair[:, size:] for pair in both), np.zeros((size, size)))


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
