"""Symbols, which stand in for numbers and arrays, and record what is done to them.

A `Symbol` is one number, and a `SymbolArray` is a NumPy array of them, so a function may index it, loop over it and
multiply it by matrices. The program then grows with the dimension. `Entries` is a whole vector as a single symbol. It
allows only what treats each entry alone, and its program has the same length in any dimension.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from .program import Call, Constant, Graph, Input, Operation, Untraceable, Value, call_numpy

_LARGEST_UNROLLED_POWER = 16
_TRUTH_VALUED = (
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
    *(np.logical_and, np.logical_or, np.logical_not),
)
# Operations, by name, that are recorded as simpler ones. The bitwise ones can only meet truth values here.
_REWRITTEN: dict[str, Callable[..., Value]] = {
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "fabs": np.absolute,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "sign": lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, x)),
    "bitwise_and": np.logical_and,
    "bitwise_or": np.logical_or,
    "invert": np.logical_not,
}


class Undecided(BaseException):
    """A function asked whether a symbol is true. It is no `Exception`, so that the function does not catch it."""

    def __init__(self, condition: int) -> None:
        self.condition = condition


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A number that is not known yet: the result of one node of a graph."""

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph = graph
        self.node = node

    @property
    def is_truth_value(self) -> bool:
        node = self.graph.nodes[self.node]
        return isinstance(node, Call) and node.operation in _TRUTH_VALUED

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Value:
        if any(isinstance(operand, Entries) for operand in inputs):
            return NotImplemented
        if method == "__call__" and not any(isinstance(operand, np.ndarray | list | tuple) for operand in inputs):
            return record(ufunc, *inputs)  # Like a float, it is not changed by `x += 1`.
        return _apply_to_arrays(ufunc, method, inputs, options)

    def __array_function__(self, function: Operation, types: object, inputs: Any, options: Any) -> Value:
        return _call_on_arrays(function, inputs, options)

    def __bool__(self) -> bool:
        if self.node not in self.graph.assumed:
            raise Undecided(self.node)
        return self.graph.assumed[self.node]

    def __getattr__(self, name: str) -> Callable[..., Value]:
        """Offer ufuncs as methods. On a plain array of objects, np.sin calls each entry's `sin`."""
        ufunc = vars(np).get(name)
        if not isinstance(ufunc, np.ufunc):
            raise AttributeError(name)
        return partial(ufunc, self)


class SymbolArray(np.ndarray):
    """An array whose entries are symbols or numbers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Value:
        if any(isinstance(operand, Entries) for operand in inputs):
            return NotImplemented
        return _apply_to_arrays(ufunc, method, inputs, options)

    def __array_function__(self, function: Operation, types: object, inputs: Any, options: Any) -> Value:
        return _call_on_arrays(function, inputs, options)


class Entries(Symbol):
    """Every entry of an array at once. Unless it `varies`, they are all equal, as those of the time are."""

    def __init__(self, graph: Graph, node: int, shape: tuple[int, ...], varies: bool = True) -> None:
        super().__init__(graph, node)
        self.shape = shape
        self.varies = varies

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Value:
        (target,) = options.pop("out", [None])
        if method != "__call__" or ufunc.signature or options or isinstance(target, np.ndarray):
            self._refuse()
        result = record(ufunc, *inputs)
        if isinstance(target, Entries) and target.varies:  # Like an array, it is changed by `x += 1`.
            target.node = result.node
            return target
        return result

    def __array_function__(self, function: Operation, types: object, inputs: Any, options: Any) -> Value:
        if function is np.where:
            return record(np.where, *inputs)
        if function is np.clip:
            return _REWRITTEN["clip"](*inputs)
        if function in (np.ones_like, np.zeros_like):
            return function(np.empty(self.shape))
        return self._refuse()

    def __bool__(self) -> bool:
        if self.varies and self.shape[-1] > 1:
            self._refuse()
        return super().__bool__()

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise Untraceable("The function does not treat each entry alone.")


def input_array(graph: Graph, first: int, shape: tuple[int, ...]) -> SymbolArray:
    """Return an array of the graph's inputs, numbered from `first`."""
    array = np.empty(shape, object)
    for offset, index in enumerate(np.ndindex(shape)):
        array[index] = Symbol(graph, graph.add(Input(first + offset)))
    return array.view(SymbolArray)


def node_for(graph: Graph, value: Value, shape: tuple[int, ...] = ()) -> int:
    """Return the node of a symbol, or a new one for a number or for an array that broadcasts to `shape`."""
    if isinstance(value, Symbol):
        if value.graph is not graph:
            raise Untraceable("The function kept a symbol from an earlier call.")
        return value.node
    if isinstance(value, numbers.Real | np.bool_):
        return graph.add(Constant(float(value)))
    if np.iscomplexobj(value):
        raise Untraceable("The function uses complex numbers.")
    entries = np.array(np.broadcast_to(value, shape), float).ravel()
    return graph.add(Constant(entries if entries.size > 1 else entries.item()))


def record(operation: Operation, *operands: Value) -> Value:
    """Return the symbol for an operation on symbols and numbers. On numbers alone it is simply carried out."""
    symbols = [operand for operand in operands if isinstance(operand, Symbol)]
    if not symbols:
        return operation(*operands)
    if operation.__name__ in _REWRITTEN:
        return _REWRITTEN[operation.__name__](*operands)
    if operation is np.power and isinstance(operands[1], numbers.Real):
        base, exponent = operands
        if exponent == 0.5:
            return np.sqrt(base)
        if 0 < abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent % 1 == 0:
            return _whole_power(base, int(exponent))
    if operation is np.add and len(symbols) == 2 and all(symbol.is_truth_value for symbol in symbols):
        operation = np.logical_or  # as NumPy adds two truth values

    graph = symbols[0].graph
    entries = next((symbol for symbol in symbols if isinstance(symbol, Entries)), None)
    shape = () if entries is None else entries.shape
    node = graph.add(Call(operation, tuple(node_for(graph, operand, shape) for operand in operands)))
    if entries is None:
        return Symbol(graph, node)
    varies = any(operand.varies if isinstance(operand, Entries) else np.ndim(operand) > 0 for operand in operands)
    return Entries(graph, node, shape, varies)


def call_on_symbols(operation: Operation, *operands: Value) -> Value:
    """Apply one of a program's operations to symbols, which records it in their graph."""
    return call_numpy(operation, *map(as_symbol_array, operands))


def as_symbol_array(value: Value) -> Value:
    return value.view(SymbolArray) if isinstance(value, np.ndarray) and value.dtype == object else value


def _whole_power(base: Symbol, exponent: int) -> Value:
    if exponent < 0:
        return 1 / _whole_power(base, -exponent)
    if exponent == 1:
        return 1.0 * base
    half = base if exponent < 4 else _whole_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _plain(value: Value) -> Value:
    """Return symbols in a plain array of objects, on which NumPy does its own work and does not ask them."""
    if isinstance(value, Symbol):
        array = np.empty((), object)
        array[()] = value
        return array
    if isinstance(value, list | tuple):
        return type(value)(item if isinstance(item, Symbol) else _plain(item) for item in value)
    return value.view(np.ndarray) if isinstance(value, SymbolArray) else value


def _apply_to_arrays(ufunc: Operation, method: str, inputs: Sequence[Value], options: dict[str, Any]) -> Value:
    (target,) = options.pop("out", [None])
    if not getattr(ufunc, "signature", None):  # That of a matrix product already works on objects.
        ufunc = np.frompyfunc(partial(record, ufunc), len(inputs) if method == "__call__" else 2, 1, identity=None)
    result = getattr(ufunc, method)(*map(_plain, inputs), **options)
    if not isinstance(target, np.ndarray):
        return as_symbol_array(result)
    target[...] = result
    return target


def _call_on_arrays(function: Operation, inputs: Sequence[Value], options: dict[str, Any]) -> Value:
    if function is np.where:
        return _apply_to_arrays(np.where, "__call__", inputs, {})
    if function is np.clip:
        return _REWRITTEN["clip"](*inputs)
    return as_symbol_array(function(*map(_plain, inputs), **options))
