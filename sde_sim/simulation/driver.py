"""The one loop that steps every kind of run: short calls, threads, progress and Ctrl-C."""

import heapq
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

import numpy as np

from sde_sim._support.progress import Progress

from .protocols import Block, Dynamics, Ensemble, Observer

_CALL_SECONDS = 0.04  # calls grow until they take this long, so Ctrl-C waits about twice this
Moving = TypeVar("Moving", bound=Ensemble)


def drive(
    dynamics: Dynamics[Moving],
    observers: Sequence[Observer[Moving, Any]],
    blocks: Sequence[Block],
    *,
    steps: int,
    key: int,
    progress: bool | None,
) -> None:
    """Step each block for as long as an observer has a mark left. `steps`, the last mark, scales the progress."""
    with Progress(progress, dynamics.activity) as display, dynamics.session(display.announce):
        display.restart()
        drive = _Drive(dynamics, observers, key, steps * sum(map(_states, blocks)))
        if min(dynamics.workers, len(blocks)) > 1:
            drive.on_threads(blocks, display)
        else:
            drive.in_this_thread(blocks, display)


def _states(block: Block) -> int:
    return block.shape[0] * block.shape[1]


class _Drive(Generic[Moving]):
    def __init__(
        self, dynamics: Dynamics[Moving], observers: Sequence[Observer[Moving, Any]], key: int, updates: int
    ) -> None:
        self._dynamics = dynamics
        self._observers = observers
        self._key = key
        self._updates = updates
        self._done = 0

    def _share_done(self) -> float:
        return max(self._done / self._updates, *(observer.share_done for observer in self._observers))

    def in_this_thread(self, blocks: Sequence[Block], display: Progress) -> None:
        def report(updates: int) -> None:
            self._done += updates
            display.update(self._share_done())

        for block in blocks:
            self._run_block(block, report)

    def on_threads(self, blocks: Sequence[Block], display: Progress) -> None:
        stop = threading.Event()
        counting = threading.Lock()

        def report(updates: int) -> None:
            with counting:
                self._done += updates
            if stop.is_set():
                raise CancelledError

        with ThreadPoolExecutor(self._dynamics.workers) as pool:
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
        ensemble = self._dynamics.launch(block, self._key)
        states = _states(block)
        step = 0
        call = 1
        agenda = heapq.merge(*(self._marks(index, block) for index in range(len(self._observers))))
        with np.errstate(over="ignore", invalid="ignore"):  # each kind of run reports its own divergence
            for mark, index in agenda:
                while step < mark:
                    taken = min(call, mark - step)
                    began = time.perf_counter()
                    ensemble.advance(taken)
                    if taken == call and time.perf_counter() - began < _CALL_SECONDS:
                        call *= 2
                    step += taken
                    report(taken * states)
                self._observers[index].observe(block, ensemble, step)

    def _marks(self, index: int, block: Block) -> Iterator[tuple[int, int]]:
        observer = self._observers[index]
        for mark in observer.marks():
            if observer.done(block):
                return
            yield mark, index
