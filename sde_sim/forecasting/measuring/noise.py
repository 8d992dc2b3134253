"""The gradient noise's totals, and the vectors that Lanczos starts from."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim.errors import OutOfRangeError
from sde_sim.forecasting.statistics import Estimate, Noise
from sde_sim.problems.pytorch.curvature import as_array
from sde_sim.problems.pytorch.trainee import TorchProblem

from .gradients import Gradients
from .preconditioner import Preconditioner


@dataclass(frozen=True, eq=False)
class Probes:
    root: torch.Tensor  # Q^½
    starts: list[torch.Tensor]  # Q^½ times draws of the noise, and last times the mean gradient


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first * second).sum())  # unlike a float32 dot product, a sum is pairwise


def _mean_of(values: Array) -> Estimate:
    return Estimate(float(values.mean()), float(values.std(ddof=1) / math.sqrt(len(values))))


def _ratio_of_sums(parts: Array, wholes: Array) -> Estimate:
    ratio = float(parts.sum() / wholes.sum())
    return Estimate(ratio, _mean_of(parts - ratio * wholes).error / float(wholes.mean()))


class _Draws:
    """Running sums over independent batches. Welford's increments are uncorrelated, and each has covariance S."""

    def __init__(
        self, gradients: Gradients, state: Preconditioner, batches: int, probes: int, rng: np.random.Generator
    ) -> None:
        first = gradients.drawn()
        self.mean = first.gradient
        self.variances = torch.zeros_like(self.mean)
        self.probes = [torch.zeros_like(self.mean) for _ in range(probes)]
        self._state = state
        self._moment = state.second_moment(self.mean) if state.update.adaptive else None
        self._coupled_decay = (
            None if state.update.decoupled or not any(state.decays) else state.decay_gradient(self.mean)
        )
        weighted = torch.zeros_like(self.mean)
        samples = [first[1:]]
        by_tensor = []
        plain = []
        for done in range(1, batches):
            sample = gradients.drawn()
            samples.append(sample[1:])
            increment = sample.gradient - self.mean
            self.mean.add_(increment, alpha=1 / (done + 1))
            increment.mul_(math.sqrt(done / (done + 1)))
            # A sum over many batches is nearly Gaussian, so one odd batch cannot sway a probe.
            turns = len(range(done % probes or probes, batches, probes))
            self.probes[done % probes].add_(increment, alpha=rng.choice([-1, 1]) / math.sqrt(turns))
            self.variances.add_(increment.square_())
            plain.append(increment.sum())
            if self._moment is not None:
                increment.div_(self._denominator(self._moment, sample.gradient, done))
            weighted.add_(increment)
            by_tensor.append(torch.stack([piece.sum() for piece in increment.split(state.sizes)]))
        self.q = state.scaled(weighted.div_(self.variances).nan_to_num_(0.0, 0.0), state.rates)
        self.variances.div_(batches - 1)
        self.by_tensor = as_array(torch.stack(by_tensor)) * state.rates
        self.trace = _mean_of(as_array(torch.stack(plain)))
        losses, masses = np.transpose(samples)
        self.loss = _ratio_of_sums(losses * masses, masses) if masses.any() else Estimate(0.0, 0.0)

    def _denominator(self, moment: torch.Tensor, gradient: torch.Tensor, done: int) -> torch.Tensor:
        """With this batch's own part of v, which tames a weight that has a gradient only now and then."""
        update = self._state.update
        take = update.form.square_weight / (1 - update.corrected * update.form.beta2 ** (update.count + 1))
        if self._coupled_decay is not None:
            gradient.add_(self._coupled_decay)
        eps = max(update.form.eps_outside, torch.finfo(moment.dtype).tiny)
        squares = gradient.square_().clamp_(min=self.variances / done)
        return squares.lerp_(moment, 1 - take).sqrt_().add_(eps)

    def second_moment(self) -> tuple[float, float]:
        """Σ Q v, and how much of a change in √v reaches the step."""
        if self._moment is None:
            return 0.0, 0.0
        weights = self.q * self.variances
        root = torch.maximum(self._moment, self._state.update.form.square_weight * self.variances).sqrt_()
        share = root.div_(root + self._state.update.form.eps_outside).nan_to_num_(0.0)
        return _dot(self.q, self._moment), _dot(weights, share) / float(weights.sum())


def measure_noise(
    trainee: TorchProblem,
    gradients: Gradients,
    state: Preconditioner,
    batches: int,
    probes: int,
    rng: np.random.Generator,
) -> tuple[Noise, Probes]:
    draws = _Draws(gradients, state, batches, probes, rng)
    totals = draws.by_tensor.sum(axis=1)
    _require_noise(trainee, state, draws.by_tensor)
    total = _mean_of(totals)
    q = draws.q
    fresh = Estimate(0.0, 0.0)
    if trainee.random or trainee.coupled:
        repeats = range(max(batches // 2 // gradients.batches_in_a_repeat, 2))
        found = _mean_of(np.array([_dot(q, gradients.repeat().square_()) for _ in repeats]))
        fresh = Estimate(
            min(found.value / total.value, 1.0),
            math.hypot(found.error, found.value * total.error / total.value) / total.value,
        )
    mean = draws.mean
    loss = draws.loss
    pull_noise = 1 / batches
    epoch = trainee.batching.examples / gradients.size
    if epoch <= batches and fresh.value / epoch < pull_noise:
        mean, exact_loss, _ = gradients.of_all_examples()
        loss = Estimate(exact_loss, loss.error * math.sqrt(fresh.value * batches / epoch))
        pull_noise = fresh.value / epoch
    scale = _noise_scale(mean, draws, pull_noise, gradients.size)
    second_moment, sensitivity = draws.second_moment()
    decay, decay_spread = _decay(state, q, draws.variances)
    root = q.sqrt()
    pull = state.decay_gradient(mean)
    resting_pull = 0.0
    if state.update.decoupled:  # the decay is not preconditioned
        pull = state.scaled(pull, state.rates).div_(root).nan_to_num_(0.0, 0.0, 0.0)
        resting_pull = min(max(-_dot(pull, root * mean), 0.0), _dot(pull, pull))
    else:
        pull.mul_(root)
    pull.addcmul_(mean, root)
    noise = Noise(
        total=total,
        layers=_layer_shares(list(trainee.weights), draws.by_tensor),
        fresh=fresh,
        pull_noise=pull_noise,
        resting_pull=resting_pull,
        second_moment=second_moment,
        sensitivity=sensitivity,
        decay=decay,
        decay_spread=decay_spread,
        scale=scale,
        loss=loss,
    )
    return noise, Probes(root, [*(probe.mul_(root) for probe in draws.probes), pull])


def _require_noise(trainee: TorchProblem, state: Preconditioner, by_tensor: Array) -> None:
    if not np.isfinite(by_tensor).all():
        raise OutOfRangeError("The gradients, or the optimizer's state, are not finite. Has the run diverged?")
    if not by_tensor.any():
        raise OutOfRangeError("Every batch gives the same gradient, so there is no noise to forecast.")
    for name, column in zip(trainee.weights, by_tensor.T, strict=True):
        if column.any() and state.update.adaptive and name in state.stateless:
            raise OutOfRangeError(
                f"The optimizer has no state yet for {name}. Train it for some hundreds of steps first."
            )


def _layer_shares(names: list[str], by_tensor: Array) -> dict[str, Estimate]:
    layers: dict[str, Array] = defaultdict(lambda: np.zeros(len(by_tensor)))
    for name, column in zip(names, by_tensor.T, strict=True):
        layers[name.rpartition(".")[0] or name] += column
    return {name: _ratio_of_sums(column, by_tensor.sum(axis=1)) for name, column in layers.items()}


def _noise_scale(mean: torch.Tensor, draws: _Draws, pull_noise: float, batch_size: int) -> Estimate:
    """Infinite where the mean gradient is lost in the noise of its estimate."""
    trace = draws.trace
    squared = _dot(mean, mean) - pull_noise * trace.value
    # One batch's squared noise has variance 2 tr S² if it is Gaussian, and S's norm is at most √(tr S²).
    scatter = trace.error * math.sqrt(len(draws.by_tensor))
    error = math.sqrt((pull_noise * scatter) ** 2 + 4 * max(squared, 0) * pull_noise * scatter / math.sqrt(2))
    if squared <= 2 * error:
        return Estimate(math.inf, math.inf)
    value = batch_size * trace.value / squared
    return Estimate(value, value * math.hypot(error / squared, trace.error / trace.value))


def _decay(state: Preconditioner, q: torch.Tensor, variances: torch.Tensor) -> tuple[float, float]:
    """Its mean and mean absolute deviation, weighted by the noise."""
    if not any(state.decays):
        return 0.0, 0.0
    rates = state.scaled(torch.ones_like(q), state.rates) if state.update.decoupled else q.clone()
    state.scaled(rates, state.decays)
    weights = q * variances
    weights.div_(weights.sum())
    mean = _dot(weights, rates)
    return mean, _dot(weights, rates.sub_(mean).abs_())
