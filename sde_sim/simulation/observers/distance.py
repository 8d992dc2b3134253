"""How far twins have drifted apart, and the constants that the stability bounds need."""

import math
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError
from sde_sim.simulation.dynamics.twins.trial import Trial
from sde_sim.simulation.protocols import Block, Observer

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
    def __init__(self, marks: list[int], trials: int) -> None:
        self._records = {step: record for record, step in enumerate(marks)}
        self._shape = trials, len(marks)
        self._curves = Curves({}, *np.zeros((3, *self._shape)))

    def marks(self) -> list[int]:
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
    def __init__(self, marks: list[int], trials: int) -> None:
        self._marks = marks
        self._probed = {marks[round(record)] for record in np.linspace(0, len(marks) - 1, _PROBED_RECORDS)}
        self._largest = np.zeros((trials, 3))
        self._least_v = np.full(trials, math.inf)
        self._examples = 0

    def marks(self) -> list[int]:
        return self._marks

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
