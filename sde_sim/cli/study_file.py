"""A sweep's settings as flags and TOML files spell them."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim.errors import InputError
from sde_sim.grids import require_room, unknown_key

_WORDS = ("optimizer", "model", "noise", "method", "dtype", "convention", "sampling")
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DEEPEST = 2  # a list of pairs
_WHOLE = ("batch_size", "samples", "paths", "steps", "burn_in")


def read_study(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Files and the output folder are relative to the TOML file."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path}: this is not TOML: {error}") from error
    except RecursionError as error:
        raise InputError(f"{path}: its lists or tables are nested too deeply.") from error
    study = {"files" if key == "file" else key.replace("-", "_"): value for key, value in table.items()}
    if len(study) < len(table):
        raise InputError(f"{path}: a key is given twice, in two spellings.")
    for key in study:
        if key not in known:
            raise InputError(f"{path}: {unknown_key(key, known)}")
        if _depth(study[key]) > _DEEPEST:
            raise InputError(f"{path}: {key} is nested too deeply.")
    for key in study.keys() & {"real", "simulate", "diagonal", "json"}:
        if (key, study[key]) != ("simulate", "optimizer"):
            study[key] = _switch(f"{path}: {key}", study[key])
    files = study.get("files", [])
    names = [*files.values()] if isinstance(files, dict) else files if isinstance(files, list) else [files]
    if not all(isinstance(name, str) for name in (*names, study.get("out", ""))):
        raise InputError(f"{path}: files and out must be paths in quotes.")
    paths = [path.parent / name for name in names]
    study["files"] = dict(zip(files, paths, strict=True)) if isinstance(files, dict) else paths
    return study | ({"out": path.parent / study["out"]} if "out" in study else {})


def _depth(value: object) -> int:
    level = [value]
    depth = 0
    while holders := [item for item in level if isinstance(item, list | dict)]:
        level = [inner for item in holders for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _switch(name: str, value: object) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise InputError(f"{name} must be true or false, got {value!r}.")
    return _SWITCHES[word]


def parse_settings(given: Mapping[str, Any], problems: int) -> dict[str, Any]:
    require_room(problems, *(_length(name, value) for name, value in given.items()))
    return {name: parse_setting(name, value) for name, value in given.items()}


def _length(name: str, value: Any) -> int:
    """Of a setting's axis, without building it."""
    if not isinstance(value, str) or name in ("betas", "amsgrad", "nesterov", *_WORDS):
        parsed = parse_setting(name, value)
        return len(parsed) if isinstance(parsed, list) else 1
    total = 0
    for item in value.split(","):
        _, low, high, points = _range(name, item.strip()) if ":" in item else (None, 0, 0, 1)
        total += min(points, int(abs(high - low)) + 2) if name in _WHOLE else points
    return total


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
        values = [_switch(name, item) for item in items]
    else:
        values = [number for item in items for number in _numbers(name, item)]
    return values if len(values) > 1 or ":" in value else values[0]


def _pairs(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_pairs, value)] if value and isinstance(value[0], list) else tuple(value)
    return value


def _bad_number(name: str, text: str) -> InputError:
    forms = "a number, a list such as 0.01,0.1, or a range such as lin:0:1:11 or log:1e-4:1e-2:5"
    return InputError(f"{name} must be {forms}; got {text!r}.")


def _range(name: str, text: str) -> tuple[Callable[..., Any], float, float, int]:
    """The function that spaces it, its ends, and its count."""
    kind, *rest = text.split(":")
    try:
        low, high, count = map(float, rest)
        spaced: Any = {"lin": np.linspace, "log": np.geomspace}[kind]
    except (ValueError, KeyError) as error:
        raise _bad_number(name, text) from error
    for end in (low, high):
        check.number(
            f"An end of {name}'s {kind} range", end, above=0 if kind == "log" else None, below=1e300, least=-1e300
        )
    points = check.count(f"The count in {name}'s range", count)
    require_room(points)
    return spaced, low, high, points


def _numbers(name: str, text: str) -> list[Any]:
    if name == "prior_variance" and text == "best":
        return [text]
    if ":" not in text:
        try:
            return [float(text)]
        except ValueError as error:
            raise _bad_number(name, text) from error
    spaced, low, high, points = _range(name, text)
    # Rounded, so that 0.001 in one range is 0.001 in a wider one and its stored cell is found.
    values = [round(x) if name in _WHOLE else float(f"{x:.12g}") for x in spaced(low, high, points).tolist()]
    return list(dict.fromkeys(values))
