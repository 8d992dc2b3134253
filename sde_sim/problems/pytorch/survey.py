"""Find out, by trying a few examples, where a batch holds them and how the loss combines them."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.nn import functional

from sde_sim._support.devices import has_float64, torch_setting

from .batches import BATCH_SIZE, Batch, Data
from .kernels import Rewrites
from .layout import Layout, possible_layouts
from .loss import Reduction, declared_reduction, fitting_reduction
from .model_loss import Evaluation, LossFunction, ModelError, ModelLoss
from .replica import Replica
from .trees import tensors_in

Result = TypeVar("Result")
NOT_A_MEAN = (
    "The loss is neither the mean nor the sum of one loss for each example: loss_fn or the model mixes a batch's "
    "examples, or adds terms that are averaged differently. So the result depends on the batches. Use training's own."
)
_JITTER = 1e-3  # of each tensor's typical size
_SATURATED = 1e-4  # a loss below this
_SHRINKS = 12
_ATTEMPTS = 20  # at finding rows that the loss does not ignore
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.Tensor.normal_, torch.Tensor.uniform_)


class Coupling(Enum):
    NONE = auto()  # the loss is a weighted mean of one loss for each example, batch norm aside
    MIXED = auto()  # it is not, but the examples' order does not matter
    UNKNOWN = auto()  # no axis behaves as one of examples


@dataclass(frozen=True)
class Survey:
    reduction: Reduction
    coupling: Coupling
    sample: Batch  # a few examples on which the loss runs
    sensitivity: str = ""  # for a warning
    pair: Batch | None = None  # two different examples, where the loss is a mean

    def batches(self, data: Data) -> list[Batch]:
        layout = self.reduction.layout
        if data.batched or layout is None:
            return data.batches
        batches = data.batches
        if len(batches) > 1 and layout.count(batches[-1]) == 1 and layout.can_join(*batches[-2:]):
            batches = [*batches[:-2], layout.join(batches[-2:])]
        return [piece for batch in batches for piece in layout.cut(batch, BATCH_SIZE)]


def directions(weights: list[torch.Tensor], seed: int) -> Iterator[torch.Tensor]:
    """A random change to each tensor, of that tensor's typical size."""
    generator = torch.Generator().manual_seed(seed)
    for part in weights:
        size = max(float(part.detach().norm()) / math.sqrt(part.numel() or 1), 0.01)
        draws = torch.empty(part.shape, dtype=torch.float32, device="cpu")
        yield draws.uniform_(-2 * size, 2 * size, generator=generator).to(part)


def rounding_of(model: ModelLoss) -> float:
    """The relative difference between two losses that rounding, or a guard such as + 1e-8, can explain."""
    return max(1e-8, *(min(1e3 * torch.finfo(part.dtype).eps, 0.03) for part in model.weights))


def on_trial_copy(
    study: Callable[[ModelLoss], Result],
    model: torch.nn.Module,
    loss_fn: LossFunction | None,
    device: torch.device,
    fallback: torch.dtype | None,
    rewrites: Rewrites,
) -> Result:
    """Study a copy in float64, or in `fallback` if it fails there.

    Its weights are moved a little, off exact kinks and ties and off zeros that would hide a whole layer.
    """

    def attempt(place: torch.device, dtype: torch.dtype | None) -> Result:
        trial = ModelLoss(Replica(model, loss_fn, place, dtype), loss_fn, rewrites)
        for part, direction in zip(trial.weights, directions(trial.weights, 0), strict=True):
            part.data.add_(direction, alpha=_JITTER)
        return study(trial)

    try:
        return attempt(device if has_float64(device) else torch.device("cpu"), torch.float64)
    except ModelError:
        if fallback == torch.float64:
            raise
    return attempt(device, fallback)


def survey(trial: ModelLoss, data: Data) -> Survey:
    steady = trial.rewrites | _steadying()
    with trial.frozen(train=False), torch_setting(trial, "rewrites", steady), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a wrong guess at the axis may set off the model's own
        return _Surveyor(trial, data.batches).run()


def _steadying() -> Rewrites:
    """Take out chance and batch statistics, which would keep a batch's parts from adding up."""

    def batch_norm(input: torch.Tensor, *running: torch.Tensor, **options: bool) -> torch.Tensor:
        return input + 0 if options["training"] else functional.batch_norm(input, *running, **options)  # type: ignore[arg-type]

    def constant(draw: Callable[..., torch.Tensor], *arguments: object, **options: object) -> torch.Tensor:
        return draw(*arguments, **options).fill_(0.5)

    rewrites: Rewrites = {functional.batch_norm: batch_norm}
    rewrites |= {dropout: lambda input, *_, **__: input for dropout in _DROPOUTS}
    return rewrites | {draw: partial(constant, draw) for draw in _DRAWS}


class _Surveyor:
    def __init__(self, trial: ModelLoss, batches: list[Batch]) -> None:
        self._trial = trial
        self._batches = batches
        self._shrinks = 0
        self._tolerance = rounding_of(trial)

    def run(self) -> Survey:
        # The first batch is a full one, unless it is too small to tell the axes apart.
        first = max(self._batches[:2], key=lambda batch: tensors_in(batch)[0].shape[:1])
        mixed = None
        for layout in possible_layouts(first):
            with suppress(ModelError):
                found = self._along(layout)
                if found is not None and found.coupling is Coupling.NONE:
                    return found
                mixed = mixed or found
        if mixed is not None:
            return mixed
        evaluation = self._evaluate(first)[0]
        return Survey(declared_reduction(self._trial.loss_fn, evaluation, None), Coupling.UNKNOWN, first)

    def _evaluate(self, batch: Batch) -> tuple[Evaluation, Batch]:
        evaluation = self._trial.evaluate(batch, seed=0)
        return replace(evaluation, outputs=None, loss=evaluation.loss.detach()), batch

    def _unsaturated(self, batch: Batch) -> tuple[Evaluation, Batch]:
        """A model that is sure of these examples has a loss that is mostly rounding, so shrink its weights."""
        found = self._evaluate(batch)
        while abs(before := found[0].loss.item()) < _SATURATED and self._shrinks < _SHRINKS:
            self._shrinks += 1
            for part in self._trial.weights:
                part.data.mul_(0.7)
            found = self._evaluate(batch)
            if 0 < abs(found[0].loss.item()) < 2 * abs(before):  # the loss is small for another reason
                break
        return found

    def _fixed_divisor(self, evaluation: Evaluation, layout: Layout) -> str:
        """A sum over a constant that is the size of a batch was probably meant as a mean."""
        counts = [layout.count(batch) for batch in self._batches]
        for divisor in (float(each.value) for each in evaluation.denominators.values() if each.live):
            if divisor > 2 and divisor in (counts[0], sum(counts)):
                return (
                    f"The loss is a sum divided by a fixed {divisor:g}. It was taken as a sum, and so is divided by "
                    "the number of examples as well. For a mean, divide by the batch's own length."
                )
        return ""

    def _picks(self, layout: Layout) -> Iterator[tuple[Batch, list[int]]]:
        """Rows from all over a batch, as data are often sorted by length or by class."""
        rng = np.random.default_rng(0)
        for index in range(_ATTEMPTS):
            batch = self._batches[index % len(self._batches)]
            count = layout.count(batch)
            # Parts of two rows or more, since a model may fail on one.
            size = 2 if count == 1 else 4 if count < 5 else 5
            spread = np.linspace(0, count - 1, size).round().astype(int)
            yield batch, (rng.integers(count, size=size) if index else spread).tolist()

    def _along(self, layout: Layout) -> Survey | None:
        if not all(_count_or_zero(layout, batch) for batch in self._batches):
            return None
        for batch, rows in self._picks(layout):
            whole = self._unsaturated(layout.take(batch, rows))
            loss = whole[0].loss.item()
            if math.isfinite(loss) and loss:
                break
        declared = declared_reduction(self._trial.loss_fn, whole[0], layout)
        if not math.isfinite(loss) or not loss:  # nothing can be learnt, and the caller will meet the same loss
            return Survey(declared, Coupling.NONE, whole[1])
        half = len(rows) // 2
        parts = [self._evaluate(layout.take(batch, part)) for part in (rows[:half], rows[half:])]
        reduction = fitting_reduction(layout, whole, parts, self._tolerance)
        if reduction is not None:
            usable = (part for evaluation, part in parts if abs(evaluation.loss.item()) >= abs(loss) / 100)
            sensitivity = self._fixed_divisor(whole[0], layout) if reduction.summed else ""
            return Survey(reduction, Coupling.NONE, next(usable, whole[1]), sensitivity, _pair(layout, batch))
        turned, doubled = (
            self._evaluate(layout.take(batch, other))[0].loss.item() for other in (rows[1:] + rows[:1], rows + rows)
        )
        if not math.isclose(turned, loss, rel_tol=self._tolerance):
            return None
        if math.isclose(doubled, 2 * loss, rel_tol=self._tolerance):
            declared = Reduction(layout, summed=True)
        return Survey(declared, Coupling.MIXED, whole[1])


def _pair(layout: Layout, batch: Batch) -> Batch | None:
    first = tensors_in(layout.take(batch, [0]).inputs)
    for row in range(1, min(layout.count(batch), BATCH_SIZE)):
        others = tensors_in(layout.take(batch, [row]).inputs)
        if not all(torch.equal(one.to_dense(), other.to_dense()) for one, other in zip(first, others, strict=True)):
            return layout.take(batch, [0, row])
    return None


def _count_or_zero(layout: Layout, batch: Batch) -> int:
    try:
        return layout.count(batch)
    except (ValueError, IndexError):
        return 0
