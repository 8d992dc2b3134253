"""Sampling a model's gradients at fixed weights, as flat vectors, and taking their covariance."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from sde_sim._support.checks import Array

from .batches import Batch
from .examples import Examples
from .hvp import as_array, flat
from .model_loss import require_finite_loss
from .problem import TorchProblem
from .random_state import draw_seed

_GRADIENTS_AT_ONCE = 256  # in one matrix product


class Sample(NamedTuple):
    gradient: torch.Tensor
    loss: float
    loss_weight: float


@dataclass
class GradientSampler:
    """Gradients of minibatches, each with new dropout masks. Use it while the problem is `running` or `frozen`."""

    problem: TorchProblem
    examples: Examples
    batch_size: int
    rng: np.random.Generator
    report_passes: Callable[[float], None] = lambda _: None
    max_norm: float | None = None  # set by `begin_clipping`
    clip_factor: float = 1.0

    def sample(self, minibatch: list[Batch]) -> Sample:
        self.report_passes(1)
        tensors, loss, loss_weight = self.problem.minibatch_gradient(minibatch, draw_seed(self.rng))
        require_finite_loss(loss)
        gradient = flat(tensors)
        if self.max_norm is not None:
            gradient.mul_((self.max_norm / gradient.norm()).clamp(max=1) / self.clip_factor)
        return Sample(gradient, loss.item(), loss_weight)

    def with_replacement(self) -> Sample:
        return self.sample(self.examples.take(self.rng.integers(len(self.examples), size=self.batch_size)))

    def over_all_examples(self) -> Sample:
        """Return the mean over one shuffled epoch."""
        count = len(self.examples)
        gradient = torch.zeros_like(flat(self.problem.weights))
        loss = loss_weight = 0.0
        for rows in np.array_split(self.rng.permutation(count), max(count // self.batch_size, 1)):
            sample = self.sample(self.examples.take(rows))
            gradient.add_(sample.gradient, alpha=sample.loss_weight)
            loss += sample.loss_weight * sample.loss
            loss_weight += sample.loss_weight
        return Sample(gradient / loss_weight, loss / loss_weight, loss_weight)

    def repeat_difference(self, batches: int) -> torch.Tensor:
        """Return the difference between two passes over the same examples, dealt into this many batches in two ways.

        The choice of examples cancels. It is divided by √(2 · batches), so its covariance is what is left of a batch's.
        """
        rows = self.rng.integers(len(self.examples), size=(batches, self.batch_size))
        shuffled_rows = self.rng.permutation(rows.ravel()).reshape(rows.shape)
        difference = torch.zeros_like(flat(self.problem.weights))
        for first, second in zip(rows, shuffled_rows, strict=True):
            difference.add_(self.sample(self.examples.take(first)).gradient)
            difference.sub_(self.sample(self.examples.take(second)).gradient)
        return difference.div_(math.sqrt(2 * batches))

    def begin_clipping(self, max_norm: float, batches: int) -> float:
        """Return c, the mean of min(1, max_norm / |g|). From now on gradients are clipped, and then divided by c."""
        norms = np.array([float(self.with_replacement().gradient.norm()) for _ in range(batches)])
        self.clip_factor = float((max_norm / np.maximum(norms, max_norm)).mean())
        self.max_norm = max_norm
        return self.clip_factor


def mean_and_covariance(samples: Iterator[Sample]) -> tuple[Array, Array]:
    """Return the mean of n gradients gᵢ with loss weights wᵢ, and n times its covariance to first order in 1 / n.

    mean = Σ wᵢ gᵢ / Σ wᵢ
    C = n Σ wᵢ² (gᵢ − mean)(gᵢ − mean)ᵀ / (Σ wᵢ)²
    """
    first = next(samples)
    origin = as_array(first.gradient)  # sums about one of the gradients lose no digits to their mean
    weights = [first.loss_weight]
    # With dᵢ = gᵢ − origin, these are Σ wᵢ² dᵢ dᵢᵀ, Σ wᵢ dᵢ and Σ wᵢ² dᵢ.
    products = np.zeros((origin.size, origin.size))
    total = np.zeros(origin.size)
    cross = np.zeros(origin.size)
    while chunk := list(islice(samples, _GRADIENTS_AT_ONCE)):
        chunk_weights = np.array([sample.loss_weight for sample in chunk])
        terms = chunk_weights[:, None] * (as_array(torch.stack([sample.gradient for sample in chunk])) - origin)
        products += terms.T @ terms
        total += terms.sum(axis=0)
        cross += chunk_weights @ terms
        weights += chunk_weights.tolist()
    mean = total / sum(weights)
    # Σ wᵢ² (dᵢ − mean)(dᵢ − mean)ᵀ = products − centring − centringᵀ
    centring = np.outer(cross - np.square(weights).sum() / 2 * mean, mean)
    return origin + mean, len(weights) / sum(weights) ** 2 * (products - centring - centring.T)
