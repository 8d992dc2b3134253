"""The command `sde-sim forecast`."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import AssumptionWarning, InputError
from sde_sim.forecasting.forecast import changed_batching, checked_steps, forecast_plan
from sde_sim.forecasting.loss.law import fit_loss
from sde_sim.forecasting.loss.log_files import load_log
from sde_sim.forecasting.schedules import TrainingPlan
from sde_sim.forecasting.snapshot import FORMAT as SNAPSHOT
from sde_sim.forecasting.snapshot import load_snapshot, unwrap_snapshot

from .options import whole_number, with_groups
from .output import Output

# Each in words, and as a function from the share of the steps that is done to the factor on the rate.
_SCHEDULES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "constant": ("a constant rate", np.ones_like),
    "linear": ("a linear cooldown", lambda done: 1 - done),
    "cosine": ("a cosine cooldown", lambda done: (1 + np.cos(np.pi * done)) / 2),
    "sqrt": ("a sqrt cooldown", lambda done: 1 - np.sqrt(done)),
    "last-fifth": ("a cooldown over the last 20%", lambda done: np.minimum(5 * (1 - done), 1)),
}
_RECORDED = 1000  # steps in the JSON, at the most
_COOLED = 0.2  # of the highest rate
_EXAMPLE = "a one-block transformer on the letters of English text (built-in example)"


@dataclass
class Columns:
    """The columns of a log, where they are not plain from the table."""

    loss: Annotated[str | None, Option(metavar="COLUMN", help="Of a log. By default the validation loss.")] = None
    lr: Annotated[str | None, Option(metavar="COLUMN|RATE", help="Of a log, or its constant rate.")] = None
    step: Annotated[str | None, Option(metavar="COLUMN", help="Of a log.")] = None

    @property
    def rate(self) -> str | float | None:
        try:
            return float(self.lr or "")
        except ValueError:
            return self.lr


@with_groups
def forecast(
    *,
    files: Annotated[
        list[Path] | None,
        Argument(help="A recording, logs, a snapshot, or logs and a snapshot. By default a small transformer's run."),
    ] = None,
    steps: Annotated[int | None, whole_number("Further steps. By default as many again; for a snapshot 1000.")] = None,
    schedule: Annotated[
        str | None,
        Option(
            metavar="|".join(_SCHEDULES),
            help="All but constant cool to 0. By default last-fifth, or for a snapshot linear; but constant if another "
            "option changes the run.",
        ),
    ] = None,
    lr_factor: Annotated[float | None, Option(help="Multiplies the last rate, and the schedule.")] = None,
    batch_factor: Annotated[float | None, Option(help="Multiplies the batch size of a recording or a log.")] = None,
    batch_size: Annotated[int | None, whole_number("For a snapshot. By default its own.")] = None,
    sampling: Annotated[str | None, Option(metavar="replacement|shuffle", help="Likewise.")] = None,
    columns: Columns,
    output: Output,
) -> None:
    """The loss at which a training run will end, under each of the usual schedules.

    From a snapshot alone: how much of the loss is noise, and what a cooldown or another batch size would remove.
    """
    snapshots = [file for file in files or [] if SNAPSHOT.is_kind_of(file)]
    logs = [file for file in files or [] if file not in snapshots]
    if len(snapshots) > 1:
        raise InputError(f"Give one snapshot, not {len(snapshots)}.")
    snapshot = snapshots[0] if snapshots else None
    needs_snapshot = (batch_size, sampling) != (None, None)
    changes_run = needs_snapshot or (lr_factor, batch_factor) != (None, None)
    if schedule is not None:
        check.choice("--schedule", schedule, _SCHEDULES)
    factor = 1.0 if lr_factor is None else check.number("--lr-factor", lr_factor, least=0)
    if logs and needs_snapshot:
        raise InputError("--batch-size and --sampling go with a snapshot alone. A log takes --batch-factor.")
    if logs or not (snapshot or needs_snapshot):
        schedule = schedule or ("constant" if changes_run else "last-fifth")
        _forecast_loss(
            logs, snapshot, steps, schedule, factor, 1.0 if batch_factor is None else batch_factor, columns, output
        )
        return
    if batch_factor is not None or columns != Columns():
        raise InputError("--batch-factor, --loss, --lr and --step go with a recording or a log. Give one.")
    schedule = schedule or ("constant" if changes_run else "linear")
    _forecast_noise(snapshot, 1000 if steps is None else steps, schedule, factor, batch_size, sampling, output)


def _forecast_loss(
    files: list[Path],
    snapshot: Path | None,
    steps: int | None,
    schedule: str,
    factor: float,
    batch_factor: float,
    columns: Columns,
    output: Output,
) -> None:
    from sde_sim.forecasting.loss.page import loss_document, loss_page

    output.prepare("forecast", *files, snapshot)
    logs = [load_log(file, loss=columns.loss, lr=columns.rate, step=columns.step) for file in files]
    law = fit_loss(logs or None, snapshot=load_snapshot(snapshot) if snapshot else None)
    steps = law.last_step if steps is None else check.count("--steps", steps)
    require_memory(800 * steps, f"A report on {steps:,} steps", "Lower --steps")
    # After a cooldown there is no rate left to go on with.
    rate = factor * (law.lr if law.lr > _COOLED * law.highest_lr else law.highest_lr)
    changes = f" from {rate:.3g}" if rate != law.lr else ""
    batches = f" with {batch_factor:g} times the batch size" if batch_factor != 1 else ""
    done = np.arange(steps) / steps
    with warnings.catch_warnings(action="ignore", category=AssumptionWarning):  # The page has the notes.
        curves = {
            words + changes + batches: law.forecast(steps=steps, lr=rate * shape(done), batch_factor=batch_factor)
            for words, shape in _SCHEDULES.values()
        }
        curves[f"the best cooldown found{batches}"] = law.best_schedule(steps=steps, batch_factor=batch_factor)
    plan = _SCHEDULES[schedule][0] + changes + batches
    settings = {"files": files, "snapshot": snapshot, "steps": steps, "schedule": schedule, "lr_factor": factor}
    settings |= {"batch_factor": batch_factor, **asdict(columns)}
    source = ", ".join(file.name for file in files) or _EXAMPLE
    output.deliver(
        "forecast", loss_page(source, law, plan, curves), loss_document(law, settings, plan, curves), settings
    )


def _forecast_noise(
    snapshot: Path | None,
    steps: int,
    schedule: str,
    factor: float,
    batch_size: int | None,
    sampling: str | None,
    output: Output,
) -> None:
    from sde_sim.forecasting.page import forecast_document, forecast_page

    measured = load_snapshot(snapshot)
    model = unwrap_snapshot(measured)
    steps = checked_steps(model, steps)
    factors = _SCHEDULES[schedule][1](np.arange(steps) / steps)
    batching = changed_batching(model, batch_size, sampling)
    output.prepare("forecast", snapshot)
    curve = forecast_plan(model, TrainingPlan(factor * factors, batching))
    changes = {
        f"{_SCHEDULES[schedule][0]} to 0": schedule != "constant",
        f"{factor:g} times the rate": factor != 1,
        f"batches of {batching.batch_size:,}": batching.batch_size != measured.batch_size,
        "shuffling" if batching.shuffled else "drawing with replacement": batching.sampling != measured.sampling,
    }
    plan = " with ".join(words for words, made in changes.items() if made)
    unchanged = forecast_plan(model, TrainingPlan(np.ones(steps), model.batching)) if plan else curve
    settings = {"file": snapshot, "steps": steps, "schedule": schedule, "lr_factor": factor}
    settings |= {"batch_size": batching.batch_size, "sampling": batching.sampling}
    source = snapshot.name if snapshot else _EXAMPLE
    record = forecast_document(measured, settings, curve, _RECORDED)
    output.deliver("forecast", forecast_page(source, measured, plan, curve, unchanged), record, settings)
