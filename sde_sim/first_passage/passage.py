"""Driving paths until they have left, or until the time or the work is spent."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import announcing_compilation
from sde_sim.integrate.driver import Announce, Block, Observer

from .leavers import Leavers

_GROWTH = 1.1  # between two looks


@dataclass
class Escaping:
    leavers: Callable[[Block], Leavers]
    backend: str
    cost: float  # of one path's step, in diagonal updates
    overhead: float = 0.0  # of a step, likewise
    workers: int = 1
    activity = "Waiting for the paths to leave"

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        return announcing_compilation(announce)

    def launch(self, block: Block, key: int) -> Leavers:
        return self.leavers(block)


@dataclass(frozen=True, eq=False)
class Passages:
    left_in: Array
    last_inside: Array
    watched: int  # steps


class FirstPassage(Observer[Leavers, Passages]):
    def __init__(self, shape: tuple[int, int], steps: int, work: float, first_look: int) -> None:
        """A block stops after these steps, or once it has reported this work."""
        self._steps = steps
        self._work = work
        self._first_look = first_look
        self._left_in = np.empty(shape[0])
        self._last_inside = np.empty(shape)
        self._finished: set[int] = set()
        self._watched = 0
        self._gone: dict[int, int] = {}  # by each block's first path
        self._spent = 0.0
        self._lock = threading.Lock()

    def save_steps(self) -> Iterator[int]:
        step = 0
        while step < self._steps:
            step = min(max(step + self._first_look, int(_GROWTH * step)), self._steps)
            yield step

    def observe(self, block: Block, ensemble: Leavers, step: int) -> None:
        inside = ensemble.tally()
        self._gone[block.paths.start] = block.shape[0] - inside
        self._spent = ensemble.work / self._work
        if inside and step < self._steps and ensemble.work < self._work:
            return
        self._left_in[block.paths] = ensemble.left_in
        self._last_inside[block.paths] = ensemble.last_inside
        with self._lock:
            self._finished.add(block.paths.start)
            self._watched = max(self._watched, step)

    def done(self, block: Block) -> bool:
        return block.paths.start in self._finished

    @property
    def share_done(self) -> float:
        return min(max(sum(self._gone.copy().values()) / len(self._left_in), self._spent), 1.0)

    def result(self) -> Passages:
        return Passages(self._left_in, self._last_inside, self._watched)
