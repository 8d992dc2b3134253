"""A copy of a user's function in which `math`, NumPy's new arrays, tables and the like accept symbols.

NumPy hands most of its functions to a symbol by itself, but not `np.array`, `math.sin`, `float` or `table[i]`. So the
function is copied, with the stand-ins of `stand_ins.py` for what it reads from outside. The same goes for the
functions, containers and objects of the user's own that it names. Nothing of the original is changed.
"""

from __future__ import annotations

import copy
import dis
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sde_sim._support.code import nested_code, rebound

from .program import Function, Graph
from .randomness import Generators
from .stand_ins import BUILTINS, MODULES, Table, stand_in_for

_LIBRARIES = {"numpy", "scipy", "numba", "torch", "pandas", "jax", "sklearn", "sde_sim", *sys.stdlib_module_names}
_PLAIN_TYPES = {type(None), bool, int, float, str}
_MOST_ITEMS = 1024  # A larger container is taken for data, and its items are not replaced.
_TORCH_NAMES = ("forward", "_modules")  # the members of a module that torch uses where the code does not name them
_OPERATORS = {f"__{side}{name}__" for name in ("call", *operator.__all__) for side in ("", "r")}
# With these, a function could tell a symbol from the real thing, or hide that it failed on one.
_REVEALING_BUILTINS = {"type", "eval", "exec", "repr", "globals"}


class Namespace:
    """Makes the copy, for one graph. An object has one copy, in which the members that are named are replaced."""

    def __init__(self, graph: Graph) -> None:
        self.generators = Generators()
        self._graph = graph
        self._names = set(_TORCH_NAMES)  # in all the functions that were copied
        self._copies: dict[int, tuple[object, object]] = {}  # The original is kept, so that its id stays its own.
        self._objects: list[tuple[Any, Any, set[str]]] = []  # the original, its copy, and the names that are done
        self._contents: list[Callable[[], Iterable[object]]] = []  # of each copy that the function could change

    @contextmanager
    def copy_of(self, function: Function) -> Iterator[Function]:
        """Give the copy to trace. Raise `Untraceable` if it draws random numbers or keeps a state."""
        result = self._adapted(function)
        while waiting := [each for each in self._objects if each[2] != self._names]:
            for original, duplicate, done in waiting:
                for name in self._names - done:
                    done.add(name)
                    self._adapt_member(original, duplicate, name)
        before = [(contents, list(contents())) for contents in self._contents]
        with self.generators.watched():
            yield result
        for contents, old in before:
            new = list(contents())
            if len(old) != len(new) or not all(map(operator.is_, old, new)):
                raise self._graph.refuse("it changes a variable, an attribute or a container outside itself")

    def _adapted(self, value: Any) -> Any:
        """Return what the copy sees in place of a value."""
        if type(value) in _PLAIN_TYPES:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # A container that holds itself finds its original here.
            self._copies[id(value)] = value, self._stand_in(value)
        return self._copies[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and not _is_library(value.__module__):
            return self._function(value)
        if kind is np.ndarray:
            self._search(value.ravel() if value.dtype == object else ())
            return Table.of(self._graph, value)
        if kind is ModuleType:
            return self._module(value)
        if kind in (list, tuple, dict, OrderedDict, defaultdict, set, deque):
            return self._container(value)
        if kind is partial:
            return partial(self._adapted(value.func), *self._adapted(value.args), **self._adapted(value.keywords))
        if kind is MethodType and not _is_library(getattr(value, "__module__", "builtins")):
            return MethodType(self._adapted(value.__func__), _unwrapped(self._adapted(value.__self__)))
        if kind in (staticmethod, classmethod):
            return kind(self._adapted(value.__func__))
        if isinstance(value, Iterator):
            raise self._graph.refuse("it reads from an iterator or a file")
        return self._other_object(value)

    def _other_object(self, value: Any) -> Any:
        kind = type(value)
        self.generators.note_value(value)
        if isinstance(value, Mapping | list):
            self._search(value.values() if isinstance(value, Mapping) else value)
        if isinstance(value, type):
            return value if _is_library(value.__module__) else self._object(value, None)
        has_layers = getattr(value, "__dict__", {}).get("_modules")  # as nn.Sequential has, which may be the user's
        if not _is_library(kind.__module__) or kind is SimpleNamespace or has_layers:
            return self._instance(value)
        if kind.__module__.startswith("numba") and hasattr(value, "py_func"):
            return self._adapted(value.py_func)
        if callable(value) or kind in (property, cached_property):
            for name in ("__wrapped__", "pyfunc", "fget", "func"):  # What it wraps is searched, and is run as it is.
                self._adapted(getattr(value, name, None))
        return stand_in_for(self._graph, value)

    def _function(self, function: FunctionType) -> FunctionType:
        code = _read(function.__code__)
        self._names |= code.names
        self.generators.note_names(code.names)
        outside = {name: function.__globals__[name] for name in code.globals if name in function.__globals__}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        outside |= {name: cell.cell_contents for name, cell in cells}
        # A function that is refused here is still run on symbols, which shows whether it draws.
        if code.objection:
            self._graph.refuse(code.objection)
        if revealing := (code.globals & _REVEALING_BUILTINS).difference(outside):
            self._graph.refuse(f"it uses {min(revealing)}")
        builtins = {name: BUILTINS[name] for name in code.globals & BUILTINS.keys()}
        result = rebound(function, builtins | outside)
        self._copies[id(function)] = function, result  # It may call itself.
        result.__globals__.update({name: self._adapted(outside[name]) for name in code.globals & outside.keys()})
        for cell in result.__closure__ or ():
            cell.cell_contents = self._adapted(cell.cell_contents)
        result.__defaults__ = self._adapted(function.__defaults__)
        result.__kwdefaults__ = self._adapted(function.__kwdefaults__)
        vars(result).update({name: self._adapted(value) for name, value in vars(function).items()})
        self._contents += [result.__globals__.values, vars(result).values]
        self._contents.append(lambda: [cell.cell_contents for cell in result.__closure__ or ()])
        return result

    def _container(self, value: Any) -> Any:
        result = copy.copy(value)
        if len(value) > _MOST_ITEMS or isinstance(value, deque):
            self._search(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, dict):
            result.clear()
            result.update({self._adapted(key): self._adapted(item) for key, item in value.items()})
        else:
            result = type(value)(map(self._adapted, value))
        self._contents.append(result.values if isinstance(result, dict) else result.__iter__)
        return result

    def _search(self, items: Collection[object]) -> None:
        """Look for generators and code among items that are not replaced. Among very many, only for generators."""
        for item in items:
            if len(items) <= _MOST_ITEMS:
                self._adapted(item)
            elif type(item) not in _PLAIN_TYPES:
                self.generators.note_value(item)

    def _module(self, module: ModuleType) -> Any:
        self.generators.note_names(set(module.__name__.split(".")))
        if module.__name__ in MODULES:
            return _Module(module, self._adapted)
        if _is_library(module.__name__):
            return module
        result = ModuleType(module.__name__)
        vars(result).update(vars(module))
        return self._object(module, result)

    def _instance(self, value: Any) -> Any:
        """Return a shallow copy of a user's object. One that cannot safely be copied is searched, and used as it is."""
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return self._object(value, value._make(map(self._adapted, value)))
        if hasattr(type(value), "parameters"):  # Any layer of a torch module may draw.
            self.generators.note_names({"torch"})
        if isinstance(value, np.ndarray | Enum) or hasattr(type(value), "__del__"):
            return self._object(value, None)
        if (result := copy.copy(value)) is value:
            return self._object(value, None)
        self._object(value, result)
        call = _member(type(value), "__call__")
        is_callable = isinstance(call, FunctionType) and not _is_library(call.__module__)
        return _Callable(result, self._adapted(call)) if is_callable else result

    def _object(self, original: Any, duplicate: Any) -> Any:
        """Let the members of a class, an instance or a module wait until the names that are used are known."""
        self._objects.append((original, duplicate, set()))
        for base in _bases(original if isinstance(original, type) else type(original)):
            self._names |= vars(base).keys() & _OPERATORS
        result = original if duplicate is None else duplicate
        self._contents.append(getattr(result, "__dict__", {}).values)
        return result

    def _adapt_member(self, original: Any, duplicate: Any, name: str) -> None:
        """Put a member's stand-in among the copy's own attributes, where Python finds it before the class's."""
        kind = original if isinstance(original, type) else type(original)
        # Each base's member is searched, since `super()` may reach it.
        members = [(vars(base)[name], self._adapted(vars(base)[name])) for base in _bases(kind) if name in vars(base)]
        attributes = getattr(duplicate, "__dict__", {})
        if original is not kind and name in getattr(original, "__dict__", ()):
            attributes[name] = self._adapted(vars(original)[name])
        elif members and duplicate is not None and members[0][0] is _member(kind, name):
            member, stand_in = members[0]
            if type(member) is MemberDescriptorType and hasattr(original, name):  # a slot
                member.__set__(duplicate, self._adapted(getattr(original, name)))
            elif stand_in is not member:
                attributes[name] = stand_in.__get__(duplicate, kind) if hasattr(type(member), "__get__") else stand_in


def _is_library(module: str | None) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _LIBRARIES


def _bases(kind: type) -> list[type]:
    """Return the classes of the user's own that a class inherits from, beginning with itself."""
    return [base for base in kind.__mro__ if not _is_library(base.__module__)]


def _member(kind: type, name: str) -> object:
    """Return a class's member as it is stored, before it is bound."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


class _Code(NamedTuple):
    """What a function's bytecode shows."""

    names: frozenset[str]  # of globals and attributes
    globals: frozenset[str]
    objection: str | None  # to tracing it


@lru_cache(maxsize=1024)
def _read(code: CodeType) -> _Code:
    instructions = [each for part in nested_code(code) for each in dis.get_instructions(part)]
    names = frozenset(name for part in nested_code(code) for name in part.co_names)
    read = frozenset(each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    # A symbol raises errors that a number does not, and the reverse. So a trace cannot tell which handler would run.
    objection = "it catches exceptions" if "suppress" in names else None
    for first, second in pairwise(instructions):
        if second.opname.startswith("CHECK_E") or (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
            objection = "it catches exceptions"
        elif second.opname == "IS_OP" and first.opname == "LOAD_CONST" and isinstance(first.argval, bool):
            objection = f"it tests `is {first.argval}`, which no symbol is"
    return _Code(names, read, objection)


class _Module:
    """A library's module, whose members get their stand-ins when they are asked for."""

    def __init__(self, module: ModuleType, adapted: Function) -> None:
        self.__module = module
        self.__adapted = adapted

    def __getattr__(self, name: str) -> Any:
        return self.__adapted(getattr(self.__module, name))


class _Callable:
    """An object with the copy of its `__call__`. Python looks for that on the class alone, which must not change."""

    __slots__ = ("_copied_call", "_copied_instance")

    def __init__(self, instance: object, call: Function) -> None:
        self._copied_instance = instance
        self._copied_call = call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._copied_call(self._copied_instance, *arguments, **options)

    def __bool__(self) -> bool:
        return bool(self._copied_instance)

    def __getattribute__(self, name: str) -> Any:
        is_own = name in _Callable.__slots__
        return object.__getattribute__(self, name) if is_own else getattr(self._copied_instance, name)


def _unwrapped(value: Any) -> Any:
    return value._copied_instance if type(value) is _Callable else value
