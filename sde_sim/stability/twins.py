"""*Twins*: two copies of a model that start from the same weights, and train on data that differ in one example.

This file has what an experiment asks of a pair of twins, one trial of it, and the observers that measure a trial.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError
from sde_sim.integrate.driver import Block, Observer
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec

SECOND_MOMENT = "v"  # the state that the stability paper follows; for a rule without it, it counts as zero
_LONGEST_CALL = 2**16  # examples
_PROBED_RECORDS = 10
_PROBED_EXAMPLES = 32
_SECANT_LENGTH = 0.1  # for the estimate of L; a much shorter one would measure a ReLU's kinks


class Distances(NamedTuple):
    by_layer: dict[str, float]  # between the weights
    v: float  # between the second moments


class Losses(NamedTuple):
    train: float
    test: float  # NaN without a test set


class Probe(NamedTuple):
    """What one example shows of the bounds' constants."""

    loss: float
    gradient_norm: float
    smoothness: float  # how fast the gradient changes along its own direction


class Twins(Protocol):
    """A pair of twins, with one pool of training examples."""

    examples: int  # in the pool

    def table(self, rows: Array) -> Array:
        """Return the table that `advance` reads, from that of an `OptimizerSpec`."""

    def advance(self, rows: Array, table: Array) -> None:
        """Train both twins. `rows` holds their minibatches, as (2, steps, batch), and `table` the coefficients."""

    def distances(self) -> Distances: ...

    def losses(self, members: Array) -> Losses:
        """Return the first twin's mean loss on these examples of the pool, and on the test set."""

    def least_second_moment(self) -> float: ...

    def probe(self, row: int, distance: float) -> Probe:
        """Evaluate the first twin on one example, and again this far along that example's gradient."""


MakeTwins = Callable[[OptimizerSpec, np.random.Generator], Twins]


class Trial:
    """One run of a pair of twins. An example is held back, and the second twin has it in place of another."""

    def __init__(
        self, twins: Twins, spec: OptimizerSpec, batch: int, identical: bool, rng: np.random.Generator
    ) -> None:
        if twins.examples < 2:
            raise InputError("Twins need at least two training examples, as one is held back.")
        self.twins = twins
        self.order = rng.permutation(twins.examples)
        self.members = np.stack([self.order[1:], self.order[1:]])  # of each twin's training set
        self.members[1, 0] = self.order[1 if identical else 0]
        self._coefficients = CoefficientTable(spec, twins.table)
        self._batch = batch
        self._rng = rng

    def advance(self, steps: int) -> None:
        longest = max(_LONGEST_CALL // self._batch, 1)
        for done in range(0, steps, longest):
            for table, taken in self._coefficients.tables(min(longest, steps - done)):
                draws = (self._rng.random((taken, self._batch)) * self.members.shape[1]).astype(int)
                self.twins.advance(self.members.take(draws, axis=1), table)


@dataclass(frozen=True, eq=False)
class Curves:
    """What `TwinDistances` records. Each array is (trials, records)."""

    layers: dict[str, Array]
    v_distance: Array
    train_loss: Array
    test_loss: Array


class TwinDistances(Observer[Trial, Curves]):
    """Records how far the twins have drifted apart, and the first one's losses. Each block is one trial."""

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
        index = block.paths.start, self._records[step]
        self._curves.v_distance[index] = v_distance
        self._curves.train_loss[index] = train_loss
        self._curves.test_loss[index] = test_loss
        for name, distance in layers.items():
            if name not in self._curves.layers:
                self._curves.layers.setdefault(name, np.zeros(self._shape))  # another thread may get there first
            self._curves.layers[name][index] = distance

    def result(self) -> Curves:
        return self._curves


@dataclass(frozen=True)
class Extremes:
    examples: int
    loss: float  # the largest |f|
    gradient_norm: float  # the largest ‖∇f‖
    smoothness: float  # the gradient's largest rate of change
    least_v: float


class TwinExtremes(Observer[Trial, Extremes]):
    """Records the extreme values that estimate the constants of the stability bounds."""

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
            probes = [ensemble.twins.probe(row, _SECANT_LENGTH) for row in ensemble.order[:_PROBED_EXAMPLES]]
            self._largest[trial] = np.maximum(self._largest[trial], np.abs(probes).max(axis=0))

    def result(self) -> Extremes:
        loss, gradient_norm, smoothness = self._largest.max(axis=0).tolist()
        return Extremes(self._examples, loss, gradient_norm, smoothness, float(self._least_v.min()))
