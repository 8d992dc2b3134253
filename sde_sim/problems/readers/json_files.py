"""JSON files: a list, nested objects of lists, or a table as pandas writes one."""

import json
from pathlib import Path
from typing import Any

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import Contents, flattened


def read_json(path: Path) -> Contents:
    require_memory(16 * path.stat().st_size, "this much JSON", "Save it as .npy")
    try:
        return dict(flattened(_as_columns(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))))
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: this is not JSON, or it is cut short: {error.msg}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise InputError(f"the key {max(found, key=names.count)!r} appears twice. Remove one.")
    return found


def _as_columns(tree: Any) -> Any:
    """A list of records becomes an object of lists, and an object keyed by row number a list."""
    if isinstance(tree, list) and tree and all(isinstance(record, dict) for record in tree):
        tree = {name: [record.get(name) for record in tree] for name in tree[0]}
    if not isinstance(tree, dict):
        return tree
    branches = {name: _as_columns(branch) for name, branch in tree.items()}
    return list(branches.values()) if branches and set(branches) == set(map(str, range(len(branches)))) else branches
