"""Writing loops, and NumPy's elementwise functions on vectors, in LLVM's instructions.

Unless a writer `may_fuse` multiplications with additions, its arithmetic rounds just as NumPy's does. A function that
is neither an instruction nor in `elementary.py` is done by the ufunc's own inner loop, from NumPy or SciPy.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from .elementary import ELEMENTARY, Vector
from .program import Function

Register: TypeAlias = Any  # an LLVM value
WORD = ir.IntType(64)
INDEX = ir.IntType(32)
DOUBLE = ir.DoubleType()
REALS = {"float64": DOUBLE, "float32": ir.FloatType()}
_ARITHMETIC = {np.add: "fadd", np.subtract: "fsub", np.multiply: "fmul", np.true_divide: "fdiv"}
_COMPARISONS = {np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=", np.equal: "=="}
_INTRINSICS = {np.sqrt: "sqrt", np.absolute: "fabs", np.floor: "floor", np.ceil: "ceil", np.trunc: "trunc"}
_INTRINSICS |= {np.rint: "rint", np.copysign: "copysign"}  # type: ignore[dict-item]
_OTHERS = (np.positive, np.negative, np.where, np.maximum, np.minimum, np.not_equal)
_LOGICAL = (np.logical_not, np.logical_and, np.logical_or)


def is_instruction(function: Function) -> bool:
    """Return whether a function takes an instruction or two."""
    return any(function in table for table in (_ARITHMETIC, _COMPARISONS, _INTRINSICS, _OTHERS, _LOGICAL))


def has_machine_code(function: Function) -> bool:
    return is_instruction(function) or (isinstance(function, np.ufunc) and _inner_loop(function) is not None)


class VectorWriter:
    """Writes into one LLVM function, on vectors of `lanes` numbers."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, real: ir.Type, *, may_fuse: bool = False) -> None:
        self._flags = ("contract",) if may_fuse else ()
        self.builder = builder
        self.lanes = lanes
        self.type = ir.VectorType(real, lanes)

    @contextmanager
    def loop(self, count: Register, initial: Sequence[Register] = ()) -> Iterator[tuple[Register, list[Register]]]:
        """Repeat what is written inside, at least once, for a counter that runs from 0 up to `count`.

        The list holds values that are carried round the loop. Replace each by its next value.
        """
        builder = self.builder
        if isinstance(count, int) and count == 1:
            yield WORD(0), list(initial)
            return
        before = builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        counter, *variables = (builder.phi(value.type) for value in (WORD(0), *initial))
        carried = list(variables)
        yield counter, carried
        following = builder.add(counter, WORD(1))
        for variable, first, later in zip(
            (counter, *variables), (WORD(0), *initial), (following, *carried), strict=True
        ):
            variable.add_incoming(first, before)
            variable.add_incoming(later, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(
            builder.icmp_signed("<", following, WORD(count) if isinstance(count, int) else count), body, after
        )
        builder.position_at_end(after)

    def constant(self, value: float) -> Register:
        return self.type([value] * self.lanes)

    def broadcast(self, number: Register) -> Register:
        single = self.builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, INDEX(0))
        return self.shuffled(single, [0] * self.lanes)

    def shuffled(self, vector: Register, order: Sequence[int]) -> Register:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(INDEX, len(order))(list(order)))

    def intrinsic(self, name: str, *operands: Register) -> Register:
        kind = operands[0].type
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        module = self.builder.module
        if full_name not in module.globals:
            ir.Function(module, ir.FunctionType(kind, [kind] * len(operands)), full_name)
        return self.builder.call(module.globals[full_name], operands)

    def as_real(self, vector: Register, real: ir.Type) -> Register:
        convert = self.builder.fpext if real == DOUBLE else self.builder.fptrunc
        return vector if vector.type.element == real else convert(vector, ir.VectorType(real, self.lanes))

    def apply(self, function: Function, operands: list[Register]) -> Register:
        """Apply an elementwise function. A truth value stays a vector of bits until it is used as a number."""
        builder = self.builder
        if function is np.where:
            return builder.select(self._is_true(operands[0]), *map(self.as_number, operands[1:]))
        if function is np.logical_not:
            return builder.not_(self._is_true(operands[0]))
        if function in _LOGICAL:
            return (builder.and_ if function is np.logical_and else builder.or_)(*map(self._is_true, operands))
        operands = [self.as_number(operand) for operand in operands]
        first, last = operands[0], operands[-1]
        if function in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[function])(*operands, flags=self._flags)
        if function in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[function], *operands)
        if function in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[function], first, last)
        if function is np.not_equal:
            return builder.fcmp_unordered("!=", first, last)
        if function in (np.positive, np.negative):
            return first if function is np.positive else builder.fneg(first)
        if function in (np.maximum, np.minimum):  # As in NumPy, a NaN on either side is passed on.
            wins = builder.fcmp_ordered(">" if function is np.maximum else "<", first, last)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", first, first)), first, last)
        assert isinstance(function, np.ufunc)
        result = builder.call(self._subroutine(function), [self.as_real(operand, DOUBLE) for operand in operands])
        return self.as_real(result, self.type.element)

    def as_number(self, vector: Register) -> Register:
        if isinstance(vector.type.element, ir.IntType):
            return self.builder.select(vector, self.constant(1.0), self.constant(0.0))
        return vector

    def _is_true(self, vector: Register) -> Register:
        if isinstance(vector.type.element, ir.IntType):
            return vector
        return self.builder.fcmp_unordered("!=", vector, self.constant(0.0))

    def lookup(self, table: Register, length: int, indices: Register) -> Register:
        """Load each lane's entry of a table. An index outside it, or NaN, takes one of its ends."""
        builder = self.builder
        indices = self.as_number(indices)
        for order, limit in ((">", self.constant(0.0)), ("<", self.constant(length - 1.0))):
            indices = builder.select(builder.fcmp_ordered(order, indices, limit), indices, limit)
        with self._new_function(f"lookup{self.lanes}", self.type, [table.type, self.type]) as (function, inner):
            if inner is not None:
                inner._write_lookup(*function.args)
        return builder.call(function, [table, indices])

    def _write_lookup(self, table: Register, indices: Register) -> None:
        """Load the entries one by one, which is quicker than the processors' own gathers."""
        builder = self.builder
        places = builder.fptosi(indices, ir.VectorType(INDEX, self.lanes))
        result = self.type(ir.Undefined)
        for lane in range(self.lanes):
            place = builder.zext(builder.extract_element(places, INDEX(lane)), WORD)
            result = builder.insert_element(result, builder.load(builder.gep(table, [place])), INDEX(lane))
        builder.ret(result)

    @contextmanager
    def _new_function(
        self, name: str, result: ir.Type, arguments: list[ir.Type]
    ) -> Iterator[tuple[Any, VectorWriter | None]]:
        """Give a function of the module, with a writer for its body unless it has been written already."""
        module = self.builder.module
        if name in module.globals:
            yield module.globals[name], None
        else:
            function = ir.Function(module, ir.FunctionType(result, arguments), name)
            function.linkage = "internal"
            yield function, VectorWriter(ir.IRBuilder(function.append_basic_block()), self.lanes, result.element)

    def _subroutine(self, ufunc: np.ufunc) -> Register:
        """Return a function for the ufunc on float64. It is written once, since it is long."""
        kind = ir.VectorType(DOUBLE, self.lanes)
        with self._new_function(f"{ufunc.__name__}.{id(ufunc)}.{self.lanes}", kind, [kind] * ufunc.nin) as (
            function,
            inner,
        ):
            if inner is not None:
                inner._write_ufunc(ufunc, function.args)
        return function

    def _write_ufunc(self, ufunc: np.ufunc, operands: Sequence[Register]) -> None:
        builder = self.builder
        slots = [builder.alloca(self.type) for _ in range(ufunc.nargs)]
        addresses, strides, length = (builder.alloca(WORD, ufunc.nargs) for _ in range(3))
        result = is_ordinary = None
        if ufunc in ELEMENTARY:
            fast, is_ordinary = ELEMENTARY[ufunc](*(Vector(self, operand) for operand in operands))
            result, mask = fast.register, ir.IntType(self.lanes)
            with builder.if_then(builder.icmp_signed("==", builder.bitcast(is_ordinary, mask), mask(-1)), likely=True):
                builder.ret(result)
        for operand, slot in zip(operands, slots, strict=False):
            builder.store(operand, slot)
        for index, slot in enumerate(slots):
            builder.store(builder.ptrtoint(slot, WORD), builder.gep(addresses, [WORD(index)]))
            builder.store(WORD(8), builder.gep(strides, [WORD(index)]))
        builder.store(WORD(self.lanes), length)
        address, data = _inner_loop(ufunc) or (0, 0)
        loop_type = ir.FunctionType(ir.VoidType(), [WORD.as_pointer()] * 3 + [WORD])
        builder.call(builder.inttoptr(WORD(address), loop_type.as_pointer()), [addresses, length, strides, WORD(data)])
        # An ordinary lane keeps the fast value, so that no path depends on its neighbours.
        slow = builder.load(slots[-1])
        builder.ret(slow if result is None else builder.select(is_ordinary, result, slow))


class _UfuncFields(ctypes.Structure):
    """The first fields of `PyUFuncObject`, which is part of NumPy's public C interface."""

    _fields_ = (
        ("nin", ctypes.c_int),
        ("nout", ctypes.c_int),
        ("nargs", ctypes.c_int),
        ("identity", ctypes.c_int),
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
    )


@cache
def _inner_loop(ufunc: np.ufunc) -> tuple[int, int] | None:
    """Return the address of the ufunc's loop for float64, and that of the data that it takes."""
    signature = f"{'d' * ufunc.nin}->d"
    fields = _UfuncFields.from_address(id(ufunc) + object.__basicsize__)
    if signature not in ufunc.types or (fields.nin, fields.nout) != (ufunc.nin, ufunc.nout) or not fields.functions:
        return None
    index = ufunc.types.index(signature)
    return (fields.functions[index], fields.data[index] if fields.data else 0) if fields.functions[index] else None
