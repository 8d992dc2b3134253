"""Where a quadratic lies, and how much of that is known."""

from dataclasses import dataclass
from typing import Self

from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError


@dataclass(frozen=True, eq=False, kw_only=True)
class Place:
    point: Array  # x*, or the center that stands in for it
    is_center: bool
    norm: float | None = None  # if only this was given; `point` then has that length and equal entries
    given: bool = True
    rotated: bool = False  # only the point's length in each eigenspace is kept

    @classmethod
    def checked(
        cls, minimum: ArrayLike | None, center: ArrayLike | None, norm: float | None, *, size: int, dim: int
    ) -> Self:
        """`size` counts the entries of a vector, and `dim` the dimensions that they stand for."""
        if sum(each is not None for each in (minimum, center, norm)) > 1:
            raise InputError(
                "Give minimum (x*, before weight decay), center (the mean itself) or center_norm; not both."
            )
        if norm is not None:
            norm = check.number("center_norm", norm, least=0)
            center = norm / dim**0.5
        if center is not None:
            return cls(point=check.vector("center", center, size), is_center=True, norm=norm)
        point = check.vector("minimum", 0.0 if minimum is None else minimum, size)
        return cls(point=point, is_center=False, given=minimum is not None)

    @property
    def only_norm(self) -> bool:
        return self.rotated or self.norm is not None
