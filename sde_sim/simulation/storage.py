"""A run as a versioned .npz, with all that a verdict or a plot needs."""

import json
import os
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np

from sde_sim._support.archive import FORMAT_KEY, require_format, write_archive
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.laws.process import OrnsteinUhlenbeck

from .moments import Moments
from .plan import Plan
from .run import Run

FORMAT = ("run", 1)
_SETTINGS = (
    "paths",
    "steps",
    "burn_in",
    "method",
    "shortcut",
    "jump",
    "backend",
    "device",
    "dtype",
    "seed",
    "seconds",
    "optimizer",
)
_PLAN = (
    "method",
    "step_size",
    "per_mode",
    "squarings",
    "stride",
    "delay",
    "never_settles",
    "own_dt",
    "euler_equivalent",
    "mean",
)
_KEPT = ("final", "times", "trajectories")
_MOMENTS = ("mean", "covariance", "mean_errors", "covariance_errors", "shares")
_PROCESS = ("drift", "diffusion", "forcing", "multiplicities")


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    plan = run._plan
    sources = ((run, _KEPT), (run._moments, _MOMENTS), (plan.process, _PROCESS), (plan, ("start", "basis")))
    arrays = {name: part for owner, names in sources for name in names if (part := getattr(owner, name)) is not None}
    record = {
        "run": {name: getattr(run, name) for name in _SETTINGS},
        "plan": {name: getattr(plan, name) for name in _PLAN},
    }
    write_archive(path, *FORMAT, arrays | {"settings": json.dumps(record)})


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read back what `Run.save` wrote.

    >>> import tempfile
    >>> from sde_sim import simulate
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     simulate(OrnsteinUhlenbeck([2.0], [1.0]), steps=50, rng=0).save(f"{folder}/run.npz")
    ...     load_run(f"{folder}/run.npz").steps
    50
    """
    try:
        with zipfile.ZipFile(path) as members:
            require_memory(sum(member.file_size for member in members.infolist()), "This run")
        with np.load(path, allow_pickle=False) as archive:
            require_format(archive.get(FORMAT_KEY, ""), *FORMAT)
            return _restored(dict(archive))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: cannot be read as a saved run ({error}).") from error


def _restored(arrays: dict[str, Any]) -> Run:
    record, basis, counts = json.loads(str(arrays["settings"])), arrays.get("basis"), arrays.get("multiplicities")
    process = OrnsteinUhlenbeck(*(arrays[name] for name in _PROCESS[:3]), multiplicities=counts)
    plan = Plan(process=process, start=arrays["start"], basis=basis, **record["plan"])
    moments = Moments(*(arrays[name] for name in _MOMENTS))
    return Run(
        estimate=plan.estimate(moments),
        **record["run"] | {name: arrays.get(name) for name in _KEPT},
        _moments=moments,
        _plan=replace(plan, **{name: record["run"][name] for name in ("paths", "steps", "burn_in")}),
    )
