"""The formula for a run's loss: a trend, plus the noise of Ornstein–Uhlenbeck modes.

    L(t) = L₀ + A S(t)^−α + Σₖ Nₖ uₖ(t)          uₖ ← uₖ + 2 hₖ f (f^p − uₖ)          S = S₀ + Σ f^γ

f is the learning rate over a reference rate. Mode k relaxes at the rate hₖ, and holds Nₖ of the loss once it has
settled at the reference rate. The spectrum is Nₖ ∝ hₖ^β exp(−hₖ / h₀), on a logarithmic grid of h. Real trends
are not quite power laws, so the slope may bend at a few knots. Past the last knot it keeps the slope that it has there.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array

from .rates import Rates

_STRETCHES = 400  # even ones, in each of which the rate is taken as constant
_FASTEST_MODE = 0.15
_SLOWEST_MODE = 10  # over the log's progress. The noise of slower modes cannot be told from the trend.
_MODES = 20
KNOTS = 8


class Parameters(NamedTuple):
    level: float  # the trend at the reference progress
    log_slope: float  # ln of its fall for each unit of ln S there
    log_alpha: float
    log_offset: float  # ln of (S₀ + S) / S at the first loss that is fitted
    progress_power: float  # γ
    noise_power: float  # p
    log_floor: float  # ln Σ Nₖ
    tilt: float  # β
    log_cutoff: float  # ln h₀
    # With a batch κ times as large, a step is κ^step_power times as long, and the noise κ^−batch_power times as large.
    step_power: float
    batch_power: float
    bends: Array  # the trend's departure from a power law, as the relative change of its slope at each knot

    @classmethod
    def from_vector(cls, vector: Array) -> "Parameters":
        return cls(*vector[:-KNOTS].tolist(), vector[-KNOTS:])  # type: ignore[call-arg]


@dataclass(frozen=True, eq=False)
class Course:
    """A run as stretches of steps, each with one rate and one batch size."""

    edges: Array  # the steps between the stretches, from 0
    factors: Array  # f
    batch_factors: Array | float = 1.0

    @classmethod
    def from_rates(cls, rates: Rates, reference: float, marks: Array) -> Self:
        """Cut the run evenly, and at each of the marks."""
        edges = np.union1d(np.linspace(0, rates.last_step, _STRETCHES + 1).round(), marks)
        return cls(edges, rates.means(edges) / reference)

    def step_factors(self, step_power: float) -> Array:
        """Return f, times what the batch size does to the length of a step."""
        return np.asarray(self.factors * np.power(self.batch_factors, step_power))

    def places(self, marks: Array) -> Array:
        """Return the index of each of these edges."""
        return np.searchsorted(self.edges, marks)


@dataclass(frozen=True)
class Model:
    """The scales in which the parameters are written. They come from the logs that were fitted."""

    reference_rate: float
    first_progress: float  # Σ f at the first loss that is fitted
    reference_progress: float  # Σ f at the end of the longest log

    @cached_property
    def speeds(self) -> Array:
        """The grid of h."""
        return np.geomspace(_SLOWEST_MODE / max(self.reference_progress, 100), _FASTEST_MODE, _MODES)

    def spectrum(self, parameters: Parameters) -> Array:
        """Return Nₖ ∝ hₖ^β exp(−hₖ / h₀), which add up to the floor."""
        logs = parameters.tilt * np.log(self.speeds) - self.speeds / np.exp(parameters.log_cutoff)
        shape = np.exp(logs - logs.max())
        return np.asarray(np.exp(parameters.log_floor) * shape / shape.sum())

    def progress(self, parameters: Parameters, course: Course) -> Array:
        """Return Σ f^γ at each edge."""
        pace = course.step_factors(parameters.step_power) ** parameters.progress_power
        return np.append(0.0, np.cumsum(pace * np.diff(course.edges)))

    def trend(self, parameters: Parameters, progress: Array) -> Array:
        """Return the trend. Well before the first loss that was fitted it is held constant, to keep it finite.

            z = ((S / S_ref)^−α − 1) / α          trend = level + slope (z + Σⱼ bendⱼ max(z − zⱼ, 0))

        Without bends this is L₀ + A S^−α. It is written so because the data fix the level and the slope at S_ref, the
        log's end, whatever α may be. The knots zⱼ are evenly spaced in ln S over the losses that are fitted.
        """
        offset = self.first_progress * np.expm1(parameters.log_offset)
        least = self.first_progress * np.exp(parameters.log_offset) / 2
        relative = np.maximum(progress + offset, least) / (self.reference_progress + offset)
        alpha = np.exp(parameters.log_alpha)
        heights = (relative**-alpha - 1) / alpha
        first = (self.first_progress + offset) / (self.reference_progress + offset)
        knots = (first ** (-alpha * (np.arange(KNOTS) + 0.5) / KNOTS) - 1) / alpha
        bent = heights + np.maximum(heights[:, None] - knots, 0) @ parameters.bends
        return np.asarray(parameters.level + np.exp(parameters.log_slope) * bent)

    def levels(self, parameters: Parameters, course: Course) -> Array:
        """Return u at each edge, with a row for each mode."""
        if np.all(course.batch_factors == 1):  # The batch's powers then do nothing, so they must not miss the cache.
            return _levels(self, course, parameters.noise_power, 0.0, 0.0)
        return _levels(self, course, parameters.noise_power, parameters.step_power, parameters.batch_power)

    def noise(self, parameters: Parameters, course: Course) -> Array:
        return self.spectrum(parameters) @ self.levels(parameters, course)

    def loss(self, parameters: Parameters, course: Course) -> Array:
        """Return the loss at each edge."""
        return self.trend(parameters, self.progress(parameters, course)) + self.noise(parameters, course)


@lru_cache(maxsize=16)  # Most of a fit's trials change only parameters that these do not depend on.
def _levels(model: Model, course: Course, noise_power: float, step_power: float, batch_power: float) -> Array:
    factors = course.step_factors(step_power)
    targets = factors**noise_power * np.power(course.batch_factors, -batch_power)
    return relaxed(2 * np.outer(model.speeds, factors * np.diff(course.edges)), targets)


def relaxed(decays: Array, targets: Array) -> Array:
    """Return u at each edge. It starts at 0, and in stretch j keeps exp(−decays[j]) of its distance to targets[j].

        uₙ = Σⱼ≤ₙ targetⱼ (1 − exp(−decayⱼ)) exp(Dⱼ − Dₙ)          Dₙ = Σⱼ≤ₙ decayⱼ

    That is a cumulative sum, which needs no loop. It is taken in logarithms, since exp(Dⱼ) would overflow, so the
    targets must not be negative.
    """
    elapsed = np.cumsum(decays, axis=-1)
    with np.errstate(divide="ignore"):
        terms = elapsed + np.log(-np.expm1(-decays) * targets)
    later = np.exp(np.logaddexp.accumulate(terms, axis=-1) - elapsed)
    return np.concatenate([np.zeros((*later.shape[:-1], 1)), later], axis=-1)
