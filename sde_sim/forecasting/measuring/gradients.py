"""Minibatch gradients at the checkpoint, as flat vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.problems.pytorch.curvature import flat
from sde_sim.problems.pytorch.model_loss import ModelLoss
from sde_sim.problems.pytorch.trainee import TorchProblem

_REGROUPED = 4  # batches that trade examples, where those affect one another


class Sample(NamedTuple):
    gradient: torch.Tensor
    loss: float
    mass: float


class Gradients:
    """Use it while the model is `running`. `tick` is called once for each batch."""

    def __init__(
        self, trainee: TorchProblem, model: ModelLoss, rng: np.random.Generator, tick: Callable[[], None]
    ) -> None:
        self._trainee = trainee
        self._model = model
        self._rng = rng
        self._tick = tick
        self._batching = trainee.batching
        self.size = self._batching.largest_size

    def _of(self, rows: Array) -> Sample:
        self._tick()
        parts = self._trainee.examples.take(rows)
        loss, mass = self._trainee.reduction.over(self._model, parts, int(self._rng.integers(2**62)))
        if not mass:
            return Sample(flat([torch.zeros_like(part) for part in self._model.weights]), 0.0, 0.0)
        if not torch.isfinite(loss):
            raise InputError(f"The loss is {loss.item()} on a batch of this data. Has the run diverged?")
        return Sample(flat(self._model.gradients(loss)), loss.item(), mass)

    def drawn(self) -> Sample:
        """With replacement."""
        return self._of(self._rng.integers(self._batching.examples, size=self.size))

    def of_all_examples(self) -> Sample:
        pieces = np.array_split(
            self._rng.permutation(self._batching.examples), max(self._batching.examples // self.size, 1)
        )
        total = torch.zeros_like(flat(self._model.weights))
        loss = mass = 0.0
        for sample in map(self._of, pieces):
            total.add_(sample.gradient, alpha=sample.mass)
            loss += sample.mass * sample.loss
            mass += sample.mass
        return Sample(total / mass, loss / mass, mass)

    @property
    def batches_in_a_repeat(self) -> int:
        return 2 * _REGROUPED if self._trainee.coupled else 2

    def repeat(self) -> torch.Tensor:
        """The difference between two passes over the same examples, scaled to one batch's share of it."""
        count = self.batches_in_a_repeat // 2
        rows = self._rng.integers(self._batching.examples, size=(count, self.size))
        difference = torch.zeros_like(flat(self._model.weights))
        for first, second in zip(rows, self._rng.permutation(rows.ravel()).reshape(rows.shape), strict=True):
            difference.add_(self._of(first).gradient).sub_(self._of(second).gradient)
        return difference.div_((2 * count) ** 0.5)
