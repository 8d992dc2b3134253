"""Symbols, which stand in for numbers and arrays, and record what is done to them.

A symbol holds an array of *ids*, which name the entries of a graph's nodes. To slice, reshape or assign to a symbol,
the same is done to its ids. So NumPy itself supplies the meaning, with its views and its aliasing. Arithmetic adds a
node to the graph, and the dtype of its result is the one that NumPy would give.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from sde_sim._support.checks import Array

from .program import Apply, Function, Graph, Input, Value

BOOL, INT, FLOAT = map(np.dtype, (bool, np.int64, np.float64))
# What stands for each of NumPy's functions, and for each method of a ufunc. `array_functions.py` fills it.
FUNCTIONS: dict[object, Function] = {}
_EXACT_INTEGERS = 2.0**53
_LARGEST_UNROLLED_POWER = 16
_PYTHON_TYPES: dict[np.dtype[Any], type] = {BOOL: bool, INT: int, FLOAT: float}
_METHODS = (
    *("all", "any", "argmax", "argmin", "clip", "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "prod"),
    *("ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)


class Undecided(BaseException):
    """A function asked whether a symbol is true. It is no `Exception`, so that the function does not catch it."""

    def __init__(self, condition: Symbol) -> None:
        self.condition = condition


class Symbol:
    """A number or an array that is not known yet. `is_python` marks one of Python's own numbers, and not NumPy's."""

    __slots__ = ("dtype", "graph", "ids", "is_python")

    def __init__(self, graph: Graph, ids: Array, dtype: np.dtype[Any] = FLOAT, is_python: bool = False) -> None:
        self.graph = graph
        self.ids = ids
        self.dtype = dtype
        self.is_python = is_python

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The type that it stands for, so that `isinstance` answers as it would in Python."""
        if type(self) is ArraySymbol:
            return np.ndarray
        return _PYTHON_TYPES[self.dtype] if self.is_python else self.dtype.type

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "ndim", "size"):
            return getattr(self.ids, name)
        if name in ("T", "mT"):
            return with_ids(self, getattr(self.ids, name))
        if name in ("reshape", "transpose", "flatten", "copy"):
            return lambda *arguments, **options: with_ids(self, getattr(self.ids, name)(*arguments, **options))
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if isinstance(ufunc := vars(np).get(name), np.ufunc):  # On an array of objects, np.sin calls each one's `sin`.
            return partial(ufunc, self)
        if hasattr(self.__class__, name):
            self._refuse(f"it uses .{name}")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def astype(self, dtype: Any, copy: bool = True) -> Symbol:
        result = converted(self, np.dtype(dtype))
        return with_ids(result, result.ids.copy()) if copy else result

    def item(self) -> Value:
        return Symbol(self.graph, self.ids.reshape(()).copy(), self.dtype, is_python=True)

    def __getitem__(self, key: Value) -> Value:
        key = known_key(key)
        if holds_symbols(key):
            return FUNCTIONS["index"](self, key)
        ids = self.ids[key]
        return (
            with_ids(self, ids) if type(ids) is np.ndarray else known(Symbol(self.graph, np.asarray(ids), self.dtype))
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Value:
        (target,) = options.pop("out", [None])
        mask = options.pop("where", True)
        if method != "__call__" or ufunc.signature:
            result = call_function(self.graph, (ufunc if method == "__call__" else method), ufunc, inputs, options)
        elif options or ufunc.nout > 1:
            self._refuse(f"it uses np.{ufunc.__name__} with {', '.join(options) or 'two results'}")
        else:
            result = elementwise(self.graph, ufunc, inputs)
        if mask is not True:
            if target is None or method != "__call__":
                self._refuse("it uses where= without out=")
            result = np.where(mask, result, target)
        return result if target is None else written_into(self.graph, target, result)

    def __array_function__(self, function: Function, types: object, inputs: Any, options: dict[str, Any]) -> Value:
        target = options.pop("out", None)
        result = call_function(self.graph, function, function, inputs, options)
        return result if target is None else written_into(self.graph, target, result)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Give code that knows nothing of symbols an array of objects. Neither side may then change in place."""
        array = self.graph.known_values(self.ids)
        if array is not None:
            array = array.astype(dtype or self.dtype)
        elif self.dtype != FLOAT or dtype not in (None, object):  # As objects, truth values would add otherwise.
            self._refuse("it hands a path's values to code that needs real arrays")
        else:
            self.graph.require_room(self.ids.size * 4096)
            array = np.empty(self.ids.shape, object)
            for index in np.ndindex(self.ids.shape):
                array[index] = Symbol(self.graph, np.array(self.ids[index]))
        if not copy and type(self) is ArraySymbol:
            array.flags.writeable = self.ids.flags.writeable = False
        return array

    def __bool__(self) -> bool:
        bool(self.ids)  # It raises NumPy's own error for an array of several entries.
        if (value := self.graph.known_values(self.ids)) is not None:
            return bool(value)
        condition = converted(self, BOOL)
        outcome = self.graph.assumed.get(self.graph.node(condition.ids))
        if outcome is None:
            raise Undecided(Symbol(self.graph, condition.ids.reshape(()), BOOL))
        return outcome

    def __round__(self, digits: None = None) -> Value:
        if digits is not None:
            self._refuse("it rounds to some digits")
        return as_python(np.rint(self), INT)

    def __float__(self) -> float:
        self._refuse("it needs the value of a number that differs from call to call")

    __int__ = __index__ = __complex__ = __hash__ = __float__  # type: ignore[assignment]

    def _refuse(self, reason: str) -> NoReturn:
        raise self.graph.refuse(reason)


class ArraySymbol(Symbol):
    """A symbol for an array, which may be changed in place."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, key: Value, value: Value) -> None:
        key = known_key(key)
        value = converted(lifted(self.graph, value), self.dtype)
        if not self.ids.flags.writeable:
            self._refuse("it changes an array that other code also holds")
        if not holds_symbols(key):
            self.ids[key] = value.ids
        elif isinstance(key, Symbol) and key.dtype == BOOL and key.shape == self.shape and value.ndim == 0:
            self.ids[...] = lifted(self.graph, np.where(key, value, self)).ids
        else:
            self._refuse("it assigns to entries that differ from path to path")

    def tolist(self) -> list[Value]:
        return [entry.tolist() if entry.ndim else entry.item() for entry in self]


def input_symbol(graph: Graph, name: str, shape: tuple[int, ...], offset: int = 0) -> Symbol:
    return from_node(graph, graph.add(Input(math.prod(shape), (), name, offset), (name, offset)), shape)


def from_node(graph: Graph, node: int, shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT) -> Symbol:
    return (ArraySymbol if shape else Symbol)(graph, graph.ids(node).reshape(shape), dtype)


def with_ids(like: Symbol, ids: Array) -> Symbol:
    """Return a symbol for other entries. As in NumPy, one that came from an array is an array even with no axes."""
    kind = ArraySymbol if ids.ndim or type(like) is ArraySymbol else Symbol
    return kind(like.graph, np.asarray(ids), like.dtype)


def holds_symbols(value: Value) -> bool:
    if type(value) in (list, tuple):
        return any(map(holds_symbols, value))
    if isinstance(value, Symbol) or hasattr(type(value), "as_symbol"):  # The second stands for a torch tensor.
        return True
    return isinstance(value, np.ndarray) and value.dtype == object


def lifted(graph: Graph, value: Value) -> Symbol:
    """Return a symbol for what np.asarray would make of a value, which may be or hold symbols."""
    if isinstance(value, Symbol):
        if value.graph is not graph:
            raise graph.refuse("it keeps values from an earlier call")
        return value
    if hasattr(type(value), "as_symbol"):
        return lifted(graph, value.as_symbol())
    if holds_symbols(value):
        if isinstance(value, np.ndarray) and not value.ndim:
            return lifted(graph, value.item())
        parts = [lifted(graph, part) for part in value]
        return ArraySymbol(graph, np.array([part.ids for part in parts]), np.result_type(*(p.dtype for p in parts)))
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    dtype = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}.get(array.dtype.kind)
    if dtype is None or (dtype == INT and np.abs(array).max(initial=0) > _EXACT_INTEGERS) or np.ma.is_masked(value):
        raise graph.refuse(f"it uses values of the type {array.dtype}")
    symbol = from_node(graph, graph.constant(array), array.shape, dtype)
    symbol.is_python = type(value) in (bool, int, float)
    return symbol


def known(value: Value) -> Value:
    """Return the real array or number for a symbol whose entries are all constants. Anything else is left as it is."""
    if type(value) in (list, tuple):
        return type(value)(map(known, value))
    if isinstance(value, Symbol) and (array := value.graph.known_values(value.ids)) is not None:
        array = array.astype(value.dtype)
        return array.item() if value.is_python else array if type(value) is ArraySymbol else array[()]
    return value


def known_key(key: Value) -> Value:
    return key if type(key) in (int, slice) else known(key)


def changeable(graph: Graph, value: Value) -> Value:
    """Return a symbol for a new array of the function's own, since it may go on to write symbols into that."""
    is_plain = isinstance(value, np.ndarray) and not isinstance(value, Symbol) and value.dtype in (BOOL, INT, FLOAT)
    return ArraySymbol(graph, lifted(graph, value).ids, value.dtype) if is_plain and value.size else value


def written_into(graph: Graph, target: Value, result: Value) -> Value:
    """Do what `out=` does."""
    if type(target) is not ArraySymbol:
        raise graph.refuse("it writes into an array that does not depend on the path")
    if not np.can_cast(lifted(graph, result).dtype, target.dtype, "same_kind"):
        raise TypeError(f"Cannot cast the result to {target.dtype}.")
    target[...] = result
    return target


def call_function(graph: Graph, key: object, function: Function, inputs: Sequence[Value], options: Any) -> Value:
    """Record one of NumPy's functions, or a method of a ufunc."""
    stand_in = FUNCTIONS.get(key)
    if stand_in is not None:
        try:
            return stand_in(graph, function, *inputs, **options)
        except TypeError as error:  # It may be an option that NumPy has and the stand-in has not.
            raise graph.refuse(f"it calls {function.__name__} in a way that cannot be recorded ({error})") from error
    inputs, options = known(inputs), {name: known(value) for name, value in options.items()}
    if isinstance(key, str) or holds_symbols([inputs, *options.values()]):
        raise graph.refuse(f"it uses {function.__name__}{f'.{key}' if isinstance(key, str) else ''}")
    result = function(*inputs, **options)
    if result is None:  # It has changed a copy in place.
        raise graph.refuse(f"it uses {function.__name__}")
    return changeable(graph, result)


def converted(value: Symbol, dtype: np.dtype[Any]) -> Symbol:
    """Do as `astype`, without a copy where the numbers stay as they are."""
    if dtype not in (BOOL, INT, FLOAT):
        raise value.graph.refuse(f"it uses values of the type {dtype}")
    if value.dtype == dtype:
        return value
    if dtype == BOOL:
        return recorded(value.graph, np.not_equal, [value, 0.0], BOOL)
    if dtype == INT and value.dtype == FLOAT:
        return _exact_integer(recorded(value.graph, np.trunc, [value], INT))
    return type(value)(value.graph, value.ids.copy(), dtype)


def as_python(value: Symbol, dtype: np.dtype[Any]) -> Value:
    """Do as Python's `float` or `int`."""
    return known(Symbol(value.graph, converted(value, dtype).ids.reshape(()).copy(), dtype, is_python=True))


def raises_where(graph: Graph, condition: Value, error: Exception) -> None:
    """Record that Python raises an error under this condition."""
    if graph.may_catch or not isinstance(condition := known(condition), Symbol):
        if np.any(condition):
            raise error
    else:
        graph.failures.append(condition)


def _exact_integer(value: Symbol) -> Symbol:
    """Record that a program, which has only floats, does not follow very large whole numbers."""
    size = recorded(value.graph, np.absolute, [value], FLOAT)
    value.graph.failures.append(np.logical_not(size < _EXACT_INTEGERS))
    return value


def recorded(graph: Graph, function: Function, operands: Sequence[Value], dtype: np.dtype[Any]) -> Symbol:
    """Add an `Apply` node for operands that broadcast against each other."""
    symbols = [lifted(graph, operand) for operand in operands]
    shapes = {symbol.ids.shape for symbol in symbols} - {()}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    size = math.prod(shape)
    graph.require_room(size)
    nodes = (graph.node(s.ids if s.ids.size in (1, size) else np.broadcast_to(s.ids, shape)) for s in symbols)
    return from_node(graph, graph.add(Apply(size, tuple(nodes), function), function), shape, dtype)


def elementwise(graph: Graph, ufunc: np.ufunc, inputs: Sequence[Value]) -> Value:
    """Record a ufunc, as simpler ones where that is faster."""
    inputs = known(list(inputs))
    if not holds_symbols(inputs):
        return changeable(graph, ufunc(*inputs))
    inputs = [lifted(graph, value) if holds_symbols(value) or hasattr(value, "detach") else value for value in inputs]
    *operand_types, dtype = _loop_dtypes(ufunc, *map(_dtype_for_promotion, inputs))
    if not {*operand_types, dtype} <= {BOOL, INT, FLOAT}:
        raise graph.refuse(f"it uses values of the type {dtype}")
    name = ufunc.__name__
    if operand_types[0] == BOOL:
        ufunc = _ON_TRUTH_VALUES.get(name, ufunc)
    if dtype == INT:
        if name not in _ON_INTEGERS:
            raise graph.refuse(f"it uses np.{name} on whole numbers")
        if name in ("floor_divide", "remainder"):  # NumPy gives 0 there, and a float NaN.
            graph.failures.append(np.equal(inputs[1], 0))
        if name == "power":
            raises_where(graph, np.less(inputs[1], 0), ValueError("Integers to negative powers are not allowed."))
    if name == "power" and (result := _by_multiplication(graph, *inputs)) is not None:
        result = with_ids(result, result.ids.copy())
    elif name in _REWRITTEN:
        result = _REWRITTEN[name](*(converted(lifted(graph, value), FLOAT) for value in inputs))
    else:
        result = recorded(graph, ufunc, inputs, dtype)
    result = (ArraySymbol if result.ndim else Symbol)(graph, result.ids, dtype)
    return _exact_integer(result) if dtype == INT and name in ("multiply", "power", "square") else result


def _dtype_for_promotion(value: Value) -> object:
    """Return a value's dtype. Python's own numbers give way to NumPy's, and are known by their type."""
    if isinstance(value, Symbol):
        return _PYTHON_TYPES[value.dtype] if value.is_python and value.dtype != BOOL else value.dtype
    return type(value) if type(value) in (int, float) else np.asarray(value).dtype


@cache
def _loop_dtypes(ufunc: np.ufunc, *dtypes: Any) -> tuple[np.dtype[Any], ...]:
    if all(isinstance(dtype, type) for dtype in dtypes):
        dtypes = tuple(map(np.dtype, dtypes))
    return tuple(ufunc.resolve_dtypes((*dtypes, None)))


def _by_multiplication(graph: Graph, base: Value, exponent: Value) -> Symbol | None:
    """Return a power with a small whole exponent, or a square root. For any other, return None."""
    if isinstance(exponent, Symbol) or np.ndim(exponent):
        return None
    base = converted(lifted(graph, base), FLOAT)
    if exponent == 0.5:
        return recorded(graph, np.sqrt, [base], FLOAT)
    if exponent % 1 or not 0 < abs(exponent) <= _LARGEST_UNROLLED_POWER:
        return None
    result = base
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = recorded(graph, np.multiply, [result, result], FLOAT)
        if bit == "1":
            result = recorded(graph, np.multiply, [result, base], FLOAT)
    return result if exponent > 0 else recorded(graph, np.divide, [1.0, result], FLOAT)


_ON_TRUTH_VALUES: dict[str, np.ufunc] = {
    "add": np.logical_or,
    "multiply": np.logical_and,
    "bitwise_or": np.logical_or,
    "bitwise_and": np.logical_and,
    "bitwise_xor": np.not_equal,
    "logical_xor": np.not_equal,
    "invert": np.logical_not,
}
_ON_INTEGERS = (
    *("add", "subtract", "multiply", "floor_divide", "remainder", "power", "square", "negative", "positive"),
    *("absolute", "sign", "maximum", "minimum", "floor", "ceil", "trunc"),
)
_REWRITTEN: dict[str, Function] = {
    "positive": lambda x: x.copy(),
    "conjugate": lambda x: x.copy(),
    "fabs": np.absolute,
    "square": lambda x: x * x,
    "reciprocal": lambda x: np.divide(1, x),
    "sign": lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, x)),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "signbit": lambda x: np.copysign(1.0, x) < 0,
    "logical_xor": lambda x, y: (x != 0) != (y != 0),
    "expit": lambda x: np.divide(1, 1 + np.exp(-x)),
    "logaddexp": lambda x, y: np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0.0, -abs(x - y)))),
}


def _operate(ufunc: np.ufunc, *operands: Value) -> Value:
    """Apply one of Python's operators. Between Python's own numbers it follows Python, and otherwise NumPy."""
    graph = next(operand.graph for operand in operands if isinstance(operand, Symbol))
    if any(hasattr(type(operand), "as_symbol") for operand in operands):
        return NotImplemented
    if ufunc is np.matmul:
        return call_function(graph, ufunc, ufunc, operands, {})
    if not all(each.is_python if isinstance(each, Symbol) else type(each) in (bool, int, float) for each in operands):
        return elementwise(graph, ufunc, operands)
    symbols = [lifted(graph, operand) for operand in operands]
    if not ufunc.__name__.startswith("bitwise"):  # Python's True is the whole number 1.
        symbols = [converted(symbol, INT) if symbol.dtype == BOOL else symbol for symbol in symbols]
    first, last = known(symbols[0]), known(symbols[-1])
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        raises_where(graph, np.equal(last, 0), ZeroDivisionError("division by zero"))
    if ufunc is np.power and (isinstance(last, Symbol) or last < 0):
        raises_where(graph, np.equal(first, 0) & np.less(last, 0), ZeroDivisionError("0 to a negative power"))
        symbols[0] = converted(symbols[0], FLOAT)
    result = lifted(graph, elementwise(graph, ufunc, symbols))
    return as_python(result, result.dtype)


def _define_operators() -> None:
    def reflected(ufunc: np.ufunc) -> Function:
        return lambda self, other: _operate(ufunc, other, self)

    def direct(ufunc: np.ufunc) -> Function:
        return lambda *operands: _operate(ufunc, *operands)

    def in_place(name: str) -> Function:
        return lambda self, other: written_into(self.graph, self, getattr(operator, f"__{name}__")(self, other))

    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power}
    arithmetic |= {"floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul}  # type: ignore[dict-item]
    arithmetic |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}  # type: ignore[dict-item]
    others = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
    others |= {"ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}  # type: ignore[dict-item]
    for name, ufunc in (arithmetic | others).items():
        setattr(Symbol, f"__{name}__", direct(ufunc))
    for name, ufunc in arithmetic.items():
        setattr(Symbol, f"__r{name}__", reflected(ufunc))
        setattr(ArraySymbol, f"__i{name}__", in_place(name))  # A number is not changed by `x += 1`.


_define_operators()
