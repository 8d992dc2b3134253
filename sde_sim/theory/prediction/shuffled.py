"""The linearised step under shuffled epochs. Its law repeats with each epoch, and this is the average over one.

Of n examples whose gradients have the covariance C, the noises ξ of two batches in one epoch have the covariance
−C / (n − 1). So each batch's noise is anticorrelated with the state z that it meets. In the step z ← Φ z + B ξ of
`linearised.py`, let Rₖ = (I + Φ + … + Φᵏ⁻¹) B be the response to a constant ξ over the k steps since the epoch began.
Then, with a bar for the mean over an epoch's steps, the mean covariance Z solves

    Z = Φ Z Φᵀ + B S Bᵀ + Φ K Bᵀ + B Kᵀ Φᵀ,            K = Cov(z, ξ) = −R̄ C / (n − 1).

The variance that is left can be small enough for the batches' *curvature noise*, (H_batch − H)(x − mean), to matter.
It cancels over an epoch only as far as x stands still.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.laws.transition import Responses, Transition
from sde_sim.linalg import Dense, symmetrised
from sde_sim.problems.batching import Batching

from .fixed_point import FixedPoint, RegularisedQuadratic
from .linearised import Fluctuations, LinearisedStep, StateMoments
from .second_order import lags_of_motion


class ShuffledStep:
    """The step in an epoch of two steps or more. Its states and sources are those of `LinearisedStep`."""

    def __init__(self, system: RegularisedQuadratic, point: FixedPoint, batching: Batching) -> None:
        examples = system.problem.examples
        assert examples is not None
        self.system = system
        self.point = point
        self.batching = batching
        self.examples = examples
        self.size = system.problem.dim
        self._step = LinearisedStep(system, point)
        independent = self._step.transition()
        self.change, self.loads, self.own_noise = independent.change, independent.offset, independent.covariance
        self.example_noise = point.noise.matrix / system.factors.second
        self._x = slice(0, self.size)
        # Over (x, m) alone, with v held fixed and ξ the only source.
        self.fixed_v_change = self.change[: 2 * self.size, : 2 * self.size]
        self.fixed_v_loads = self.loads[: 2 * self.size, self._x]

    def with_more_in_squares(self, covariance: Array, slopes: Array) -> ShuffledStep:
        """Return the same step, where g² also has white noise of this covariance, and these slopes in w."""
        step = ShuffledStep(self.system, self.point, self.batching)
        from_squares = self.loads[:, self.size :]
        step.own_noise += from_squares @ covariance @ from_squares.T
        step.change[:, 2 * self.size :] += from_squares @ slopes
        return step

    def curvature_noise(self, covariance: Array) -> Array:
        """Return the covariance of (H_example − H) z, where z has this covariance, in units of lr."""
        return self.system.optimizer.lr**2 * self.examples.curvature_noise(Dense(covariance))

    @cached_property
    def response(self) -> Array:
        """The response of x to a constant unit ξ since the epoch began, on average over its steps."""
        total = self._before_last.earlier + self._before_last.last
        return total[self._x, self._x] / self.batching.steps_per_epoch

    @cached_property
    def _before_last(self) -> Responses:
        """The responses over all the steps of an epoch but the last, whose batch may be short."""
        return Transition(self.change, self.loads).responses(self.batching.steps_per_epoch - 1)

    def _between(self, later: int) -> Array:
        """Return the covariance of a full batch's sources with those of a later batch, of this size."""
        batching = self.batching
        shape = self._step.noise_shape
        skews = batching.skew(batching.largest_size), batching.skew(later)
        gaussian = 2 * self.example_noise**2
        # The products of two examples' noise are in ξ² too, and an epoch does not cancel those.
        squares = (
            np.prod(skews) * (shape.fourth.matrix + gaussian)
            + (1 - np.prod(skews)) * batching.covariance_between_batches * gaussian
        )
        shared = self.example_noise - self.curvature_noise(self.covariance_within_epoch)
        third = shape.third.matrix
        return batching.covariance_between_batches * np.block(
            [[shared, skews[1] * third], [skews[0] * third.T, squares]]
        )

    @cached_property
    def _with_sources(self) -> Array:
        """The covariance of the state with the sources that it is about to meet, on average over the steps."""
        early = self._before_last.earlier @ self._between(self.batching.largest_size)
        late = self._before_last.last @ self._between(self.batching.last_size)
        return (early + late) / self.batching.steps_per_epoch

    @cached_property
    def state_covariance(self) -> Array:
        """The covariance of (x, m, w), on average over the steps."""
        return _epoch_average(self.change, self.own_noise, self._with_sources, self.loads)

    def driven_by_gradients(self, change: Array, loads: Array) -> Array:
        """Return the covariance of any states that ξ alone drives, on average over the steps."""
        batching = self.batching
        noise = loads @ self.point.noise.matrix @ loads.T
        responses = Transition(change, loads).responses(batching.steps_per_epoch).earlier / batching.steps_per_epoch
        return _epoch_average(
            change, noise, batching.covariance_between_batches * responses @ self.example_noise, loads
        )

    @cached_property
    def fixed_v_covariance(self) -> Array:
        """The covariance of x, were v fixed and every batch's curvature the same."""
        return self.driven_by_gradients(self.fixed_v_change, self.fixed_v_loads)[self._x, self._x]

    @cached_property
    def covariance_within_epoch(self) -> Array:
        """The sample covariance of x over one epoch's steps: its whole covariance, less that of the epoch's mean.

        An epoch is taken as one step of (x, m, Σ x). Its batches' noises are independent ones, plus one constant whose
        "variance" is the negative covariance between any two of them.
        """
        batching = self.batching
        size = self.size
        x_and_m = slice(0, 2 * size)
        total = slice(2 * size, None)  # in place of w, the sum of x since the epoch began
        change = np.zeros(self.change.shape)
        change[x_and_m, x_and_m] = self.fixed_v_change
        change[total, self._x] = np.eye(size)
        loads = np.vstack([self.fixed_v_loads, np.zeros((size, size))])

        def step(batch: int) -> Transition:
            independent = (batching.variance(batch) - batching.covariance_between_batches) * self.example_noise
            return Transition(change, loads, loads @ independent @ loads.T)

        whole = step(batching.largest_size).power(batching.steps_per_epoch - 1).then(step(batching.last_size))
        added = (
            whole.covariance + batching.covariance_between_batches * whole.offset @ self.example_noise @ whole.offset.T
        )
        at_start = Transition(whole.change[x_and_m, x_and_m], covariance=added[x_and_m, x_and_m]).stationary()
        carried = whole.change[total, x_and_m]
        of_mean = (added[total, total] + carried @ at_start @ carried.T) / batching.steps_per_epoch**2
        return (
            symmetrised(self.fixed_v_covariance - of_mean) * batching.steps_per_epoch / (batching.steps_per_epoch - 1)
        )

    def _own_curvature(self, deviations: Array, response: Array) -> Array:
        """Return, for each example, its curvature less H, applied to the displacement that its absence has caused.

        Until an example comes, the epoch's gradients lack its deviation from the mean, and x has responded to that.
        """
        features = self.examples.features
        displacements = self.system.optimizer.lr * self.batching.covariance_between_batches * deviations @ response.T
        own = features * (features * displacements).sum(axis=1)[:, None]
        return own - self.system.problem.hessian_operator.apply(displacements)

    def fluctuations(self) -> Fluctuations:
        """Return the fluctuations, with the two terms that come from a batch's dependence on the state that it meets.

        E g² gains 2 Cov(ξ, G δx) and twice the covariance of ξ with the curvature noise. E g gains that noise's mean.
        """
        batching = self.batching
        deviations = self.examples.deviations(self.point.mean)
        before_last = self._before_last
        skewed = (
            batching.skew(batching.largest_size) * before_last.earlier
            + batching.skew(batching.last_size) * before_last.last
        )
        with_curvature = deviations * self._own_curvature(
            deviations, skewed[self._x, self._x] / batching.steps_per_epoch
        )
        with_motion = self.system.optimizer.lr * self.system.curvature.matrix @ self._with_sources[self._x, self._x]
        return replace(
            self._step.fluctuations(StateMoments.of_matrix(self.state_covariance)),
            noise_motion_covariance=2 * (np.diagonal(with_motion) + with_curvature.mean(axis=0)),
            gradient_bias=self._own_curvature(deviations, self.response).mean(axis=0),
        )


def _epoch_average(change: Array, noise: Array, with_sources: Array, loads: Array) -> Array:
    """Solve the Lyapunov equation of a step whose state has the covariance `with_sources` with its next noise."""
    cross = (with_sources + change @ with_sources) @ loads.T
    return Transition(change, covariance=noise + cross + cross.T).stationary()


def with_motion(step: ShuffledStep) -> ShuffledStep:
    """Return the step with what the weights' own motion does to v.

    These are the terms of `second_order.py`, with the gradient's autocovariance averaged over an epoch. They matter
    through the mean gradient, which turns the fluctuation of v into a forcing that no epoch cancels.
    """
    size = step.size
    to_gradient = step.system.optimizer.lr * step.system.curvature.matrix
    response = np.eye(2 * size, size)  # of (x, m) to a unit product w m, a lag later
    squares = np.zeros((size, size))
    feedback = np.zeros((size, size))
    for lag, (with_state, with_noise) in enumerate(_lagged_gradients(step, to_gradient)):
        with_gradient = with_state[:, :size] @ to_gradient.T + with_noise
        added = step.system.coefficients.beta2**lag * (with_gradient**2 - _lagged_noise(step, lag) ** 2)
        squares += (2 if lag else 1) * (added + added.T)
        feedback += 2 * (to_gradient @ response[:size]) * with_state[:, size:]
        response = response + step.fixed_v_change @ response
    return step.with_more_in_squares(squares, feedback)


def _lagged_noise(step: ShuffledStep, lag: int) -> Array:
    """Return the covariance of ξ with the ξ of `lag` steps before. It is zero across the end of an epoch."""
    if lag == 0:
        return step.point.noise.matrix
    return (
        step.batching.covariance_between_batches * max(1 - lag / step.batching.steps_per_epoch, 0) * step.example_noise
    )


def _lagged_gradients(step: ShuffledStep, to_gradient: Array) -> Iterator[tuple[Array, Array]]:
    """Yield, at each lag from 0, the covariances of the gradient with the earlier (x, m), and with the earlier ξ."""
    size = step.size
    lags = lags_of_motion(step.system)
    ahead = _noise_with_state(step, lags)
    state = np.hstack([step.driven_by_gradients(step.fixed_v_change, step.fixed_v_loads), ahead[0].T])
    for lag in range(lags):
        with_state = ahead[lag] if lag < len(ahead) else np.zeros((size, 2 * size))
        noise = np.hstack([with_state, _lagged_noise(step, lag)])
        gradient = to_gradient @ state[:size] + noise
        yield gradient[:, : 2 * size], gradient[:, 2 * size :]
        state = state + step.fixed_v_change @ state + step.fixed_v_loads @ noise


def _noise_with_state(step: ShuffledStep, lags: int) -> list[Array]:
    """Return, at each lag from 0 while an epoch lasts, the covariance of ξ with the earlier (x, m).

    At lag ℓ in an epoch of N steps, it is −C (R₀ + … + R_(N−ℓ−1))ᵀ / (N (n − 1)).
    """
    batching = step.batching
    lags = min(lags, batching.steps_per_epoch)
    require_memory(16 * lags * step.size**2, f"A shuffled prediction with d = {step.size:,}", "Raise batch_size")
    one = Transition(step.fixed_v_change, step.fixed_v_loads)
    response, earlier = one.responses(batching.steps_per_epoch - lags + 1)
    between = batching.covariance_between_batches / batching.steps_per_epoch * step.example_noise
    covariances = []
    for _ in range(lags):
        covariances.append(between @ earlier.T)
        response, earlier = one.propagate(response) + one.offset, earlier + response
    return covariances[::-1]
