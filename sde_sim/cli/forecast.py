"""The command `sde-sim forecast`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.forecasting.forecast import changed_batching, checked_steps, forecast_plan
from sde_sim.forecasting.schedules import TrainingPlan
from sde_sim.forecasting.snapshot import load_snapshot, unwrap_snapshot

from .options import whole_number, with_groups
from .output import Output

# From the share of the steps that is done to the factor on the rate.
_SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "constant": np.ones_like,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + np.cos(np.pi * done)) / 2,
    "sqrt": lambda done: 1 - np.sqrt(done),
}
_RECORDED = 1000  # steps in the JSON, at the most


@with_groups
def forecast(
    *,
    snapshot: Annotated[Path | None, Argument(help="From Snapshot.save. By default a small transformer's.")] = None,
    steps: Annotated[int, whole_number("Steps after the checkpoint.")] = 1000,
    schedule: Annotated[
        str | None,
        Option(
            metavar="|".join(_SCHEDULES),
            help="All but constant cool to 0. By default linear, unless another option changes the run.",
        ),
    ] = None,
    lr_factor: Annotated[float | None, Option(help="Multiplies the snapshot's rates, and the schedule.")] = None,
    batch_size: Annotated[int | None, whole_number("By default the snapshot's.")] = None,
    sampling: Annotated[str | None, Option(metavar="replacement|shuffle", help="By default the snapshot's.")] = None,
    output: Output,
) -> None:
    """How much of a training run's loss is noise, and what a cooldown or another batch size would remove."""
    from sde_sim.forecasting.page import forecast_document, forecast_page

    measured = load_snapshot(snapshot)
    model = unwrap_snapshot(measured)
    steps = checked_steps(model, steps)
    schedule = schedule or ("linear" if (lr_factor, batch_size, sampling) == (None, None, None) else "constant")
    factors = _SCHEDULES[check.choice("--schedule", schedule, _SCHEDULES)](np.arange(steps) / steps)
    factor = 1.0 if lr_factor is None else check.number("--lr-factor", lr_factor, least=0)
    batching = changed_batching(model, batch_size, sampling)
    output.prepare("forecast", snapshot)
    curve = forecast_plan(model, TrainingPlan(factor * factors, batching))
    changes = {
        f"a {schedule} cooldown to 0": schedule != "constant",
        f"{factor:g} times the rate": factor != 1,
        f"batches of {batching.batch_size:,}": batching.batch_size != measured.batch_size,
        "shuffling" if batching.shuffled else "drawing with replacement": batching.sampling != measured.sampling,
    }
    plan = " with ".join(words for words, made in changes.items() if made)
    unchanged = forecast_plan(model, TrainingPlan(np.ones(steps), model.batching)) if plan else curve
    settings = {"file": snapshot, "steps": steps, "schedule": schedule, "lr_factor": factor}
    settings |= {"batch_size": batching.batch_size, "sampling": batching.sampling}
    source = snapshot.name if snapshot else "a one-block transformer on the letters of English text (built-in example)"
    record = forecast_document(measured, settings, curve, _RECORDED)
    output.deliver("forecast", forecast_page(source, measured, plan, curve, unchanged), record, settings)
