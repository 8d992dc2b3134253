"""What a reader hands over: a file's arrays by name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

UNNAMED = ""  # the name of a file's only array


@dataclass(frozen=True)
class Entry:
    """An array that is read when asked for, so that unused ones cost and risk nothing."""

    shape: tuple[int, ...] | None  # None if it does not hold numbers
    load: Callable[[], Any]


Contents = dict[str, Entry]


def loaded(value: Any) -> Entry:
    if not hasattr(value, "shape"):
        try:
            value = np.asarray(value)
        except ValueError:  # rows of different lengths; whoever uses it says so
            return Entry(None, lambda: value)
    return Entry(value.shape if value.dtype.kind in "iufc" else None, lambda: value)


def flattened(tree: Any, prefix: str = UNNAMED) -> Iterator[tuple[str, Entry]]:
    """The leaves of nested mappings, under dotted names."""
    if not isinstance(tree, Mapping):
        yield prefix, tree if isinstance(tree, Entry) else loaded(tree)
        return
    for name, branch in tree.items():
        yield from flattened(branch, f"{prefix}.{name}" if prefix else str(name))
