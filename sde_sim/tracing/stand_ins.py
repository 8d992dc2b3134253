"""Stand-ins for the functions and objects of libraries that would not hand their work to a symbol by themselves."""

from __future__ import annotations

import math
import operator
import sys
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from .array_functions import indexed, matrix_times, nan_where_it_raises, times_matrix
from .program import Function, Graph, Value
from .symbols import (
    FLOAT,
    INT,
    ArraySymbol,
    StandIn,
    Symbol,
    as_python,
    changeable,
    converted,
    example_of,
    holds_symbols,
    known,
    lifted,
    recorded,
)

MODULES = {"math", "numpy", "numpy.linalg", "scipy", "scipy.special", "torch"}  # those with members that have stand-ins
_NEW_ARRAYS = {"zeros", "ones", "empty", "eye", "identity", "arange", "linspace", "copy"}
_NEW_ARRAYS |= {"zeros_like", "ones_like", "empty_like", "full_like"}
# NumPy would turn a list of symbols into an array of objects, on which these fail, branch, or treat a NaN otherwise.
_ON_ARRAYS = {"sum", "prod", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all", "dot", "cross"}
_ON_ARRAYS |= {"norm", "diag", "clip", "sign", "maximum", "minimum", "fmax", "fmin", "logical_and", "logical_or"}
_MATH_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_MATH_NAMES |= {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}
# Those of `math` that are NumPy's functions of the same name. `remainder` is not.
_MATH_AS_NUMPY = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("cbrt", "fabs", "fmod", "hypot", "copysign", "degrees", "radians", "isnan", "isinf", "isfinite"),
    *("floor", "ceil", "trunc"),
)
_MATH_AS_SCIPY = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}
# SciPy's interpolants in one variable, which treat each entry of their argument alone.
_CURVES = {"PPoly", "BSpline", "CubicSpline", "CubicHermiteSpline", "PchipInterpolator", "Akima1DInterpolator"}
_CURVES |= {"interp1d", "UnivariateSpline", "InterpolatedUnivariateSpline", "LSQUnivariateSpline"}


def stand_in_for(graph: Graph, value: Any) -> Any:
    """Return the stand-in for one of a library's functions or objects. One that needs none is returned as it is."""
    package = type(value).__module__
    if package.startswith("scipy.sparse") and hasattr(value, "tocsr"):
        return _SparseMatrix(graph, value)
    if package.startswith("scipy.interpolate") and type(value).__name__ in _CURVES:
        return _Curve(graph, value)
    if value is np.r_:
        return _Joiner()
    if not callable(value) or not isinstance(name := getattr(value, "__name__", None), str):
        return value
    if value is getattr(math, name, None):
        return partial(_call_math, graph, name)
    if name in _NUMPY and value is vars(np)[name]:
        return partial(_NUMPY[name], graph, value)
    if name in _ON_ARRAYS and value is vars(np).get(name, np.linalg.norm):
        return _OnArrays(graph, value)
    if name in _SCIPY and str(value.__module__).startswith("scipy.special"):
        return _SCIPY[name]
    if name in ("as_tensor", "tensor", "from_numpy", "is_tensor") and value is getattr(
        sys.modules.get("torch"), name, 0
    ):
        torch_symbols = import_module(".torch_symbols", __package__)
        return torch_symbols.is_tensor if name == "is_tensor" else partial(torch_symbols.as_tensor, value)
    return value


class _Wrapper(StandIn):
    """It answers for a library's object, also to `isinstance`."""

    def __init__(self, graph: Graph, original: Any) -> None:
        self._graph = graph
        self._original = original

    def __getattribute__(self, name: str) -> Any:
        return type(self._original) if name == "__class__" else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


# NumPy.


class Table(np.ndarray):
    """A real array that may be indexed by a symbol."""

    graph: Graph

    @classmethod
    def of(cls, graph: Graph, array: np.ndarray) -> Table:
        """Return a view that cannot be written to, since a trace also takes the branches that no path takes."""
        table = array.view(cls)
        table.graph = graph
        table.flags.writeable = False
        return table

    def __array_finalize__(self, source: Any) -> None:
        vars(self).update(getattr(source, "__dict__", ()))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return super().__array_wrap__(array, context) if array.ndim else array[()]

    def __getitem__(self, key: Any) -> Any:
        key = known(key)
        return indexed(self.view(np.ndarray), key) if holds_symbols(key) else super().__getitem__(key)

    def copy(self, order: Any = "C") -> Any:
        return changeable(self.graph, super().copy(order))

    def dot(self, other: Value, /, out: Any = None) -> Any:
        return np.dot(self, other, out=out)


class _Joiner:
    """np.r_, which joins numbers and vectors."""

    def __getitem__(self, key: Value) -> Value:
        parts = key if type(key) is tuple else (key,)
        return np.concatenate([*map(np.atleast_1d, parts)]) if holds_symbols(parts) else np.r_[key]


def _new_array(graph: Graph, function: Function, *arguments: Value, **options: Value) -> Value:
    array = function(*arguments, **options)
    return changeable(graph, np.zeros_like(array) if function in (np.empty, np.empty_like) else array)


def _array(graph: Graph, function: Function, values: Value, dtype: Any = None, **options: Value) -> Value:
    """Do as np.array, which copies, or as np.asarray, which does so only if it must."""
    if not holds_symbols(values):
        array = function(values, dtype, **options)
        is_shared = isinstance(values, np.ndarray) and np.may_share_memory(array, values)
        return Table.of(graph, array) if is_shared and type(array) is np.ndarray else changeable(graph, array)
    if options not in ({}, {"copy": True}):
        raise graph.refuse(f"it uses np.{function.__name__} with {', '.join(options)}")
    symbol = lifted(graph, values)
    symbol = converted(symbol, np.dtype(dtype or symbol.dtype))
    is_shared = function is not np.array and not options and type(symbol) is ArraySymbol
    return symbol if is_shared else ArraySymbol(graph, symbol.ids.copy("K"), symbol.dtype)


def _full(graph: Graph, _: Function, shape: Any, fill_value: Value, dtype: Any = None) -> Value:
    return np.broadcast_to(_array(graph, np.array, fill_value, dtype), shape).copy()


class _OnArrays(_Wrapper):
    """One of NumPy's functions, which is given a symbol for an array in place of a list of symbols."""

    def __call__(self, *arguments: Value, **options: Value) -> Value:
        return self._original(*map(self._as_array, arguments), **options)

    def _as_array(self, value: Value) -> Value:
        is_list = type(value) in (list, tuple, np.ndarray) and holds_symbols(value)
        return lifted(self._graph, value) if is_list else value


_NUMPY: dict[str, Function] = {"array": _array, "asarray": _array, "asanyarray": _array, "full": _full}
_NUMPY |= dict.fromkeys(_NEW_ARRAYS, _new_array)


# SciPy.


class _SparseMatrix(_Wrapper):
    """One of SciPy's sparse matrices, which may multiply a symbol."""

    __array_ufunc__ = None  # NumPy's arrays then leave the arithmetic to this class.

    def __matmul__(self, other: Value) -> Value:
        if isinstance(other := known(other), Symbol):
            return matrix_times(self._original, other)
        return self._in_scipy(operator.matmul, self, other)

    def __rmatmul__(self, other: Value) -> Value:
        if isinstance(other := known(other), Symbol):
            return times_matrix(self._original.T, other)
        return self._in_scipy(operator.matmul, other, self)

    def __mul__(self, other: Value) -> Value:
        is_product = np.ndim(other) and isinstance(self._original, sys.modules["scipy.sparse"].spmatrix)
        return self @ other if is_product else self._in_scipy(operator.mul, self, other)

    def __rmul__(self, other: Value) -> Value:
        return self._in_scipy(operator.mul, other, self)

    def __truediv__(self, other: Value) -> Value:
        return self._in_scipy(operator.truediv, self, other)

    def __add__(self, other: Value) -> Value:
        return self._in_scipy(operator.add, self, other)

    def __sub__(self, other: Value) -> Value:
        return self._in_scipy(operator.sub, self, other)

    def __neg__(self) -> Value:
        return self._in_scipy(operator.neg, self)

    def __getitem__(self, key: Value) -> Value:
        return self._in_scipy(operator.getitem, self, key)

    dot = __matmul__

    @property
    def T(self) -> _SparseMatrix:
        return _SparseMatrix(self._graph, self._original.T)

    def _in_scipy(self, function: Function, *operands: Value) -> Value:
        """Leave an operation on constants to SciPy."""
        real = [each._original if type(each) is _SparseMatrix else known(each) for each in operands]
        if holds_symbols(real):
            raise TypeError("A sparse matrix can only be multiplied by a path's vector.")
        result = function(*real)
        return _SparseMatrix(self._graph, result) if hasattr(result, "tocsr") else result


class _Curve(_Wrapper):
    """An interpolant, which is called once for all the paths."""

    def __call__(self, x: Value, *arguments: Value, **options: Value) -> Value:
        def curve(points: Value) -> Value:
            return self._original(points, *arguments, **options)

        if not holds_symbols(x := known(x)):
            return curve(x)
        if holds_symbols([arguments, *options.values()]) or np.ndim(curve(getattr(self._original, "x", [0.0])[0])):
            raise self._graph.refuse("it uses an interpolant with several values")
        curve.__name__ = "an interpolant of the point"
        guarded = nan_where_it_raises(curve, lambda points: points.shape)
        return ArraySymbol(self._graph, recorded(self._graph, guarded, [x], FLOAT).ids)


def _softmax(x: Value, axis: int | None = None) -> Value:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def _logsumexp(a: Value, axis: int | None = None) -> Value:
    largest = np.max(a, axis, keepdims=True)
    largest = np.where(np.isfinite(largest), largest, 0.0)
    return np.log(np.sum(np.exp(a - largest), axis)) + np.squeeze(largest, axis)


_SCIPY: dict[str, Function] = {"softmax": _softmax, "logsumexp": _logsumexp}


# Python's own.


def _call_math(graph: Graph, name: str, *arguments: Value) -> Value:
    """Do as one of `math`'s functions, which gives Python's own numbers, and raises where NumPy gives NaN or inf."""
    arguments = known(arguments)
    if not holds_symbols(arguments):
        return getattr(math, name)(*arguments)
    if name == "log" and len(arguments) == 2:
        return _call_math(graph, name, arguments[0]) / _call_math(graph, name, arguments[1])
    if name in _MATH_AS_SCIPY:
        ufunc = getattr(import_module("scipy.special"), _MATH_AS_SCIPY[name])
    else:
        ufunc = vars(np)[_MATH_NAMES.get(name, name)] if name in _MATH_NAMES or name in _MATH_AS_NUMPY else None
    if ufunc is None or ufunc.nin != len(arguments):
        raise graph.refuse(f"it uses math.{name}")
    result = ufunc(*(as_python(lifted(graph, argument), FLOAT) for argument in arguments))
    if result.dtype == FLOAT and name not in ("sin", "cos", "tanh", "fabs", "atan", "erf"):
        graph.failures.append(~np.isfinite(result))
    return as_python(result, INT if name in ("floor", "ceil", "trunc") else result.dtype)


class _Conversion(type):
    """The type of the stand-ins for `float` and `int`. They still serve as dtypes, and in `isinstance`."""

    builtin: type
    dtype: np.dtype[Any]

    def __call__(cls, *arguments: Value) -> Value:
        if len(arguments) == 1 and hasattr(type(arguments[0]), "as_symbol"):
            arguments = (arguments[0].as_symbol(),)
        if len(arguments) == 1 and isinstance(arguments[0], Symbol):
            return as_python(arguments[0], cls.dtype)
        return cls.builtin(*arguments)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.builtin)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin

    __hash__ = type.__hash__


def _extreme(builtin: Function, *arguments: Value, **options: Value) -> Value:
    """Do as `max` or `min` without a branch. As in Python, a later value wins only if it is strictly beyond."""
    values = list(arguments[0]) if len(arguments) == 1 else list(arguments)
    graph = next((value.graph for value in values if isinstance(value, Symbol)), None)
    if options or graph is None or any(isinstance(value, StandIn) for value in values):
        return builtin(values, **options)
    symbols: list[Value] = [lifted(graph, value) for value in values]
    if any(symbol.ndim or symbol.dtype not in (INT, FLOAT) for symbol in symbols):
        return builtin(values)
    result, *others = symbols
    for other in others:
        result = lifted(graph, np.where(other > result if builtin is max else other < result, other, result))[()]
    kinds = {symbol.is_python for symbol in symbols}
    graph.mixes_numbers |= len(kinds) > 1  # It may be either kind, and Python's raises errors that must be followed.
    return as_python(lifted(graph, result), lifted(graph, result).dtype) if True in kinds else result


BUILTINS: dict[str, object] = {
    "float": _Conversion("float", (), {"builtin": float, "dtype": FLOAT}),
    "int": _Conversion("int", (), {"builtin": int, "dtype": INT}),
    "max": partial(_extreme, max),
    "min": partial(_extreme, min),
    "isinstance": lambda value, kind: isinstance(example_of(value), kind),
    "hasattr": lambda value, name: hasattr(example_of(value), name),
}
