"""Paths whose gradients come from Python, one step at a time. Only the rule and the sums are compiled."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.optimizers.spec import CoefficientTable, OptimizerSpec
from sde_sim.problems import Problem

from .backends.numba.cross_moments import RowSums
from .backends.numba.optimizer.rules import OptimizerState
from .driver import Block


class ArrayPaths:
    def __init__(
        self,
        problem: Problem,
        batch: int,
        training: OptimizerSpec,
        start: Array,
        block: Block,
        rng: np.random.Generator,
    ) -> None:
        self._problem = problem
        self._batch = batch
        self._rng = rng
        self._stepper = CoefficientTable(training)
        self._mover = OptimizerState(training.rule, np.tile(training.groups(block.coordinates), len(start)))
        self._block = block
        self._sums: RowSums | None = None
        self.x = np.array(start, order="C")
        # Of the latest step:
        self.before = self.x
        self.gradients = np.zeros(start.shape)
        self.lr = 0.0

    def state(self, name: str) -> Array:
        return self._mover.state[name].reshape(self.x.shape)

    def keep(self, paths: Array) -> None:
        """Drop the others. Only for paths whose moments are not summed."""
        self._mover.keep(np.repeat(paths, self.x.shape[1]))
        self.x = self.x[paths]

    def advance(self, steps: int) -> None:
        self._stepper.advance(steps, self._take)

    def _take(self, table: Array, steps: int) -> int:
        for step in range(steps):
            self.before = self.x.copy()
            self.gradients = self._problem.gradients(self.x, self._batch, self._rng)
            self.lr = table[min(step, len(table) - 1), 0]
            if not self._mover.move(table, step, self.x.ravel(), self.gradients.ravel(), self._stepper.runaway):
                return step
            if self._sums is not None:
                self._sums.add(self.x)
        return steps

    def begin_observing(self) -> None:
        self._sums = RowSums(self._block, self.x[0])

    def positions(self) -> Array:
        return self.x

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return self._sums.moments(last)
