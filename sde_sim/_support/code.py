"""Find what a function reads from outside itself, to fingerprint it or to make a copy that reads something else.

A function's *outside values* are the globals and the enclosing variables that it names. A *plain function* is a Python
function of ours or of the user's, as opposed to a library's.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = ("numpy", "numba", "math", "scipy", "builtins")  # their code is not the user's to edit
_LITERALS = (int, float, str, tuple, type(None))


def is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def plain_function(value: object) -> FunctionType | None:
    """Return the plain function that this value is, or that Numba wraps in it, and None if there is none."""
    function = getattr(value, "py_func", value)
    if isinstance(function, FunctionType) and not is_library(str(function.__module__)):
        return function
    return None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(function: FunctionType) -> list[str]:
    """Return the globals and attributes that the function itself names, in alphabetical order."""
    return sorted({name for code in nested_code(function.__code__) for name in code.co_names})


def outside_values(function: FunctionType) -> dict[str, object]:
    """Return the globals and the enclosing variables that the function names."""
    global_values = {name: function.__globals__[name] for name in names_in(function) if name in function.__globals__}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return global_values | {name: cell.cell_contents for name, cell in cells}


def names_read(function: object, seen: frozenset[object] = frozenset()) -> set[str]:
    """Return every global and attribute that is named by the function, or by a plain function that it calls."""
    plain = plain_function(function)
    if plain is None or plain in seen:
        return set()
    names = set(names_in(plain))
    for value in outside_values(plain).values():
        names |= names_read(value, seen | {plain})
    return names


def rebound(function: Callable[..., Any], replacements: Mapping[str, object]) -> FunctionType:
    """Return a copy of the function that sees other values under some outside names."""
    assert isinstance(function, FunctionType)
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(replacements[name]) if name in replacements else cell for name, cell in cells)
    copy = FunctionType(code, {**function.__globals__, **replacements}, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def fingerprint(*values: object) -> str:
    """Return a hash of values, and of functions with all that they read. Comments and line numbers do not count.

    A sweep's store records the fingerprint of a user's rule, so the bytes that are hashed must never change.
    """
    digest = hashlib.sha256()
    for value in values:
        for piece in _pieces(value, [], set()):
            digest.update(piece)
    return digest.hexdigest()[:20]


def _pieces(value: object, attributes: list[str], seen: set[int]) -> Iterator[bytes]:
    """Yield the bytes to hash for a value. `attributes` are the names that may be looked up in a module."""
    function = plain_function(value)
    if function is not None or isinstance(value, ModuleType):
        if id(value) in seen:
            return
        seen = seen | {id(value)}
    if function is not None:
        for code in nested_code(function.__code__):
            constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
            yield code.co_code + repr((constants, code.co_names, code.co_argcount, function.__defaults__)).encode()
        # The repr above rounds and shortens an array, and says nothing of what a function does.
        object_defaults = [default for default in function.__defaults__ or () if not isinstance(default, _LITERALS)]
        for inner in [*outside_values(function).values(), *object_defaults]:
            yield from _pieces(inner, names_in(function), seen)
    elif isinstance(value, ModuleType):
        yield value.__name__.encode()
        if not is_library(value.__name__):
            for name in attributes:
                yield from _pieces(vars(value).get(name), attributes, seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _pieces(item, attributes, seen)
        yield repr(getattr(value, "_fields", len(value))).encode()
    else:
        try:
            yield pickle.dumps(value, protocol=5)
        except (pickle.PicklingError, TypeError, AttributeError):  # Numba will refuse it too
            yield repr(value).encode()
