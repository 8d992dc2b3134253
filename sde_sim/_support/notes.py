"""Notes that say how much they matter."""

from collections.abc import Iterable
from typing import Self

from sde_sim.errors import AssumptionWarning

from .text import warn

INFO = "info"
UNRELIABLE = "unreliable"


class Note(str):
    """A sentence about a result. Its `severity` is "unreliable" if the number may be outside its error bar."""

    code: str  # names the cause, for programs
    severity: str

    def __new__(cls, text: str, code: str = "other", severity: str = UNRELIABLE) -> Self:
        note = super().__new__(cls, text)
        note.code = code
        note.severity = severity
        return note


Notes = tuple[Note, ...]


def info(code: str, text: str) -> Note:
    return Note(text, code, INFO)


def unreliable(code: str, text: str) -> Note:
    return Note(text, code, UNRELIABLE)


def about(subject: str, notes: Notes) -> Notes:
    """Return the same notes, each beginning with the name of its subject."""
    return tuple(Note(f"{subject}: {note}", note.code, note.severity) for note in notes)


def warnings_among(notes: Iterable[str]) -> list[str]:
    """Return the notes that call for a warning. One that is not graded does."""
    return [note for note in notes if getattr(note, "severity", UNRELIABLE) == UNRELIABLE]


def warn_of(notes: Iterable[str]) -> None:
    for note in warnings_among(notes):
        warn(str(note), AssumptionWarning)
