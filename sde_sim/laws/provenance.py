"""What a law remembers of its problem, so that a bound can say how far to trust it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sde_sim._support.checks import Array


@dataclass(frozen=True, eq=False)
class Doubt:
    """Curvatures that the data do not determine."""

    words: str  # with {change} for what moving them does to the KL
    other_law: Callable[[], Any]  # the law once they are moved


@dataclass(frozen=True, eq=False)
class Provenance:
    probes: Array | None = None  # for each node, the Lanczos probe that gave it
    mean: str = "known"  # "norm" if only its length is known, or "missing"
    doubts: tuple[Doubt, ...] = ()
    optimizer: str | None = None  # its name, which gives it its colour in a plot
