"""`TrainingLog`: a run's losses and learning rates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.notes import Note, info, unreliable
from sde_sim._support.text import summary
from sde_sim.errors import InputError

from .rates import Rate, Rates, checked_rates
from .recording import Recording

FEWEST_LOSSES = 8
_LAST_STEP = 10**12


@dataclass(frozen=True, eq=False, kw_only=True)
class LogRecord:
    """A log as the package works with it. Its steps rise, and its losses are finite."""

    steps: Array
    losses: Array
    rates: Rates
    kind: str = "loss"  # in words, such as "validation loss"
    notes: tuple[Note, ...] = ()
    recording: Recording | None = None

    @classmethod
    def from_rows(
        cls,
        steps: Array,
        losses: Array,
        rates: Rates,
        kind: str = "loss",
        notes: tuple[Note, ...] = (),
        recording: Recording | None = None,
    ) -> Self:
        """Sort the rows, and drop the losses that are not finite."""
        steps, losses = last_at_each_step(steps, losses)
        finite = np.isfinite(losses)
        if not finite.any():
            raise InputError(f"No {kind} is a finite number, so there is nothing to fit.")
        last = steps[finite][-1]
        # In a table, a NaN looks like a row with no loss. So what counts is that the losses stop before the run does.
        if rates.last_step - last > max(2 * np.diff(steps[finite], prepend=0)[-3:].max(), 0.01 * last):
            text = f"There is no finite {kind} after step {last:,.0f}, though the run goes on to {rates.last_step:,}."
            notes += (unreliable("diverged", f"{text} If it diverged, no forecast holds. Lower the rate."),)
        elif not finite.all():
            notes += (info("not-finite", f"Losses that are not finite ({(~finite).sum():,} here) were left out."),)
        return cls(steps=steps[finite], losses=losses[finite], rates=rates, kind=kind, notes=notes, recording=recording)

    @classmethod
    def from_recording(cls, recording: Recording) -> Self:
        validated = len(recording.validation) >= FEWEST_LOSSES
        rows = recording.validation if validated else recording.training
        if not len(recording.rates) or not len(rows):
            raise InputError("The recorder has no steps or no losses. Call its log(loss) after each optimizer.step().")
        before = Rates.from_samples(np.zeros(1), recording.rates[:1], recording.first_step)
        rates = before.then(recording.first_step, Rates.of_each_step(recording.rates))
        kind = "validation loss" if validated else "training loss"
        notes = () if validated else too_few_validation_notes(len(recording.validation))
        return cls.from_rows(rows[:, 0], rows[:, 1], rates, kind, notes, recording)


def too_few_validation_notes(count: int) -> tuple[Note, ...]:
    text = f"There are only {count} validation losses, so the training loss is forecast. Log {FEWEST_LOSSES} or more."
    return (info("training-loss", text),) if count else ()


def last_at_each_step(steps: Array, values: Array) -> tuple[Array, Array]:
    """Sort by step. A step that comes twice was repeated after a restart, and its last value counts."""
    distinct, places = np.unique(steps[::-1], return_index=True)
    return distinct, values[::-1][places]


def checked_steps(name: str, steps: ArrayLike) -> Array:
    array = check.vector(name, steps)
    if (wrong := (array < 0) | (array > _LAST_STEP) | (array != array.round())).any():
        raise InputError(f"{name} must count the steps, from 0 to {_LAST_STEP:.0e}, but holds {array[wrong][0]:g}.")
    if not array.max():
        raise InputError(f"{name} never passes 0, so the run has taken no step.")
    return array


def rates_from(lr: Rate, steps: Array) -> Rates:
    """Return the rates of a run, from a function of the step, one number, or a value at each of these steps."""
    last = int(steps.max())
    if callable(lr):
        return Rates.from_function(lr, last)
    return Rates.from_samples(*last_at_each_step(steps, checked_rates(lr, len(steps))), last)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class TrainingLog:
    """The losses and learning rates of a run, for `fit_loss`. `load_log` reads one from a file.

    Parameters
    ----------
    steps : array_like
        The optimizer's steps at which the loss was logged, in any order. Of a repeated step, the last counts.
    loss : array_like
        The loss at each. Any that is NaN or infinite is left out.
    lr : float, array_like or callable
        The rate at each of those steps, or a function of the step. A function also gives the rates between and
        before them, such as a warm-up's.

    Examples
    --------
    >>> TrainingLog(steps=[20, 10, 20], loss=[2.5, 3.0, 2.4], lr=0.001).loss
    array([3. , 2.4])
    """

    _record: LogRecord

    def __init__(self, *, steps: ArrayLike, loss: ArrayLike, lr: Rate) -> None:
        at = checked_steps("steps", steps)
        try:
            losses = np.array(loss, float)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"loss must hold numbers: {error}") from error
        if losses.shape != at.shape:
            raise InputError(f"loss has shape {losses.shape}, but there are {len(at):,} steps.")
        vars(self).update(_record=LogRecord.from_rows(at, losses, rates_from(lr, at)))

    @property
    def steps(self) -> Array:
        """The steps that have a loss, in rising order."""
        return frozen(self._record.steps)

    @property
    def loss(self) -> Array:
        return frozen(self._record.losses)

    @property
    def lr(self) -> Array:
        """The learning rate at each of `steps`."""
        return self._record.rates.before(self.steps)

    @property
    def kind(self) -> str:
        """Which loss this is, such as "validation loss"."""
        return self._record.kind

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._record.notes

    def __repr__(self) -> str:
        ends = (f"{self.loss[index]:.5g} at step {self.steps[index]:,.0f}" for index in (0, -1))
        rows = {self.kind: "from {} to {}".format(*ends), "highest rate": float(self.lr.max())}
        return "\n  Note: ".join([summary(f"Training log of {len(self.steps):,} losses", rows), *self.notes])


def wrap_log(record: LogRecord) -> TrainingLog:
    log = TrainingLog.__new__(TrainingLog)
    vars(log).update(_record=record)
    return log


def unwrap_log(log: TrainingLog) -> LogRecord:
    return log._record
