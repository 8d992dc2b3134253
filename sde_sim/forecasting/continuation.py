"""Training on from a checkpoint, to measure what a forecast foretells."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed, frozen
from sde_sim._support.devices import require_extra
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary, warn
from sde_sim.errors import AssumptionWarning, InputError
from sde_sim.integrate.driver import Block, drive
from sde_sim.integrate.options import optional_count, seed_and_key
from sde_sim.problems.batching import Batching

from .schedules import Factor, factors_of, rates_in, scheduled, scheduler_notes
from .statistics import Estimate

if TYPE_CHECKING:
    import torch
    from torch.optim.lr_scheduler import LRScheduler

    from sde_sim.problems.pytorch.optimizer_copies import Groups
    from sde_sim.problems.pytorch.trainee import TorchProblem

_RECORDS = 20
_STATE_COPIES = 2  # of the weights, in a typical optimizer


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Continuation:
    """The arrays have an entry for each recorded step, from 0."""

    steps: Array
    noise_loss: Array  # the copies' mean loss less the loss of their mean output, times paths / (paths − 1)
    standard_error: Array
    loss: Array  # the copies' mean
    loss_error: Array  # its standard error among the copies; all use the same examples
    paths: int
    seed: int | None
    notes: tuple[str, ...]
    _gaps: Array  # (records, paths): each copy's part in the noise loss
    _data_errors: Array
    _factors: Array
    _batching: Batching

    def __repr__(self) -> str:
        rows = {
            "noise loss": str(Estimate(self.noise_loss[-1], self.standard_error[-1])),
            "loss": f"{self.loss[-1]:.5g}, from {self.loss[0]:.5g}",
            "seed": self.seed if self.seed is None else str(self.seed),
        }
        title = f"{self.paths} copies at step {self.steps[-1]:,}, with {self._batching}"
        return "\n  Note: ".join([summary(title, rows), *self.notes])


def continue_training(
    model: "torch.nn.Module",
    loss_fn: object,
    data: object,
    optimizer: "torch.optim.Optimizer | Sequence[torch.optim.Optimizer]",
    *,
    steps: int,
    batch_size: int | None = None,
    sampling: str | None = None,
    lr_factor: Factor = None,
    scheduler: "LRScheduler | Sequence[LRScheduler] | None" = None,
    max_grad_norm: float | None = None,
    paths: int = 8,
    record_every: int | None = None,
    evaluation_batches: int = 64,
    progress: bool | None = None,
    rng: Seed = None,
) -> Continuation:
    """Train `paths` copies on, each with batches of its own, and measure their noise loss. The originals do not change.

    `optimizer` is any `torch.optim.Optimizer`, or a list of them that share the weights, as Muon and AdamW do.
    `max_grad_norm` clips each gradient as `clip_grad_norm_` does. The loss is taken on up to `evaluation_batches`
    batches of the data, every `record_every` steps (by default 20 times). The other arguments are those of
    `Snapshot.from_torch` and `forecast`.

    >>> import torch
    >>> model, data = torch.nn.Linear(1, 1), (torch.ones(2, 1), torch.tensor([[-1.0], [1.0]]))
    >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> settings = dict(batch_size=1, sampling="shuffle", steps=10, record_every=5, rng=0)
    >>> continue_training(model, torch.nn.MSELoss(), data, sgd, **settings).steps
    array([ 0,  5, 10])
    """
    require_extra("torch", "continue_training")
    from sde_sim.problems.pytorch.trainee import TorchProblem, borrowed_randomness

    from .copies import Copies, Copy, Course, NoiseLoss

    steps = check.count("steps", steps)
    paths = check.count("paths", paths, least=2)
    every = optional_count("record_every", record_every) or -(-steps // _RECORDS)
    batches = check.count("evaluation_batches", evaluation_batches)
    clip = None if max_grad_norm is None else check.number("max_grad_norm", max_grad_norm, above=0)
    require_memory(64 * steps + 32 * paths * (steps // every + 2), f"A run of {steps:,} steps", "Lower steps")
    seed, key = seed_and_key(rng)
    generator = np.random.default_rng(key)
    with borrowed_randomness(data, generator):
        trainee = TorchProblem(
            model, loss_fn, data, optimizer, batch_size=batch_size, sampling=sampling, curvature=False
        )
        _require_room(trainee, paths)
        settings, factors, notes = _rates(trainee, lr_factor, scheduler, steps)
        observer = NoiseLoss(trainee, [*range(0, steps, every), steps], batches, generator)
        block = Block(slice(0, 1), np.array([0, paths]))
        course = Course(settings, clip)
        copies = Copies([Copy(trainee, course, np.random.default_rng([key, path])) for path in range(paths)])
        drive(lambda _: copies, [observer], [block], steps=steps, progress=progress, activity="Training copies")
    records = observer.result()
    correction = paths / (paths - 1)
    gaps = correction * records.gaps
    data_errors = correction * records.data_errors
    notes += trainee.mode_notes()
    for note in notes:
        warn(note, AssumptionWarning)
    return Continuation(
        steps=frozen(np.array(observer.save_steps())),
        noise_loss=frozen(gaps.mean(axis=1)),
        standard_error=frozen(np.hypot(error_among_copies(gaps), data_errors)),
        loss=frozen(records.losses.mean(axis=1)),
        loss_error=frozen(records.losses.std(axis=1, ddof=1) / math.sqrt(paths)),
        paths=paths,
        seed=seed,
        notes=notes,
        _gaps=gaps,
        _data_errors=data_errors,
        _factors=factors,
        _batching=trainee.batching,
    )


def error_among_copies(gaps: Array) -> Array:
    """The jackknife's, along the last axis, for a loss that is nearly quadratic. Two copies give none."""
    paths = gaps.shape[-1]
    if paths < 3:
        return np.where(gaps.any(axis=-1), np.inf, 0.0)
    return np.array(gaps.std(axis=-1, ddof=1) * (paths - 1) / (paths - 2) / math.sqrt(paths))


def _require_room(trainee: "TorchProblem", paths: int) -> None:
    if trainee.device.type == "cpu":
        held = sum(part.nbytes for part in trainee.model.parameters())
        state = _STATE_COPIES * sum(part.nbytes for part in trainee.weights.values())
        require_memory(held + paths * (held + state), f"Training {paths:,} copies of this model", "Lower paths")


def _rates(
    trainee: "TorchProblem", lr_factor: Factor, scheduler: "LRScheduler | Sequence[LRScheduler] | None", steps: int
) -> "tuple[Callable[[int], Groups], Array, tuple[str, ...]]":
    """The groups' settings at a step, the first moving group's factors, and notes."""
    groups = [group for optimizer in trainee.optimizers for group in optimizer.param_groups]
    present = [group.get("lr") for group in groups]
    if scheduler is None:
        factors = factors_of(lr_factor, steps)
        if lr_factor is None:
            return lambda _: [{}] * len(groups), factors, ()
        rates = [check.number("To apply lr_factor, a group's lr", rate) for rate in present]
        return lambda step: [{"lr": rate * float(factors[step])} for rate in rates], factors, ()
    schedulers = list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
    courses = {id(getattr(each, "optimizer", None)): scheduled(each, lr_factor, steps) for each in schedulers}
    if courses.keys() != set(map(id, trainee.optimizers)) or len(courses) < len(schedulers):
        raise InputError("Each optimizer needs one scheduler that was made for it. Join several with ChainedScheduler.")
    settings = [[group for each in trainee.optimizers for group in courses[id(each)][step]] for step in range(steps)]
    leading = next((index for index, rate in enumerate(present) if rate), 0)
    count = max((int(state.get("step", 0)) for state in trainee.optimizers[0].state.values()), default=0)
    notes = scheduler_notes(schedulers[0], count, trainee.batching)
    return settings.__getitem__, rates_in(settings)[:, leading] / float(present[leading] or 1), notes
