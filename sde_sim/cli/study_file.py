"""Parsing a sweep's settings, as flags and TOML files spell them."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.grids import require_room, unknown_key
from sde_sim.sweeps.grid import setting_type

from .options import BOTH

_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SPACINGS: dict[str, Callable[..., Array]] = {"lin": np.linspace, "log": np.geomspace}
_DEEPEST = 2  # a list of pairs


class _Range(NamedTuple):
    spacing: Callable[[float, float, int], Array]  # linspace or geomspace
    low: float
    high: float
    points: int


def read_study(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Return the settings in a TOML file. Its files and its output folder are relative to it."""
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
    if not isinstance(files, dict | list):
        files = [files]
    names = [*files.values()] if isinstance(files, dict) else files
    if not all(isinstance(name, str) for name in (*names, study.get("out", ""))):
        raise InputError(f"{path}: files and out must be paths in quotes.")
    paths = [path.parent / name for name in names]
    study["files"] = dict(zip(files, paths, strict=True)) if isinstance(files, dict) else paths
    if "out" in study:
        study["out"] = path.parent / study["out"]
    return study


def _depth(value: object) -> int:
    """Return how deeply lists and tables are nested in a value."""
    level = [value]
    depth = 0
    while containers := [item for item in level if isinstance(item, list | dict)]:
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _switch(name: str, value: object) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise InputError(f"{name} must be true or false, got {value!r}.")
    return _SWITCHES[word]


def parse_settings(given: Mapping[str, Any], problems: int) -> dict[str, Any]:
    """Return the settings as `sweep` takes them. A grid that is too large is refused before any axis is built."""
    require_room(problems, *(_length(name, value) for name, value in given.items()))
    return {name: parse_setting(name, value) for name, value in given.items()}


def _length(name: str, value: object) -> int:
    """Return the length of a setting's axis, without building any range in it."""
    kind = setting_type(name).kind
    if name == "x0":  # Its list is one point.
        return 1
    if not isinstance(value, str) or kind not in (int, float):
        parsed = parse_setting(name, value)
        return len(parsed) if isinstance(parsed, list) else 1
    total = 0
    for item in value.split(","):
        if ":" not in item:
            total += 1
            continue
        span = _range(name, item.strip())
        whole_numbers = int(abs(span.high - span.low)) + 2
        total += min(span.points, whole_numbers) if kind is int else span.points
    return total


def parse_setting(name: str, value: object) -> object:
    """Parse one value, a list such as 0.01,0.1, or a range: lin:0:1:11 or log:1e-4:1e-2:5. A list may hold ranges."""
    kind = setting_type(name).kind
    if kind is tuple:
        return _pairs(value)
    if name in ("weight_decay", "lr_scale") and isinstance(value, list):  # an inner list is one for each coordinate
        return [tuple(item) if isinstance(item, list) else item for item in value]
    if not isinstance(value, str):
        return value
    values: list[object] = []
    for item in map(str.strip, value.split(",")):
        if kind is str:
            values += BOTH if item == "both" else [item]
        elif kind is bool:
            values.append(_switch(name, item))
        else:
            values += _numbers(name, item)
    return values if len(values) > 1 or ":" in value else values[0]


def _pairs(value: object) -> object:
    """Turn a TOML list of numbers into a tuple, which is one value, and a list of such lists into an axis."""
    if isinstance(value, list):
        return [*map(_pairs, value)] if value and isinstance(value[0], list) else tuple(value)
    return value


def _bad_number(name: str, text: str) -> InputError:
    forms = "a number, a list such as 0.01,0.1, or a range such as lin:0:1:11 or log:1e-4:1e-2:5"
    return InputError(f"{name} must be {forms}; got {text!r}.")


def _range(name: str, text: str) -> _Range:
    kind, *rest = text.split(":")
    try:
        low, high, count = map(float, rest)
        spacing = _SPACINGS[kind]
    except (ValueError, KeyError) as error:
        raise _bad_number(name, text) from error
    for end in (low, high):
        above = 0 if kind == "log" else None
        check.number(f"An end of {name}'s {kind} range", end, above=above, below=1e300, least=-1e300)
    points = check.count(f"The count in {name}'s range", count)
    require_room(points)
    return _Range(spacing, low, high, points)


def _numbers(name: str, text: str) -> list[float | str]:
    if (name, text) in (("prior_variance", "best"), ("average", "uniform")):
        return [text]
    if ":" not in text:
        try:
            return [float(text)]
        except ValueError as error:
            raise _bad_number(name, text) from error
    span = _range(name, text)
    whole = setting_type(name).kind is int
    # Rounded, so that 0.001 in one range is 0.001 in a wider one and its stored cell is found.
    values = [
        round(x) if whole else float(f"{x:.12g}") for x in span.spacing(span.low, span.high, span.points).tolist()
    ]
    return list(dict.fromkeys(values))
