"""Results as strict JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from sde_sim._version import __version__
from sde_sim.problems import Quadratic

SCHEMA = 1


def plain_document(command: str, settings: dict[str, Any], results: list[dict[str, Any]], **subject: Any) -> str:
    head = {"schema": SCHEMA, "command": command, "version": __version__, **subject, "seed": settings.get("seed")}
    return json.dumps(_plain(head | {"settings": settings, "results": results}), indent=2, allow_nan=False)


def problem_record(problem: Quadratic) -> dict[str, Any]:
    return {"dim": problem.dim, "curvature": {"kind": problem.kind, **asdict(problem.policy)}}


def document(command: str, problem: Quadratic, settings: dict[str, Any], results: list[dict[str, Any]]) -> str:
    return plain_document(command, settings, results, **problem_record(problem))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, bool | int | float | None) else str(value)
