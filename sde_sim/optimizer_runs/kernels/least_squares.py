"""Stochastic gradients of least squares, always in float64: a real minibatch's, or a Gaussian one that mimics it.

The three kernels take the same arguments. Each writes the gradient at `batches.points` into `gradients`, a row a path.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import Kernel, dot_into, inlined, kernel
from sde_sim.integrate.backends.numba.layout import PairLayout
from sde_sim.integrate.backends.numba.noise import LANES, draw_all_tiles, next_word, scratch
from sde_sim.problems.least_squares import Examples


@dataclass(frozen=True)
class GradientNoise:
    """Where the noise in an optimizer's gradients comes from."""

    examples: Examples | None  # None for Gaussian noise
    batch_size: int
    sde_length: float  # optimizer steps in a step of the nonlinear SDE; zero for the optimizer itself
    shuffled: bool = False
    summed: bool = False  # between observations, for control variates; only Gaussian noise can be


class Minibatches(NamedTuple):
    """The examples, and the state with which a block's paths draw from them."""

    features: Array
    targets: Array
    streams: Array
    batch_size: int
    sde_length: float  # zero for real minibatches
    points: Array  # (paths, d), where the gradients are taken
    weights: Array  # (paths, n), scratch for the Gaussian noise
    orders: Array  # (paths, n), each path's order of the examples; empty for draws with replacement
    used: Array  # one counter: the examples that this epoch has had


def prepare_minibatches(noise: GradientNoise, layout: PairLayout, key: int) -> Minibatches | None:
    """Return a block's `Minibatches`, or None if the noise does not come from examples."""
    if noise.examples is None:
        return None
    rows = 2 * layout.pairs
    count = len(noise.examples.targets)
    weighted = count if noise.sde_length else 0
    order = np.arange(count if noise.shuffled else 0, dtype=np.uint32)
    return Minibatches(
        features=_read_only(noise.examples.features),
        targets=_read_only(noise.examples.targets),
        streams=layout.streams(key, weighted or 2),  # one for each weight, or one for each path of a pair
        batch_size=noise.batch_size,
        sde_length=noise.sde_length,
        points=np.empty((rows, layout.size)),
        weights=np.empty((rows, weighted)),
        orders=np.tile(order, (rows, 1)),
        used=np.zeros(1, np.int64),
    )


def gradient_kernel(noise: GradientNoise) -> Kernel:
    if noise.sde_length:
        return _gaussian_gradients
    return _shuffled_gradients if noise.shuffled else _gradients_with_replacement


def _read_only(array: Array) -> Array:
    """Return it contiguous and read-only, since Numba would compile once for each kind of array."""
    view = array.view() if array.flags.forc else np.ascontiguousarray(array)
    view.flags.writeable = False
    return view


@inlined
def _draw_two_indices(stream: Array, lane: int, n: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Draw two indices below n, from the two halves of one random word."""
    word = next_word(stream, lane)
    return ((word >> np.uint64(32)) * n) >> np.uint64(32), ((word & np.uint64(0xFFFFFFFF)) * n) >> np.uint64(32)


@inlined
def _add_four(
    features: Array, targets: Array, x: Array, rows: tuple[np.uint64, ...], remaining: int, total: Array
) -> None:
    """Add the gradients of four examples to `total`, or of the first `remaining` if those are fewer.

    Four go at once so that the sums for their residuals, ra to rd, overlap in the processor.
    """
    a, b, c, d = rows
    size = np.uint64(x.size)
    ra = -targets[a]
    rb = -targets[b]
    rc = -targets[c]
    rd = -targets[d]
    for j in range(size):
        ra += features[a, j] * x[j]
        rb += features[b, j] * x[j]
        rc += features[c, j] * x[j]
        rd += features[d, j] * x[j]
    if remaining < 4:
        rb = rb * (remaining > 1)
        rc = rc * (remaining > 2)
        rd = 0.0
    for j in range(size):
        total[j] += ra * features[a, j] + rb * features[b, j] + rc * features[c, j] + rd * features[d, j]


@kernel
def _gradients_with_replacement(batches: Minibatches, gradients: Array, noise_sizes: Array) -> None:
    """Draw each path's minibatch with replacement, from a stream of its own."""
    features = batches.features
    targets = batches.targets
    points = batches.points
    batch = batches.batch_size
    n = np.uint64(len(targets))
    size = np.uint64(points.shape[1])
    pairs = len(points) // 2
    total = np.empty(points.shape[1])
    for row in range(len(points)):
        tile, lane = divmod(2 * (row % pairs) + row // pairs, LANES)
        stream = batches.streams[tile]
        x = points[row]
        total[:] = 0
        for remaining in range(batch, 0, -4):
            a, b = _draw_two_indices(stream, lane, n)
            c, d = _draw_two_indices(stream, lane, n)
            _add_four(features, targets, x, (a, b, c, d), remaining, total)
        for j in range(size):
            gradients[row, j] = total[j] / batch


@kernel
def _shuffled_gradients(batches: Minibatches, gradients: Array, noise_sizes: Array) -> None:
    """Take each minibatch as the next part of a Fisher-Yates shuffle, which is uniform from any starting order."""
    features = batches.features
    targets = batches.targets
    points = batches.points
    n = len(targets)
    first = batches.used[0]
    end = min(first + batches.batch_size, n)
    batches.used[0] = end % n
    pairs = len(points) // 2
    total = np.empty(points.shape[1])
    for row in range(len(points)):
        tile, lane = divmod(2 * (row % pairs) + row // pairs, LANES)
        stream = batches.streams[tile]
        order = batches.orders[row]
        for position in range(np.uint64(first), np.uint64(end)):
            chosen = position + _draw_two_indices(stream, lane, np.uint64(n) - position)[0]
            order[position], order[chosen] = order[chosen], order[position]
        x = points[row]
        total[:] = 0
        for position in range(first, end, 4):
            a = order[position]
            b = order[min(position + 1, end - 1)]
            c = order[min(position + 2, end - 1)]
            d = order[min(position + 3, end - 1)]
            _add_four(features, targets, x, (a, b, c, d), end - position, total)
        for j in range(total.size):
            gradients[row, j] = total[j] / (end - first)


@kernel
def _gaussian_gradients(batches: Minibatches, gradients: Array, noise_sizes: Array) -> None:
    """Write ∇F plus Gaussian noise of each path's own covariance, and a minibatch's standard deviations.

    With a normal z for each example, Σ (z − mean z) gᵢ / √n has the covariance of one example's gradient.
    """
    features = batches.features
    weights = batches.weights
    n = len(batches.targets)
    halves, normals = scratch()
    draw_all_tiles(batches.streams, halves, normals, weights.reshape(2, weights.size // 2))
    residuals = _product(batches.points, features.T)
    scale = 1 / np.sqrt(n * batches.batch_size * batches.sde_length)
    for row in range(len(weights)):
        total = 0.0
        for i in range(n):
            total += weights[row, i]
        mean_draw = total / n
        for i in range(n):
            residuals[row, i] -= batches.targets[i]
            weights[row, i] = (1 / n + scale * (weights[row, i] - mean_draw)) * residuals[row, i]
    noisy = _product(weights, features)
    sums = _product(residuals, features)
    squares = _product(_squared(residuals), _squared(features))
    for row in range(len(weights)):
        for j in range(features.shape[1]):
            gradients[row, j] = noisy[row, j]
            variance = max(squares[row, j] / n - (sums[row, j] / n) ** 2, 0.0)
            noise_sizes[row, j] = np.sqrt(variance / batches.batch_size)


# These two compile in a fraction of the time that `left @ right` and `matrix * matrix` take.


@inlined
def _product(left: Array, right: Array) -> Array:
    product = np.empty((left.shape[0], right.shape[1]))
    dot_into(left, right, product)
    return product


@inlined
def _squared(matrix: Array) -> Array:
    squares = np.empty(matrix.shape)
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            squares[i, j] = matrix[i, j] * matrix[i, j]
    return squares
