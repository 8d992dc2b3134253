"""Training on two data sets that differ in one example."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim._support.text import summary
from sde_sim.errors import DivergenceError, InputError
from sde_sim.optimizers import Optimizer, require_optimizer
from sde_sim.optimizers.schedule import Timetable
from sde_sim.simulation.arguments import core_count, optional_count, seed_and_key

from .tasks import Task
from .terms import Constants

QUANTITIES = ("distance", "v_distance", "train_loss", "test_loss", "gap")
_RECORDS, _PROBED_RECORDS, _PROBED_EXAMPLES = 100, 10, 32
_REACH = 0.1  # of the secant that estimates L; a much shorter one would measure a ReLU's kinks
_CALL_SECONDS, _LONGEST_CALL = 0.04, 2**16  # the second counts examples


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TwinRuns:
    """Each curve is (trials, records). The losses are the first twin's, and the gap is |train − test|."""

    optimizer: Optimizer
    steps: Array  # at which the curves were recorded, from 0
    distance: Array  # ‖x − x′‖
    v_distance: Array  # ‖v − v′‖
    train_loss: Array
    test_loss: Array
    gap: Array
    layer_distances: dict[str, Array]
    estimates: Constants | None  # the largest values seen, so the true μ, L and M are at least these
    seed: int | None

    def band(self, quantity: str = "distance") -> tuple[Array, Array]:
        """The mean over trials and their standard deviation, for a curve or a layer."""
        check.choice("quantity", quantity, (*QUANTITIES, *self.layer_distances))
        values = getattr(self, quantity) if quantity in QUANTITIES else self.layer_distances[quantity]
        return values.mean(axis=0), values.std(axis=0, ddof=min(len(values) - 1, 1))

    def __repr__(self) -> str:
        rows = {
            name.replace("_", " "): "{:.4g} +/- {:.2g}".format(*(part[-1] for part in self.band(name)))
            for name in QUANTITIES
        }
        title = f"{len(self.distance)} twin runs of {self.optimizer.label}: mean and sd after {self.steps[-1]:,} steps"
        return summary(title, rows | {"estimates": self.estimates})


def twin_runs(
    task: Task,
    optimizer: Optimizer,
    *,
    steps: int,
    trials: int = 20,
    schedule: Mapping[str, Any] | None = None,
    record_every: int | None = None,
    identical: bool = False,
    estimate: bool = True,
    threads: int | None = None,
    progress: bool | None = None,
    rng: Any = None,
) -> TwinRuns:
    """Train twins from equal weights on two data sets that differ in one example, with shared batches.

    Each trial holds back one random training example, and gives it to the second twin in place of another.
    Batches are drawn with replacement. One seed gives every optimizer the same data, weights and batches.

    - `schedule` is as in `run_optimizer`, and `record_every` by default gives about 100 records.
    - `identical`: replace nothing, as a control.
    - `estimate`: estimate the bounds' constants along the way.

    >>> from sde_sim import SGD
    >>> from sde_sim.stability import cosine_task
    >>> twin_runs(cosine_task(), SGD(batch_size=1), steps=50, trials=4, record_every=10, rng=0).distance.shape
    (4, 6)
    """
    if not isinstance(task, Task):
        raise InputError(f'twin_runs takes a task, such as paper_task("reg"), not a {type(task).__name__}.')
    require_optimizer(optimizer, settling=False)
    steps, trials = check.count("steps", steps), check.count("trials", trials)
    every = optional_count("record_every", record_every) or -(-steps // _RECORDS)
    require_memory(160 * trials * (steps // every + 2), "Recording these curves", "Raise record_every")
    marks, timetable = np.append(np.arange(0, steps, every), steps), Timetable(optimizer, schedule, steps)
    (seed, key), stop, done = seed_and_key(rng), threading.Event(), np.zeros(trials)

    def trial(index: int) -> _Trial:
        def report(step: int) -> None:
            done[index] = step / steps
            if stop.is_set():
                raise CancelledError

        return _run_trial(task, timetable, marks, np.random.default_rng([key, index]), identical, estimate, report)

    workers = (optional_count("threads", threads) or core_count()) if task._threaded else 1
    with Progress(progress, "Training twins") as display, ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(trial, index) for index in range(trials)]
            while (waited := wait(futures, 0.1, FIRST_EXCEPTION)).not_done:
                display.update(float(done.mean()))
                for future in waited.done:
                    future.result()
            results = [future.result() for future in futures]
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    layers = {name: np.array([result.layers[name] for result in results]) for name in results[0].layers}
    in_v, train, test = np.array([result.curves for result in results]).transpose(1, 0, 2)
    loss, slope, change = np.max([result.largest for result in results], axis=0)
    least = min(result.least_v for result in results)
    return TwinRuns(
        optimizer=optimizer,
        steps=marks,
        distance=np.sqrt(sum(part**2 for part in layers.values())),
        v_distance=in_v,
        train_loss=train,
        test_loss=test,
        gap=np.abs(train - test),
        layer_distances=layers,
        estimates=Constants(
            examples=results[0].examples,
            lipschitz=slope,
            smoothness=change,
            loss_bound=loss,
            least_v=least,
            estimated=True,
        )
        if min(loss, slope, change) > 0
        else None,
        seed=seed,
    )


@dataclass
class _Trial:
    examples: int
    layers: dict[str, Array]
    curves: Array  # the distance in v, the training loss and the test loss
    largest: Array  # |f|, ‖∇f‖, and the gradient's rate of change
    least_v: float = math.inf


def _run_trial(
    task: Task,
    timetable: Timetable,
    marks: Array,
    rng: np.random.Generator,
    identical: bool,
    estimate: bool,
    report: Callable[[int], None],
) -> _Trial:
    twins, batch = task._twins(rng.spawn(1)[0]), timetable.optimizer.batch_size
    if twins.examples < 2:
        raise InputError("Twins need at least two training examples, as one is held back.")
    require_memory(64 * batch, f"A batch of {batch:,} examples")
    order = rng.permutation(twins.examples)
    members = np.stack([order[1:], order[1:]])
    members[1, 0] = order[1 if identical else 0]
    layers = {name: np.zeros(marks.size) for name in twins.distances()[0]}
    result, step, call = _Trial(members.shape[1], layers, np.zeros((3, marks.size)), np.zeros(3)), 0, 1
    probed = np.linspace(0, marks.size - 1, _PROBED_RECORDS if estimate else 0).round()
    for record, mark in enumerate(marks):
        while step < mark:
            taken, began = min(call, mark - step), time.perf_counter()
            draws = (rng.random((taken, batch)) * result.examples).astype(int)
            twins.advance(members.take(draws, axis=1), timetable.coefficients(step, taken))
            if taken == call and time.perf_counter() - began < _CALL_SECONDS and call * batch < _LONGEST_CALL:
                call *= 2
            report(step := step + taken)
        with np.errstate(over="ignore", invalid="ignore"):
            distances, in_v = twins.distances()
        result.curves[:, record] = in_v, *twins.losses(members[0])
        if not math.isfinite(sum(distances.values()) + result.curves[:2, record].sum()):
            raise DivergenceError(f"The twins diverged by step {mark:,}. Lower lr, or raise eps if it is 0.")
        for name, distance in distances.items():
            layers[name][record] = distance
        result.least_v = min(result.least_v, twins.least_second_moment()) if mark else math.inf
        for row in order[:_PROBED_EXAMPLES] if record in probed else ():
            result.largest = np.maximum(result.largest, np.abs(twins.probe(row, _REACH)))
    return result
