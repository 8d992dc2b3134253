"""Gradients of least squares, always in float64: a real minibatch's, or the diffusion that stands for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.problems.least_squares import Examples
from sde_sim.simulation.backends.numba.compiler import inlined, kernel
from sde_sim.simulation.backends.numba.layout import PairLayout
from sde_sim.simulation.backends.numba.noise import LANES, WIDTH, draw_flat, next_word


@dataclass(frozen=True)
class Noise:
    examples: Examples | None  # None for Gaussian noise
    batch_size: int
    sde_length: float  # optimizer steps in a step of the nonlinear SDE; zero for the optimizer itself


class Data(NamedTuple):
    features: Array
    targets: Array
    streams: Array
    batch_size: int
    sde_length: float  # zero for real minibatches
    points: Array  # (paths, d), scratch
    weights: Array  # (paths, n), scratch for the diffusion


def data_for(noise: Noise, layout: PairLayout, key: int) -> Data | None:
    if noise.examples is None:
        return None
    rows = 2 * layout.pairs
    weights = len(noise.examples.targets) if noise.sde_length else 0
    return Data(
        features=_read_only(noise.examples.features),
        targets=_read_only(noise.examples.targets),
        streams=layout.streams(key, weights or 2),
        batch_size=noise.batch_size,
        sde_length=noise.sde_length,
        points=np.empty((rows, layout.size)),
        weights=np.empty((rows, weights)),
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


@kernel
def minibatch_gradients(data: Data, gradients: Array) -> None:
    """Each path has a stream of its own. Four examples go at once, so that their sums overlap in the processor."""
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
        for j in range(size):
            gradients[row, j] = total[j] / batch


@kernel
def diffusion_gradients(data: Data, gradients: Array, sizes: Array) -> None:
    """∇F plus Gaussian noise with each path's own covariance, and in `sizes` a minibatch's standard deviations.

    With a normal z for each example, Σ (z − mean z) gᵢ / √n has the covariance of one example's gradient.
    """
    features = data.features
    weights = data.weights
    n = len(data.targets)
    draw_flat(data.streams, np.empty(WIDTH, np.uint32), np.empty(WIDTH), weights.reshape(2, -1))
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
