"""The array ensemble, which runs a traced step one operation at a time, on NumPy's arrays or on torch's tensors.

It serves whatever has no machine code, and any run on a torch device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.driver import Block
from sde_sim.integrate.traced_steps import NotFinite, TracedEnsemble, TracedStep
from sde_sim.tracing.evaluation import Arrays
from sde_sim.tracing.program import SHARED, Value

_VALUES_AT_ONCE = 2**17  # draws
# From a kind of draw, the paths, the first step and a number of steps, to the draws as (steps, paths, width).
DrawSource = Callable[[str, Array, int, int], Value]


class ArrayEnsemble(TracedEnsemble):
    """Without a `source` of its own, each path has the noise that it would have in machine code."""

    def __init__(
        self, step: TracedStep, start: Array, block: Block, key: int, arrays: Arrays, source: DrawSource | None = None
    ) -> None:
        self.paths = np.arange(block.paths.start, block.paths.stop)
        self._step = step
        self._key = key
        self._arrays = arrays
        self._source = source or self._counted_draws
        self._evaluate = arrays.evaluator(step.program)
        self._state = {name: arrays.array(values) for name, values in step.init(start, block.paths).items()}
        self._steps_done = 0

    def advance(self, steps: int) -> None:
        self.record(np.array([steps]))

    def record(self, looks: Array) -> Value:
        # Python's functions must not be given a NaN. Otherwise one check is enough, since what is not finite stays so.
        if self._step.why_not_compiled is not None:
            return self._take_steps(looks, checks_each=True)
        start = self._state, self._steps_done
        try:
            return self._take_steps(looks, checks_each=False)
        except NotFinite:
            if self._source == self._counted_draws:  # The same noise can be drawn again, to find the step.
                self._state, self._steps_done = start
                self._take_steps(looks, checks_each=True)
            raise

    def _take_steps(self, looks: Array, *, checks_each: bool) -> Value:
        records = []
        wanted, last = set(looks.tolist()), int(looks[-1])
        for taken, inputs in enumerate(self._inputs(last), 1):
            before = self._state
            outputs = self._evaluate(before | inputs)
            self._state = {name: self._for_each_path(outputs[name], before[name]) for name in before}
            self._steps_done += 1
            if checks_each or taken == last:
                self._require_finite(before["x"])
            if taken in wanted:
                records.append(self._points()[None])
        return self._arrays.joined(records, axis=0)

    def _inputs(self, steps: int) -> Iterator[dict[str, Value]]:
        """Yield each step's shared row and draws, which are made for many steps at once."""
        step, arrays = self._step, self._arrays
        draws = len(self.paths) * (step.widths["normal"] + step.widths["uniform"] + step.widths["given"])
        at_once = min(max(_VALUES_AT_ONCE // max(draws, 1), 1), step.longest_table)
        end = self._steps_done + steps
        for first in range(self._steps_done, end, at_once):
            count = min(at_once, end - first)
            tables = {
                kind: self._source(kind, self.paths, first, count)
                for kind in ("normal", "uniform")
                if step.widths[kind]
            }
            if step.widths[SHARED]:
                tables[SHARED] = arrays.array(step.table(first, count)[:, None])
            if step.stepper.given is not None:
                tables["given"] = arrays.array(step.stepper.given[first : first + count, self.paths])
            rows = zip(*tables.values(), strict=True) if tables else [()] * count
            yield from (dict(zip(tables, row, strict=True)) for row in rows)

    def _counted_draws(self, kind: str, paths: Array, first: int, steps: int) -> Value:
        from .numba.counted_noise import draws_of_paths  # Numba is slow to import.

        width = self._step.widths[kind]
        draws = draws_of_paths(self._key, paths, kind, first * width, steps * width, self._step.dtype)
        return self._arrays.array(draws.reshape(steps, width, len(paths)).swapaxes(1, 2))

    def _for_each_path(self, value: Value, like: Value) -> Value:
        return value if value.shape == like.shape else self._arrays.broadcast(value, like.shape)

    def _require_finite(self, before: Value) -> None:
        limit = min(self._step.stepper.largest_value, float(np.finfo(self._step.dtype).max))
        if all(abs(values).max() < limit for values in self._state.values()):
            return
        points = self._arrays.to_numpy(before).astype(float)
        is_sound = np.all([(abs(values) < limit).all(axis=1) for values in self.state().values()], axis=0)
        raise NotFinite(self._steps_done, points[~is_sound & np.isfinite(points).all(axis=1)])

    def _points(self) -> Value:
        first, *rest = (self._arrays.in_float64(self._state[name]) for name in self._step.reported)
        return sum(rest, first)

    def positions(self) -> Array:
        return self._arrays.to_numpy(self._points())

    def state(self) -> dict[str, Array]:
        return {name: self._arrays.to_numpy(values) for name, values in self._state.items()}

    def keep(self, kept: Array) -> None:
        rows = self._arrays.indices(np.flatnonzero(kept))
        self.paths = self.paths[kept]
        self._state = {name: values[rows] for name, values in self._state.items()}
