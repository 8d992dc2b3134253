"""Symbols, which stand in for numbers and arrays, and record what is done to them.

A symbol holds an array of *ids*, which name the entries of a graph's nodes. To slice, reshape or assign to a symbol,
the same is done to its ids. So NumPy itself supplies the meaning, with its views and its aliasing. Arithmetic adds a
node to the graph, and the dtype of its result is the one that NumPy would give.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from sde_sim._support.checks import Array

from .program import Apply, Function, Graph, Input, Value

BOOL, INT, FLOAT = map(np.dtype, (bool, np.int64, np.float64))
# What stands for each of NumPy's functions, and for each method of a ufunc. `array_functions.py` fills it.
FUNCTIONS: dict[object, Function] = {}
_EXACT_INTEGERS = 2**53
_LARGEST_UNROLLED_POWER = 16
_PYTHON_TYPES: dict[np.dtype[Any], type] = {BOOL: bool, INT: int, FLOAT: float}
_PLAIN_TYPES = (float, int, np.ndarray, np.generic, list, tuple, range)
_METHODS = (
    *("all", "any", "argmax", "argmin", "clip", "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "prod"),
    *("ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)


class Undecided(BaseException):
    """A function asked whether a symbol is true. It is no `Exception`, so that the function does not catch it."""

    def __init__(self, condition: Symbol) -> None:
        self.condition = condition


class StandIn:
    """Something other than a symbol that does its own arithmetic with symbols, as a sparse matrix's stand-in does."""


def _operator(ufunc: np.ufunc) -> Function:
    return lambda *operands: _operate(ufunc, *operands)


def _reflected(ufunc: np.ufunc) -> Function:
    return lambda self, other: _operate(ufunc, other, self)


def _in_place(ufunc: np.ufunc) -> Function:
    return lambda self, other: written_into(self.graph, self, _operate(ufunc, self, other))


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

    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _operator(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _operator(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _operator(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __iter__: Any = None  # Python would otherwise iterate over a number by `__getitem__`.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    @property
    def ndim(self) -> int:
        return self.ids.ndim

    @property
    def size(self) -> int:
        return self.ids.size

    @property
    def ids_to_view(self) -> Array:
        """The ids, of which a view may be taken. An array that is made from a number shares nothing with it."""
        return self.ids if type(self) is ArraySymbol else self.ids.copy()

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("T", "mT"):
            return with_ids(self, getattr(self.ids, name))
        if name in ("reshape", "transpose", "flatten", "copy"):
            return lambda *arguments, **options: with_ids(self, getattr(self.ids_to_view, name)(*arguments, **options))
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if isinstance(ufunc := vars(np).get(name), np.ufunc):  # On an array of objects, np.sin calls each one's `sin`.
            return partial(ufunc, self)
        if hasattr(self.__class__, name):
            self._refuse(f"it uses .{name}")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def astype(self, dtype: Any, copy: bool = True) -> Symbol:
        result = converted(self, np.dtype(dtype))
        return with_ids(result, result.ids.copy("K")) if copy else result

    def __copy__(self, memo: object = None) -> Symbol:
        return type(self)(self.graph, self.ids.copy("K"), self.dtype, self.is_python)

    __deepcopy__ = __copy__

    def example(self) -> Value:
        """Return a real array or number like the one that this stands for."""
        return np.ones(self.shape, self.dtype) if type(self) is ArraySymbol else self.__class__(1)

    def item(self) -> Value:
        return as_python(self, self.dtype)

    def __getitem__(self, key: Value) -> Value:
        key = known_key(key)
        if holds_symbols(key):
            return FUNCTIONS["index"](self, key)
        ids = self.ids_to_view[key]
        if type(ids) is np.ndarray:
            return ArraySymbol(self.graph, ids, self.dtype)
        return known(Symbol(self.graph, np.asarray(ids), self.dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Value:
        if any(isinstance(value, StandIn) for value in inputs):
            return NotImplemented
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
            array.flags.writeable = False
            hold(self)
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
        return as_python(self.rint(), INT)

    def __float__(self) -> float:
        self._refuse("it needs the value of a number that differs from call to call")

    __int__ = __index__ = __complex__ = __float__

    def __hash__(self) -> int:
        return int(self)

    def __str__(self) -> str:
        raise TypeError("A symbol has no digits.")  # It is no refusal, since the text is often that of an error.

    def _refuse(self, reason: str) -> NoReturn:
        raise self.graph.refuse(reason)


class ArraySymbol(Symbol):
    """A symbol for an array, which may be changed in place."""

    __slots__ = ()

    # A number has none of these, since `x += 1` does not change it.
    __iadd__, __isub__, __imul__ = _in_place(np.add), _in_place(np.subtract), _in_place(np.multiply)
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__, __imatmul__ = _in_place(np.remainder), _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__, __ixor__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or), _in_place(np.bitwise_xor)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, key: Value, value: Value) -> None:
        key = known_key(key)
        if not self.ids.flags.writeable or id(_owner(self.ids)) in self.graph.held:
            self._refuse("it changes an array that other code also holds")
        if holds_symbols(key):
            key, value = ..., FUNCTIONS["assign"](self, key, value)
        self.ids[key] = converted(lifted(self.graph, value), self.dtype).ids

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


def hold(symbol: Symbol) -> None:
    """Forbid changes to an array and to all its views, because something else should follow them and would not."""
    symbol.graph.held[id(_owner(symbol.ids))] = _owner(symbol.ids)


def _owner(ids: Array) -> Array:
    return ids.base if isinstance(ids.base, np.ndarray) else ids


def laid_out(symbol: Symbol, like: Sequence[Array]) -> Symbol:
    """Give a new array the order in memory that NumPy would. That decides whether its `ravel` is a view or a copy."""
    if symbol.ndim > 1 and not all(array.flags.c_contiguous for array in like):
        ids = np.nditer([*like, None], op_dtypes=[*(array.dtype for array in like), INT]).operands[-1]
        ids[...] = symbol.ids
        symbol.ids = ids
    return symbol


def holds_symbols(value: Value) -> bool:
    if type(value) in (list, tuple):
        return any(map(holds_symbols, value))
    if isinstance(value, Symbol) or hasattr(type(value), "as_symbol"):  # The second stands for a torch tensor.
        return True
    return isinstance(value, np.ndarray) and value.dtype == object


def example_of(value: Value) -> Value:
    """Return a real value of the type that a symbol stands for. Anything else is left as it is."""
    return value.example() if isinstance(value, Symbol) or hasattr(type(value), "as_symbol") else value


def lifted(graph: Graph, value: Value) -> Symbol:
    """Return a symbol for what np.asarray would make of a value, which may be or hold symbols."""
    if isinstance(value, Symbol):
        if value.graph is not graph:
            raise graph.refuse("it keeps values from an earlier call")
        return value
    if type(value) is float:
        return Symbol(graph, np.array(graph.constant(value) << 32), FLOAT, is_python=True)
    if hasattr(type(value), "as_symbol"):
        return lifted(graph, value.as_symbol())
    if holds_symbols(require_plain(graph, value)):
        if isinstance(value, np.ndarray) and not value.ndim:
            return lifted(graph, value.item())
        parts = [lifted(graph, part) for part in value]
        return ArraySymbol(graph, np.array([part.ids for part in parts]), np.result_type(*(p.dtype for p in parts)))
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    is_large = array.dtype.kind in "iu" and array.size and max(-int(array.min()), array.max()) > _EXACT_INTEGERS
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or is_large:
        raise graph.refuse(f"it uses values of the type {array.dtype} that float64 does not hold")
    symbol = from_node(graph, graph.constant(array), array.shape, array.dtype)
    symbol.is_python = type(value) in (bool, int)
    return laid_out(symbol, [array])


def require_plain(graph: Graph, value: Value) -> Value:
    """Refuse a value that has an arithmetic of its own, as np.matrix, a masked array or a Series has."""
    is_plain = isinstance(value, _PLAIN_TYPES) and getattr(value, "__array_priority__", 0) <= 0
    if not is_plain and not hasattr(type(value), "detach"):
        raise graph.refuse(f"it does arithmetic with a {type(value).__name__}")
    return value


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
    name = f"{function.__name__}.{key}" if isinstance(key, str) else function.__name__
    reason = f"it uses {name}"
    if stand_in := FUNCTIONS.get(key):
        try:
            return stand_in(graph, function, *inputs, **options)
        except TypeError as error:  # It may be an option that NumPy has and the stand-in has not.
            reason = f"it calls {name} in a way that cannot be recorded ({error})"
    inputs, options = known(inputs), {option: known(value) for option, value in options.items()}
    if isinstance(key, str) or holds_symbols([inputs, *options.values()]):
        raise graph.refuse(reason)
    # All is constant, so NumPy can do it. But it works on copies, and must neither change one nor give a view of one.
    result = function(*inputs, **options)
    arrays = [each for each in (*inputs, *options.values()) if isinstance(each, np.ndarray)]
    parts = result if isinstance(result, list | tuple) else [result]
    if result is None or any(np.may_share_memory(part, array) for part in parts for array in arrays):
        raise graph.refuse(reason)
    return changeable(graph, result)


def converted(value: Symbol, dtype: np.dtype[Any]) -> Symbol:
    """Do as `astype`, without a copy where the numbers stay as they are."""
    if value.dtype == dtype:
        return value
    if dtype != FLOAT and dtype.kind not in "biu":
        raise value.graph.refuse(f"it converts values to the type {dtype}")
    if dtype == BOOL:
        return recorded(value.graph, np.not_equal, [value, 0.0], BOOL)
    if dtype != FLOAT and not np.can_cast(value.dtype, dtype):
        return _as_integer(recorded(value.graph, np.trunc, [value], FLOAT), dtype)
    return type(value)(value.graph, value.ids.copy("K"), dtype)


def computed_in(graph: Graph, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Note that NumPy would work in this type. Float64 may serve for float32, since only the rounding differs."""
    if dtype.kind not in "biu" and dtype not in (FLOAT, np.float32):
        raise graph.refuse(f"it works out values of the type {dtype}")
    graph.uses_float32 |= dtype == np.float32
    return dtype


def as_python(value: Symbol, dtype: np.dtype[Any]) -> Value:
    """Do as Python's `float` or `int`."""
    dtype = {"b": BOOL, "f": FLOAT}.get(dtype.kind, INT)
    return known(Symbol(value.graph, converted(value, dtype).ids.reshape(()).copy(), dtype, is_python=True))


def _as_integer(value: Symbol, dtype: np.dtype[Any]) -> Symbol:
    """Give a whole number its type. A program has only floats, so it does not follow one that overflows."""
    graph, limits = value.graph, np.iinfo(dtype)
    low, high = max(limits.min, 1 - _EXACT_INTEGERS), min(limits.max, _EXACT_INTEGERS - 1)
    is_above, is_below = (
        recorded(graph, np.less_equal, [low, value], BOOL),
        recorded(graph, np.less_equal, [value, high], BOOL),
    )
    graph.failures.append(~(is_above & is_below))
    return recorded(graph, np.add, [value, 0.0], dtype)  # No whole number is −0.


def recorded(graph: Graph, function: Function, operands: Sequence[Value], dtype: np.dtype[Any]) -> Symbol:
    """Add an `Apply` node for operands that broadcast against each other."""
    symbols = [lifted(graph, operand) for operand in operands]
    shapes = {symbol.ids.shape for symbol in symbols} - {()}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    size = math.prod(shape)
    graph.require_room(size)
    nodes = (graph.node(s.ids if s.ids.size in (1, size) else np.broadcast_to(s.ids, shape)) for s in symbols)
    result = from_node(graph, graph.add(Apply(size, tuple(nodes), function), function), shape, dtype)
    return laid_out(result, [symbol.ids for symbol in symbols]) if len(shape) > 1 else result


def elementwise(graph: Graph, ufunc: np.ufunc, inputs: Sequence[Value]) -> Value:
    """Record a ufunc, as simpler ones where that is faster."""
    inputs = [known(value) if isinstance(value, Symbol) else _operand(graph, value) for value in inputs]
    if not holds_symbols(inputs):
        return changeable(graph, ufunc(*inputs))
    *operand_types, dtype = _loop_dtypes(ufunc, *map(_dtype_for_promotion, inputs))
    for each in {*operand_types, dtype} - {FLOAT}:
        computed_in(graph, each)
    if (common := operand_types[-1]).kind == "f":  # Python's numbers are rounded to the type of the others.
        inputs = [float(common.type(value)) if type(value) in (int, float) else value for value in inputs]
    name, is_whole = ufunc.__name__, dtype.kind in "iu"
    if operand_types[0] == BOOL:
        ufunc = _ON_TRUTH_VALUES.get(name, ufunc)
    if is_whole and name not in _ON_INTEGERS:
        raise graph.refuse(f"it uses np.{name} on whole numbers")
    if is_whole and name == "power":  # NumPy raises an error there.
        graph.failures.append(np.less(inputs[1], 0))
    if name == "power" and (result := _by_multiplication(graph, *inputs)) is not None:
        result = with_ids(result, result.ids.copy("K"))
    elif name in _REWRITTEN:
        result = _REWRITTEN[name](*(converted(lifted(graph, value), FLOAT) for value in inputs))
    else:
        _loop_dtypes(ufunc, *[FLOAT] * ufunc.nin)  # It raises an error for a ufunc that needs whole numbers.
        result = recorded(graph, ufunc, inputs, dtype)
    result = lifted(graph, result)
    if is_whole and not (dtype == INT and name in ("add", "subtract", "maximum", "minimum", "absolute")):
        return _as_integer(result, dtype)
    return (ArraySymbol if result.ndim else Symbol)(graph, result.ids, dtype)


def _operand(graph: Graph, value: Value) -> Value:
    """Return a real array or number as it is. A list of symbols, or a tensor, is made into an array."""
    if type(value) in (int, float):
        return value
    return (
        known(lifted(graph, value)) if holds_symbols(value) or hasattr(value, "detach") else require_plain(graph, value)
    )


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
    if not abs(exponent) <= _LARGEST_UNROLLED_POWER or exponent % 1 or not exponent:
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
    "sign": lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, abs(x))),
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
    if any(isinstance(operand, StandIn) for operand in operands):
        return NotImplemented
    if ufunc is np.matmul:
        return call_function(graph, ufunc, ufunc, operands, {})
    if all(each.is_python if isinstance(each, Symbol) else type(each) in (bool, int, float) for each in operands):
        return _on_python_numbers(graph, ufunc, [lifted(graph, operand) for operand in operands])
    if {type(operand) for operand in operands} in ({Symbol, list}, {Symbol, tuple}):
        raise graph.refuse("it uses an operator on a number and a list")  # Python may repeat the list.
    return elementwise(graph, ufunc, operands)


def _on_python_numbers(graph: Graph, ufunc: np.ufunc, symbols: list[Symbol]) -> Value:
    """In Python, True is the whole number 1, a division by zero is an error, and some powers are complex."""
    if graph.mixes_numbers and ufunc in (np.add, np.invert) and all(symbol.dtype == BOOL for symbol in symbols):
        raise graph.refuse("it adds or inverts truth values that are Python's on some paths and NumPy's on others")
    if not ufunc.__name__.startswith("bitwise"):
        symbols = [converted(symbol, INT) if symbol.dtype == BOOL else symbol for symbol in symbols]
    last = known(symbols[-1])
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        graph.failures.append(np.equal(last, 0))
    if ufunc is np.power and (isinstance(last, Symbol) or last < 0):
        symbols[0] = converted(symbols[0], FLOAT)
    result = lifted(graph, elementwise(graph, ufunc, symbols))
    if ufunc is np.power and (isinstance(last, Symbol) or last < 0 or last % 1):
        graph.failures.append(~np.isfinite(result))
    return as_python(result, result.dtype)
