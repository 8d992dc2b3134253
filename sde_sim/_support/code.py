"""What a function reads from outside itself: to fingerprint it, and to make a copy that reads something else."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = ("numpy", "numba", "math", "scipy", "builtins")  # their code is not the user's to edit
_LITERALS = (int, float, str, tuple, type(None))


def plain_function(value: object) -> FunctionType | None:
    """The Python function that this is or that Numba wraps, unless it is a library's."""
    function = getattr(value, "py_func", value)
    if isinstance(function, FunctionType) and str(function.__module__).partition(".")[0] not in _LIBRARIES:
        return function
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names(function: FunctionType) -> list[str]:
    return sorted({name for code in _nested(function.__code__) for name in code.co_names})


def outside_values(function: FunctionType) -> dict[str, object]:
    """The globals and the enclosing variables that it names."""
    found = {name: function.__globals__[name] for name in _names(function) if name in function.__globals__}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return found | {name: cell.cell_contents for name, cell in cells}


def names_read(function: object, seen: frozenset[object] = frozenset()) -> set[str]:
    """Every global and attribute that it names, and that the plain functions which it calls do."""
    plain = plain_function(function)
    if plain is None or plain in seen:
        return set()
    return set(_names(plain)).union(*(names_read(value, seen | {plain}) for value in outside_values(plain).values()))


def rebound(function: Callable[..., Any], replacements: Mapping[str, object], suffix: str = "") -> FunctionType:
    """A copy that sees other values under some outside names, and has the suffix on its own name."""
    assert isinstance(function, FunctionType)
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(replacements[name]) if name in replacements else cell for name, cell in cells)
    copy = FunctionType(code, {**function.__globals__, **replacements}, None, function.__defaults__, closure)
    copy.__qualname__ = f"{function.__qualname__}_{suffix}" if suffix else function.__qualname__
    return copy


def converted(
    function: Callable[..., Any],
    convert: Callable[[FunctionType], Any],
    translate: Callable[[object], object] = lambda value: value,
    inside: tuple[object, ...] = (),
) -> Any:
    """Convert a function and, first, every plain function that it calls. Its other outside values are translated."""
    assert isinstance(function, FunctionType)
    inside = (*inside, function)
    replacements = {}
    for name, value in outside_values(function).items():
        helper = plain_function(value)
        is_new = helper is not None and helper not in inside
        replacements[name] = converted(helper, convert, translate, inside) if helper and is_new else translate(value)
    return convert(rebound(function, replacements))


def fingerprint(*values: object) -> str:
    """Of functions, with all that they read, and of plain values. Comments and line numbers do not count."""
    digest = hashlib.sha256()
    for value in values:
        for piece in _pieces(value, [], set()):
            digest.update(piece)
    return digest.hexdigest()[:20]


def _pieces(value: object, attributes: list[str], seen: set[int]) -> Iterator[bytes]:
    """`attributes` are the names that may be looked up in a module."""
    function = plain_function(value)
    if function is not None or isinstance(value, ModuleType):
        if id(value) in seen:
            return
        seen = seen | {id(value)}
    if function is not None:
        for code in _nested(function.__code__):
            constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
            yield code.co_code + repr((constants, code.co_names, code.co_argcount, function.__defaults__)).encode()
        # The repr above rounds and shortens an array, and says nothing of what a function does.
        hidden = [default for default in function.__defaults__ or () if not isinstance(default, _LITERALS)]
        for inner in [*outside_values(function).values(), *hidden]:
            yield from _pieces(inner, _names(function), seen)
    elif isinstance(value, ModuleType):
        yield value.__name__.encode()
        own = value.__name__.partition(".")[0] not in _LIBRARIES
        for name in attributes if own else ():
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
