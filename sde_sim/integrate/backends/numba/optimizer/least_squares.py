"""Gradients of least squares, always in float64: a real minibatch's, or the diffusion that stands for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import inlined, kernel
from sde_sim.integrate.backends.numba.layout import PairLayout
from sde_sim.integrate.backends.numba.noise import LANES, draw_flat, next_word, scratch
from sde_sim.problems.least_squares import Examples


@dataclass(frozen=True)
class GradientNoise:
    examples: Examples | None  # None for Gaussian noise
    batch_size: int
    sde_length: float  # optimizer steps in a step of the nonlinear SDE; zero for the optimizer itself
    shuffled: bool = False
    summed: bool = False  # between observations, for control variates; only Gaussian noise can be


class Data(NamedTuple):
    features: Array
    targets: Array
    streams: Array
    batch_size: int
    sde_length: float  # zero for real minibatches
    points: Array  # (paths, d), scratch
    weights: Array  # (paths, n), scratch for the diffusion
    orders: Array  # (paths, n), each path's order of the examples; empty for draws with replacement
    used: Array  # one counter: the examples that this epoch has had


def data_for(noise: GradientNoise, layout: PairLayout, key: int) -> Data | None:
    if noise.examples is None:
        return None
    rows = 2 * layout.pairs
    weights = len(noise.examples.targets) if noise.sde_length else 0
    order = np.arange(len(noise.examples.targets) if noise.shuffled else 0, dtype=np.uint32)
    return Data(
        features=_read_only(noise.examples.features),
        targets=_read_only(noise.examples.targets),
        streams=layout.streams(key, weights or 2),
        batch_size=noise.batch_size,
        sde_length=noise.sde_length,
        points=np.empty((rows, layout.size)),
        weights=np.empty((rows, weights)),
        orders=np.tile(order, (rows, 1)),
        used=np.zeros(1, np.int64),
    )


def _read_only(array: Array) -> Array:
    """Numba compiles anew for each writability."""
    view = array.view()
    view.flags.writeable = False
    return view


@inlined
def _rows(stream: Array, lane: int, n: np.uint64) -> tuple[np.uint64, np.uint64]:
    word = next_word(stream, lane)
    return ((word >> np.uint64(32)) * n) >> np.uint64(32), ((word & np.uint64(0xFFFFFFFF)) * n) >> np.uint64(32)


@inlined
def _add_four(features: Array, targets: Array, x: Array, rows: tuple[np.uint64, ...], left: int, total: Array) -> None:
    """Four examples go at once, so that their sums overlap in the processor. Only the first `left` count."""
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
    if left < 4:
        rb = rb * (left > 1)
        rc = rc * (left > 2)
        rd = 0.0
    for j in range(size):
        total[j] += ra * features[a, j] + rb * features[b, j] + rc * features[c, j] + rd * features[d, j]


@kernel
def minibatch_gradients(data: Data, gradients: Array) -> None:
    """Each path has a stream of its own."""
    features = data.features
    targets = data.targets
    points = data.points
    batch = data.batch_size
    n = np.uint64(len(targets))
    size = np.uint64(points.shape[1])
    pairs = len(points) // 2
    total = np.empty(size)
    for row in range(len(points)):
        tile, lane = divmod(2 * (row % pairs) + row // pairs, LANES)
        stream = data.streams[tile]
        x = points[row]
        total[:] = 0
        for left in range(batch, 0, -4):
            a, b = _rows(stream, lane, n)
            c, d = _rows(stream, lane, n)
            _add_four(features, targets, x, (a, b, c, d), left, total)
        for j in range(size):
            gradients[row, j] = total[j] / batch


@kernel
def shuffled_gradients(data: Data, gradients: Array) -> None:
    """Each batch is the next stretch of a Fisher-Yates shuffle, which is uniform whatever order it starts from."""
    features = data.features
    targets = data.targets
    points = data.points
    n = len(targets)
    first = data.used[0]
    end = min(first + data.batch_size, n)
    data.used[0] = end % n
    pairs = len(points) // 2
    total = np.empty(points.shape[1])
    for row in range(len(points)):
        tile, lane = divmod(2 * (row % pairs) + row // pairs, LANES)
        stream = data.streams[tile]
        order = data.orders[row]
        for place in range(np.uint64(first), np.uint64(end)):
            chosen = place + _rows(stream, lane, np.uint64(n) - place)[0]
            order[place], order[chosen] = order[chosen], order[place]
        x = points[row]
        total[:] = 0
        for place in range(first, end, 4):
            a = order[place]
            b = order[min(place + 1, end - 1)]
            c = order[min(place + 2, end - 1)]
            d = order[min(place + 3, end - 1)]
            _add_four(features, targets, x, (a, b, c, d), end - place, total)
        for j in range(total.size):
            gradients[row, j] = total[j] / (end - first)


@kernel
def diffusion_gradients(data: Data, gradients: Array, sizes: Array) -> None:
    """∇F plus Gaussian noise with each path's own covariance, and in `sizes` a minibatch's standard deviations.

    With a normal z for each example, Σ (z − mean z) gᵢ / √n has the covariance of one example's gradient.
    """
    features = data.features
    weights = data.weights
    n = len(data.targets)
    halves, normals = scratch()
    draw_flat(data.streams, halves, normals, weights.reshape(2, -1))
    residuals = np.dot(data.points, features.T)
    scale = 1 / np.sqrt(n * data.batch_size * data.sde_length)
    for row in range(len(weights)):
        centre = weights[row].mean()
        for i in range(n):
            residuals[row, i] -= data.targets[i]
            weights[row, i] = (1 / n + scale * (weights[row, i] - centre)) * residuals[row, i]
    noisy = np.dot(weights, features)
    means = np.dot(residuals, features)
    squares = np.dot(residuals * residuals, features * features)
    for row in range(len(weights)):
        for j in range(features.shape[1]):
            gradients[row, j] = noisy[row, j]
            sizes[row, j] = np.sqrt(max(squares[row, j] / n - (means[row, j] / n) ** 2, 0.0) / data.batch_size)
