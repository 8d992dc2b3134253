"""The one loop that steps every kind of run.

The paths of a run are cut into blocks. `drive` starts an ensemble for each block, advances it, and lets observers
look at it on the way. It also takes care of threads, of the progress display and of Ctrl-C.
"""

import bisect
import heapq
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.progress import Progress

Announce = Callable[[str], None]  # prints a message beside the progress display
Session = Callable[[Announce], AbstractContextManager[object]]  # prepares a machine, and holds it during a run
_CALL_SECONDS = 0.04  # Calls to `advance` grow until they take this long, so Ctrl-C waits about twice as long.
_FIRST_CALL = 4e6  # updates
_MOST_LOOKS = 2**13
_RECORDED_VALUES = 2**16  # in one call, so that they stay in the cache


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


class PathEnsemble(ABC):
    """An ensemble whose paths are points."""

    @abstractmethod
    def advance(self, steps: int) -> None: ...

    @abstractmethod
    def positions(self) -> Array:
        """Return the present points, with shape (paths, coordinates)."""

    def record(self, looks: Array) -> Any:
        """Take `looks[-1]` steps, and return the points after each of `looks`, as (looks, paths, coordinates).

        They are in float64, and an ensemble on a torch device leaves them there.
        """
        records = []
        for steps in np.diff(looks, prepend=0).tolist():
            self.advance(steps)
            records.append(self.positions())
        return np.array(records) if len(records) > 1 else records[0][None]


class FusedEnsemble(PathEnsemble):
    """An ensemble that sums the moments of its points as it goes, which is nearly free inside its kernel."""

    @abstractmethod
    def begin_observing(self) -> None:
        """Start to sum the moments."""

    @abstractmethod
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
        """Return whether this block need not go on."""
        return False

    @property
    def share_done(self) -> float:
        """The progress of an observer that expects to be done before the last step, from 0 to 1."""
        return 0.0


class PointObserver(ABC, Generic[Result_co]):
    """An observer that needs only the points. It is given those of many steps at once, which a kernel has recorded."""

    steps: Sequence[int]  # after which it looks, in rising order; step zero is the start
    takes_tensors = False  # If so, the points stay on a torch device. They are not the observer's to keep or change.

    def wants(self, block: Block) -> bool:
        return True

    @abstractmethod
    def observe(self, block: Block, indices: slice, points: Array) -> None:
        """Take the points after `steps[indices]`, with the shape (steps, paths, coordinates)."""

    @abstractmethod
    def result(self) -> Result_co: ...


def drive(
    launch: Callable[[Block], EnsembleT],
    observers: Sequence[Observer[EnsembleT, object] | PointObserver[object]],
    blocks: Sequence[Block],
    *,
    steps: int,
    progress: bool | None,
    activity: str = "Simulating",
    workers: int = 1,
    session: Session = nullcontext,
    path_cost: float = math.inf,
) -> None:
    """Launch an ensemble for each block, and advance it for `steps` steps, or until an observer is done with it.

    `activity` names the run in the progress display. At most `workers` blocks are stepped at once. `path_cost` is the
    work of one step of one path, if that is known, and sizes the first call.
    """
    with Progress(progress, activity) as display, session(display.announce):
        display.restart()
        driver = _Driver(launch, observers, steps, steps * sum(block.size for block in blocks), path_cost)
        if min(workers, len(blocks)) > 1:
            driver.run_on_threads(blocks, display, workers)
        else:
            driver.run_in_this_thread(blocks, display)


class _Driver(Generic[EnsembleT]):
    def __init__(
        self,
        launch: Callable[[Block], EnsembleT],
        observers: Sequence[Observer[EnsembleT, object] | PointObserver[object]],
        steps: int,
        updates: int,
        path_cost: float,
    ) -> None:
        self._launch = launch
        self._observers = [each for each in observers if isinstance(each, Observer)]
        self._point_observers = [each for each in observers if isinstance(each, PointObserver)]
        self._steps = steps
        self._path_cost = path_cost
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
        sampler = _Sampler(ensemble, block, [each for each in self._point_observers if each.wants(block)])
        step = 0
        steps_per_call = max(int(_FIRST_CALL / (self._path_cost * block.shape[0])), 1)
        stops = heapq.merge(*(zip(each.save_steps(), repeat(i)) for i, each in enumerate(self._observers)))
        with np.errstate(over="ignore", invalid="ignore"):  # Each kind of run reports its own divergence.
            sampler.show_start()
            for stop, index in chain(stops, [(self._steps, -1)]):
                while step < stop:
                    began = time.perf_counter()
                    taken = sampler.advance(step, min(steps_per_call, stop - step))
                    if taken == steps_per_call and time.perf_counter() - began < _CALL_SECONDS:
                        steps_per_call *= 2
                    step += taken
                    report(taken * block.size)
                if index >= 0:
                    self._observers[index].observe(block, ensemble, step)
                    if self._observers[index].done(block):
                        return

    def _share_done(self) -> float:
        return max([self._updates_done / self._updates, *(observer.share_done for observer in self._observers)])


class _Sampler:
    """Advances one block, and hands each `PointObserver` the points of its own steps."""

    def __init__(self, ensemble: Any, block: Block, observers: list[PointObserver[object]]) -> None:
        self._ensemble = ensemble
        self._block = block
        self._shown = dict.fromkeys(observers, 0)  # how many of its steps each has seen
        self._most_looks = min(max(_RECORDED_VALUES // block.size, 1), _MOST_LOOKS)

    def show_start(self) -> None:
        for observer, indices in self._due(0).items():
            points = self._ensemble.positions()[None]
            observer.observe(self._block, indices, points)
            self._shown[observer] = indices.stop

    def _due(self, last_step: int) -> dict[PointObserver[object], slice]:
        ends = {observer: bisect.bisect_right(observer.steps, last_step) for observer in self._shown}
        return {each: slice(shown, ends[each]) for each, shown in self._shown.items() if ends[each] > shown}

    def advance(self, step: int, most_steps: int) -> int:
        """Go on from this step, for no longer than the records fit in the cache. Return the steps taken."""
        end = step + most_steps
        for observer, shown in self._shown.items():
            if shown + self._most_looks < len(observer.steps):
                end = min(end, observer.steps[shown + self._most_looks - 1])
        due = self._due(end)
        if not due:
            self._ensemble.advance(end - step)
            return end - step
        own_looks = [_as_array(observer.steps[indices]) - step for observer, indices in due.items()]
        looks, places = _merged(own_looks)
        records = self._ensemble.record(looks)
        for (observer, indices), own in zip(due.items(), places, strict=True):
            is_unbroken = (own[1:] - own[:-1] == 1).all()  # A slice then spares a copy.
            points = records[slice(own[0], own[-1] + 1) if is_unbroken else own]
            is_foreign = not (observer.takes_tensors or isinstance(points, np.ndarray))
            observer.observe(self._block, indices, points.cpu().numpy() if is_foreign else points)
            self._shown[observer] = indices.stop
        return int(looks[-1])


def _merged(lists: list[Array]) -> tuple[Array, list[Array]]:
    """Return the union of some rising lists, and each list's places in it. On such lists np.unique is much slower."""
    together = np.concatenate(lists)
    order = together.argsort(kind="stable")
    rising = together[order]
    is_new = np.concatenate([[True], rising[1:] > rising[:-1]])
    places = np.empty_like(order)
    places[order] = is_new.cumsum() - 1
    ends = list(accumulate(map(len, lists)))
    return rising[is_new], [places[end - len(each) : end] for each, end in zip(lists, ends, strict=True)]


def _as_array(steps: Sequence[int]) -> Array:
    return np.arange(steps.start, steps.stop, steps.step) if isinstance(steps, range) else np.asarray(steps)
