"""A loss that the user gives as functions: `Objective`, and the ways of working out its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.tracing.program import Graph, Input, Program, Untraceable, Value
from sde_sim.tracing.symbols import Entries, as_symbol_array, call_on_symbols, input_array
from sde_sim.tracing.trace import flattened, trace_user_function

from .problem import Problem

Size = int | Sequence[int] | None


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Any loss F, given as Python functions. It has no dimension of its own, so a run on it needs `x0`.

    Where it can be, `stochastic_gradient` is compiled together with the optimizer. Every run checks the compiled code
    against the function itself.

    Parameters
    ----------
    loss : callable
        `loss(x)` returns F(x).
    gradient : callable
        `gradient(x)` returns ∇F(x).
    stochastic_gradient : callable
        `stochastic_gradient(x, rng)` returns the gradient of one example, drawn with that NumPy Generator.
    vectorised : bool, default False
        Whether each function takes all the paths at once, as the rows of x.

    Examples
    --------
    >>> noisy = lambda x, rng: x + rng.uniform(-1, 1, x.shape)
    >>> Objective(loss=lambda x: x @ x / 2, gradient=lambda x: x, stochastic_gradient=noisy).vectorised
    False
    """

    loss: Callable[[Array], ArrayLike]
    gradient: Callable[[Array], ArrayLike]
    stochastic_gradient: Callable[[Array, np.random.Generator], ArrayLike]
    vectorised: bool = False

    def __post_init__(self) -> None:
        for name in ("loss", "gradient", "stochastic_gradient"):
            if not callable(getattr(self, name)):
                raise InputError(f"{name} must be a function, got {getattr(self, name)!r}.")


@dataclass(frozen=True, eq=False)
class ObjectiveLoss(Problem):
    """An `Objective` as a `Problem`: it calls the user's functions on every path, and checks what they return."""

    objective: Objective
    # The same as `minibatch_gradient`, if Numba has compiled it.
    compiled_gradient: Callable[[Array, int, np.random.Generator], Array] | None = None

    def loss(self, points: Array) -> Array:
        return self._call("loss", points.shape[:1], points)

    def gradient(self, points: Array) -> Array:
        return self._call("gradient", points.shape, points)

    def example_gradient(self, points: Array, rng: object) -> Array:
        return self._call("stochastic_gradient", points.shape, points, rng)

    def minibatch_gradient(self, points: Array, batch_size: int, rng: np.random.Generator) -> Array:
        if self.compiled_gradient is not None:
            try:
                return self.compiled_gradient(np.ascontiguousarray(points), batch_size, rng)
            except Exception:  # Python shows the error better, or does not meet it.
                pass
        return np.divide(sum(self.example_gradient(points, rng) for _ in range(batch_size)), batch_size)

    def require_own_noise(self, point: Array) -> None:
        """Refuse a vectorised gradient that gives every path the same noise, for then the paths are copies of one."""
        if not self.objective.vectorised:
            return
        rng = np.random.default_rng(0)
        copies = np.tile(point, (64, 1))
        first, second = (self.example_gradient(copies, rng) for _ in range(2))
        is_random = np.abs(first - second).max(axis=0) > 0
        if (is_random & (np.ptp(first, axis=0) == 0) & (np.ptp(second, axis=0) == 0)).any():
            raise InputError(
                "stochastic_gradient gives every path the same random numbers. With vectorised=True, draw for each "
                "row of x, as in rng.normal(size=x.shape)."
            )

    def _call(self, name: str, shape: tuple[int, ...], points: Array, *arguments: object) -> Array:
        function = getattr(self.objective, name)
        points = points.copy()  # The function may work in place.
        if self.objective.vectorised:
            values = np.array(function(points, *arguments))
        else:
            values = np.array([np.array(function(x, *arguments)) for x in points])  # It may reuse its array.
        if values.dtype.kind not in "biuf":
            raise InputError(f"{name} must return real numbers, but gave values of type {values.dtype}.")
        if values.squeeze().shape != tuple(length for length in shape if length > 1):
            raise InputError(f"{name} gave shape {values.shape} for {len(points)} points in d = {points.shape[1]}.")
        return values.reshape(shape).astype(float, copy=False)


@dataclass
class _Draws:
    """The part of a NumPy Generator that can be traced. `source` gives standard numbers, by their kind and shape."""

    source: Callable[[bool, tuple[int, ...]], Value]  # The flag asks for uniform ones, and not normal ones.

    def standard_normal(self, size: Size = None) -> Value:
        return self.source(False, _as_shape(size))

    def random(self, size: Size = None) -> Value:
        return self.source(True, _as_shape(size))

    def normal(self, loc: Value = 0.0, scale: Value = 1.0, size: Size = None) -> Value:
        return loc + scale * self.source(False, _as_shape(size, loc, scale))

    def uniform(self, low: Value = 0.0, high: Value = 1.0, size: Size = None) -> Value:
        return low + (high - low) * self.source(True, _as_shape(size, low, high))


def _as_shape(size: Size, *parameters: Value) -> tuple[int, ...]:
    if size is None:
        return np.broadcast_shapes(
            *(value.shape if hasattr(value, "shape") else np.shape(value) for value in parameters)
        )
    return tuple(np.atleast_1d(size).tolist())


@dataclass(frozen=True, eq=False)
class TracedGradient:
    """`stochastic_gradient` as a program. Its inputs are the coordinates, and then its random draws."""

    loss: ObjectiveLoss
    program: Program
    size: int
    entrywise: bool  # The program is that of one coordinate, with draws of its own, and serves them all.
    uniform_draws: tuple[bool, ...]  # whether each draw is uniform, and not normal

    @classmethod
    def from_loss(cls, loss: ObjectiveLoss, size: int) -> Self | None:
        """Trace the gradient of one path, entry by entry if it allows that. Return None if it cannot be."""
        shape = (1, size) if loss.objective.vectorised else (size,)
        for entrywise in (True, False):
            kinds: list[bool] = []

            def run(function: Callable[..., Value], graph: Graph, entrywise: bool = entrywise) -> list[Value]:
                first_draw = 1 if entrywise else size
                drawn: list[bool] = []

                def source(uniform: bool, asked: tuple[int, ...]) -> Value:
                    index = first_draw + len(drawn)
                    if entrywise and asked != shape:
                        raise Untraceable("The coordinates share a draw.")
                    drawn.extend([uniform] * (1 if entrywise else math.prod(asked)))
                    if entrywise:
                        return Entries(graph, graph.add(Input(index)), shape)
                    return input_array(graph, index, asked)[()]

                x = Entries(graph, graph.add(Input(0)), shape) if entrywise else input_array(graph, 0, shape)
                value = function(x, _Draws(source))
                if any(old != new for old, new in zip(kinds, drawn, strict=False)):  # noqa: B023
                    raise Untraceable("Two branches draw numbers of different kinds.")
                kinds.extend(drawn[len(kinds) :])  # noqa: B023
                return [value] if entrywise else flattened(value, shape)

            if program := trace_user_function(loss.objective.stochastic_gradient, run, shape if entrywise else ()):
                return cls(loss, program, size, entrywise, tuple(kinds))
        return None

    def on_symbols(self, x: Value, draws: list[Value]) -> Value:
        if self.entrywise:
            return self.program.evaluate([x, *draws], call_on_symbols)[0]
        return as_symbol_array(np.array([self.program.evaluate([*x[0], *draws], call_on_symbols)], object))

    def with_same_draws(self, points: Array) -> tuple[Array, Array]:
        """Return the program's gradients at these points, and Python's for the same random numbers."""
        rng = np.random.default_rng(0)
        shape = points.shape if self.entrywise else points.shape[:1]
        draws = [rng.random(shape) if uniform else rng.standard_normal(shape) for uniform in self.uniform_draws]
        outputs = self.program.evaluate([points, *draws] if self.entrywise else [*points.T, *draws])
        traced = np.column_stack([np.broadcast_to(output, shape) for output in outputs])

        def replayed(rows: slice) -> Array:
            # Each path's numbers lie in one row, in the order in which the function asks for them.
            numbers = np.column_stack([np.empty((len(points), 0)), *draws])[rows]

            def source(uniform: bool, asked: tuple[int, ...]) -> Value:
                nonlocal numbers
                taken, numbers = np.hsplit(numbers, [math.prod(asked) // len(numbers)])
                return taken.reshape(asked)[()]

            return self.loss.example_gradient(points[rows], _Draws(source))

        if self.loss.objective.vectorised:
            return traced, replayed(slice(None))
        return traced, np.vstack([replayed(slice(row, row + 1)) for row in range(len(points))])
