"""How kernels are compiled: one set of options, and the means to keep a first run's compilation short.

A *kernel* is called from Python, and is cached on disk. An *inlined* helper becomes part of each kernel that calls it.
An *intrinsic* writes LLVM instructions straight into its caller.
"""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, event, registry
from numba.core.targetconfig import ConfigStack
from numba.extending import intrinsic, lower_builtin, type_callable
from numba.np import linalg

from sde_sim._support.code import names_read
from sde_sim.tracing import machine_code

Kernel: TypeAlias = Any  # a Numba dispatcher
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    # "reassoc" would undo the exponent tricks of the normal transform, and "nnan" would hide divergence.
    "fastmath": {"contract", "nsz"},
    "no_cfunc_wrapper": True,
}
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
_addresses: dict[tuple[Kernel, object], int] = {}


def kernel(function: Callable[..., Any], **changes: Any) -> Kernel:
    """Compile a function that Python calls."""
    # Numba's cache misses an edit to a helper or a constant in another file, but its files are named after this.
    function.__qualname__ += f"_{_sources_digest(Path(function.__code__.co_filename).parent)}"
    # Numba would let the first caller decide the two options that are set here.
    options: dict[str, Any] = _OPTIONS | {"forceinline": False, "_nrt": True} | changes
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder for the cache can be written to.
        return numba.njit(**options)(function)


@cache
def _sources_digest(folder: Path) -> str:
    """Return a hash of the files that the kernels in a folder may read: those beside them, these, and the interface."""
    here = Path(__file__).parent
    files = [*sorted({*folder.glob("*.py"), *here.glob("*.py")}), Path(machine_code.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def in_place_kernel(function: Callable[..., Any]) -> Kernel:
    """Compile a kernel that allocates no array, and whose helpers return none.

    It needs no reference counts, which are much of the code that Numba writes for a view of an array.
    """
    return kernel(function, _nrt=False)


def summing_kernel(function: Callable[..., Any]) -> Kernel:
    """Compile a kernel that draws no noise, and may reorder its sums so that they vectorise."""
    return kernel(function, fastmath={*_OPTIONS["fastmath"], "reassoc"})


def inlined(function: Callable[..., Any]) -> Kernel:
    """Let kernels call a helper, with positional arguments. In Python it stays the function that it was.

    `numba.njit` would optimise the helper and make machine code for it, and then do both again in each caller. This
    only translates it to LLVM's instructions, which are optimised once they are in the kernel.
    """

    @type_callable(function)
    def infer_types(context: Any) -> Any:
        @wraps(function)
        def signature(*argument_types: types.Type) -> Any:
            general_types = tuple(map(types.unliteral, argument_types))
            return _translate(function, general_types, ConfigStack().top().nrt).signature

        return signature

    @lower_builtin(function, types.VarArg(types.Any))
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        helper = _translate(function, signature.args, ConfigStack().top().nrt)
        if "prefer_wide_vectors" in names_read(function):
            _allow_512_bits(builder)
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, signature, arguments)

    return function


class _UnoptimisedLibrary(codegen.JITCodeLibrary):
    """LLVM instructions that are only ever linked into other code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _translate(function: Callable[..., Any], argument_types: tuple[types.Type, ...], counts_references: bool) -> Any:
    """Return Numba's `CompileResult` for a helper, without machine code."""
    target = registry.cpu_target
    flags: Any = compiler.Flags()
    target.options.parse_as_flags(flags, _HELPER_OPTIONS | {"nopython": True, "_nrt": counts_references})
    flags.no_compile = True
    library = _UnoptimisedLibrary(target.target_context.codegen(), function.__qualname__)
    contexts = target.typing_context, target.target_context
    return compiler.compile_extra(*contexts, function, argument_types, None, flags, locals={}, library=library)


def _allow_512_bits(builder: Any) -> None:
    # llvmlite's own add() knows no attributes with values.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


def _prefer_wide_vectors(typing_context: Any) -> Any:
    """Let the calling function, and any kernel that it is inlined into, use 512-bit vectors.

    LLVM otherwise holds back to 256 bits on Intel's AVX-512 processors.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _allow_512_bits(builder)

    return types.none(), emit


def _dot_into(typing_context: Any, left: types.Array, right: types.Array, out: types.Array) -> Any:
    """Do `np.dot(left, right, out)` on contiguous arrays of one dtype, in a way that an `in_place_kernel` may."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        product = linalg.dot_3_mm if right.ndim == 2 else linalg.dot_3_vm
        new_reference = product(context, builder, out(left, right, out), arguments)
        if context.enable_nrt:
            context.nrt.decref(builder, out, new_reference)

    if left.is_contig and right.is_contig and out.layout == "C" and left.dtype == right.dtype == out.dtype:
        return types.none(left, right, out), emit
    return None


def _call_at(typing_context: Any, address: types.Integer, arguments: Any, returns: Any) -> Any:
    """Call the kernel at an `address_of` with a tuple of arguments. `returns` is the Numba type of its result.

    The caller is then compiled once, whichever kernel it calls. Nothing checks the types, so the arguments must have
    those that `address_of` was shown.
    """
    result_type = returns.instance_type

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function_type = convention.get_function_type(result_type, arguments.types)
        function = builder.inttoptr(values[0], function_type.as_pointer())
        unpacked = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        status, result = convention.call_function(builder, function, result_type, arguments.types, unpacked)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    return result_type(address, arguments, returns), emit


def _call_machine_code(typing_context: Any, code: types.Integer, addresses: types.Integer, count: types.Integer) -> Any:
    """Call a traced program's `MachineCode`, by its address, with the address of its `addresses`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        function_type = ir.FunctionType(ir.DoubleType(), [word.as_pointer(), word])
        function = builder.inttoptr(values[0], function_type.as_pointer())
        return builder.call(function, [builder.inttoptr(values[1], word.as_pointer()), values[2]])

    return types.float64(types.int64, types.uint64, types.int64), emit


def _copy_items(typing_context: Any, source: Any, first: Any, target: Any, to: Any, count: Any) -> Any:
    """Copy the bits of `count` items from `source[first]` on to `target[to]` on. Both are contiguous, and may overlap.

    Their items must be of one size. That is not checked, since a kernel may hold a copy that its dtype never reaches.

    A loop would first test for overlap and for its length, which takes longer than a short copy.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.gep(context.make_array(source)(context, builder, values[0]).data, [values[1]])
        end = builder.gep(context.make_array(target)(context, builder, values[2]).data, [values[3]])
        cgutils.raw_memmove(builder, end, start, values[4], source.dtype.bitwidth // 8)

    if source.is_contig and target.is_contig:
        return types.none(source, types.int64, target, types.int64, types.int64), emit
    return None


copy_items: Kernel = intrinsic(_copy_items)
call_machine_code: Kernel = intrinsic(_call_machine_code)
prefer_wide_vectors: Kernel = intrinsic(_prefer_wide_vectors)
dot_into: Kernel = intrinsic(_dot_into)
call_at: Kernel = intrinsic(_call_at)


def address_of(callee: Kernel, *arguments: object) -> int:
    """Compile a kernel for arguments like these, and return its address for `call_at`."""
    key = callee, _type_key(arguments)
    if key not in _addresses:
        argument_types = tuple(map(numba.typeof, arguments))
        callee.compile(argument_types)
        overload = callee.overloads[argument_types]
        _addresses[key] = overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name)
    return _addresses[key]


def _type_key(value: object) -> object:
    """Return what decides a value's type in Numba. `numba.typeof` is slow enough to show in a short run."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    if isinstance(value, tuple):
        return type(value), *map(_type_key, value)
    return type(value)


class _FirstCompilation(event.Listener):
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._announced = False

    def on_start(self, _: event.Event) -> None:
        if not self._announced:
            self._announced = True
            self._announce("Compiling the kernels. This takes some seconds, the first time only.")

    def on_end(self, _: event.Event) -> None:
        pass


def announcing_compilation(announce: Callable[[str], None]) -> AbstractContextManager[None]:
    """Return a context that calls `announce` once if a kernel is compiled in it, rather than loaded from the cache."""
    return event.install_listener("numba:compile", _FirstCompilation(announce))
