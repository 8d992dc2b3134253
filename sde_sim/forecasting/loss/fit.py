"""Fitting the model by its most probable parameters, and their uncertainty by Laplace's approximation.

Every parameter has a Gaussian prior. So one that the data do not identify keeps its prior's spread, and that widens
the interval of any forecast that depends on it.

The search is over the parameters' standard scores s = (θ − prior mean) / prior deviation, which all have one scale.
With r the residuals of `evidence.py`, and J the Jacobian of (s, r) at the minimum:

    −2 ln posterior = |s|² + |r(s)|²          Cov s = (JᵀJ)⁻¹
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.forecasting.snapshot import Snapshot

from .evidence import Losses, SnapshotNoise, Variogram, fitted_points
from .log import FEWEST_LOSSES, TrainingLog
from .model import KNOTS, Model, Parameters

_ROUNDS = 5  # of fitting, and then estimating the errors from the fit
_ROUGHNESS = 0.5  # what `Fit.roughness` is expected to be
_SHAPE_ERROR = 0.1  # of a change in the noise
_FARTHEST = 6  # prior deviations


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    vector: Array  # the most probable parameters
    deviations: Array  # rows of independent changes to the parameters, each of one standard deviation
    roughness: float  # the deviation of the trend's relative slope, for each √unit of ln S
    losses: list[Losses]  # of each log
    noise_is_measured: bool  # by a recorder or a snapshot

    @property
    def parameters(self) -> Parameters:
        return Parameters.from_vector(self.vector)

    @property
    def floor_deviation(self) -> float:
        """The standard deviation of the noise floor's logarithm."""
        return float(np.linalg.norm(self.deviations[:, Parameters._fields.index("log_floor")]))

    def unexplained_variance(self, progress: Array, noise: Array) -> Array:
        """Return what no parameter holds: bends yet to come, the spectrum's true shape, and a run's own scatter.

        Past the log's end, the trend's relative slope is taken to go on as a random walk in x = ln(S / S_ref). The
        fall of the trend is the slope's integral, so the walk adds the variance (roughness × fall)² x / 3.
        """
        reference = self.model.reference_progress
        beyond = np.log(np.maximum(progress / reference, 1))
        fall = self.parameters.level - self.model.trend(self.parameters, np.maximum(progress, reference))
        losses = self.losses[0]
        usual_noise = np.median(self.model.noise(self.parameters, losses.course)[losses.course.places(losses.steps)])
        # A run with more noise in its loss also scatters more about the mean loss.
        scatter = losses.scatter * np.clip(noise / usual_noise, 0.5, 4)
        return np.asarray(
            (self.roughness * fall) ** 2 * beyond / 3 + (_SHAPE_ERROR * (noise - usual_noise)) ** 2 + scatter**2
        )

    def variance(self, function: Callable[[Parameters], Array]) -> Array:
        """Return the variance of a function of the parameters, by the delta method.

            Var F = Σᵢ (∇F · deviationᵢ)²

        Each term is a central difference, over a quarter of the deviation to either side.
        """
        total = np.zeros(1)
        for row in self.deviations:
            above, below = (function(Parameters.from_vector(self.vector + side / 4)) for side in (row, -row))
            total = total + (2 * (above - below)) ** 2
        return total


def fit_logs(logs: Sequence[TrainingLog], snapshot: Snapshot | None = None) -> Fit:
    """Fit the logs together. The losses' scatter and the trend's roughness are unknown, and are found in rounds."""
    for log in logs:
        if len(log.steps) - (log.steps[0] == 0) < FEWEST_LOSSES:
            raise InputError(f"A fit needs {FEWEST_LOSSES} losses after step 0, and a log has {len(log.steps)} in all.")
    model = _model_for(logs)
    losses = [Losses.from_log(log, model.reference_rate) for log in logs]
    _require_a_fall(losses, logs[0].kind)
    noises: list[Variogram | SnapshotNoise] = [
        *filter(None, (Variogram.from_log(log, model.reference_rate) for log in logs))
    ]
    adaptive = [log.recording.adaptive for log in logs if log.recording]
    if snapshot is not None:
        noises.append(SnapshotNoise.from_snapshot(snapshot, model.reference_rate, logs[0].rates.last_step))
        adaptive.append(snapshot.spectral_model.rule.adaptive)
    means, spreads = _prior(losses[0], adaptive[0] if adaptive else None, bool(noises))

    # The bends are the steps of a random walk in ln S, so each has the prior variance roughness² × spacing.
    spacing = np.log(model.reference_progress / model.first_progress) / KNOTS
    roughness = _ROUGHNESS

    def scales() -> Array:
        return np.append(spreads, np.full(KNOTS, roughness * np.sqrt(spacing)))

    def residuals(scores: Array) -> Array:
        parameters = Parameters.from_vector(means + scales() * scores)
        return np.concatenate([scores, *(each.residuals(model, parameters) for each in (*losses, *noises))])

    means = np.append(means, np.zeros(KNOTS))
    vector = means
    losses = [each.rescaled(model, Parameters.from_vector(means)) for each in losses]
    for _ in range(_ROUNDS):
        scores = np.clip((vector - means) / scales(), -_FARTHEST, _FARTHEST)
        result = scipy.optimize.least_squares(residuals, scores, bounds=(-_FARTHEST, _FARTHEST), ftol=1e-4, max_nfev=40)
        vector = means + scales() * result.x
        # With J = U Σ Vᵀ, the rows of Σ⁻¹ Vᵀ are a square root of (JᵀJ)⁻¹.
        _, singular_values, axes = np.linalg.svd(result.jac, full_matrices=False)
        root = axes / singular_values[:, None]
        deviations = root * scales()
        losses = [each.rescaled(model, Parameters.from_vector(vector)) for each in losses]
        # MacKay's (1992) update for the size of the bends, with one more bend of the usual size ρ₀:
        #     roughness² = (Σ bend² / spacing + ρ₀²) / (γ + 1),    γ = Σ (1 − Var s) over the bends,
        # where γ is the number of bends that the data determine.
        determined = KNOTS - np.square(root[:, -KNOTS:]).sum()
        roughness = np.sqrt((vector[-KNOTS:] @ vector[-KNOTS:] / spacing + _ROUGHNESS**2) / (determined + 1))
    return Fit(model, vector, deviations, roughness, losses, bool(noises))


def _model_for(logs: Sequence[TrainingLog]) -> Model:
    # The reference is the highest rate that lasted for a hundredth of a run, so that a brief peak does not set it.
    rate = max(float(log.rates.means(np.linspace(0, log.rates.last_step, 101)).max()) for log in logs)
    firsts = [np.interp(fitted_points(log)[0][0], log.rates.steps, log.rates.sums) for log in logs]
    if not min(firsts) > 0:
        raise InputError("The learning rate is 0 up to losses that are to be fitted. Is it the right column?")
    return Model(rate, min(firsts) / rate, max(log.rates.sums[-1] for log in logs) / rate)


def _require_a_fall(losses: Sequence[Losses], kind: str) -> None:
    def falls(each: Losses) -> bool:
        early, *_, late = np.array_split(each.values, 4)
        return bool(np.median(early) - np.median(late) > 3 * each.scatter / np.sqrt(len(late)))

    if not any(map(falls, losses)):
        raise InputError(
            f"The {kind} does not fall by more than its scatter after the start of the run, so it has no trend to "
            "forecast. Train longer, or evaluate on more examples. A Snapshot still gives the noise alone."
        )


def _prior(losses: Losses, adaptive: bool | None, noise_is_measured: bool) -> tuple[Array, Array]:
    """Return the parameters' prior means and deviations. They were set on the tuning runs of loss_forecast.py."""
    early, *_, late = (float(np.median(part)) for part in np.array_split(losses.values, 8))
    fall = max(early - late, losses.scatter)
    size = max(abs(late), fall)
    prior = {
        "level": (late, size),
        "log_slope": (np.log(fall / 4), 2.0),
        "log_alpha": (np.log(0.6), 0.35),
        "log_offset": (0.0, 0.5),
        "progress_power": (0.9, 0.12),
        "noise_power": (0.85, 0.12),
        "log_floor": (np.log(0.06 * size), 3.0 if noise_is_measured else 0.9),
        "tilt": (0.0, 0.4),
        "log_cutoff": (np.log(0.05), 2.0),
        "step_power": {True: (0.5, 0.1), False: (0.0, 0.05), None: (0.3, 0.2)}[adaptive],
        "batch_power": (0.9, 0.12),
    }
    return tuple(np.array([prior[name] for name in Parameters._fields[:-1]]).T)
