"""The one loop that steps every kind of run.

The paths of a run are cut into blocks. `drive` starts an ensemble for each block, advances it, and lets observers
look at it on the way. It also takes care of threads, of the progress display and of Ctrl-C.
"""

import heapq
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.progress import Progress

Announce = Callable[[str], None]  # prints a message beside the progress display
Session = Callable[[Announce], AbstractContextManager[object]]  # prepares a machine, and holds it during a run
_CALL_SECONDS = 0.04  # Calls to `advance` grow until they take this long, so Ctrl-C waits about twice as long.


@dataclass(frozen=True, eq=False)
class Block:
    """The share of a run that one thread steps from start to end: some groups of paths, in some coordinates.

    Error bars come from the spread between groups of paths, so a block always holds whole groups.
    """

    coordinates: slice
    edges: Array  # the first path of each group, and then one past the last path

    @property
    def paths(self) -> slice:
        return slice(int(self.edges[0]), int(self.edges[-1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.paths.stop - self.paths.start, self.coordinates.stop - self.coordinates.start

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class Ensemble(Protocol):
    """The paths of one block, with their clock and their noise."""

    def advance(self, steps: int) -> None:
        """Take this many steps. The paths must not depend on how a run's steps are divided among calls."""


class PathEnsemble(Ensemble, Protocol):
    """An ensemble whose paths are points. It sums their moments as it goes, which is nearly free inside a kernel."""

    def positions(self) -> Array:
        """Return the present points, with shape (paths, coordinates)."""

    def begin_observing(self) -> None:
        """Start to sum the moments."""

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        """Return each group's mean so far, and its variances or its covariance about that mean.

        The caller may overwrite both. If this is the `last` call, the ensemble may overwrite its sums.
        """


EnsembleT = TypeVar("EnsembleT", bound=Ensemble)
Ensemble_contra = TypeVar("Ensemble_contra", bound=Ensemble, contravariant=True)
Result_co = TypeVar("Result_co", covariant=True)


class Observer(ABC, Generic[Ensemble_contra, Result_co]):
    """An observer reduces paths to numbers as they go. Several threads may call it at once, each with its own block."""

    @abstractmethod
    def save_steps(self) -> Iterable[int]:
        """Return the steps after which to call `observe`, in rising order. Step zero is the start."""

    @abstractmethod
    def observe(self, block: Block, ensemble: Ensemble_contra, step: int) -> None: ...

    @abstractmethod
    def result(self) -> Result_co: ...

    def done(self, block: Block) -> bool:
        """Return whether this block need not go on. A block stops once every observer is done with it."""
        return False

    @property
    def share_done(self) -> float:
        """The progress of an observer that expects to be done before the last step, from 0 to 1."""
        return 0.0


def drive(
    launch: Callable[[Block], EnsembleT],
    observers: Sequence[Observer[EnsembleT, object]],
    blocks: Sequence[Block],
    *,
    steps: int,
    progress: bool | None,
    activity: str = "Simulating",
    workers: int = 1,
    session: Session = nullcontext,
) -> None:
    """Launch an ensemble for each block, and advance it for as long as an observer wants to see it.

    `steps` is the length of the run and `activity` its name, both for the progress display.
    At most `workers` blocks are stepped at once.
    """
    with Progress(progress, activity) as display, session(display.announce):
        display.restart()
        driver = _Driver(launch, observers, updates=steps * sum(block.size for block in blocks))
        if min(workers, len(blocks)) > 1:
            driver.run_on_threads(blocks, display, workers)
        else:
            driver.run_in_this_thread(blocks, display)


class _Driver(Generic[EnsembleT]):
    def __init__(
        self, launch: Callable[[Block], EnsembleT], observers: Sequence[Observer[EnsembleT, object]], updates: int
    ) -> None:
        self._launch = launch
        self._observers = observers
        self._updates = updates  # steps × paths × coordinates, in the whole run
        self._updates_done = 0

    def run_in_this_thread(self, blocks: Sequence[Block], display: Progress) -> None:
        def report(updates: int) -> None:
            self._updates_done += updates
            display.update(self._share_done())

        for block in blocks:
            self._run_block(block, report)

    def run_on_threads(self, blocks: Sequence[Block], display: Progress, workers: int) -> None:
        stop = threading.Event()
        counter_lock = threading.Lock()

        def report(updates: int) -> None:
            with counter_lock:
                self._updates_done += updates
            if stop.is_set():
                raise CancelledError

        with ThreadPoolExecutor(workers) as pool:
            try:
                running = {pool.submit(self._run_block, block, report) for block in blocks}
                while running:
                    finished, running = wait(running, 0.1, FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    display.update(self._share_done())
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def _run_block(self, block: Block, report: Callable[[int], None]) -> None:
        ensemble = self._launch(block)
        size = block.size
        step = 0
        steps_per_call = 1
        observations = heapq.merge(*(self._observations(index, block) for index in range(len(self._observers))))
        with np.errstate(over="ignore", invalid="ignore"):  # Each kind of run reports its own divergence.
            for save_step, index in observations:
                while step < save_step:
                    taken = min(steps_per_call, save_step - step)
                    began = time.perf_counter()
                    ensemble.advance(taken)
                    if taken == steps_per_call and time.perf_counter() - began < _CALL_SECONDS:
                        steps_per_call *= 2
                    step += taken
                    report(taken * size)
                self._observers[index].observe(block, ensemble, step)

    def _observations(self, index: int, block: Block) -> Iterator[tuple[int, int]]:
        """Yield (step, index) for each step at which the observer with this index still wants to see the block."""
        observer = self._observers[index]
        for step in observer.save_steps():
            if observer.done(block):
                return
            yield step, index

    def _share_done(self) -> float:
        return max(self._updates_done / self._updates, *(observer.share_done for observer in self._observers))
