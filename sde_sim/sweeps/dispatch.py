"""Sending cells to threads, to any executor, or to a Dask cluster. The problems go to each worker once."""

import hashlib
import os
import pickle
import platform
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from sde_sim._support.progress import Progress, watched_by
from sde_sim._support.text import warn
from sde_sim.errors import InputError
from sde_sim.integrate.options import core_count
from sde_sim.problems import QuadraticLoss

from .cells import Cell, Record, compute

Problems = dict[str, QuadraticLoss]
Job = list[Cell]
Submit = Callable[[Job, bool], Future[Any]]  # the flag asks for the problems to go along

_received: dict[str, Problems] = {}  # in a worker: the problems of the latest sweep


def _compute_remotely(digest: str, path: str, payload: bytes | None, job: Job, attempt: int) -> list[Record] | str:
    """A worker that cannot see the sender's files returns its name, to ask for the payload.

    `attempt` tells a second asking from the first, for an executor that remembers answers, as Dask's does.
    """
    if (problems := _received.get(digest)) is None:
        payload = payload or (Path(path).read_bytes() if Path(path).is_file() else None)
        # Only the very bytes that the sender made are ever unpickled.
        if payload is None or hashlib.sha256(payload).hexdigest() != digest:
            return f"{platform.node()} {os.getpid()}"
        _received.clear()
        problems = _received[digest] = pickle.loads(payload)
    return compute(problems, job)


@contextmanager
def _to_threads(problems: Problems, pool: ThreadPoolExecutor | None, shares: dict[int, float]) -> Iterator[Submit]:
    stop = threading.Event()

    def work(job: Job) -> list[Record]:
        def watch(done: float) -> None:
            shares[id(job)] = done
            if stop.is_set():
                raise CancelledError

        with watched_by(watch):
            return compute(problems, job)

    with ExitStack() as stack:
        threads = pool or stack.enter_context(ThreadPoolExecutor(core_count()))
        stack.callback(stop.set)
        yield lambda job, _: threads.submit(work, job)


@contextmanager
def _to_executor(problems: Problems, executor: Executor) -> Iterator[Submit]:
    payload = pickle.dumps(problems)
    digest = hashlib.sha256(payload).hexdigest()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "problems")).write_bytes(payload)
        attempts = count()

        def submit(job: Job, along: bool) -> Future[Any]:
            work = partial(_compute_remotely, attempt=next(attempts))
            return executor.submit(work, digest, str(path), payload if along else None, job)

        yield submit


@contextmanager
def _to_dask(problems: Problems, client: Any) -> Iterator[Submit]:
    # A task's result, unlike scattered data, is made again if the workers that hold it die.
    shared = client.submit(pickle.loads, pickle.dumps(problems), pure=False)
    executor = client.get_executor(pure=False)
    yield lambda job, _: executor.submit(compute, shared, job)


def _route(problems: Problems, executor: Any, shares: dict[int, float]) -> Any:
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return _to_threads(problems, executor, shares)
    if hasattr(executor, "get_executor"):
        return _to_dask(problems, executor)
    return _to_executor(problems, executor)


def require_executor(executor: Any) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures executor or a Dask client, got {executor!r}.")


def dispatch(
    problems: Problems, jobs: list[Job], executor: Any, finish: Callable[[Job, list[Record]], None], display: Progress
) -> None:
    """`finish` is called in this thread as each job ends."""
    ended: SimpleQueue[Future[Any]] = SimpleQueue()
    running: dict[Future[Any], tuple[Job, int]] = {}  # with the number of its submission
    supplied: dict[str, int] = {}  # for each worker that asked, the submission that last carried the problems
    numbers = count()
    orphans: list[Job] = []
    shares: dict[int, float] = {}  # done so far, of each job that runs in this process
    with _route(problems, executor, shares) as submit:

        def start(job: Job, asker: str | None = None) -> None:
            number = next(numbers)
            supplied.update({asker: number} if asker else {})
            try:
                running[future := submit(job, asker is not None)] = job, number
                future.add_done_callback(ended.put)
            except BrokenExecutor:
                orphans.append(job)

        try:
            for job in jobs:
                start(job)
            while running:
                display.update(1 - (len(running) + len(orphans) - sum(shares.copy().values())) / len(jobs))
                try:
                    job, number = running.pop(future := ended.get(timeout=0.1))
                except Empty:
                    continue
                shares.pop(id(job), None)
                if isinstance(error := future.exception(), BrokenExecutor):
                    orphans.append(job)
                elif error is not None:
                    finish(job, [{"failure": f"The worker failed: {error!r}"}] * len(job))
                elif isinstance(records := future.result(), str):
                    # A job sent before the payload was does not show that the payload went astray.
                    start(job, records if number > supplied.get(records, -1) else None)
                else:
                    finish(job, records)
        finally:
            for future in running:
                future.cancel()
    if orphans:
        warn(f"A worker died and broke the executor. The {len(orphans)} runs left go to local threads.", UserWarning)
        dispatch(problems, orphans, None, finish, display)
