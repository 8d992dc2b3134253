"""Products with the Hessian or Gauss-Newton matrix of a model's mean loss over its data.

curvlinops offers these too, but brings BackPACK and five more packages that torch does not need.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError
from sde_sim.linalg import symmetrised
from sde_sim.linalg.operators import MatrixFree

from .batches import Batch
from .expansion import Expansion, Tensors
from .loss import Reduction
from .model_loss import Evaluation, ModelError, ModelLoss

_COLUMNS = 32  # of the exact matrix, in one batched backward pass


def flat(parts: Tensors) -> torch.Tensor:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().double().numpy()


class Network:
    """The mean loss as a function of one flat vector. Use it while the model is `frozen`.

    Each batch has a seed of its own, so its dropout masks are the same in every product. The first `kept` batches
    keep their graphs from one product to the next.
    """

    def __init__(
        self,
        model: ModelLoss,
        reduction: Reduction,
        batches: list[Batch],
        kind: type[Expansion],
        seed: int,
        kept: int = 0,
    ) -> None:
        self.model = model
        self.reduction = reduction
        self.batches = batches
        self._kind = kind
        self._seed = seed
        self._sizes = [part.numel() for part in model.weights]
        self.size = sum(self._sizes)
        self._most_kept = 1 if len(batches) == 1 else kept
        self._kept: dict[int, tuple[Expansion, float]] = {}
        self._batched = True
        # Masses come with the first pass over the data, which saves a pass of their own.
        self._masses: dict[int, float] = {}
        self._proportions: list[list[float]] = []

    def factor(self, evaluation: Evaluation, batch: Batch) -> tuple[float, float]:
        """What turns the loss as given into mass × mean, and the mass."""
        mean = self.reduction.mean(evaluation, batch)
        if mean.mass and not torch.isfinite(mean.loss):
            raise InputError(f"The loss is {mean.loss.item()} on a batch of this data, so it has no curvature.")
        if not evaluation.loss.requires_grad and mean.mass:
            raise InputError("The loss does not depend on the trainable weights. Is it detached, or under no_grad?")
        return (1.0 if self.reduction.summed else mean.mass), mean.mass

    def _expand(self, index: int) -> tuple[Expansion, float]:
        batch = self.batches[index]
        expansion = self._kind(self.model, batch, self._seed + 16 * index)
        factor, mass = self.factor(expansion.evaluation, batch)
        if index not in self._masses and mass:
            self._proportions.append([each / mass for each in self.reduction.masses(expansion.evaluation)])
        self._masses[index] = mass
        return expansion, factor

    def _expansions(self) -> Iterator[tuple[Expansion, float]]:
        """Of the batches that count, each with its factor. Beside those kept, one graph is alive at a time."""
        for index in range(len(self.batches)):
            if self._masses.get(index, True):
                pair = self._kept.get(index) or self._expand(index)
                if index < self._most_kept:
                    self._kept[index] = pair
                if pair[1]:
                    yield pair
                del pair

    def _total_mass(self) -> float:
        if not (mass := sum(self._masses.values())):
            raise InputError("The loss ignores every example of this data, or gives it no weight.")
        return mass

    def has_one_denominator(self) -> bool:
        """After a pass: False if the loss adds means whose denominators do not keep their ratio between batches."""
        return all(np.allclose(each, self._proportions[0], rtol=1e-6) for each in self._proportions)

    def _split(self, vectors: torch.Tensor) -> list[torch.Tensor]:
        pieces = zip(vectors.split(self._sizes, dim=-1), self.model.weights, strict=True)
        return [piece.view((*vectors.shape[:-1], *part.shape)) for piece, part in pieces]

    def _add(self, total: torch.Tensor, parts: Tensors, factor: float) -> None:
        for piece, part in zip(self._split(total), parts, strict=True):
            piece.add_(part, alpha=factor)

    def product(self, vector: torch.Tensor) -> torch.Tensor:
        return self.products([vector])[0]

    def products(self, vectors: Tensors) -> list[torch.Tensor]:
        """In one pass over the data."""
        totals = [torch.zeros_like(vector) for vector in vectors]
        for expansion, factor in self._expansions():
            for total, vector in zip(totals, vectors, strict=True):
                self._add(total, expansion.product(self._split(vector)), factor)
            del expansion
        return [total.div_(self._total_mass()) for total in totals]

    def gradient(self) -> Array:
        total = self.vector(np.zeros(self.size))
        for expansion, factor in self._expansions():
            self._add(total, expansion.to_weights([slope.detach() for slope in expansion.slopes]), factor)
        return as_array(total) / self._total_mass()

    def vector(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self.model.weights[0].dtype).to(self.model.replica.device)

    def curvature(self, display: Progress) -> MatrixFree:
        return MatrixFree(
            size=self.size,
            product=self.product,
            to_vector=self.vector,
            to_array=lambda vector: vector.cpu().numpy(),
            assemble=lambda: self._matrix(display),
        )

    def _matrix(self, display: Progress) -> Array:
        matrix = np.zeros((self.size, self.size))
        for done, (expansion, factor) in enumerate(self._expansions()):
            for rows in slices(self.size, _COLUMNS):
                units = self.vector(np.eye(rows.stop - rows.start, self.size, rows.start))
                matrix[rows] += factor * as_array(self._products(expansion, units))
                display.update((done + rows.stop / self.size) / len(self.batches))
        if not math.isfinite(matrix.sum()):
            raise InputError(
                "The loss is finite at these weights, but its second derivatives are not. "
                "Is there a norm, a root or a logarithm of zero?"
            )
        return symmetrised(matrix / self._total_mass())

    def _products(self, expansion: Expansion, vectors: torch.Tensor) -> torch.Tensor:
        if self._batched:
            try:
                parts = expansion.product(self._split(vectors), len(vectors))
                return torch.cat([part.reshape(len(vectors), -1) for part in parts], dim=1)
            except ModelError:  # some backward passes, such as GroupNorm's, take one vector at a time
                self._batched = False
        return torch.stack([flat(expansion.product(self._split(vector))) for vector in vectors])
