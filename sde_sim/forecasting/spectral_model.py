"""The Ornstein-Uhlenbeck picture of a checkpoint: its noise loss over time and at rest, with error bars."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.problems.batching import Batching

from .statistics import Estimate, Modes, Noise, Update

if TYPE_CHECKING:
    from .recursion import Chain, Feedback

_FLATTEST = 1e-12  # a mode at exactly zero would have no stationary law
_BIAS_DOUBT = 2  # a sample's bias is taken to fall as 1 / size, and may fall more slowly
_FALLS_FOLLOWED = 1.5  # floors; the mean path is not to be trusted further


class Course(NamedTuple):
    """Arrays over the steps, from 0."""

    noise_loss: Array
    error: Array
    sample_bias: Array  # what was added for the curvature sample's size
    rule_gap: Array  # half the width of the bracket that Lanczos leaves
    scales: Array  # of the step, as v follows the run


@dataclass(frozen=True, kw_only=True, eq=False)
class SpectralModel:
    update: Update
    batching: Batching
    noise: Noise
    modes: Modes
    follows_loss: float = 1.0  # the noise is in proportion to the loss, as it is for least squares

    @cached_property
    def _weights(self) -> Array:
        """The probes give the spectrum's shape, and the many batches its total."""
        weights = self.modes.weights.copy()
        probes = weights[:, :, :-1]
        probes *= self.noise.total.value / probes[0, 0].sum(axis=-1).mean()
        return weights

    @cached_property
    def _shares(self) -> Array:
        """Of each (sample, rule, probe) in the estimate from the whole sample."""
        shares = np.zeros(self.modes.nodes.shape[:-1])
        shares[0, :, :-1] = 1 / shares[0, :, :-1].size
        return shares

    @property
    def _pulls(self) -> Array:
        """The mean gradient's weights, less those of the noise that is left in it."""
        pulls = -self.noise.pull_noise * self._shares[..., None] * self._weights
        pulls[0, :, -1] = self._weights[0, :, -1] / 2
        return pulls

    @property
    def relaxed_floor(self) -> float:
        """With replacement, a short step and no weight decay."""
        return float(self.update.form.gain * self.noise.total.value / 4)

    @property
    def sample_leverage(self) -> float:
        """The bias that is left in the whole sample, over the difference between the two."""
        whole, part = self.modes.sizes
        if self.modes.exact or whole == part:
            return 0.0
        unseen = (
            1.0 if self.noise.fresh.value > 0.5 else max(1 - whole / self.batching.examples, self.noise.fresh.value)
        )
        return unseen / (whole / part - 1)

    @cached_property
    def sharpness(self) -> Estimate:
        tops = self.modes.nodes[:, 0].max(axis=-1) + self.noise.decay * (not self.update.decoupled)
        whole, part = tops.max(axis=-1)
        unconverged = whole - np.median(tops[0])
        return Estimate(float(whole), math.hypot((whole - part) * math.sqrt(self.sample_leverage), unconverged))

    @property
    def stability_limit(self) -> float:
        return float(self.update.form.stability_limit(self.noise.decay * self.update.decoupled))

    # The chain.

    def _chain(self, batching: Batching) -> "Chain":
        from .recursion import Chain

        form = self.update.form
        own = self.batching.largest_size
        fresh = self.noise.fresh.value
        cancelled = batching.shuffled * (1 - fresh) * own / (batching.examples - 1)
        per_example = own + cancelled
        return Chain(
            keep=form.beta1,
            take=form.grad_weight,
            step_from_grad=form.step_from_grad,
            step_from_momentum=form.step_from_momentum,
            decay=self.noise.decay * self.update.decoupled,
            coupled_decay=self.noise.decay * (not self.update.decoupled),
            epoch=batching.epoch,
            variance=per_example / batching.largest_size,
            last_variance=per_example / batching.last_size,
            cancelled=cancelled,
        )

    def _feedback(self) -> "Feedback":
        from .recursion import Feedback

        form = self.update.form
        noise = self.noise
        return Feedback(
            square_weight=form.square_weight,
            v_unfilled=self.update.corrected * form.beta2**self.update.count,
            sensitivity=noise.sensitivity,
            per_second_moment=1 / (noise.second_moment or math.inf),
            noise=noise.total.value,
            resting_pull=noise.resting_pull,
            per_loss=self.follows_loss / noise.loss.value if noise.loss.value > 0 else 0.0,
            deepest_fall=_FALLS_FOLLOWED * self.relaxed_floor,
        )

    def _rows_over_time(self, factors: Array, batching: Batching) -> tuple[Array, Array]:
        from .recursion import advance

        *rows, nodes = self.modes.nodes.shape
        noise_loss = np.zeros((len(factors) + 1, math.prod(rows)))
        scales = np.ones(len(factors))
        curvatures, weights, pulls = (
            np.array(part).reshape(-1, nodes) for part in (self.modes.nodes, self._weights, self._pulls)
        )
        chain = self._chain(batching)
        advance(
            curvatures,
            weights,
            self._shares.ravel(),
            pulls,
            np.array(factors),
            chain,
            self._feedback(),
            noise_loss,
            scales,
        )
        return noise_loss.T.reshape(*rows, -1), scales

    def _variances_at_rest(self, batching: Batching) -> Array:
        """Of y for each unit of noise, averaged over an epoch, with Q and S as they are at the checkpoint."""
        chain = self._chain(batching)
        h = np.maximum(self.modes.nodes, _FLATTEST)[..., None, None] + chain.coupled_decay
        load = np.array([[-chain.step_from_grad], [chain.take]])
        change = h * load * [1, 0] + [[-chain.decay, -chain.step_from_momentum], [0, chain.keep - 1]]
        # The mean over an epoch of the response to a constant ξ, from the powers of the step with two sums appended.
        summing = np.broadcast_to(np.eye(4) + np.diag([0, 0, 1], 1), (*h.shape[:-2], 4, 4)).copy()
        summing[..., :2, :2] += change
        summing[..., :2, 2:3] = load
        with np.errstate(over="ignore", invalid="ignore"):
            response = np.linalg.matrix_power(summing, chain.epoch)[..., :2, 3:] / chain.epoch
            carried = (response + change @ response) @ load.T
            variance = chain.variance + (chain.last_variance - chain.variance) / chain.epoch
            noise = (variance - chain.cancelled) * load @ load.T - chain.cancelled * (
                carried + carried.swapaxes(-1, -2)
            )
        unit = np.broadcast_to(np.eye(2), change.shape)
        pairs = ((change, unit), (unit, change), (change, change))
        lyapunov = sum(np.einsum("...ik,...jl->...ijkl", left, right) for left, right in pairs)
        solved = np.linalg.solve(np.reshape(lyapunov, (*h.shape[:-2], 4, 4)), -noise.reshape(*h.shape[:-2], 4, 1))
        return np.maximum(solved[..., 0, 0], 0)

    def _rows_at_rest(self, batching: Batching) -> Array:
        terms = np.maximum(self.modes.nodes, _FLATTEST) * self._weights * self._variances_at_rest(batching)
        return terms.sum(axis=-1)[..., None] / 2

    # What it says of v.

    def _squared_gradient(self, batching: Batching) -> tuple[float, float]:
        """At rest: what the noise adds to it, and what the paths' own motion adds."""
        chain = self._chain(batching)
        variance = chain.variance + (chain.last_variance - chain.variance) / chain.epoch
        terms = self.modes.nodes**2 * self._weights * self._variances_at_rest(batching)
        return self.noise.total.value * (variance - chain.cancelled), float((self._shares[..., None] * terms).sum())

    def motion_share(self, batching: Batching) -> float:
        noise, motion = self._squared_gradient(batching)
        return motion / (noise + motion) if motion else 0.0

    @cached_property
    def balance(self) -> float:
        """The squared gradient that the picture expects, over the optimizer's own v. It is 1 for SGD."""
        if not self.noise.second_moment:
            return 1.0
        filled = 1 - (not self.update.corrected) * self.update.form.beta2**self.update.count
        expected = sum(self._squared_gradient(self.batching)) + self.noise.resting_pull
        return expected * filled / self.noise.second_moment

    # Estimates.

    def _alternatives(self, batching: Batching) -> Iterator["SpectralModel"]:
        """Each is one standard error off in something that the probes do not show."""
        noise = self.noise
        if noise.decay_spread:
            yield replace(self, noise=replace(noise, decay=noise.decay + noise.decay_spread))
        if batching.shuffled and noise.fresh.error:
            fresh = Estimate(abs(noise.fresh.value - noise.fresh.error), 0.0)
            yield replace(self, noise=replace(noise, fresh=fresh))
        yield replace(self, follows_loss=0.5)

    def _estimate(
        self, rows: Array, batching: Batching, again: Callable[["SpectralModel"], Array]
    ) -> tuple[Array, ...]:
        """From (sample, rule, probe, step): the value, its error, the sample's bias and the rules' gap."""
        probes = rows[:, :, :-1]
        whole, part = probes.mean(axis=1)
        each = whole + self.sample_leverage * (whole - part)
        value = np.maximum(each.mean(axis=0), 0)
        bias = value - whole.mean(axis=0)
        gap = np.abs(probes[0, 0] - probes[0, 1]).mean(axis=0) / 2
        lengths = self._weights[0, 0, :-1].sum(axis=-1, keepdims=True) / self.noise.total.value
        scatter = (each - lengths * value).var(axis=0, ddof=1) / len(each)
        # A gap between S and v may be this checkpoint's own, or lasting.
        relative = math.hypot(self.noise.total.error / self.noise.total.value, math.log(self.balance or 1) / 2)
        variance = scatter + (_BIAS_DOUBT * bias) ** 2 + gap**2 + (relative * value) ** 2
        for other in self._alternatives(batching):
            variance += (again(other)[0, :, :-1].mean(axis=(0, 1)) - whole.mean(axis=0)) ** 2
        return value, np.sqrt(variance), bias, gap

    def floor(self, batching: Batching) -> Estimate:
        if self.sharpness.value >= self.stability_limit:
            return Estimate(math.inf, math.inf)
        value, error, *_ = self._estimate(
            self._rows_at_rest(batching), batching, lambda other: other._rows_at_rest(batching)
        )
        return Estimate(float(value[0]), float(error[0]))

    def fall(self, first: float, second: float) -> Estimate:
        """Of the mean path's loss, with decay's penalty, between two distances in steps at the present rate."""
        rates = 2 * np.maximum(self.modes.nodes + self.noise.decay, _FLATTEST)
        gain = self.update.form.gain
        left = np.expm1(-rates * gain * first) - np.expm1(-rates * gain * second)
        whole, part = (self._weights * left / rates).sum(axis=-1).mean(axis=1)
        each = whole + self.sample_leverage * (whole - part)
        from_noise = self.noise.pull_noise * each[:-1]
        scatter = from_noise.std(ddof=1) * math.sqrt(1 + 1 / len(from_noise))
        value = float(each[-1] - from_noise.mean())
        bias = value - whole[-1] + self.noise.pull_noise * whole[:-1].mean()
        return Estimate(value, math.hypot(scatter, bias))

    def course(self, factors: Array, batching: Batching, *, errors: bool = True) -> Course:
        rows, scales = self._rows_over_time(factors, batching)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses a run that diverges
            value, error, bias, gap = self._estimate(
                rows, batching, lambda other: other._rows_over_time(factors, batching)[0] if errors else rows
            )
        return Course(value, error, bias, gap, scales)
