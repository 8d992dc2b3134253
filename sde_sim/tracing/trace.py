"""Tracing a function, through all of its branches."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from sde_sim._support.code import converted, plain_function

from .program import Call, Graph, Program, Untraceable, Value
from .symbols import Entries, Symbol, Undecided, as_symbol_array, node_for

Function = Callable[..., Any]
_MOST_CONDITIONS = 32  # in all the branches together
_NUMPY_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}


def trace(run: Callable[[Graph], Sequence[Value]], shape: tuple[int, ...] = ()) -> Program:
    """Return the program for the outputs that `run` makes from a graph's inputs. `shape` is that of any `Entries`.

    Where `run` branches on a symbol, it is run again for each outcome, and the program selects between the results.
    """
    graph = Graph()
    conditions = 0

    def explore(assumed: dict[int, bool]) -> list[int]:
        nonlocal conditions
        graph.assumed = assumed
        try:
            return [node_for(graph, output, shape) for output in run(graph)]
        except Undecided as branch:
            condition = branch.condition
        conditions += 1
        if conditions > _MOST_CONDITIONS:
            raise Untraceable("The function has too many branches.")
        sides = zip(explore(assumed | {condition: True}), explore(assumed | {condition: False}), strict=True)
        return [yes if yes == no else graph.add(Call(np.where, (condition, yes, no))) for yes, no in sides]

    return graph.program(explore({}))


def trace_user_function(
    function: Function, run: Callable[[Function, Graph], Sequence[Value]], shape: tuple[int, ...] = ()
) -> Program | None:
    """Trace `run`, which calls a user's function on symbols. Return None if the function cannot take them."""
    for version in _versions(function):
        # Whatever the function raises, the plain call that takes its place will raise it too, if it is real.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return trace(lambda graph: run(version, graph), shape)  # noqa: B023
    return None


def flattened(value: Value, shape: tuple[int, ...]) -> list[Value]:
    """Return the entries of a function's result, which should have this shape or be one number for all of them."""
    entries = np.array(value, object).ravel()
    return list(np.broadcast_to(entries, math.prod(shape)))


def _versions(function: Function) -> Iterator[Function]:
    """Yield the function, and then a copy in which `math` and NumPy's new arrays accept symbols."""
    plain = plain_function(function)
    yield plain or function
    if plain is not None:
        yield lambda *arguments: converted(plain, lambda copy: copy, _accepting_symbols)(*arguments)


def _accepting_symbols(value: object) -> object:
    if value is math:
        return SimpleNamespace(**{name: _accepting_symbols(member) for name, member in vars(math).items()})
    if value is np:
        return _NumPy()
    name = getattr(value, "__name__", "")
    ufunc = vars(np).get(_NUMPY_NAMES.get(name, name))
    if vars(math).get(name) is not value or not isinstance(ufunc, np.ufunc):
        return value

    def call(*arguments: Value) -> Value:
        is_symbolic = any(isinstance(argument, Symbol) for argument in arguments)
        # math.log takes a base where np.log takes an array for its output.
        return ufunc(*arguments) if is_symbolic and len(arguments) == ufunc.nin else getattr(math, name)(*arguments)

    return call


class _NumPy:
    """NumPy, except that its new arrays of floats can hold symbols."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(np, name)
        if name not in ("zeros", "ones", "empty", "full", "eye", "identity"):
            return member

        def create(*arguments: object, **options: object) -> Value:
            array = member(*arguments, **options)
            return as_symbol_array(array.astype(object)) if array.dtype == float else array

        return create

    @staticmethod
    def array(values: Value, dtype: Any = None) -> Value:
        if isinstance(values, Entries):
            return 1.0 * values
        array = np.array(values)
        if array.dtype == object and dtype in (None, float, np.float64):
            return as_symbol_array(array)
        return np.array(array, dtype)

    asarray = array
