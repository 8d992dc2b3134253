"""The linearised step under shuffled epochs. Its law repeats with each epoch, and this is the average over one.

Each batch's noise ξ is anticorrelated with every earlier one of its epoch, and so with the state that it meets.
That covariance joins the noise of the ordinary Lyapunov equation. What is left of the floor can be small enough for
the batches' curvature, (H_batch − H)(x − mean), to matter. It cancels over an epoch only as far as x stands still.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.linalg import Dense, symmetrised
from sde_sim.optimizers.batches import Epoch

from .balance import Balance, Landscape
from .linearised import Fluctuations, LinearStep, assembled, parts_of, stationary
from .stretch import Stretch


class ShuffledStep:
    """For an epoch of two steps or more. States are (x, m, w) in the units of `LinearStep`, and sources (ξ, ξ²)."""

    def __init__(self, landscape: Landscape, balance: Balance, epoch: Epoch) -> None:
        examples = landscape.problem._examples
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
        return (self._before_last.earlier_responses + self._before_last.response)[self._x, self._x] / self.epoch.steps

    @cached_property
    def _before_last(self) -> Stretch:
        return Stretch.of(self.change, self.loads, self.own_noise).repeated(self.epoch.steps - 1)

    def _between(self, later: int) -> Array:
        """The covariance of a full batch's sources with those of a later batch, of this size."""
        epoch = self.epoch
        shape = self._step.shape
        skews = epoch.skew(epoch.full), epoch.skew(later)
        gaussian = 2 * self.example_noise**2
        # The products of two examples' noise are in ξ² too, and an epoch does not cancel those.
        squares = np.prod(skews) * (shape.fourth.matrix + gaussian) + (1 - np.prod(skews)) * epoch.between * gaussian
        shared = self.example_noise - self.curvature_noise(self.scatter)
        third = shape.third.matrix
        return epoch.between * np.block([[shared, skews[1] * third], [skews[0] * third.T, squares]])

    @cached_property
    def _with_sources(self) -> Array:
        """The covariance of the state with the sources that it is about to meet, on average over the steps."""
        early = self._before_last.earlier_responses @ self._between(self.epoch.full)
        late = self._before_last.response @ self._between(self.epoch.last)
        return (early + late) / self.epoch.steps

    @cached_property
    def settled(self) -> Array:
        """The covariance of the state."""
        return _epoch_average(self.change, self.own_noise, self._with_sources, self.loads)

    def driven_by_gradients(self, change: Array, loads: Array) -> Array:
        """The covariance of any states that ξ alone drives, on average over the steps."""
        epoch = self.epoch
        noise = loads @ self.balance.noise.matrix @ loads.T
        responses = Stretch.of(change, loads, noise).repeated(epoch.steps).earlier_responses / epoch.steps
        return _epoch_average(change, noise, epoch.between * responses @ self.example_noise, loads)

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
            independent = (epoch.variance(batch) - epoch.between) * self.example_noise
            return Stretch.of(change, loads, loads @ independent @ loads.T)

        whole = step(epoch.full).repeated(epoch.steps - 1).then(step(epoch.last))
        added = whole.covariance + epoch.between * whole.response @ self.example_noise @ whole.response.T
        at_start = stationary(whole.change[steady, steady], added[steady, steady])
        carried = whole.change[total, steady]
        of_mean = (added[total, total] + carried @ at_start @ carried.T) / epoch.steps**2
        return symmetrised(self.steady - of_mean) * epoch.steps / (epoch.steps - 1)

    def _own_curvature(self, deviations: Array, response: Array) -> Array:
        """An example that has not come yet has marked x by its absence. This is its curvature, less H, on that mark."""
        features = self.examples.features
        marks = self.landscape.optimizer.lr * self.epoch.between * deviations @ response.T
        return features * (features * marks).sum(axis=1)[:, None] - self.landscape.problem._hessian.apply(marks)

    def fluctuations(self) -> Fluctuations:
        epoch = self.epoch
        deviations = self.examples.deviations(self.balance.mean)
        before_last = self._before_last
        skewed = epoch.skew(epoch.full) * before_last.earlier_responses + epoch.skew(epoch.last) * before_last.response
        with_curvature = deviations * self._own_curvature(deviations, skewed[self._x, self._x] / epoch.steps)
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
    return stationary(change, noise + overlap + overlap.T)
