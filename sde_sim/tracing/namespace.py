"""A copy of a user's function in which `math`, NumPy's new arrays, tables and the like accept symbols.

NumPy hands most of its functions to a symbol by itself, but not `np.array`, `math.sin`, `float` or `table[i]`. So the
function is copied, with stand-ins for what it reads from outside. The same goes for the functions and objects of the
user's own that it names. Nothing of the original is changed.
"""

from __future__ import annotations

import copy
import dis
import math
import random
import sys
from collections.abc import Iterable
from functools import partial, reduce
from importlib import import_module
from itertools import pairwise
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from sde_sim._support.code import names_in, nested_code, outside_values, rebound

from .array_functions import indexed, matrix_times
from .program import Function, Graph, Value
from .symbols import (
    BOOL,
    FLOAT,
    INT,
    ArraySymbol,
    Symbol,
    as_python,
    changeable,
    converted,
    holds_symbols,
    known,
    lifted,
    raises_where,
    recorded,
)

_LIBRARIES = {"numpy", "scipy", "numba", "torch", "pandas", "jax", "sklearn", "sde_sim", *sys.stdlib_module_names}
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_DRAWING_NAMES = {"rvs", "default_rng", "urandom", "rand", "randn", "randint", "rand_like", "randn_like", "randperm"}
_TORCH_DRAWING_NAMES = {"normal", "normal_", "uniform_", "bernoulli", "poisson", "multinomial", "sample", "rsample"}
# With these, a function could tell a symbol from the real thing.
_REVEALING_NAMES = {"type", "FloatingPointError", "RuntimeWarning", "eval", "exec"}
_SMALL_CONTAINER = 256  # items; a larger one is taken for data
_NEW_ARRAYS = ("zeros", "ones", "empty", "eye", "identity", "arange", "linspace")
_MATH_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_MATH_NAMES |= {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}
# Those of `math` that are NumPy's functions of the same name. `remainder` is not.
_MATH_AS_NUMPY = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("cbrt", "fabs", "fmod", "hypot", "copysign", "degrees", "radians", "isnan", "isinf", "isfinite"),
    *("floor", "ceil", "trunc"),
)
_MATH_AS_SCIPY = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}


class Namespace:
    """Makes the copy, for one graph. On the way it notes any source of random numbers that the function can reach."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._draws_from: str | None = None
        self._generators: list[object] = []
        self._names: set[str] = set()  # in all the functions that were copied
        self._copies: dict[tuple[int, frozenset[str]], tuple[object, object]] = {}

    def source_of_randomness(self) -> str | None:
        """Name one, if there is any. A generator that merely lies among the function's settings is none."""
        used = (each for each in self._generators if any(hasattr(each, name) for name in self._names))
        return self._draws_from or next((f"a {type(generator).__name__}" for generator in used), None)

    def adapted(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """Return what the copy sees in place of a value. `names` are the attributes that it may ask of it."""
        if value is None or type(value) in (int, float, bool, str):
            return value
        key = id(value), frozenset() if isinstance(value, FunctionType) else names
        if key not in self._copies:
            # The original is kept, so that its id stays its own. A function that calls itself finds it here.
            self._copies[key] = value, value
            self._copies[key] = value, self._stand_in(value, names)
        return self._copies[key][1]

    def _stand_in(self, value: Any, names: frozenset[str]) -> Any:
        if type(value) is np.ndarray:
            return value.view(_Table)
        if isinstance(value, ModuleType):
            return self._module(value, names)
        if isinstance(value, _GENERATORS):
            self._generators.append(value)
        if callable(value) and isinstance(owner := getattr(value, "__self__", None), _GENERATORS):
            self._draws_from = f"a {type(owner).__name__}"
        if type(value) in (list, tuple) and len(value) <= _SMALL_CONTAINER:
            return type(value)(self.adapted(item, names) for item in value)
        if type(value) is dict and len(value) <= _SMALL_CONTAINER:
            return {key: self.adapted(item, names) for key, item in value.items()}
        if type(value) is partial:
            return self._partial(value)
        value = getattr(value, "py_func", value)  # what Numba wraps
        if isinstance(value, FunctionType) and not _is_library(value.__module__):
            return self._function(value)
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return self._method(value) if not _is_library(value.__func__.__module__) else value
        if isinstance(value, SimpleNamespace) or not (isinstance(value, type) or _is_library(type(value).__module__)):
            return self._instance(value, names)
        return self._library_value(value)

    def _function(self, function: FunctionType) -> FunctionType:
        names = frozenset(names_in(function))
        self._names |= names
        if revealing := names & _REVEALING_NAMES:
            self.graph.refuse(f"it uses {min(revealing)}")
        outside = outside_values(function)
        if source := _named_source(function, names, outside.values()):
            self._draws_from = source
        self.graph.may_catch |= any(code.co_exceptiontable for code in nested_code(function.__code__))
        replacements = {name: stand_in for name, stand_in in _BUILTINS.items() if name in names}
        result = rebound(function, replacements | {name: self.adapted(value, names) for name, value in outside.items()})
        result.__defaults__ = self.adapted(function.__defaults__, names)
        result.__kwdefaults__ = self.adapted(function.__kwdefaults__, names)
        return result

    def _partial(self, value: partial[Value]) -> Function:
        function = getattr(value.func, "__func__", value.func)
        names = frozenset(names_in(function)) if isinstance(function, FunctionType) else frozenset()
        return partial(
            self.adapted(value.func), *self.adapted(value.args, names), **self.adapted(value.keywords, names)
        )

    def _method(self, method: Any) -> MethodType:
        owner = self.adapted(method.__self__, frozenset(names_in(method.__func__)))
        return MethodType(self.adapted(method.__func__), owner)

    def _instance(self, value: Any, names: frozenset[str]) -> Any:
        """Return a shallow copy of a user's object, with stand-ins for the attributes and methods that are named."""
        if not hasattr(value, "__dict__") or isinstance(value, np.ndarray) or hasattr(type(value), "__members__"):
            return value
        result = copy.copy(value)
        waiting, seen = {*names, "__call__", "forward"}, set()
        while waiting:
            seen.add(name := waiting.pop())
            method = getattr(type(value), name, None)
            method = getattr(method, "fget", method)  # A property's code is searched too.
            if isinstance(method, FunctionType) and not _is_library(method.__module__):
                waiting |= set(names_in(method)) - seen
                if isinstance(getattr(value, name), MethodType):
                    vars(result)[name] = MethodType(self.adapted(method), result)
                else:
                    self.adapted(method)
        for name in seen:
            if name in vars(value):
                vars(result)[name] = self.adapted(vars(value)[name], frozenset(seen))
            elif not callable(member := getattr(type(value), name, None)):
                self.adapted(member, frozenset(seen))
        if "__call__" in vars(result) and not (names & set(dir(value))):  # Python looks for it on the class alone.
            return vars(result)["__call__"]
        return result

    def _module(self, module: ModuleType, names: frozenset[str]) -> Any:
        if module.__name__ in ("random", "numpy.random", "secrets"):
            self._draws_from = module.__name__
        if module is np or module is math or module.__name__ in ("torch", "scipy", "scipy.special"):
            return _Module(self, module)
        if _is_library(module.__name__):
            return module
        result = ModuleType(module.__name__)
        vars(result).update(
            vars(module), **{name: self.adapted(vars(module)[name], names) for name in names & vars(module).keys()}
        )
        return result

    def _library_value(self, value: Any) -> Any:
        package, name = type(value).__module__, getattr(value, "__name__", None)
        if package.startswith("scipy.sparse") and hasattr(value, "tocsr"):
            return _SparseMatrix(value)
        if package.startswith("scipy.interpolate") and type(value).__name__ in _CURVES:
            return _Curve(self.graph, value)
        if not isinstance(name, str) or not callable(value):
            return value
        if value is getattr(math, name, None):
            return partial(_call_math, self.graph, name)
        if value is vars(np).get(name) and (name in _NEW_ARRAYS or name in _NUMPY):
            return partial(_NUMPY.get(name, _new_array), self.graph, value)
        if name in _SCIPY and str(value.__module__).startswith("scipy.special"):
            return _SCIPY[name]
        if "torch" in sys.modules and name in ("as_tensor", "tensor", "from_numpy"):
            return partial(import_module(".torch_symbols", __package__).as_tensor, value)
        return value


def _is_library(module: str | None) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _LIBRARIES


def _named_source(function: FunctionType, names: frozenset[str], outside: Iterable[object]) -> str | None:
    """Return a source of random numbers that the function's code names. Its own `rng.random` is none."""
    has_torch = any(getattr(value, "__name__", None) == "torch" for value in outside if isinstance(value, ModuleType))
    candidates = {name for name in names if "random" in name.split(".")} | names & _DRAWING_NAMES
    if has_torch:
        candidates |= names & _TORCH_DRAWING_NAMES
    for code in nested_code(function.__code__) if candidates else ():
        for before, instruction in pairwise(dis.get_instructions(code)):
            is_of_argument = before.argval in function.__code__.co_varnames[: function.__code__.co_argcount]
            if instruction.opcode in dis.hasname and instruction.argval in candidates and not is_of_argument:
                return str(instruction.argval)
    return None


class _Module:
    """A library's module, whose members get their stand-ins when they are asked for."""

    def __init__(self, namespace: Namespace, module: ModuleType) -> None:
        self.__namespace = namespace
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        return self.__namespace.adapted(getattr(self.__module, name))


class _Table(np.ndarray):
    """A real array that may be indexed by a symbol."""

    def __getitem__(self, key: Any) -> Any:
        key = known(key)
        return indexed(self.view(np.ndarray), key) if holds_symbols(key) else super().__getitem__(key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(_Table) if array.ndim else array[()]


class _SparseMatrix:
    """One of SciPy's sparse matrices, which may multiply a symbol."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix

    def __matmul__(self, other: Value) -> Value:
        other = known(other)
        return matrix_times(self._matrix, other) if isinstance(other, Symbol) else self._matrix @ other

    dot = __matmul__

    def __neg__(self) -> _SparseMatrix:
        return _SparseMatrix(-self._matrix)

    def __rmul__(self, factor: float) -> _SparseMatrix:
        return _SparseMatrix(float(factor) * self._matrix)

    @property
    def T(self) -> _SparseMatrix:
        return _SparseMatrix(self._matrix.T)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matrix, name)


# SciPy's interpolants in one variable, which treat each entry of their argument alone.
_CURVES = {"PPoly", "BSpline", "CubicSpline", "CubicHermiteSpline", "PchipInterpolator", "Akima1DInterpolator"}
_CURVES |= {"interp1d", "UnivariateSpline", "InterpolatedUnivariateSpline"}


class _Curve:
    def __init__(self, graph: Graph, curve: Function) -> None:
        self._graph = graph
        self._curve = curve

    def __call__(self, x: Value, *arguments: Value, **options: Value) -> Value:
        if not holds_symbols(x := known(x)):
            return self._curve(x, *arguments, **options)
        if arguments or options or np.ndim(self._curve(getattr(self._curve, "x", [0.0])[0])):
            raise self._graph.refuse("it uses an interpolant with options, or with several values")
        return ArraySymbol(self._graph, recorded(self._graph, self._curve, [x], FLOAT).ids)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._curve, name)


def _new_array(graph: Graph, function: Function, *arguments: Value, **options: Value) -> Value:
    array = function(*arguments, **options)
    return changeable(graph, np.zeros_like(array) if function is np.empty else array)


def _array(graph: Graph, function: Function, values: Value, dtype: Any = None, **options: Value) -> Value:
    """Do as np.array, which copies, or as np.asarray, which does so only if it must."""
    if not holds_symbols(values) or options:
        array = function(values, dtype, **options)
        is_new = function is np.array or not isinstance(values, np.ndarray)
        return changeable(graph, array) if is_new else array.view(_Table)
    symbol = lifted(graph, values)
    symbol = converted(symbol, np.dtype(dtype or symbol.dtype))
    is_shared = function is not np.array and type(symbol) is ArraySymbol
    return symbol if is_shared else ArraySymbol(graph, symbol.ids.copy(), symbol.dtype)


def _full(graph: Graph, _: Function, shape: Any, fill_value: Value, dtype: Any = None) -> Value:
    return np.broadcast_to(_array(graph, np.array, fill_value, dtype), shape).copy()


def _softmax(x: Value, axis: int | None = None) -> Value:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def _logsumexp(a: Value, axis: int | None = None) -> Value:
    largest = np.max(a, axis, keepdims=True)
    return np.log(np.sum(np.exp(a - largest), axis)) + np.squeeze(largest, axis)


_NUMPY: dict[str, Function] = {"array": _array, "asarray": _array, "full": _full}
_SCIPY: dict[str, Function] = {"softmax": _softmax, "logsumexp": _logsumexp}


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
        overflows = name in ("exp", "exp2", "expm1", "sinh", "cosh")
        raises_where(graph, ~np.isfinite(result), OverflowError() if overflows else ValueError("math domain error"))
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
    if options or graph is None:
        return builtin(values, **options)
    symbols = [lifted(graph, value) for value in values]
    if any(symbol.ndim or symbol.dtype == BOOL for symbol in symbols):
        return builtin(values)
    result = reduce(lambda best, new: np.where(new > best if builtin is max else new < best, new, best)[()], symbols)
    return as_python(lifted(graph, result), result.dtype) if all(symbol.is_python for symbol in symbols) else result


_BUILTINS: dict[str, object] = {
    "float": _Conversion("float", (), {"builtin": float, "dtype": FLOAT}),
    "int": _Conversion("int", (), {"builtin": int, "dtype": INT}),
    "max": partial(_extreme, max),
    "min": partial(_extreme, min),
}
