"""The base of every result: its notes, and the way that it prints."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from .notes import Notes
from .text import summary

Summary = tuple[str, Mapping[str, object]]  # a title, and the value for each label under it


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """What a function of the package returns. A subclass is a frozen dataclass with `repr=False`."""

    notes: Notes = field(default=(), kw_only=True)
    """Sentences on the assumptions that the result rests on. Each has a `code` and a `severity`."""

    def amended(self, **changes: object) -> Self:
        """Return a copy with other values in these fields. Unlike `dataclasses.replace`, it keeps what was cached."""
        result = copy.copy(self)
        vars(result).update(changes)
        return result

    def _summary(self) -> Summary:
        """Return what the result prints above its notes. Rows that are None or empty are left out."""
        raise NotImplementedError

    def __repr__(self) -> str:
        title, rows = self._summary()
        return summary(title, {**rows, "note": " ".join(self.notes)})
