"""Straight-line programs: lists of elementwise operations, each on the results of earlier ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sde_sim._support.checks import Array

Value: TypeAlias = Any  # a number, an array, a tensor or a symbol
Operation: TypeAlias = Any  # a ufunc, or np.where
MOST_NODES = 6000  # A longer program takes more than about a second to compile.


class Untraceable(Exception):
    """The function does something that a straight-line program cannot."""


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True, eq=False)
class Constant:
    value: float | Array  # An array has one value for each coordinate.


class Call(NamedTuple):
    operation: Operation
    operands: tuple[int, ...]  # the positions of earlier nodes


Node = Input | Constant | Call


def call_numpy(operation: Operation, *operands: Value) -> Value:
    """Apply an operation. In a program, truth values are the numbers 0 and 1."""
    result = operation(*operands)
    return result.astype(float) if getattr(result, "dtype", None) == np.bool_ else result


@dataclass(frozen=True, eq=False)
class Program:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]  # positions among the nodes

    @cached_property
    def inputs_read(self) -> set[int]:
        return {node.index for node in self.nodes if isinstance(node, Input)}

    @cached_property
    def operations(self) -> list[Operation]:
        return [node.operation for node in self.nodes if isinstance(node, Call)]

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        """For each node, the earlier nodes whose values are not needed after it."""
        last_user = {
            operand: position
            for position, node in enumerate(self.nodes)
            if isinstance(node, Call)
            for operand in node.operands
        }
        last_uses: list[list[int]] = [[] for _ in self.nodes]
        for operand in last_user.keys() - self.outputs:
            last_uses[last_user[operand]].append(operand)
        return last_uses

    def evaluate(self, inputs: Sequence[Value], call: Callable[..., Value] = call_numpy) -> list[Value]:
        """Return the outputs for inputs that broadcast against each other. `call` applies each operation."""
        values: list[Value] = []
        with np.errstate(all="ignore"):  # Both sides of a branch are worked out, also where one is not defined.
            for node, finished in zip(self.nodes, self._last_uses, strict=True):
                if isinstance(node, Call):
                    values.append(call(node.operation, *[values[operand] for operand in node.operands]))
                else:
                    values.append(inputs[node.index] if isinstance(node, Input) else node.value)
                for operand in finished:
                    values[operand] = None
        return [values[output] for output in self.outputs]


class Graph:
    """A program that is being recorded. An operation that is repeated is recorded once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.assumed: dict[int, bool] = {}  # the outcome of each condition on the branch that is being recorded
        self._positions: dict[object, int] = {}

    def add(self, node: Node) -> int:
        """Return the node's position."""
        key = np.asarray(node.value).tobytes() if isinstance(node, Constant) else node
        if key not in self._positions:
            if len(self.nodes) >= MOST_NODES:
                raise Untraceable("The program is too long.")
            self._positions[key] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[key]

    def program(self, outputs: Sequence[int]) -> Program:
        """Return the nodes that these outputs need, as a program."""
        needed = set(outputs)
        for position in reversed(range(len(self.nodes))):
            node = self.nodes[position]
            if position in needed and isinstance(node, Call):
                needed.update(node.operands)
        new_positions = {old: new for new, old in enumerate(sorted(needed))}
        nodes = []
        for old in new_positions:
            node = self.nodes[old]
            if isinstance(node, Call):
                node = Call(node.operation, tuple(new_positions[operand] for operand in node.operands))
            nodes.append(node)
        return Program(tuple(nodes), tuple(new_positions[output] for output in outputs))
