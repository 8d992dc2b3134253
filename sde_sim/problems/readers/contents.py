"""What a reader hands over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

UNNAMED = ""  # the name of a file's only array


@dataclass(frozen=True)
class Contents:
    """A file's arrays by name. Each is read when asked for, so unused ones cost and risk nothing."""

    loaders: dict[str, Callable[[], Any]]
