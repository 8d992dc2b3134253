"""Reading back what `Run.save` wrote, in this version of the format or an earlier one."""

import json
import os
from typing import Any

from sde_sim._support.checks import Array
from sde_sim.laws.provenance import Provenance
from sde_sim.linalg import COORDINATES, RotatedAxes
from sde_sim.simulation.autocorrelation import Autocorrelation
from sde_sim.simulation.moments import Moments
from sde_sim.simulation.run import FORMAT, KEPT, MOMENTS, QUANTILE_LEVELS, Run
from sde_sim.simulation.systematic import KINDS, LinearErrors, NoLaw

Record = dict[str, Any]


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read back what `Run.save` wrote.

    >>> import tempfile
    >>> from sde_sim import OrnsteinUhlenbeck, simulate
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     simulate(OrnsteinUhlenbeck([2.0], [1.0]), steps=50, rng=0).save(f"{folder}/run.npz")
    ...     load_run(f"{folder}/run.npz").steps
    50
    """
    with FORMAT.opened(path) as (version, arrays):
        record = json.loads(str(arrays["settings"]))
        return _restored(_from_version_1(record) if version == 1 else record, arrays)


def _from_version_1(record: Record) -> Record:
    """Every run was stored with a linear chain, even one that has no law."""
    plan = record["plan"]
    reason = plan["never_settles"]
    return {
        "run": record["run"],
        "dt": plan["own_dt"] or plan["step_size"],
        "per_mode": plan["per_mode"],
        "mean": plan["mean"],
        "samples": None,
        "notes": [],
        "errors": {"kind": NoLaw.kind, "reason": reason} if reason else {"kind": LinearErrors.kind, **plan},
    }


def _restored(record: Record, arrays: dict[str, Array]) -> Run:
    axes = RotatedAxes(arrays["basis"]) if "basis" in arrays else COORDINATES
    moments = Moments(**{name: arrays[name] for name in MOMENTS}, axes=axes)
    errors = record["errors"]
    provenance = Provenance(mean=record["mean"], samples=record["samples"], notes=tuple(record["notes"]))
    lagged = {name.partition(".")[2]: part for name, part in arrays.items() if name.startswith("autocorrelation.")}
    return Run(
        estimate=moments.law(arrays.get("multiplicities"), provenance),
        **record["run"] | {name: arrays.get(name) for name in KEPT},
        autocorrelation=Autocorrelation(**lagged) if lagged else None,
        quantiles=dict(zip(QUANTILE_LEVELS, arrays["quantiles"], strict=True)) if "quantiles" in arrays else None,
        _dt=record["dt"],
        _rates=arrays["drift"] if record["per_mode"] else None,
        _start=arrays["start"],
        _moments=moments,
        _errors=KINDS[errors.pop("kind")].restored(errors, arrays),
    )
