"""An SDE that the user gives as functions.

Proving that a function treats each entry of its argument alike, and alone.

A diffusion's drift and spread at many points at once, whichever way its functions were written.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import brief
from sde_sim.errors import DivergenceError, InputError

Function = Callable[[Array], ArrayLike]


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The Itô process dx = drift(x) dt + diffusion(x) dW, with a Brownian motion for each coordinate.

    A function takes one point, of shape (dim,), and returns a value for each coordinate; for dim = 1 it may treat x as
    a number. `diffusion` may also be a number or a vector. Functions that Numba can compile run in a fused kernel.

    >>> Diffusion(drift=lambda x: x - x**3, diffusion=0.5, dim=1).dim
    1
    """

    drift: Function
    diffusion: Function | ArrayLike
    _: KW_ONLY
    dim: int = 1

    def __post_init__(self) -> None:
        vars(self).update(dim=check.count("dim", self.dim))
        if not callable(self.drift):
            raise InputError(f"drift must be a function of x, such as lambda x: -x, got {self.drift!r}.")
        if not callable(self.diffusion):
            vars(self).update(diffusion=check.vector("diffusion", self.diffusion, self.dim))


class _Entries(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that permits only what acts entry by entry. Comparing numbers could miss a rare branch."""

    def _after(self, *operands: object) -> Self:
        if not all(isinstance(each, _Entries) or np.ndim(each) == 0 for each in operands):  # type: ignore[arg-type]
            raise TypeError
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: object, **options: object) -> Self:
        if method != "__call__" or ufunc.signature is not None:
            raise TypeError
        return self._after(*inputs)

    def __array_function__(
        self, function: object, types: object, inputs: tuple[object, ...], options: dict[str, object]
    ) -> Self:
        if function not in (np.where, np.clip, np.ones_like, np.zeros_like):
            raise TypeError
        return self._after(*inputs, *options.values())

    def __array__(self, *arguments: object, **options: object) -> None:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


def is_elementwise(function: Callable[..., object]) -> bool:
    try:
        return isinstance(function(_Entries()), _Entries)
    except Exception:  # whatever it tried, it needs more than single entries
        return False


Values = Callable[[Array], Array]  # from points to values, both (paths, d)
_PROBED = 16  # points
_NUDGE = 1e-4


class Takes(Enum):
    ENTRIES = auto()  # any array, entry by entry
    NUMBER = auto()  # the one coordinate
    POINT = auto()


@dataclass(frozen=True)
class Field:
    name: str
    function: Function
    takes: Takes

    @classmethod
    def of(cls, name: str, function: Function, start: Array) -> Self:
        field = cls(name, function, Takes.ENTRIES if is_elementwise(function) else Takes.POINT)
        if field.takes is Takes.POINT and start.shape[-1] == 1 and _works_on(function, start.flat[0]):
            field = cls(name, function, Takes.NUMBER)
        points = np.atleast_2d(start)[:_PROBED]
        with np.errstate(all="ignore"):
            values = field(points)
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).all(axis=1).argmin())
            raise InputError(f"{name} gives {brief(values[row])} at the start, {brief(points[row])}. Change x0.")
        return field

    def __call__(self, points: Array) -> Array:
        points = np.array(points)  # the function may work in place
        if self.takes is Takes.ENTRIES:
            return self._value(points, points.shape)
        arguments = points[:, 0] if self.takes is Takes.NUMBER else points
        return np.array([self._value(argument, points.shape[1:]) for argument in arguments])

    def _value(self, argument: Array, shape: tuple[int, ...]) -> Array:
        try:
            value = np.asarray(self.function(argument), float)
        except Exception as error:
            raise InputError(f"{self.name} failed at x = {brief(argument)}: {error!r}") from error
        if value.shape == shape:
            return value
        if value.ndim == 0 and (self.name == "diffusion" or shape == (1,)):
            return np.full(shape, value)
        raise InputError(f"{self.name} returned shape {value.shape}, but dim = {shape[-1]} needs {shape[-1:]}.")


def _works_on(function: Function, number: Array) -> bool:
    try:
        with np.errstate(all="ignore"):
            return np.ndim(function(number)) == 0
    except Exception:  # as a point it gets another try, and then the error is shown
        return False


@dataclass(frozen=True, eq=False)
class Fields:
    drift: Field
    spread: Field | Array

    @classmethod
    def of(cls, process: Diffusion, start: Array) -> Self:
        given = process.diffusion
        spread = Field.of("diffusion", given, start) if callable(given) else np.asarray(given)
        return cls(Field.of("drift", process.drift, start), spread)

    @property
    def varying(self) -> list[Field]:
        return [self.drift, self.spread] if isinstance(self.spread, Field) else [self.drift]

    @property
    def coupled(self) -> bool:
        return any(field.takes is Takes.POINT for field in self.varying)

    def spreads(self, points: Array) -> Array:
        return self.spread(points) if isinstance(self.spread, Field) else np.broadcast_to(self.spread, points.shape)


def diverged(step: int) -> DivergenceError:
    return DivergenceError(
        f"A path was no longer finite by step {step:,}. Lower dt, or check that drift and diffusion give no NaN "
        "wherever a step may land, as a root or a logarithm does below zero."
    )


def step_bias(drift: Values, spreads: Values, points: Array, dt: float, *, coupled: bool) -> float:
    """About the relative error that Euler's step leaves in a variance. It is exact for a linear process."""
    points = points[:: -(-len(points) // _PROBED)]
    nudge = _NUDGE * (points.std(axis=0) + _NUDGE * np.abs(points).max(axis=0) + 1e-8)

    def slopes(values: Values) -> Array:
        """At each point, the norm of the Jacobian."""
        here = values(points)
        if not coupled:
            return np.asarray(np.abs((values(points + nudge) - here) / nudge).max(axis=1))
        columns = [(values(points + step) - here) / step.sum() for step in np.diag(nudge)]
        return np.asarray(np.linalg.norm(np.nan_to_num(np.stack(columns, axis=-1)), 2, axis=(1, 2)))

    with np.errstate(all="ignore"):
        rates = np.nan_to_num(slopes(drift) + slopes(spreads) ** 2)
        scaled = min(dt * float(np.sqrt(np.mean(rates**2))), 1.0)
    return scaled / (2 - scaled)
