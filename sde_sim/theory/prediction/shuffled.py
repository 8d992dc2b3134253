"""Many steps of z ← Φ z + B ξ as one.

The linearised step under shuffled epochs. Its law repeats with each epoch, and this is the average over one.

Each batch's noise ξ is anticorrelated with every earlier one of its epoch, and so with the state that it meets.
That covariance joins the noise of the ordinary Lyapunov equation. What is left of the floor can be small enough for
the batches' curvature, (H_batch − H)(x − mean), to matter. It cancels over an epoch only as far as x stands still.

What the paths' own motion does to v under shuffling: its square adds to the jitter, and it falls as v rises.

These are `leak.py`'s terms, with the gradient's autocovariance averaged over an epoch. They matter through the mean
gradient, which turns the jitter of v into a push that no epoch cancels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.linalg import Dense, symmetrised
from sde_sim.linalg.lyapunov import lyapunov_by_doubling
from sde_sim.problems.batching import Batching

from .fixed_point import FixedPoint, RegularisedQuadratic
from .linearised import Fluctuations, LinearStep, assembled, parts_of
from .second_order import lags_of_motion


@dataclass(frozen=True, eq=False)
class Stretch:
    """These are the blocks of a power of Φ, augmented with a constant ξ and a running sum.

    Powers stay accurate for slow modes, where sums through the inverse of I − Φ would cancel to nothing.
    """

    steps: int
    change: Array  # Φ^steps − I
    response: Array  # Σ Φⁱ B: where a constant unit ξ has taken z
    earlier_responses: Array  # the sum of the responses before each of the steps
    covariance: Array  # what independent noise has added

    @classmethod
    def of(cls, change: Array, loads: Array, noise: Array) -> "Stretch":
        """One step. `noise` is the covariance of B ξ."""
        return cls(1, change, loads, np.zeros(loads.shape), noise)

    def then(self, later: "Stretch") -> "Stretch":
        """`later` has the same Φ and B."""
        carried = self.covariance + later.change @ self.covariance
        sums = later.earlier_responses + self.change @ later.earlier_responses
        return Stretch(
            steps=self.steps + later.steps,
            change=self.change + later.change + later.change @ self.change,
            response=self.response + later.change @ self.response + later.response,
            earlier_responses=self.earlier_responses + later.steps * self.response + sums,
            covariance=carried + carried @ later.change.T + later.covariance,
        )

    def repeated(self, times: int) -> "Stretch":
        """At least once."""
        if times == 1:
            return self
        half = self.repeated(times // 2)
        return half.then(half).then(self) if times % 2 else half.then(half)


class ShuffledStep:
    """For an epoch of two steps or more. States are (x, m, w) in the units of `LinearStep`, and sources (ξ, ξ²)."""

    def __init__(self, landscape: RegularisedQuadratic, balance: FixedPoint, epoch: Batching) -> None:
        examples = landscape.problem.examples
        assert examples is not None
        self.landscape = landscape
        self.balance = balance
        self.epoch = epoch
        self.examples = examples
        self.size = landscape.problem.dim
        self._step = LinearStep(landscape, balance)
        self.change, self.own_noise = map(assembled, self._step.blocks(slice(None)))
        self.loads = np.hstack(self._step.load_matrices())
        self.example_noise = balance.noise.matrix / landscape.factors.second
        self._x = slice(0, self.size)
        # Over (x, m) alone, with v held fixed and ξ the only source.
        self.steady_change = self.change[: 2 * self.size, : 2 * self.size]
        self.steady_loads = self.loads[: 2 * self.size, self._x]

    def with_more_in_squares(self, covariance: Array, slopes: Array) -> "ShuffledStep":
        """The same step, where g² also has white noise of this covariance, and these slopes in w."""
        step = ShuffledStep(self.landscape, self.balance, self.epoch)
        from_squares = self.loads[:, self.size :]
        step.own_noise += from_squares @ covariance @ from_squares.T
        step.change[:, 2 * self.size :] += from_squares @ slopes
        return step

    def curvature_noise(self, spread: Array) -> Array:
        """The covariance of (H_example − H) z, where z has the covariance `spread`, in units of lr."""
        return self.landscape.optimizer.lr**2 * self.examples.curvature_noise(Dense(spread))

    @cached_property
    def response(self) -> Array:
        """Of x, to a constant unit ξ since the epoch began, on average over its steps."""
        return (self._before_last.earlier_responses + self._before_last.response)[
            self._x, self._x
        ] / self.epoch.steps_per_epoch

    @cached_property
    def _before_last(self) -> Stretch:
        return Stretch.of(self.change, self.loads, self.own_noise).repeated(self.epoch.steps_per_epoch - 1)

    def _between(self, later: int) -> Array:
        """The covariance of a full batch's sources with those of a later batch, of this size."""
        epoch = self.epoch
        shape = self._step.shape
        skews = epoch.skew(epoch.largest_size), epoch.skew(later)
        gaussian = 2 * self.example_noise**2
        # The products of two examples' noise are in ξ² too, and an epoch does not cancel those.
        squares = (
            np.prod(skews) * (shape.fourth.matrix + gaussian)
            + (1 - np.prod(skews)) * epoch.covariance_between_batches * gaussian
        )
        shared = self.example_noise - self.curvature_noise(self.scatter)
        third = shape.third.matrix
        return epoch.covariance_between_batches * np.block([[shared, skews[1] * third], [skews[0] * third.T, squares]])

    @cached_property
    def _with_sources(self) -> Array:
        """The covariance of the state with the sources that it is about to meet, on average over the steps."""
        early = self._before_last.earlier_responses @ self._between(self.epoch.largest_size)
        late = self._before_last.response @ self._between(self.epoch.last_size)
        return (early + late) / self.epoch.steps_per_epoch

    @cached_property
    def settled(self) -> Array:
        """The covariance of the state."""
        return _epoch_average(self.change, self.own_noise, self._with_sources, self.loads)

    def driven_by_gradients(self, change: Array, loads: Array) -> Array:
        """The covariance of any states that ξ alone drives, on average over the steps."""
        epoch = self.epoch
        noise = loads @ self.balance.noise.matrix @ loads.T
        responses = (
            Stretch.of(change, loads, noise).repeated(epoch.steps_per_epoch).earlier_responses / epoch.steps_per_epoch
        )
        return _epoch_average(change, noise, epoch.covariance_between_batches * responses @ self.example_noise, loads)

    @cached_property
    def steady(self) -> Array:
        """The covariance of x, were v fixed and every batch's curvature the same."""
        return self.driven_by_gradients(self.steady_change, self.steady_loads)[self._x, self._x]

    @cached_property
    def scatter(self) -> Array:
        """The sample covariance of x over one epoch's steps: its whole covariance, less that of the epoch's mean."""
        epoch = self.epoch
        size = self.size
        steady = slice(0, 2 * size)
        total = slice(2 * size, None)  # in place of w, the sum of x since the epoch began
        change = np.zeros(self.change.shape)
        change[steady, steady] = self.steady_change
        change[total, self._x] = np.eye(size)
        loads = np.vstack([self.steady_loads, np.zeros((size, size))])

        def step(batch: int) -> Stretch:
            independent = (epoch.variance(batch) - epoch.covariance_between_batches) * self.example_noise
            return Stretch.of(change, loads, loads @ independent @ loads.T)

        whole = step(epoch.largest_size).repeated(epoch.steps_per_epoch - 1).then(step(epoch.last_size))
        added = (
            whole.covariance + epoch.covariance_between_batches * whole.response @ self.example_noise @ whole.response.T
        )
        at_start = lyapunov_by_doubling(whole.change[steady, steady], added[steady, steady])
        carried = whole.change[total, steady]
        of_mean = (added[total, total] + carried @ at_start @ carried.T) / epoch.steps_per_epoch**2
        return symmetrised(self.steady - of_mean) * epoch.steps_per_epoch / (epoch.steps_per_epoch - 1)

    def _own_curvature(self, deviations: Array, response: Array) -> Array:
        """An example that has not come yet has marked x by its absence. This is its curvature, less H, on that mark."""
        features = self.examples.features
        displacements = self.landscape.optimizer.lr * self.epoch.covariance_between_batches * deviations @ response.T
        return features * (features * displacements).sum(axis=1)[:, None] - self.landscape.problem.hessian.apply(
            displacements
        )

    def fluctuations(self) -> Fluctuations:
        epoch = self.epoch
        deviations = self.examples.deviations(self.balance.mean)
        before_last = self._before_last
        skewed = (
            epoch.skew(epoch.largest_size) * before_last.earlier_responses
            + epoch.skew(epoch.last_size) * before_last.response
        )
        with_curvature = deviations * self._own_curvature(deviations, skewed[self._x, self._x] / epoch.steps_per_epoch)
        with_motion = (
            self.landscape.optimizer.lr * self.landscape.curvature.matrix @ self._with_sources[self._x, self._x]
        )
        return replace(
            self._step.fluctuations_of(*parts_of(self.settled)),
            overlap=2 * (np.diagonal(with_motion) + with_curvature.mean(axis=0)),
            tilt=self._own_curvature(deviations, self.response).mean(axis=0),
        )


def _epoch_average(change: Array, noise: Array, with_sources: Array, loads: Array) -> Array:
    overlap = (with_sources + change @ with_sources) @ loads.T
    return lyapunov_by_doubling(change, noise + overlap + overlap.T)


def with_motion(step: ShuffledStep) -> ShuffledStep:
    size = step.size
    to_gradient = step.landscape.optimizer.lr * step.landscape.curvature.matrix
    pushed = np.eye(2 * size, size) * step.landscape.scale  # what a unit w times m does to (x, m), a lag later
    squares = np.zeros((size, size))
    feedback = np.zeros((size, size))
    for lag, (with_state, with_noise) in enumerate(_lagged_gradients(step, to_gradient)):
        with_gradient = with_state[:, :size] @ to_gradient.T + with_noise
        added = step.landscape.coefficients.beta2**lag * (with_gradient**2 - _lagged_noise(step, lag) ** 2)
        squares += (2 if lag else 1) * (added + added.T)
        feedback += 2 * (to_gradient @ pushed[:size]) * with_state[:, size:]
        pushed = pushed + step.steady_change @ pushed
    return step.with_more_in_squares(squares, feedback)


def _lagged_noise(step: ShuffledStep, lag: int) -> Array:
    """The covariance of ξ with the ξ of `lag` steps before. It is zero across the end of an epoch."""
    if lag == 0:
        return step.balance.noise.matrix
    return step.epoch.covariance_between_batches * max(1 - lag / step.epoch.steps_per_epoch, 0) * step.example_noise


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
    lags = min(lags, epoch.steps_per_epoch)
    require_memory(16 * lags * step.size**2, f"A shuffled prediction with d = {step.size:,}", "Raise batch_size")
    one = Stretch.of(step.steady_change, step.steady_loads, np.zeros(step.steady_change.shape))
    stretch = one.repeated(epoch.steps_per_epoch - lags + 1)
    found = []
    for _ in range(lags):
        found.append(
            epoch.covariance_between_batches / epoch.steps_per_epoch * step.example_noise @ stretch.earlier_responses.T
        )
        stretch = stretch.then(one)
    return found[::-1]
