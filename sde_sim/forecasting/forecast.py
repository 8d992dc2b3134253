"""The noise loss over the steps to come."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary, warn
from sde_sim.errors import AssumptionWarning, OutOfRangeError
from sde_sim.problems.batching import Batching

from . import diagnostics as limits
from .schedules import Factor, common_factors, factors_of, scheduled, scheduler_notes
from .snapshot import Snapshot, require_snapshot
from .spectral_model import Course, SpectralModel
from .statistics import Estimate

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler

NOT_THE_TREND = "This is a forecast of the noise in the loss, not of the loss's trend."
_MOVES_THE_MEAN = (
    "Another batch size changes v, and with it the step and the hold of weight decay. So the mean loss moves too, "
    "often by more than the gain."
)
_COPIES = 4  # of the table of steps and quadratures
_RUNAWAY = 1e6  # floors


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Forecast:
    """The arrays have an entry for each step, from 0 to the last."""

    steps: Array
    noise_loss: Array  # the mean loss of copies of the run, less the loss of their mean output
    standard_error: Array
    gain: Array  # the noise loss of going on unchanged, less this one
    notes: tuple[str, ...]  # reasons not to trust it
    _scope: str  # what even a sound forecast leaves out
    _factors: Array
    _batching: Batching
    _least_scale: float  # where less noise than this is left, an error is counted against this

    def _spaced_steps(self, most: int) -> Array:
        return np.unique(np.linspace(0, self.steps[-1], most).round().astype(int))

    def __repr__(self) -> str:
        rows = {
            "noise loss": str(Estimate(self.noise_loss[-1], self.standard_error[-1])),
            "gain": f"{self.gain[-1]:.4g} over going on unchanged",
        }
        title = f"Forecast for step {self.steps[-1]:,}, with {self._batching}"
        return "\n  Note: ".join([f"{summary(title, rows)}\n  {self._scope}", *self.notes])


def forecast(
    snapshot: Snapshot,
    *,
    steps: int,
    lr_factor: Factor = None,
    scheduler: "LRScheduler | None" = None,
    batch_size: int | None = None,
    sampling: str | None = None,
) -> Forecast:
    """How much of the loss will be noise at each of the next `steps`. The loss's trend is not forecast.

    - `lr_factor` multiplies each group's present rate: a number, an array, or a function of the step, from 0.
    - `scheduler`, instead, is a `torch.optim.lr_scheduler` that is stepped after every batch. It is not changed.
    - `batch_size` and `sampling` are by default the snapshot's. Shuffled, a new epoch begins at the checkpoint.

    >>> from sde_sim import load_snapshot
    >>> curve = forecast(load_snapshot(), steps=1000, lr_factor=lambda step: 1 - step / 1000)
    >>> curve.noise_loss.shape, bool(curve.gain[-1] > 0)
    ((1001,), True)
    """
    require_snapshot(snapshot)
    picture = snapshot._picture
    steps = checked_steps(snapshot, steps)
    notes: tuple[str, ...] = ()
    if scheduler is None:
        factors = factors_of(lr_factor, steps)
    else:
        factors = common_factors(scheduled(scheduler, lr_factor, steps), picture.update.rates)
        notes = scheduler_notes(scheduler, picture.update.count, picture.batching)
    curve = curve_of(snapshot, factors, changed_batching(snapshot, batch_size, sampling))
    curve = replace(curve, notes=curve.notes + notes)
    for note in curve.notes:
        warn(note, AssumptionWarning)
    return curve


def checked_steps(snapshot: Snapshot, steps: object) -> int:
    count = check.count("steps", steps)
    quadratures = snapshot._picture.modes.nodes[..., 0].size
    require_memory(8 * _COPIES * quadratures * count, f"A forecast of {count:,} steps", "Lower steps")
    return count


def changed_batching(snapshot: Snapshot, batch_size: int | None, sampling: str | None) -> Batching:
    own = snapshot._picture.batching
    return replace(
        own,
        batch_size=own.batch_size if batch_size is None else batch_size,
        sampling=own.sampling if sampling is None else sampling,
    )


def curve_of(snapshot: Snapshot, factors: Array, batching: Batching) -> Forecast:
    """`forecast`, with its notes left unspoken."""
    picture = snapshot._picture
    course = picture.course(factors, batching)
    _require_stable(picture, course, factors)
    same = batching == picture.batching and (factors == 1).all()
    unchanged = course if same else picture.course(np.ones(len(factors)), picture.batching, errors=False)
    gain = unchanged.noise_loss - course.noise_loss
    distance = float(factors @ course.scales)
    largest = float((factors * course.scales).max())
    changes_v = picture.update.adaptive and batching.batch_size != picture.batching.batch_size
    notes = [
        *snapshot._lasting_notes,
        *limits.position_notes(picture, course.noise_loss.max()),
        *(limits.edge_notes(picture, 1.0, picture.batching) or limits.edge_notes(picture, largest, batching)),
        *(
            limits.falling_notes(picture, distance)
            or limits.gain_notes(picture, float(unchanged.scales.sum()), distance, float(gain[-1]))
        ),
        *limits.last_batch_notes(batching),
        *(limits.batch_statistics_notes(picture.batching, batching) if snapshot._batch_statistics else []),
        *limits.horizon_notes(picture, course),
    ]
    return Forecast(
        steps=frozen(np.arange(len(factors) + 1)),
        noise_loss=frozen(course.noise_loss),
        standard_error=frozen(course.error),
        gain=frozen(gain),
        notes=tuple(dict.fromkeys(notes)),
        _scope=f"{NOT_THE_TREND} {_MOVES_THE_MEAN}" if changes_v else NOT_THE_TREND,
        _factors=factors,
        _batching=batching,
        _least_scale=limits.least_scale(picture),
    )


def _require_stable(picture: SpectralModel, course: Course, factors: Array) -> None:
    """An adaptive rule's v can hold it at the edge, so there it passes with a note."""
    largest = float(factors.max())
    sharpness = largest * picture.sharpness.value
    past = sharpness >= picture.stability_limit
    reach = _RUNAWAY * picture.relaxed_floor * max(largest, 1) * picture.batching.batch_size
    if course.noise_loss.max() < reach and (picture.update.adaptive or not past):
        return
    cause = "the noise grows with the loss faster than a step removes it"
    if past:
        cause = f"the sharpness is {sharpness:.3g}, past the stability limit of {picture.stability_limit:.3g}"
    raise OutOfRangeError(
        f"The forecast diverges: at {largest:g} times the snapshot's rate, {cause}. Lower the rate, or measure with "
        "continue_training."
    )
