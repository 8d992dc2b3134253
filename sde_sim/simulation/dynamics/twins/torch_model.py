"""Twins of any PyTorch model, stepped by the same update rule as everything else."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.devices import torch_setting
from sde_sim.errors import InputError
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.examples import Examples, LazyExamples
from sde_sim.problems.pytorch.layout import Pool
from sde_sim.problems.pytorch.model_loss import LossFunction, ModelLoss
from sde_sim.problems.pytorch.randomness import global_sources, preserved, reseed
from sde_sim.problems.pytorch.replica import Replica, checked_model, trainable
from sde_sim.simulation.backends.training import Training

from .protocol import SECOND_MOMENT
from .torch_moves import moves_for

_EVALUATED_AT_ONCE = 500


class TorchTwins:
    """They share their dropout masks. Whatever looks at a twin runs on a copy, as a forward pass may change it."""

    def __init__(
        self,
        model: object,
        loss_fn: LossFunction | None,
        data: LazyExamples,
        device: torch.device,
        training: Training,
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng
        first = _built(model, device, self._seed())
        sizes = [weights.numel() for weights in trainable(first).values()]
        training.require_size(sum(sizes))
        self._data: Examples = data.for_model(first, loss_fn, device)
        self.examples = len(self._data.train)
        self._twins = [ModelLoss(Replica(first, loss_fn, device, None), loss_fn) for _ in range(2)]
        groups = [training.groups(slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
        self._moves = [
            [moves_for(training.rule, own, x) for own, x in zip(groups, twin.weights, strict=True)]
            for twin in self._twins
        ]

    def _seed(self) -> int:
        return int(self._rng.integers(2**63))

    def _gradients(self, twin: ModelLoss, batches: list[Batch], seed: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        loss, mass = self._data.reduction.over(twin, batches, seed)
        if not mass:
            return loss, [torch.zeros_like(x) for x in twin.weights]
        return loss.detach(), twin.gradients(loss)

    def advance(self, rows: Array, table: Array) -> None:
        seeds = [self._seed() for _ in range(rows.shape[1])]
        for twin, all_moves, own_rows in zip(self._twins, self._moves, rows, strict=True):
            with _repeatable(), twin.running(train=True):
                for step, seed in enumerate(seeds):
                    numbers = table[min(step, len(table) - 1)]
                    gradients = self._gradients(twin, self._data.train.take(own_rows[step]), seed)[1]
                    with torch.no_grad():
                        for moves, x, gradient in zip(all_moves, twin.weights, gradients, strict=True):
                            moves.move(numbers, x, gradient)

    def _second_moments(self, twin: int) -> list[torch.Tensor]:
        return [moves.state.get(SECOND_MOMENT, torch.zeros(1)) for moves in self._moves[twin]]

    @torch.no_grad()
    def distances(self) -> tuple[dict[str, float], float]:
        squares: dict[str, float] = defaultdict(float)
        first, second = (twin.replica.weights for twin in self._twins)
        for name, x in first.items():
            squares[name.rpartition(".")[0] or name] += (x - second[name]).square().sum().item()
        in_v = _norm([a - b for a, b in zip(self._second_moments(0), self._second_moments(1), strict=True)])
        return {name: math.sqrt(total) for name, total in squares.items()}, in_v

    @contextmanager
    def _evaluating(self) -> Iterator[ModelLoss]:
        first = self._twins[0]
        copy = ModelLoss(first.replica.copy(), first.loss_fn)
        with copy.running(train=False):
            yield copy

    def losses(self, members: Array) -> tuple[float, float]:
        test = self._data.test
        with self._evaluating() as model:
            test_loss = math.nan if test is None else self._mean_over(model, test, np.arange(len(test)))
            return self._mean_over(model, self._data.train, members), test_loss

    @torch.no_grad()
    def _mean_over(self, model: ModelLoss, pool: Pool, rows: Array) -> float:
        parts = np.array_split(rows, -(-len(rows) // _EVALUATED_AT_ONCE))
        means = [
            self._data.reduction.mean(model.evaluate(batch, 0), batch) for part in parts for batch in pool.take(part)
        ]
        mass = sum(mean.mass for mean in means)
        if not mass:
            raise InputError("The loss ignores every example of this data, or gives it no weight.")
        return sum(mean.mass * mean.loss.item() for mean in means if mean.mass) / mass

    def least_second_moment(self) -> float:
        return min(v.min().item() for twin in range(2) for v in self._second_moments(twin))

    @torch_setting(torch.backends.cudnn, "enabled", False)  # its recurrent layers have no gradients in eval mode
    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        example = self._data.train.take([row, row])  # the same mean as of one, on which a model may fail
        with self._evaluating() as model:
            loss, gradients = self._gradients(model, example, 0)
            size = _norm(gradients)
            for x, gradient in zip(model.weights, gradients, strict=True):
                x.data.add_(gradient, alpha=reach / (size or 1))
            moved = self._gradients(model, example, 0)[1]
        changes = [after - before for after, before in zip(moved, gradients, strict=True)]
        return loss.item(), size, _norm(changes) / reach


def _built(model: object, device: torch.device, seed: int) -> torch.nn.Module:
    """The model, or a new one from the function that builds it."""
    if isinstance(model, torch.nn.Module) or not callable(model):
        return checked_model(model)
    sources = global_sources(device)
    with preserved(sources):
        reseed(sources, seed)
        return checked_model(model())


@contextmanager
def _repeatable() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with torch_setting(cudnn, "deterministic", True), torch_setting(cudnn, "benchmark", False):
        yield


def _norm(parts: Sequence[torch.Tensor]) -> float:
    return math.sqrt(sum(part.square().sum().item() for part in parts))
