"""Compiling a program to machine code that runs across a tile of paths, with LLVM.

The code works on vectors of eight paths. It does arithmetic and comparisons itself. For any other operation it calls
the ufunc's own inner loop, so a sine or a special function has the value and the speed that it has in NumPy or SciPy.

Constants are read from memory, so programs that differ only in their constants share their code. Compiling takes
hundredths of a second, and nothing is kept on disk.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from sde_sim._support.checks import Array

from .program import Call, Constant, Input, Operation, Program, Untraceable

Register: TypeAlias = Any  # an LLVM value
_WIDTH = 8
_DOUBLE = ir.DoubleType()
_FLOAT = ir.FloatType()
_WORD = ir.IntType(64)
_VECTOR = ir.VectorType(_DOUBLE, _WIDTH)
_ARITHMETIC = {np.add: "fadd", np.subtract: "fsub", np.multiply: "fmul", np.true_divide: "fdiv"}
_COMPARISONS = {np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=", np.equal: "=="}
_INTRINSICS = {np.sqrt: "sqrt", np.absolute: "fabs", np.floor: "floor", np.ceil: "ceil"}
_OTHERS = (np.negative, np.where, np.maximum, np.minimum, np.not_equal, np.logical_not, np.logical_and, np.logical_or)
# It takes the addresses of the five arrays that `MachineCode` describes, and the number of units.
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 6)


class Layout(NamedTuple):
    """Where a program's inputs lie. They are numbered: first the shared ones, then the states, and then the draws."""

    lanes: int  # the paths in a tile, a multiple of eight
    shared: int  # inputs that are the same for all the paths, such as the time
    states: int
    draws: int


@dataclass(frozen=True, eq=False)
class MachineCode:
    """A compiled program. It runs once for each *unit*, which is a coordinate, or else the whole point.

    `function` takes the addresses of these arrays, and then the number of units:

    - `shared`, a copy of the one here with the shared inputs filled in at its front;
    - `columns`, as (units, constants), which holds the constants that differ by coordinate;
    - the states, as float64 (units, states, lanes);
    - the draws, as float32 (units, draws, lanes);
    - the outputs, as float64 (units, outputs, lanes).
    """

    function: Callable[..., None]
    shared: Array
    columns: Array
    engine: object  # The code lives as long as this does.


class _Load(NamedTuple):
    array: str  # "shared", "columns", "states" or "draws"
    row: int


def compile_program(program: Program, layout: Layout, units: int) -> MachineCode:
    """Compile a program. It raises `Untraceable` if one of the operations has no loop for float64."""
    shared = [0.0] * layout.shared
    columns: list[Array] = []
    instructions: list[_Load | Call] = []
    for node in program.nodes:
        if isinstance(node, Input):
            instructions.append(_input_load(node.index, layout))
        elif not isinstance(node, Constant):
            instructions.append(node)
        elif isinstance(node.value, float):
            instructions.append(_Load("shared", len(shared)))
            shared.append(node.value)
        else:
            instructions.append(_Load("columns", len(columns)))
            columns.append(node.value)
    function, engine = _compile(tuple(instructions), program.outputs, layout, len(columns))
    return MachineCode(function, np.array(shared), np.reshape(columns, (len(columns), units)).T.copy(), engine)


def calls_ufunc(operation: Operation) -> bool:
    """Return whether the machine code calls NumPy for this operation, which takes some nanoseconds for each path."""
    return not any(operation in table for table in (_ARITHMETIC, _COMPARISONS, _INTRINSICS, _OTHERS))


def _input_load(index: int, layout: Layout) -> _Load:
    if index < layout.shared:
        return _Load("shared", index)
    index -= layout.shared
    return _Load("states", index) if index < layout.states else _Load("draws", index - layout.states)


@lru_cache(maxsize=64)
def _compile(
    instructions: tuple[_Load | Call, ...], outputs: tuple[int, ...], layout: Layout, columns: int
) -> tuple[Callable[..., None], object]:
    module = _write_module(instructions, outputs, layout, columns)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return _SIGNATURE(engine.get_function_address("run")), engine


def _write_module(
    instructions: tuple[_Load | Call, ...], outputs: tuple[int, ...], layout: Layout, columns: int
) -> ir.Module:
    """Write two nested loops, over the units and the lanes. What all the paths share is worked out before them."""
    module = ir.Module()
    pointers = [kind.as_pointer() for kind in (_DOUBLE, _DOUBLE, _DOUBLE, _FLOAT, _DOUBLE)]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [*pointers, _WORD]), "run")
    shared, column_table, states, draws, results, units = function.args
    writer = _Writer(function)
    builder = writer.builder

    is_shared: list[bool] = []
    before_loops: dict[int, Register] = {}
    for position, instruction in enumerate(instructions):
        if isinstance(instruction, _Load):
            is_shared.append(instruction.array == "shared")
            continue
        is_shared.append(all(is_shared[operand] for operand in instruction.operands))
        if is_shared[position]:
            for operand in set(instruction.operands) - before_loops.keys():
                before_loops[operand] = writer.broadcast(shared, _WORD(instructions[operand][1]))
            operands = [before_loops[operand] for operand in instruction.operands]
            before_loops[position] = writer.operation(instruction.operation, operands)

    with writer.loop(units, step=1) as unit, writer.loop(_WORD(layout.lanes), step=_WIDTH) as lane:

        def vector_at(array: Register, rows: int, row: int) -> Register:
            first = builder.add(builder.mul(unit, _WORD(rows * layout.lanes)), lane)
            address = builder.gep(builder.gep(array, [first]), [_WORD(row * layout.lanes)])
            return builder.bitcast(address, ir.VectorType(_FLOAT if array is draws else _DOUBLE, _WIDTH).as_pointer())

        def load(array: str, row: int) -> Register:
            # Constants are loaded again in the loop. That is nearly free, and there are too many for the registers.
            if array == "shared":
                return writer.broadcast(shared, _WORD(row))
            if array == "columns":
                return writer.broadcast(column_table, builder.add(builder.mul(unit, _WORD(columns)), _WORD(row)))
            if array == "states":
                return builder.load(vector_at(states, layout.states, row), align=8)
            return builder.fpext(builder.load(vector_at(draws, layout.draws, row), align=4), _VECTOR)

        values: list[Register] = []
        for position, instruction in enumerate(instructions):
            if isinstance(instruction, _Load):
                values.append(load(*instruction))
            elif is_shared[position]:
                values.append(before_loops[position])
            else:
                values.append(writer.operation(instruction.operation, [values[i] for i in instruction.operands]))
        for row, output in enumerate(outputs):
            builder.store(values[output], vector_at(results, len(outputs), row), align=8)
    builder.ret_void()
    return module


class _Writer:
    """Writes loops, and operations on vectors, into an LLVM function."""

    def __init__(self, function: ir.Function) -> None:
        self._module = function.module
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        # The arguments of a ufunc's loop: up to four vectors, their addresses and strides, and their length.
        self._vectors = [builder.alloca(_VECTOR) for _ in range(4)]
        self._addresses, self._strides, self._length = (builder.alloca(_WORD, len(self._vectors)) for _ in range(3))
        self._fill(self._strides, [_WORD(8)] * len(self._vectors))
        self._fill(self._length, [_WORD(_WIDTH)])

    def _fill(self, array: Register, words: list[Register]) -> None:
        for index, word in enumerate(words):
            self.builder.store(word, self.builder.gep(array, [_WORD(index)]))

    @contextmanager
    def loop(self, stop: Register, step: int) -> Iterator[Register]:
        """Repeat what is written inside, at least once, for a counter that runs from 0 up to `stop`."""
        builder = self.builder
        before = builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        counter = builder.phi(_WORD)
        counter.add_incoming(_WORD(0), before)
        yield counter
        following = builder.add(counter, _WORD(step))
        counter.add_incoming(following, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
        builder.position_at_end(after)

    def broadcast(self, array: Register, index: Register) -> Register:
        """Load one number into every lane of a vector."""
        builder = self.builder
        first = builder.insert_element(_VECTOR(ir.Undefined), builder.load(builder.gep(array, [index])), _WORD(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _WIDTH)(None))

    def operation(self, operation: Operation, operands: list[Register]) -> Register:
        builder = self.builder
        first, last = operands[0], operands[-1]
        if operation in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[operation])(*operands, flags=("contract",))
        if operation in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[operation]}.v{_WIDTH}f64"
            if name not in self._module.globals:
                ir.Function(self._module, ir.FunctionType(_VECTOR, [_VECTOR]), name)
            return builder.call(self._module.globals[name], operands)
        if operation is np.negative:
            return builder.fneg(first)
        if operation is np.where:
            return builder.select(self._is_true(first), *operands[1:])
        if operation in (np.maximum, np.minimum):  # As in NumPy, a NaN on either side is passed on.
            wins = builder.fcmp_ordered(">" if operation is np.maximum else "<", first, last)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", first, first)), first, last)
        truth = self._truth(operation, first, last)
        if truth is not None:
            return builder.select(truth, _VECTOR([1.0] * _WIDTH), _VECTOR(None))
        return self._call_ufunc(operation, operands)

    def _is_true(self, vector: Register) -> Register:
        return self.builder.fcmp_unordered("!=", vector, _VECTOR(None))

    def _truth(self, operation: Operation, first: Register, last: Register) -> Register | None:
        """Return the bits that a comparison or a logical operation gives, and None for any other operation."""
        builder = self.builder
        if operation in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[operation], first, last)
        if operation is np.not_equal:
            return builder.fcmp_unordered("!=", first, last)
        if operation is np.logical_not:
            return builder.fcmp_ordered("==", first, _VECTOR(None))
        if operation in (np.logical_and, np.logical_or):
            combine = builder.and_ if operation is np.logical_and else builder.or_
            return combine(self._is_true(first), self._is_true(last))
        return None

    def _call_ufunc(self, ufunc: np.ufunc, operands: list[Register]) -> Register:
        builder = self.builder
        signature = f"{'d' * len(operands)}->d"
        if signature not in ufunc.types or len(operands) >= len(self._vectors):
            raise Untraceable(f"{ufunc.__name__} has no loop for float64.")
        fields = _UfuncFields.from_address(id(ufunc) + object.__basicsize__)
        index = ufunc.types.index(signature)
        if (fields.nin, fields.nout) != (ufunc.nin, ufunc.nout) or not fields.functions or not fields.functions[index]:
            raise Untraceable(f"{ufunc.__name__} does not offer its loops.")
        for operand, vector in zip(operands, self._vectors, strict=False):
            builder.store(operand, vector)
        # A loop may advance the addresses that it is given, so each call needs them afresh.
        self._fill(self._addresses, [builder.ptrtoint(vector, _WORD) for vector in self._vectors[: len(operands) + 1]])
        loop_type = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()] * 3 + [_WORD])
        loop = builder.inttoptr(_WORD(fields.functions[index]), loop_type.as_pointer())
        data = fields.data[index] if fields.data else 0
        builder.call(loop, [self._addresses, self._length, self._strides, _WORD(data)])
        return builder.load(self._vectors[len(operands)])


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
