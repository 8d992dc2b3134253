"""What a law remembers of its problem, so that a bound can say how far to trust it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from sde_sim._support.checks import Array

Law = TypeVar("Law")


@dataclass(frozen=True, eq=False)
class Provenance:
    probes: Array | None = None  # for each node, the Lanczos probe that gave it
    mean: str = "known"  # "norm" if only its length is known, or "missing"
    optimizer: str | None = None  # its name, which gives it its colour in a plot
    samples: int | None = None  # examples in the training set
    notes: tuple[str, ...] = ()  # assumptions that do not seem to hold


UNKNOWN = Provenance()


@dataclass(frozen=True, eq=False)
class Doubt(Generic[Law]):
    """Curvatures that the data do not determine."""

    words: str  # with {change} for what moving them does to the KL
    other: Law | None  # the law or process once they are moved; None if the model then has none
