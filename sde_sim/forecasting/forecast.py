"""`forecast`: the noise loss over the steps to come."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.notes import warn_of
from sde_sim._support.text import summary
from sde_sim.errors import OutOfRangeError
from sde_sim.problems.batching import Batching

from . import diagnostics
from .schedules import Factor, TrainingPlan, common_factors, rate_factors, scheduled_settings, scheduler_notes
from .snapshot import Snapshot, unwrap_snapshot
from .spectral_model import NoiseLossCurve, SpectralModel
from .statistics import Estimate

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler

NOT_THE_TREND = "This is a forecast of the noise in the loss, not of the loss's trend."
_MOVES_THE_MEAN = (
    "Another batch size changes v, and with it the step and the hold of weight decay. So the mean loss moves too, "
    "often by more than the gain."
)
_TABLES = 4  # of steps by quadratures, held at one time
_DIVERGED = 1e6  # noise floors


class ForecastContext(NamedTuple):
    plan: TrainingPlan
    scope: str  # says what even a forecast without notes leaves out
    least_scale: float  # where less noise than this is left, an error is counted against this


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Forecast:
    """The result of `forecast`. Each array has one entry for each step, from 0 to the last.

    Attributes
    ----------
    steps : ndarray
        The steps, counted from 0 at the checkpoint.
    noise_loss : ndarray
        The mean loss of copies of the run, less the loss of their mean output.
    standard_error : ndarray
        The standard error of `noise_loss`.
    gain : ndarray
        The noise loss of going on unchanged, less this one.
    notes : tuple of str
        Each has a `code` and a `severity`. One that is "unreliable" is also given as a warning.
    """

    steps: Array
    noise_loss: Array
    standard_error: Array
    gain: Array
    notes: tuple[str, ...]
    _context: ForecastContext

    def __repr__(self) -> str:
        rows = {
            "noise loss": str(Estimate(self.noise_loss[-1], self.standard_error[-1])),
            "gain": f"{self.gain[-1]:.4g} over going on unchanged",
        }
        title = f"Forecast for step {self.steps[-1]:,}, with {self._context.plan.batching}"
        return "\n  Note: ".join([f"{summary(title, rows)}\n  {self._context.scope}", *self.notes])


def unwrap_forecast(curve: Forecast) -> ForecastContext:
    return curve._context


def forecast(
    snapshot: Snapshot,
    *,
    steps: int,
    lr_factor: Factor = None,
    scheduler: LRScheduler | None = None,
    batch_size: int | None = None,
    sampling: str | None = None,
) -> Forecast:
    """Forecast how much of the loss will be noise at each of the next steps. `fit_loss` forecasts the trend too.

    Parameters
    ----------
    snapshot : Snapshot
        The measurement at the checkpoint.
    steps : int
        How far ahead to forecast.
    lr_factor : float, array_like or callable, optional
        Multiplies each group's present rate: one number, one for each step, or a function of the step, from 0.
    scheduler : torch.optim.lr_scheduler.LRScheduler, optional
        In place of `lr_factor`, a scheduler that is stepped after every batch. It is not changed.
    batch_size : int, optional
        The batch size from the checkpoint on. By default it is the snapshot's.
    sampling : {"shuffle", "replacement"}, optional
        By default it is the snapshot's. With shuffling, a new epoch begins at the checkpoint.

    Returns
    -------
    Forecast

    Raises
    ------
    OutOfRangeError
        If the run would diverge, or the scheduler changes more than one common factor on the rates.

    Examples
    --------
    >>> from sde_sim import load_snapshot
    >>> curve = forecast(load_snapshot(), steps=1000, lr_factor=lambda step: 1 - step / 1000)
    >>> curve.noise_loss.shape, bool(curve.gain[-1] > 0)
    ((1001,), True)
    """
    model = unwrap_snapshot(snapshot)
    steps = checked_steps(model, steps)
    notes: tuple[str, ...] = ()
    if scheduler is None:
        factors = rate_factors(lr_factor, steps)
    else:
        factors = common_factors(scheduled_settings(scheduler, lr_factor, steps), model.rule.rates)
        notes = scheduler_notes(scheduler, model.rule.steps_taken, model.batching)
    curve = forecast_plan(model, TrainingPlan(factors, changed_batching(model, batch_size, sampling)))
    curve = replace(curve, notes=curve.notes + notes)
    warn_of(curve.notes)
    return curve


def checked_steps(model: SpectralModel, steps: object) -> int:
    count = check.count("steps", steps)
    quadratures = model.modes.nodes[..., 0].size
    require_memory(8 * _TABLES * quadratures * count, f"A forecast of {count:,} steps", "Lower steps")
    return count


def changed_batching(model: SpectralModel, batch_size: int | None, sampling: str | None) -> Batching:
    """Return the snapshot's batching, with whichever of the two is given."""
    return replace(
        model.batching,
        batch_size=model.batching.batch_size if batch_size is None else batch_size,
        sampling=model.batching.sampling if sampling is None else sampling,
    )


def forecast_plan(model: SpectralModel, plan: TrainingPlan) -> Forecast:
    """Return the forecast for a plan that has been checked. Its notes are not given as warnings."""
    curve = model.curve(plan.factors, plan.batching)
    _require_stable(model, curve, plan.factors)
    unchanged = curve
    if plan.batching != model.batching or (plan.factors != 1).any():
        unchanged = model.curve(np.ones(len(plan.factors)), model.batching, errors=False)
    scope = NOT_THE_TREND
    if model.rule.adaptive and plan.batching.batch_size != model.batching.batch_size:
        scope = f"{NOT_THE_TREND} {_MOVES_THE_MEAN}"
    return Forecast(
        steps=frozen(np.arange(len(plan.factors) + 1)),
        noise_loss=frozen(curve.noise_loss.value),
        standard_error=frozen(curve.noise_loss.error),
        gain=frozen(unchanged.noise_loss.value - curve.noise_loss.value),
        notes=diagnostics.forecast_notes(model, plan, curve, unchanged),
        _context=ForecastContext(plan, scope, diagnostics.least_scale(model)),
    )


def _require_stable(model: SpectralModel, curve: NoiseLossCurve, factors: Array) -> None:
    """Refuse a run that diverges. An adaptive rule's v can hold it at the edge, so that passes with a note."""
    largest = float(factors.max())
    sharpness = largest * model.sharpness.value
    past_limit = sharpness >= model.stability_limit
    # The value is corrected for its sample's bias, which can hide a blow-up. Its error cannot.
    bounded = (curve.noise_loss.value + curve.noise_loss.error).max() < (
        _DIVERGED * model.small_step_floor * max(largest, 1) * model.batching.batch_size
    )
    if bounded and (model.rule.adaptive or not past_limit):
        return
    cause = "the noise grows with the loss faster than a step removes it"
    if past_limit:
        cause = f"the sharpness is {sharpness:.3g}, past the stability limit of {model.stability_limit:.3g}"
    raise OutOfRangeError(
        f"The forecast diverges: at {largest:g} times the snapshot's rate, {cause}. Lower the rate, or measure with "
        "continue_training."
    )
