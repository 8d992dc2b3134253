"""What the paths' own motion does to v under shuffling: its square adds to the jitter, and it falls as v rises.

These are `leak.py`'s terms, with the gradient's autocovariance averaged over an epoch. They matter through the mean
gradient, which turns the jitter of v into a push that no epoch cancels.
"""

from collections.abc import Iterator

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory

from .leak import lags_of_motion
from .shuffled import ShuffledStep
from .stretch import Stretch


def with_motion(step: ShuffledStep) -> ShuffledStep:
    size = step.size
    to_gradient = step.landscape.optimizer.lr * step.landscape.curvature.matrix
    pushed = np.eye(2 * size, size) * step.landscape.scale  # what a unit w times m does to (x, m), a lag later
    squares = np.zeros((size, size))
    feedback = np.zeros((size, size))
    for lag, (with_state, with_noise) in enumerate(_lagged_gradients(step, to_gradient)):
        with_gradient = with_state[:, :size] @ to_gradient.T + with_noise
        added = step.landscape.form.v_keep**lag * (with_gradient**2 - _lagged_noise(step, lag) ** 2)
        squares += (2 if lag else 1) * (added + added.T)
        feedback += 2 * (to_gradient @ pushed[:size]) * with_state[:, size:]
        pushed = pushed + step.steady_change @ pushed
    return step.with_more_in_squares(squares, feedback)


def _lagged_noise(step: ShuffledStep, lag: int) -> Array:
    """The covariance of ξ with the ξ of `lag` steps before. It is zero across the end of an epoch."""
    if lag == 0:
        return step.balance.noise.matrix
    return step.epoch.between * max(1 - lag / step.epoch.steps, 0) * step.example_noise


def _lagged_gradients(step: ShuffledStep, to_gradient: Array) -> Iterator[tuple[Array, Array]]:
    """At each lag from 0, the covariances of the gradient with the earlier (x, m), and with the earlier ξ."""
    size = step.size
    lags = lags_of_motion(step.landscape)
    ahead = _noise_with_state(step, lags)
    state = np.hstack([step.driven_by_gradients(step.steady_change, step.steady_loads), ahead[0].T])
    for lag in range(lags):
        with_state = ahead[lag] if lag < len(ahead) else np.zeros((size, 2 * size))
        noise = np.hstack([with_state, _lagged_noise(step, lag)])
        gradient = to_gradient @ state[:size] + noise
        yield gradient[:, : 2 * size], gradient[:, 2 * size :]
        state = state + step.steady_change @ state + step.steady_loads @ noise


def _noise_with_state(step: ShuffledStep, lags: int) -> list[Array]:
    """At each lag from 0, while an epoch lasts, the covariance of ξ with the earlier (x, m)."""
    epoch = step.epoch
    lags = min(lags, epoch.steps)
    require_memory(16 * lags * step.size**2, f"A shuffled prediction with d = {step.size:,}", "Raise batch_size")
    one = Stretch.of(step.steady_change, step.steady_loads, np.zeros(step.steady_change.shape))
    stretch = one.repeated(epoch.steps - lags + 1)
    found = []
    for _ in range(lags):
        found.append(epoch.between / epoch.steps * step.example_noise @ stretch.earlier_responses.T)
        stretch = stretch.then(one)
    return found[::-1]
