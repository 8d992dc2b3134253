"""Numba's compiler, with a cache on disk that goes by what a function does and not by where it is written.

Numba's own cache misses an edit to a helper or a constant in another file, and is emptied by any edit to the
function's own file. Here an entry is named after a digest of the function's instructions, its compiler options and
all that it reads. So a change to any of those recompiles it, and a change to a comment or a docstring does not.
"""

import dis
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, EnumMeta
from types import CodeType, ModuleType
from typing import Any, TypeAlias

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

from .code import is_library, names_in, outside_values, plain_function

Kernel: TypeAlias = Any  # a Numba dispatcher
_LOADS_CONSTANT = frozenset(dis.hasconst)


def compiled(function: Callable[..., object], **options: Any) -> Kernel:
    """Return `numba.njit(**options)(function)`, cached on disk if some folder is writable."""
    kernel = numba.njit(**options)(function)
    with suppress(RuntimeError):  # Numba found no such folder
        kernel._cache = _DigestCache(kernel, function)
    return kernel


def digest(kernel: Kernel) -> str:
    """Return a hash of the kernel's instructions and options, and of every function and constant that it reads."""
    description = repr(list(_describe(kernel, [], {})))
    return hashlib.sha256(description.encode()).hexdigest()[:20]


class _DigestCache(FunctionCache):
    """Numba's cache, in files that are named after the kernel's digest and that never go out of date."""

    def __init__(self, kernel: Kernel, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._kernel = kernel
        self._function = function
        self._digest = ""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The digest waits for the first call. By then a helper further down the kernel's file has been defined.
        if not self._digest:
            self._digest = digest(self._kernel)
            # Two copies of one template must not share a symbol in the machine code.
            self._function.__qualname__ += f"_{self._digest}"
            name = f"{self._function.__name__.strip('<>')}-{self._digest}.{sys.implementation.cache_tag}"
            self._cache_file = IndexDataCacheFile(self.cache_path, name, source_stamp=None)
        return super().load_overload(sig, target_context)

    def _index_key(self, sig: Any, codegen: Any) -> object:
        return self._digest, _with_field_names(sig), codegen.magic_tuple()


def _with_field_names(signature: Any) -> object:
    """Spell out the named tuples in a signature, since Numba's types stay equal when two fields swap places."""
    if isinstance(signature, numba.types.NamedTuple | numba.types.NamedUniTuple):
        return repr(signature.instance_class), signature.fields, _with_field_names(signature.types)
    if isinstance(signature, tuple | numba.types.Tuple | numba.types.UniTuple):
        return tuple(map(_with_field_names, signature))
    return signature


def _describe(value: object, attributes: list[str], seen: dict[object, int]) -> Iterator[object]:
    """Yield all that the compiler takes from a value, in a form whose repr is the same in every process.

    `attributes` are the names that may be looked up in a module. `seen` numbers the functions and modules met so far.
    """
    # Numba keeps an intrinsic's definition in `__wrapped__`.
    function = plain_function(value) or plain_function(getattr(value, "__wrapped__", None))
    identity = (value, *attributes) if isinstance(value, ModuleType) else function
    if identity in seen:
        yield "again", seen[identity]
    elif function is not None:
        seen[identity] = len(seen)
        options = sorted(getattr(value, "targetoptions", {}).items())
        contents = function.__code__, function.__defaults__, *options, *outside_values(function).items()
        yield from _describe(contents, names_in(function), seen)
    elif isinstance(value, ModuleType):
        seen[identity] = len(seen)
        if is_library(value.__name__):
            yield value.__name__
        else:
            yield from _describe(tuple(map(vars(value).get, attributes)), attributes, seen)
    elif isinstance(value, CodeType):
        instructions, constants = _instructions(value)
        yield instructions, value.co_names, value.co_freevars, value.co_varnames[: value.co_argcount]
        yield from _describe(constants, attributes, seen)
    elif isinstance(value, Enum):
        yield from _describe(value.value, attributes, seen)
    elif isinstance(value, EnumMeta):  # Pickle would keep only its name.
        yield from _describe(tuple(value.__members__.items()), attributes, seen)
    elif isinstance(value, tuple):
        yield getattr(value, "_fields", len(value))
        for item in value:
            yield from _describe(item, attributes, seen)
    else:
        yield _describe_constant(value)


def _describe_constant(value: object) -> object:
    if isinstance(value, int | float | str | numba.types.Type | None):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, type) and issubclass(value, tuple):
        return repr(value), getattr(value, "_fields", None)
    try:
        return pickle.dumps(value, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError):  # Numba will refuse it too
        return repr(value)


def _instructions(code: CodeType) -> tuple[bytes, tuple[object, ...]]:
    """Return the bytecode without the indices of constants, which a docstring shifts, and the constants it loads."""
    bytecode = bytearray(code.co_code)
    constants = []
    high_bits = 0
    for position, operation in enumerate(code.co_code[::2]):
        argument = high_bits | bytecode[2 * position + 1]
        high_bits = argument << 8 if operation == dis.EXTENDED_ARG else 0
        if operation in _LOADS_CONSTANT:
            constants.append(code.co_consts[argument])
            bytecode[2 * position + 1] = 0
    return bytes(bytecode), tuple(constants)
