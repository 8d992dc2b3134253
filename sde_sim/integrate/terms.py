"""An SDE's *terms*, the drift and the diffusion, as functions of a time and the points of all the paths.

A user writes a function of one point. A `PlainTerm` calls it in Python for each path, and defines what it means. A
`TracedTerm` and a `CompiledTerm` are faster ways to the same values, and `verification.py` holds them to that.

A term takes points of shape (paths, d). Its result broadcasts to (paths, d), or for a matrix to (paths, d, noises).
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.tracing.program import Graph, Input, Program, Value
from sde_sim.tracing.symbols import Entries, Symbol, SymbolArray, as_symbol_array, call_on_symbols, input_array
from sde_sim.tracing.trace import flattened, trace_user_function

Function = Callable[..., ArrayLike]
# What one call costs, in the updates of `planning.lengths`, which take about a nanosecond each.
PYTHON_CALL = 4000
_COMPILED_CALL = 100
_NUMPY_OPERATION = 1.5


class Term(Protocol):
    @property
    def cost(self) -> float:
        """The work for one path, in updates."""

    def __call__(self, t: Value, points: Value) -> Value: ...


@dataclass(frozen=True, eq=False)
class ConstantTerm:
    values: Value  # one for each coordinate, or a matrix
    cost = 0.0

    def __call__(self, t: Value, points: Value) -> Value:
        return self.values


def takes_time(name: str, function: Function) -> bool:
    """Return whether a function is f(t, x) and not f(x), by the number of its required arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [each.name for each in parameters if each.kind in positional and each.default is each.empty]
    if len(required) > 2 or required[1:] in (["t"], ["time"]):
        raise InputError(f"{name} takes ({', '.join(required)}), but must take (x), or (t, x) with the time first.")
    return len(required) == 2


@dataclass(frozen=True)
class PlainTerm:
    """A user's function, called in Python for each path."""

    name: str  # for messages
    function: Function
    shape: tuple[int, ...]  # of its value at one point
    takes_time: bool
    takes_a_number: bool = False  # In one dimension, it is given the coordinate and not a vector.

    @classmethod
    def for_points_like(cls, point: Array, name: str, function: Function, shape: tuple[int, ...]) -> Self:
        """Find out how the function is to be called."""
        has_time = takes_time(name, function)
        if point.size == 1:
            on_numbers = cls(name, function, shape, has_time, takes_a_number=True)
            try:
                on_numbers(0.0, point[None])
            except InputError:  # It is called with a vector then, and any error shows there.
                pass
            else:
                return on_numbers
        return cls(name, function, shape, has_time)

    @property
    def cost(self) -> float:
        return PYTHON_CALL + _unknown_work(self.shape)

    def arguments(self, t: Value, point: Value) -> tuple[Value, ...]:
        x = point[0] if self.takes_a_number else point
        return (t, x) if self.takes_time else (x,)

    def __call__(self, t: float, points: Array) -> Array:
        values = np.empty((len(points), *self.shape))
        with np.errstate(all="ignore"):
            for row, point in enumerate(points):
                values[row] = self._value(t, point)  # This copies it, in case the function reuses its array.
        return values

    def where(self, t: float, point: Array) -> str:
        return f"t = {t:g}, x = {brief(point)}" if self.takes_time else f"x = {brief(point)}"

    def _value(self, t: float, point: Array) -> Array:
        try:
            value = np.asarray(self.function(*self.arguments(t, point.copy())))  # The function may work in place.
        except Exception as error:
            raise InputError(f"{self.name} failed at {self.where(t, point)}: {error!r}") from error
        if value.dtype.kind not in "biuf":
            kind = "complex numbers. Write each as two real coordinates" if value.dtype.kind == "c" else repr(value)
            raise InputError(f"{self.name} must return real numbers, but at {self.where(t, point)} it gave {kind}.")
        if value.shape == self.shape or (value.ndim == 0 and self.name == "diffusion" and len(self.shape) == 1):
            return value
        return fitted(self.name, value, self.shape)


def fitted(name: str, value: Value, shape: tuple[int, ...]) -> Value:
    """Return a value in this shape, from which it may differ only by leaving out axes of length one."""
    if tuple(value.shape) in (shape, tuple(length for length in shape if length > 1)) or (
        math.prod(value.shape) == math.prod(shape) == 1
    ):
        return value.reshape(shape)
    needs = f"dim = {shape[0]} needs" if len(shape) == 1 else f"dim = {shape[0]} and noises = {shape[1]} need"
    advice = " For a matrix, give noises=." if name == "diffusion" and len(shape) == 1 and value.ndim == 2 else ""
    raise InputError(f"{name} has shape {tuple(value.shape)}, but {needs} {shape}.{advice}")


def _unknown_work(shape: tuple[int, ...]) -> float:
    """Return the work to allow for a function whose inside is not seen: that of a dense matrix product."""
    return shape[0] ** 2 / 8 + math.prod(shape)


@dataclass(frozen=True, eq=False)
class TracedTerm:
    """A user's function as a program. Its inputs are the time and the coordinates."""

    program: Program
    shape: tuple[int, ...]
    entrywise: bool  # The program is that of one coordinate, and serves them all.

    @classmethod
    def from_plain(cls, plain: PlainTerm, size: int) -> Self | None:
        """Trace a function of `size` coordinates, entry by entry if it allows that. Return None if it cannot be."""

        def on_entries(function: Function, graph: Graph) -> list[Value]:
            t = Entries(graph, graph.add(Input(0)), (size,), varies=False)
            x = Entries(graph, graph.add(Input(1)), (size,))
            return [function(t, x) if plain.takes_time else function(x)]

        def on_coordinates(function: Function, graph: Graph) -> list[Value]:
            t = Symbol(graph, graph.add(Input(0)))
            return flattened(function(*plain.arguments(t, input_array(graph, 1, (size,)))), plain.shape)

        if len(plain.shape) == 1 and (program := trace_user_function(plain.function, on_entries, (size,))):
            return cls(program, plain.shape, entrywise=True)
        program = trace_user_function(plain.function, on_coordinates)
        return None if program is None else cls(program, plain.shape, entrywise=False)

    @property
    def cost(self) -> float:
        return _NUMPY_OPERATION * len(self.program.operations) * (self.shape[0] if self.entrywise else 1)

    @property
    def reads_the_point(self) -> bool:
        return bool(self.program.inputs_read - {0})

    def inputs(self, t: Value, points: Value) -> list[Value]:
        return [t, points] if self.entrywise else [t, *points.T]

    def __call__(self, t: Value, points: Value) -> Value:
        is_symbolic = isinstance(points, Symbol | SymbolArray) or points.dtype == object
        if is_symbolic:
            outputs = self.program.evaluate(self.inputs(t, points), call_on_symbols)
        else:
            outputs = self.program.evaluate(self.inputs(t, points))
        if self.entrywise:
            return outputs[0]
        values = np.empty((len(outputs), len(points)), points.dtype)
        for row, output in enumerate(outputs):
            values[row] = output
        return as_symbol_array(values.T.reshape(len(points), *self.shape))


@dataclass(frozen=True, eq=False)
class CompiledTerm:
    """A user's function that cannot be traced, compiled by Numba and called for each path."""

    plain: PlainTerm
    loop: Callable[[Array, float, Array], None]

    @classmethod
    def from_plain(cls, plain: PlainTerm, start: Array) -> Self | None:
        """Return None if Numba cannot compile the function."""
        from sde_sim.tracing.untraced import compile_term  # Numba is slow to import.

        loop = compile_term(plain.function, takes_time=plain.takes_time, takes_a_number=plain.takes_a_number)
        if loop is None:
            return None
        try:
            loop(np.array(start[None]), 0.0, np.empty((1, math.prod(plain.shape))))
        except Exception:  # Numba compiles at the first call, and its errors have no common base.
            return None
        return cls(plain, loop)

    @property
    def cost(self) -> float:
        return _COMPILED_CALL + _unknown_work(self.plain.shape)

    def __call__(self, t: float, points: Array) -> Array:
        values = np.empty((len(points), math.prod(self.plain.shape)))
        try:
            self.loop(np.array(points, order="C"), float(t), values)
        except Exception:  # Python shows the error better, or does not meet it.
            return self.plain(t, points)
        return values.reshape(len(points), *self.plain.shape)
