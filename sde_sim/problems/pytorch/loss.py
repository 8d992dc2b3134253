"""A user's loss as a weighted mean over examples, however it reduces a batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .batches import Batch
from .denominators import Site
from .layout import Layout
from .model_loss import Evaluation, ModelLoss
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
    sites: tuple[Site, ...] = ()  # of the means whose denominators grow with the batch; the first is the mass

    def count(self, batch: Batch) -> int:
        if self.layout is not None:
            return self.layout.count(batch)
        return next((len(part) for part in tensors_in([batch.targets, batch.inputs]) if part.ndim), 1)

    def masses(self, evaluation: Evaluation) -> list[float]:
        found = evaluation.denominators
        return [float(found[site].value) if site in found else 0.0 for site in self.sites]

    def mean(self, evaluation: Evaluation, batch: Batch) -> Mean:
        count = self.count(batch)
        if self.summed:
            return Mean(evaluation.loss / count, count)
        if not self.sites:
            return Mean(evaluation.loss, count)
        found = evaluation.denominators
        if self.sites[0] in found:
            return Mean(evaluation.loss, float(found[self.sites[0]].value))
        # The code took another branch: one for training, or one for a batch that is all padding.
        others = [each.value for each in found.values() if each.of_loss]
        return Mean(evaluation.loss, float(others[-1]) if others else count * bool(evaluation.loss))

    def over(self, model: ModelLoss, parts: list[Batch], seed: int) -> Mean:
        """Of one minibatch that is held in several parts. Its mass is 0 if the loss ignores all its examples."""
        means = [self.mean(model.evaluate(part, seed + 16 * index), part) for index, part in enumerate(parts)]
        counted = [mean for mean in means if mean.mass]
        if len(counted) < 2:
            return counted[0] if counted else Mean(torch.zeros(()), 0.0)
        mass = sum(mean.mass for mean in counted)
        return Mean(torch.stack([mean.loss * (mean.mass / mass) for mean in counted]).sum(), mass)


def declared_reduction(loss_fn: object, evaluation: Evaluation, layout: Layout | None) -> Reduction:
    """What the loss says of itself, for where it cannot be tried on parts of a batch."""
    if getattr(loss_fn, "reduction", None) == "sum":
        return Reduction(layout, summed=True)
    sites = [site for site, each in evaluation.denominators.items() if each.of_loss and each.live]
    return Reduction(layout, sites=tuple(sites) if len(sites) == 1 else ())


def fitting_reduction(
    layout: Layout, whole: tuple[Evaluation, Batch], parts: list[tuple[Evaluation, Batch]], tolerance: float
) -> Reduction | None:
    """The reduction by which the parts' losses give the whole's, if there is one."""
    growing = []
    for site, total in reversed(whole[0].denominators.items()):
        shares = [float(part.denominators[site].value) for part, _ in parts if site in part.denominators]
        if total.live and total.value > 0 and math.isclose(total.value, sum(shares), rel_tol=1e-6):
            growing.append(site)
    # Denominators come first: where the rows tried are equally long, a mean over tokens fits a mean over examples too.
    candidates = [
        *(Reduction(layout, sites=(site, *(other for other in growing if other != site))) for site in growing),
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
