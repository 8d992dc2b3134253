"""A user's loss as a weighted mean over examples, however it reduces a batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sde_sim.errors import InputError

from .batches import Batch
from .layout import Layout
from .model_loss import Evaluation
from .trees import tensors_in


class Mean(NamedTuple):
    """The loss over several batches is Σ mass · loss / Σ mass."""

    loss: torch.Tensor
    mass: float


@dataclass(frozen=True)
class Reduction:
    """A batch's mass is what its mean divides by: examples, tokens that are not padding, or class weights."""

    layout: Layout | None  # None if no axis was found to hold examples
    summed: bool = False
    # Which of an evaluation's denominators grow with the batch, counted from the last. The first of these is the mass.
    places: tuple[int, ...] = ()
    means: int = 0  # how many denominators an evaluation has

    def count(self, batch: Batch) -> int:
        if self.layout is not None:
            return self.layout.count(batch)
        return next((len(part) for part in tensors_in([batch.targets, batch.inputs]) if part.ndim), 1)

    def masses(self, evaluation: Evaluation) -> list[float]:
        found = evaluation.denominators
        if self.places and len(found) != self.means:
            if not evaluation.loss.item():  # the code skips a batch that is all padding
                return [0.0] * len(self.places)
            raise InputError(
                f"The loss takes {self.means} means on one batch and {len(found)} on another, so the batches' weights "
                "in the whole loss are unknown. Write it without branches on the data."
            )
        return [float(found[-place].value) for place in self.places]

    def mean(self, evaluation: Evaluation, batch: Batch) -> Mean:
        count = self.count(batch)
        if self.summed:
            return Mean(evaluation.loss / count, count)
        return Mean(evaluation.loss, self.masses(evaluation)[0] if self.places else count)


def declared_reduction(loss_fn: object, evaluation: Evaluation, layout: Layout | None) -> Reduction:
    """What the loss says of itself, for where it cannot be tried on parts of a batch."""
    if getattr(loss_fn, "reduction", None) == "sum":
        return Reduction(layout, summed=True)
    places = [place for place, each in enumerate(reversed(evaluation.denominators), 1) if each.of_loss and each.live]
    return Reduction(layout, places=tuple(places) if len(places) == 1 else (), means=len(evaluation.denominators))


def fitting_reduction(
    layout: Layout, whole: tuple[Evaluation, Batch], parts: list[tuple[Evaluation, Batch]], tolerance: float
) -> Reduction | None:
    """The reduction by which the parts' losses give the whole's, if there is one."""
    growing = []
    count = len(whole[0].denominators)
    if all(len(part.denominators) == count for part, _ in parts):
        for place in range(1, count + 1):
            total, *shares = (float(each.denominators[-place].value) for each, _ in [whole, *parts])
            if whole[0].denominators[-place].live and total > 0 and math.isclose(total, sum(shares), rel_tol=1e-6):
                growing.append(place)
    # Denominators come first: where the rows tried are equally long, a mean over tokens fits a mean over examples too.
    candidates = [
        *(Reduction(layout, places=(place, *sorted({*growing} - {place})), means=count) for place in growing),
        Reduction(layout),
        Reduction(layout, summed=True),
    ]
    for reduction in candidates:
        expected = reduction.mean(*whole)
        means = [reduction.mean(*part) for part in parts]
        terms = [mean.mass * mean.loss.item() / expected.mass for mean in means if mean.mass]
        if abs(sum(terms) - expected.loss.item()) <= tolerance * sum(map(abs, terms)):
            return reduction
    return None
