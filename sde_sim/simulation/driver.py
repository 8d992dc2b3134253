"""Running blocks on threads, in short calls: burn-in, recording, progress and interruption."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError

from .backends.protocol import Block, Capacity, Ensemble
from .blocks import cut, even_edges
from .moments import POOLED_ABOVE, Moments, group_count, summarise

_CALL_SECONDS = 0.04  # calls grow until they take this long, so Ctrl-C waits about twice this
_KEEP_FINAL_UP_TO = 2**24  # values
_BYTES_PER_STATE = 160  # of a block in motion, with its setup


@dataclass(frozen=True, kw_only=True)
class Schedule:
    size: int
    dense: bool
    paths: int
    burn_in: int
    steps: int
    record_every: int | None
    keep_final: bool | None


@dataclass(frozen=True, eq=False)
class Outcome:
    moments: Moments
    final: Array | None
    trajectories: Array | None


class _Stopped(Exception):
    pass


class Driver:
    """One run. Building it checks the memory; nothing large is allocated before `run`."""

    def __init__(self, schedule: Schedule, capacity: Capacity) -> None:
        self._schedule, self._workers = schedule, capacity.workers
        size, paths = schedule.size, schedule.paths
        self._edges = even_edges(paths, groups := group_count(paths, size, schedule.dense))
        self._keep_final = paths * size <= _KEEP_FINAL_UP_TO if schedule.keep_final is None else schedule.keep_final
        self._records = schedule.steps // schedule.record_every + 1 if schedule.record_every else 0
        self._error_type = np.float32 if size > POOLED_ABOVE else np.float64
        if self._records:
            what = f"Recording {self._records:,} x {paths:,} x {size:,} values (times x paths x d)"
            require_memory(8 * self._records * paths * size, what, "Raise record_every, or lower paths or steps")
        smallest_block = -(-paths // groups) * (size if schedule.dense else 1)
        moments = 16 * groups * size**2 if schedule.dense else size * (16 + 2 * groups * self._error_type().itemsize)
        kept = 8 * (self._records + self._keep_final) * paths * size
        require_memory(
            moments + kept + _BYTES_PER_STATE * smallest_block * min(self._workers, groups),
            f"A run of {paths:,} paths in d = {size:,}",
            "Lower paths or pass keep_final=False",
        )
        self._columns = cut(size, self._edges, schedule.dense, capacity)
        self._stop = threading.Event()
        self._done: dict[int, int] = {}  # updates, by worker

    def run(self, launch: Callable[[Block], Ensemble], display: Progress) -> Outcome:
        shape = (self._schedule.paths, self._schedule.size)
        self._final = np.empty(shape) if self._keep_final else None
        self._trajectories = np.empty((self._records, *shape)) if self._records else None
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                queue = deque([pool.submit(self._run_block, launch, b) for b in column] for column in self._columns)
                moments = self._gather(queue, display)
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
        return Outcome(moments, self._final, self._trajectories)

    def _gather(self, queue: deque[list[Future[tuple[Array, Array]]]], display: Progress) -> Moments:
        size, sizes = self._schedule.size, np.diff(self._edges)
        if len(queue) == 1:
            return self._summarise(queue.popleft(), display)
        errors = np.empty((2, len(sizes), size), self._error_type)
        whole = Moments(np.empty(size), np.empty(size), errors[0], errors[1], sizes / sizes.sum())
        for column in self._columns:
            modes, part = column[0].coordinates, self._summarise(queue.popleft(), display)
            whole.mean[modes], whole.covariance[modes] = part.mean, part.covariance
            errors[0, :, modes], errors[1, :, modes] = part.mean_errors, part.covariance_errors
        return whole

    def _summarise(self, column: list[Future[tuple[Array, Array]]], display: Progress) -> Moments:
        schedule = self._schedule
        updates = schedule.paths * schedule.size * (schedule.burn_in + schedule.steps)
        while True:
            finished, running = wait(column, timeout=0.1)
            for future in finished:
                future.result()
            display.update(sum(self._done.copy().values()) / updates)
            if not running:
                break
        means, spreads = (np.concatenate(parts) for parts in zip(*(future.result() for future in column), strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            moments = summarise(means, spreads, np.diff(self._edges))
        if not np.isfinite(moments.covariance).all():
            raise InputError('The paths overflowed. Rescale the problem, or use dtype="float64".')
        return moments

    def _run_block(self, launch: Callable[[Block], Ensemble], block: Block) -> tuple[Array, Array]:
        schedule, place, worker = self._schedule, (block.paths, block.coordinates), threading.get_ident()
        ensemble, call = launch(block), 1

        def advance(steps: int) -> None:
            nonlocal call
            while steps:
                if self._stop.is_set():
                    raise _Stopped
                taken, began = min(call, steps), time.perf_counter()
                ensemble.advance(taken)
                if taken == call and time.perf_counter() - began < _CALL_SECONDS:
                    call *= 2
                steps -= taken
                self._done[worker] = self._done.get(worker, 0) + taken * block.shape[0] * block.shape[1]

        with np.errstate(over="ignore", invalid="ignore"):
            advance(schedule.burn_in)
            ensemble.begin_observing()
            if self._trajectories is not None and schedule.record_every:
                for record, states in enumerate(self._trajectories):
                    advance(schedule.record_every if record else 0)
                    states[place] = ensemble.positions()
            advance(schedule.steps % schedule.record_every if schedule.record_every else schedule.steps)
            if self._final is not None:
                self._final[place] = ensemble.positions()
            return ensemble.moments()
