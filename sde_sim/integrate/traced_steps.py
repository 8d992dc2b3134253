"""A stepper's whole step as one program, which the Numba ensemble compiles and repeats.

The program works on a *unit*. That is one coordinate if all the functions treat each entry alone, and otherwise a whole
point. Its inputs are a row of numbers that all the paths share, the unit's state, and its random draws. Its outputs are
the next state, and then, if an event needs it, the diffusion.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec
from sde_sim.problems.objective import TracedGradient
from sde_sim.tracing.program import Graph, Input, Program, Untraceable, Value
from sde_sim.tracing.symbols import Entries, Symbol, call_on_symbols, input_array
from sde_sim.tracing.trace import flattened, trace, trace_user_function

from .solvers import Solver

DRAWS = 8  # The kernel draws this many numbers of a stream at a time. Draw k of stream s is input DRAWS · s + k.
_LONGEST_TABLE = 2**13  # steps
Tables = Callable[[int], Iterator[tuple[Array, int]]]  # as `CoefficientTable.tables`


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedStep:
    program: Program
    entrywise: bool
    shared: int  # the length of the shared row
    tables: Callable[[], Tables]  # gives each ensemble its source of those rows
    initial_state: tuple[float, ...] = ()  # of what each coordinate carries beside x
    uniform_streams: tuple[bool, ...]  # whether each of a unit's streams is uniform on (0, 1), and not normal
    draws: int = 1  # that a step takes from each stream
    diffusion_columns: int = 0  # 1 for a diffusion that acts coordinate by coordinate
    has_matrix: bool = False


class _Inputs:
    """Hands out a graph's inputs in order, as the vectors that a step works on."""

    def __init__(self, graph: Graph, size: int, entrywise: bool) -> None:
        self._graph = graph
        self._size = size
        self._entrywise = entrywise
        self.count = 0

    def number(self) -> Symbol:
        self.count += 1
        return self.at(self.count - 1, varies=False)

    def vector(self) -> Value:
        """Return a value for each coordinate, with the shape (1, size) unless they are all one symbol."""
        if self._entrywise:
            self.count += 1
            return self.at(self.count - 1)
        self.count += self._size
        return input_array(self._graph, self.count - self._size, (1, self._size))

    def at(self, index: int, varies: bool = True) -> Symbol:
        node = self._graph.add(Input(index))
        return Entries(self._graph, node, (self._size,), varies) if self._entrywise else Symbol(self._graph, node)

    def draw(self, stream: int, index: int = 0) -> Symbol:
        """Return one of a step's draws. They follow all the other inputs, so ask for those first."""
        return self.at(self.count + DRAWS * stream + index)

    def outputs(self, value: Value, shape: tuple[int, ...]) -> list[Value]:
        return [value] if self._entrywise else flattened(np.broadcast_to(np.array(value, object), shape), shape)


def trace_solver(solver: Solver, *, with_diffusion: bool) -> TracedStep | None:
    """Return None if a term could not be traced, or the step is too long."""
    sde = solver.sde
    if not sde.is_traced:
        return None
    streams = 1 if sde.entrywise else sde.noises
    columns = sde.noises if sde.has_matrix else 1

    def run(graph: Graph) -> list[Value]:
        inputs = _Inputs(graph, sde.dim, sde.entrywise)
        t: Value = inputs.number()
        x = inputs.vector()
        normals: list[Value] = []
        for index in range(solver.brownian.draws):
            draws = [inputs.draw(stream, index) for stream in range(streams)]
            normals.append(draws[0] if sde.entrywise else np.array([draws]).view(type(x)))
        outputs = inputs.outputs(solver.step(t, x, solver.brownian.increment(0, normals)), (1, sde.dim))
        if with_diffusion:
            outputs += inputs.outputs(sde.diffusion(t, x), (1, sde.dim, columns) if sde.has_matrix else (1, sde.dim))
        return outputs

    def times() -> Tables:
        done = 0

        def tables(steps: int) -> Iterator[tuple[Array, int]]:
            nonlocal done
            for begin in range(0, steps, _LONGEST_TABLE):
                taken = min(steps - begin, _LONGEST_TABLE)
                yield solver.time_at(np.arange(done, done + taken, dtype=float))[:, None].copy(), taken
                done += taken

        return tables

    try:
        program = trace(run, (sde.dim,) if sde.entrywise else ())
    except Untraceable:
        return None
    return TracedStep(
        program=program,
        entrywise=sde.entrywise,
        shared=1,
        tables=times,
        uniform_streams=(False,) * streams,
        draws=solver.brownian.draws,
        diffusion_columns=columns if with_diffusion else 0,
        has_matrix=sde.has_matrix,
    )


def trace_rule(spec: OptimizerSpec) -> Program | None:
    """Trace an update. Its inputs are a row of its table, lr_scale, weight_decay, x, the gradient and the state."""
    rule = spec.rule
    columns = _table_width(spec)

    def run(update: Callable[..., Value], graph: Graph) -> list[Value]:
        symbols = list(input_array(graph, 0, (columns + 4 + len(rule.state),)))
        c = rule.settings(symbols[:columns], *symbols[columns : columns + 2])
        return flattened(update(c, *symbols[columns + 2 :]), (1 + len(rule.state),))

    return trace_user_function(rule.update, run)


def trace_optimizer(gradient: TracedGradient, spec: OptimizerSpec, batch_size: int) -> TracedStep | None:
    """Return None if the rule cannot be traced, or the step is too long."""
    rule = trace_rule(spec)
    if rule is None:
        return None
    size = gradient.size
    streams = len(gradient.uniform_draws)
    examples = batch_size if streams else 1  # Without draws they are all the same.

    def run(graph: Graph) -> list[Value]:
        inputs = _Inputs(graph, size, gradient.entrywise)
        row = [inputs.number() for _ in range(_table_width(spec))]
        x, *state = (inputs.vector() for _ in range(1 + len(spec.rule.state)))
        total: Value = None
        for example in range(examples):
            one = gradient.on_symbols(x, [inputs.draw(example * streams + stream) for stream in range(streams)])
            total = one if total is None else total + one
        mean = total / examples if examples > 1 else total
        change, *state = rule.evaluate([*row, spec.scale, spec.decay, x, mean, *state], call_on_symbols)
        return [output for value in (x + change, *state) for output in inputs.outputs(value, (1, size))]

    try:
        program = trace(run, (size,) if gradient.entrywise else ())
    except Untraceable:
        return None
    return TracedStep(
        program=program,
        entrywise=gradient.entrywise,
        shared=_table_width(spec),
        tables=lambda: CoefficientTable(spec).tables,
        initial_state=tuple(spec.rule.state.values()),
        uniform_streams=gradient.uniform_draws * examples or (False,),
    )


def _table_width(spec: OptimizerSpec) -> int:
    return sum(width or 1 for _, width in spec.rule.widths)
