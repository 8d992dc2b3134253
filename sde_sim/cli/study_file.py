"""A sweep's settings as flags and TOML files spell them."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.studies.sweep.grid import unknown_key

_WORDS = ("optimizer", "model", "noise", "method", "dtype", "convention")
_SWITCHES = {"true": True, "false": False}
_WHOLE = ("batch_size", "samples", "paths", "steps", "burn_in")


def read_study(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Files and the output folder are relative to the TOML file."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path}: this is not TOML: {error}") from error
    study = {"files" if key == "file" else key.replace("-", "_"): value for key, value in table.items()}
    if len(study) < len(table):
        raise InputError(f"{path}: a key is given twice, in two spellings.")
    for key in study:
        if key not in known:
            raise InputError(f"{path}: {unknown_key(key, known)}")
    files = study.get("files", [])
    names = [*files.values()] if isinstance(files, dict) else files if isinstance(files, list) else [files]
    if not all(isinstance(name, str) for name in (*names, study.get("out", ""))):
        raise InputError(f"{path}: files and out must be paths in quotes.")
    paths = [path.parent / name for name in names]
    study["files"] = dict(zip(files, paths, strict=True)) if isinstance(files, dict) else paths
    return study | ({"out": path.parent / study["out"]} if "out" in study else {})


def parse_setting(name: str, value: Any) -> Any:
    """One value, a list such as 0.01,0.1, or a range: lin:0:1:11 or log:1e-4:1e-2:5. A list may hold ranges."""
    if name == "betas":
        return _pairs(value)
    if name in ("weight_decay", "lr_scale") and isinstance(value, list):
        return [tuple(item) if isinstance(item, list) else item for item in value]
    if not isinstance(value, str):
        return value
    items = [item.strip() for item in value.split(",")]
    if name in _WORDS:
        values: list[Any] = [word for item in items for word in (["adamw", "adam-l2"] if item == "both" else [item])]
    elif name in ("amsgrad", "nesterov"):
        values = [_SWITCHES[check.choice(name, item.lower(), _SWITCHES)] for item in items]
    else:
        values = [number for item in items for number in _numbers(name, item)]
    return values if len(values) > 1 or ":" in value else values[0]


def _pairs(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_pairs, value)] if value and isinstance(value[0], list) else tuple(value)
    return value


def _numbers(name: str, text: str) -> list[Any]:
    if name == "prior_variance" and text == "best":
        return [text]
    kind, *rest = text.split(":")
    try:
        if not rest:
            return [float(text)]
        low, high, count = map(float, rest)
        spaced = {"lin": np.linspace, "log": np.geomspace}[kind]
    except (ValueError, KeyError) as error:
        forms = "a number, a list such as 0.01,0.1, or a range such as lin:0:1:11 or log:1e-4:1e-2:5"
        raise InputError(f"{name} must be {forms}; got {text!r}.") from error
    for end in (low, high):
        check.number(f"An end of {name}'s {kind} range", end, above=0 if kind == "log" else None)
    require_memory(
        400 * (points := check.count(f"The count in {name}'s range", count)), f"A range of {points:,} values"
    )
    # Rounded, so that 0.001 in one range is 0.001 in a wider one and its stored cell is found.
    values = [round(x) if name in _WHOLE else float(f"{x:.12g}") for x in spaced(low, high, points).tolist()]  # type: ignore[operator, unused-ignore]
    return list(dict.fromkeys(values))
