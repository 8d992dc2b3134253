"""A sweep over what could be done next from a snapshot."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import SAMPLINGS
from sde_sim._support.progress import Progress
from sde_sim._version import __version__
from sde_sim.errors import InputError, OutOfRangeError
from sde_sim.grids import FORMAT_VERSION, SweepArguments, distinct, is_axis, require_room, sweep_over, unknown_key

from .diagnostics import STANDARD_STEPS
from .forecast import NOT_THE_TREND, changed_batching, checked_steps, curve_of
from .schedules import factors_of
from .snapshot import Snapshot

if TYPE_CHECKING:
    import xarray

_NUMBERS = ("noise_loss", "noise_loss_standard_error", "epoch_noise_loss", "gain")


@sweep_over.register(Snapshot)
def sweep_snapshot(snapshot: Snapshot, arguments: SweepArguments) -> "xarray.Dataset":
    import xarray

    if (
        any(value is not None for value in (arguments.optimizer, arguments.store, arguments.executor))
        or arguments.simulate
    ):
        raise InputError("A snapshot's sweep takes no optimizer, simulate, store or executor. Leave them out.")
    given = {name: value for name, value in arguments.settings.items() if value is not None}
    # A schedule is one value. Any other list is an axis.
    schedule = (
        given.pop("lr_factor")
        if isinstance(given.get("lr_factor"), tuple) or callable(given.get("lr_factor"))
        else None
    )
    values = _checked_values(snapshot, given)
    courses = {steps: factors_of(schedule, steps) for steps in values["steps"]}  # type: ignore[arg-type]
    shape = [len(each) for each in values.values()]
    found = {name: np.full(shape, np.nan) for name in _NUMBERS}
    found |= {name: np.full(shape, "", object) for name in ("note", "failure")}
    scope = NOT_THE_TREND
    with Progress(arguments.progress, "Sweeping") as display:
        for done, index in enumerate(np.ndindex(*shape), 1):
            point = {name: each[place] for (name, each), place in zip(values.items(), index, strict=True)}
            factors = courses[point["steps"]] * (point["lr"] / snapshot.lr * point["lr_factor"])
            batching = changed_batching(snapshot, point["batch_size"], point["sampling"])
            try:
                curve = curve_of(snapshot, factors, batching)
            except OutOfRangeError as error:
                found["failure"][index] = str(error)
            else:
                last_epoch = curve.noise_loss[1:][-batching.epoch :].mean()
                cell = curve.noise_loss[-1], curve.standard_error[-1], last_epoch, curve.gain[-1]
                for name, number in zip(_NUMBERS, cell, strict=True):
                    found[name][index] = number
                scope = max(scope, curve._scope, key=len)
                found["note"][index] = " ".join(curve.notes)
            display.update(done / found["gain"].size)
    axes = [name for name, value in given.items() if is_axis(value)]
    shown = {name: each if name in axes else each[0] for name, each in values.items()}
    attributes = {"format_version": FORMAT_VERSION, "sde_sim_version": __version__, "settings": json.dumps(shown)}
    dataset = xarray.Dataset({name: (list(values), cells) for name, cells in found.items()}, values, attributes)
    return dataset.isel({name: 0 for name in values if name not in axes}).transpose(*axes).assign_attrs(notes=scope)


def _checked_values(snapshot: Snapshot, given: dict[str, object]) -> dict[str, list[Any]]:
    defaults: dict[str, Any] = {"lr": snapshot.lr, "lr_factor": 1.0, "batch_size": snapshot.batch_size}
    defaults |= {"sampling": snapshot.sampling, "steps": STANDARD_STEPS}
    checks = {
        "lr": lambda value: check.number("lr", value, least=0),
        "lr_factor": lambda value: check.number("lr_factor", value, least=0),
        "batch_size": lambda value: changed_batching(snapshot, value, None).batch_size,
        "sampling": lambda value: check.choice("sampling", value, SAMPLINGS),
        "steps": lambda value: checked_steps(snapshot, value),
    }
    for key in given.keys() - checks.keys():
        raise InputError(f"A snapshot fixes all but {', '.join(checks)}. {unknown_key(key, checks)}")
    listed: dict[str, Any] = {name: value if is_axis(value) else [value] for name, value in (defaults | given).items()}
    require_room(*map(len, listed.values()))
    return {name: distinct(name, [*map(checks[name], each)]) for name, each in listed.items()}
