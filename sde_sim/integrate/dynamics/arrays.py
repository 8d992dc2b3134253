"""A rule on any problem, one step at a time: the plain path for whatever has no fused kernel."""

from typing import Protocol

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import Capacity
from sde_sim.integrate.driver import Block, PathEnsemble
from sde_sim.laws.gaussian import Provenance
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems import Problem

from .paths import Description, PathDynamics

_ANY_SIZE = 2**62


class SteppedPaths(PathEnsemble, Protocol):
    """Paths that show their latest step."""

    before: Array
    x: Array
    gradients: Array
    lr: float

    def state(self, name: str) -> Array: ...


class ArrayDynamics(PathDynamics[SteppedPaths]):
    """One block in one thread, as a problem's functions are Python and draw from one Generator."""

    coupled = True

    def __init__(
        self, problem: Problem, optimizer: Optimizer, training: OptimizerSpec, start: Array, rng: np.random.Generator
    ) -> None:
        self._problem = problem
        self._batch = optimizer.batch_size
        self._training = training
        self._rng = rng
        self.start = start
        self.activity = f"Running {optimizer.label}"
        self.description = Description(
            method="optimizer",
            backend="arrays",
            dtype="float64",
            dt=optimizer.lr,
            provenance=Provenance(optimizer=optimizer.name),
        )

    @property
    def capacity(self) -> Capacity:
        return Capacity(1, _ANY_SIZE, _ANY_SIZE)

    def launch(self, block: Block, key: int) -> SteppedPaths:
        from sde_sim.integrate.array_paths import ArrayPaths

        return ArrayPaths(self._problem, self._batch, self._training, self.start_of(block), block, self._rng)
