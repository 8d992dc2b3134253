"""Trials of twins as dynamics: a block is one trial."""

import numpy as np

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.simulation.backends.training import Stepper, Training
from sde_sim.simulation.protocols import Block, Dynamics

from .protocol import MakeTwins, Twins

_LONGEST_CALL = 2**16  # examples


class Trial:
    """One training example is held back, and the second twin has it in place of another."""

    def __init__(self, twins: Twins, training: Training, batch: int, identical: bool, rng: np.random.Generator) -> None:
        if twins.examples < 2:
            raise InputError("Twins need at least two training examples, as one is held back.")
        self.twins = twins
        self.order = rng.permutation(twins.examples)
        self.members = np.stack([self.order[1:], self.order[1:]])  # of each twin's training set
        self.members[1, 0] = self.order[1 if identical else 0]
        self._stepper = Stepper(training)
        self._batch = batch
        self._rng = rng

    def advance(self, steps: int) -> None:
        longest = max(_LONGEST_CALL // self._batch, 1)
        for done in range(0, steps, longest):
            for table, taken in self._stepper.tables(min(longest, steps - done)):
                draws = (self._rng.random((taken, self._batch)) * self.members.shape[1]).astype(int)
                self.twins.advance(self.members.take(draws, axis=1), table)


class TwinDynamics(Dynamics[Trial]):
    activity = "Training twins"

    def __init__(self, make: MakeTwins, training: Training, batch: int, identical: bool, workers: int) -> None:
        require_memory(64 * batch, f"A batch of {batch:,} examples")
        self._make = make
        self._training = training
        self._batch = batch
        self._identical = identical
        self.workers = workers

    def launch(self, block: Block, key: int) -> Trial:
        rng = np.random.default_rng([key, block.paths.start])
        twins = self._make(self._training, rng.spawn(1)[0])
        return Trial(twins, self._training, self._batch, self._identical, rng)
