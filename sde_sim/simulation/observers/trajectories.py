"""The paths themselves, at some steps."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.protocols import Block, Observer, Paths


class Trajectories(Observer[Paths, Array]):
    """The result is (marks, paths, coordinates)."""

    def __init__(self, marks: range, paths: int, size: int) -> None:
        self._marks = marks
        self._states = np.empty((len(marks), paths, size))

    def marks(self) -> range:
        return self._marks

    def observe(self, block: Block, ensemble: Paths, step: int) -> None:
        self._states[self._marks.index(step), block.paths, block.coordinates] = ensemble.positions()

    def result(self) -> Array:
        return self._states
