"""What a stability experiment asks of a pair of models.

Trials of twins as dynamics: a block is one trial.

How far twins have drifted apart, and the constants that the stability bounds need.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError
from sde_sim.integrate.driver import Block, Observer
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec

SECOND_MOMENT = "v"  # the state that the stability paper follows; for a rule without it, it counts as zero


class Twins(Protocol):
    """Two models with equal weights at first, and one pool of training examples."""

    examples: int  # in the pool

    def advance(self, rows: Array, table: Array) -> None:
        """`rows` is (2, steps, batch): the examples of each twin's minibatches."""

    def distances(self) -> tuple[dict[str, float], float]:
        """Between the weights, by layer, and between the second moments."""

    def losses(self, members: Array) -> tuple[float, float]:
        """The first twin's mean loss on these examples of the pool, and on the test set."""

    def least_second_moment(self) -> float: ...

    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        """One example's loss and gradient norm, and how fast the gradient changes over `reach` along itself."""


MakeTwins = Callable[[OptimizerSpec, np.random.Generator], Twins]


_LONGEST_CALL = 2**16  # examples


class Trial:
    """One training example is held back, and the second twin has it in place of another."""

    def __init__(
        self, twins: Twins, training: OptimizerSpec, batch: int, identical: bool, rng: np.random.Generator
    ) -> None:
        if twins.examples < 2:
            raise InputError("Twins need at least two training examples, as one is held back.")
        self.twins = twins
        self.order = rng.permutation(twins.examples)
        self.members = np.stack([self.order[1:], self.order[1:]])  # of each twin's training set
        self.members[1, 0] = self.order[1 if identical else 0]
        self._stepper = CoefficientTable(training)
        self._batch = batch
        self._rng = rng

    def advance(self, steps: int) -> None:
        longest = max(_LONGEST_CALL // self._batch, 1)
        for done in range(0, steps, longest):
            for table, taken in self._stepper.tables(min(longest, steps - done)):
                draws = (self._rng.random((taken, self._batch)) * self.members.shape[1]).astype(int)
                self.twins.advance(self.members.take(draws, axis=1), table)


_PROBED_RECORDS = 10
_PROBED_EXAMPLES = 32
_REACH = 0.1  # of the secant that estimates L; a much shorter one would measure a ReLU's kinks


@dataclass(frozen=True, eq=False)
class Curves:
    """Each is (trials, records)."""

    layers: dict[str, Array]
    v_distance: Array
    train_loss: Array
    test_loss: Array


class TwinDistances(Observer[Trial, Curves]):
    def __init__(self, save_steps: list[int], trials: int) -> None:
        self._records = {step: record for record, step in enumerate(save_steps)}
        self._shape = trials, len(save_steps)
        self._curves = Curves({}, *np.zeros((3, *self._shape)))

    def save_steps(self) -> list[int]:
        return list(self._records)

    def observe(self, block: Block, ensemble: Trial, step: int) -> None:
        layers, v_distance = ensemble.twins.distances()
        train_loss, test_loss = ensemble.twins.losses(ensemble.members[0])
        if not math.isfinite(sum(layers.values()) + v_distance + train_loss):
            raise DivergenceError(f"The twins diverged by step {step:,}. Lower lr, or raise eps if it is 0.")
        place = block.paths.start, self._records[step]
        self._curves.v_distance[place] = v_distance
        self._curves.train_loss[place] = train_loss
        self._curves.test_loss[place] = test_loss
        for name, distance in layers.items():
            if name not in self._curves.layers:
                self._curves.layers.setdefault(name, np.zeros(self._shape))  # another thread may get there first
            self._curves.layers[name][place] = distance

    def result(self) -> Curves:
        return self._curves


@dataclass(frozen=True)
class Extremes:
    examples: int
    loss: float  # the largest |f|
    slope: float  # the largest ‖∇f‖
    change: float  # the gradient's largest rate of change
    least_v: float


class TwinExtremes(Observer[Trial, Extremes]):
    def __init__(self, save_steps: list[int], trials: int) -> None:
        self._save_steps = save_steps
        self._probed = {save_steps[round(record)] for record in np.linspace(0, len(save_steps) - 1, _PROBED_RECORDS)}
        self._largest = np.zeros((trials, 3))
        self._least_v = np.full(trials, math.inf)
        self._examples = 0

    def save_steps(self) -> list[int]:
        return self._save_steps

    def observe(self, block: Block, ensemble: Trial, step: int) -> None:
        trial = block.paths.start
        self._examples = ensemble.members.shape[1]
        if step:
            self._least_v[trial] = min(self._least_v[trial], ensemble.twins.least_second_moment())
        if step in self._probed:
            found = [ensemble.twins.probe(row, _REACH) for row in ensemble.order[:_PROBED_EXAMPLES]]
            self._largest[trial] = np.maximum(self._largest[trial], np.abs(found).max(axis=0))

    def result(self) -> Extremes:
        loss, slope, change = self._largest.max(axis=0).tolist()
        return Extremes(self._examples, loss, slope, change, float(self._least_v.min()))
