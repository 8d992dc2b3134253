"""Twins of any PyTorch model, stepped by the same update rule as everything else."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.devices import torch_setting
from sde_sim.errors import InputError
from sde_sim.problems.pytorch.curvature import trainable
from sde_sim.problems.pytorch.loss import MeanLoss
from sde_sim.simulation.backends.training import Training

from .protocol import SECOND_MOMENT
from .torch_moves import moves_for

Data = tuple[torch.Tensor, torch.Tensor]
_EVALUATED_AT_ONCE = 500


class TorchTwins:
    """They share their dropout masks. Global random state is borrowed and put back."""

    def __init__(
        self,
        model: object,
        loss_fn: object,
        train: Data,
        test: Data | None,
        device: torch.device,
        training: Training,
        rng: np.random.Generator,
    ) -> None:
        self._train = train
        self._test = test
        self._device = device
        self._rng = rng
        self.examples = len(train[0])
        with self._seeded(self._seed()):
            first: Any = model() if callable(model) and not isinstance(model, torch.nn.Module) else model
        sizes = [weights.numel() for weights in trainable(first).values()]
        training.require_size(sum(sizes))
        self._models = [copy.deepcopy(first).to(device) for _ in range(2)]
        self._weights = [trainable(twin) for twin in self._models]
        groups = [training.groups(slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
        self._moves = [
            [moves_for(training.rule, own, x) for own, x in zip(groups, weights.values(), strict=True)]
            for weights in self._weights
        ]
        self._mean_loss = MeanLoss(loss_fn, device, None)
        with self._seeded(0), _blaming_the_model():
            self._mean_loss.find_reduction(
                self._models[0].eval(), *self._batch(train, np.arange(min(self.examples, 16)))
            )

    def _seed(self) -> int:
        return int(self._rng.integers(2**63))

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        on_gpu = self._device.type == "cuda"
        with (
            torch.random.fork_rng([self._device] * on_gpu),
            torch_setting(torch.backends.cudnn, "deterministic", True),
            torch_setting(torch.backends.cudnn, "benchmark", False),
        ):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.default_generators[self._device.index].manual_seed(seed)
            yield

    def _batch(self, data: Data, rows: Array) -> Data:
        inputs, targets = (part[torch.as_tensor(rows)].to(self._device) for part in data)
        return inputs, targets

    def _loss(self, model: torch.nn.Module, data: Data, rows: Array) -> torch.Tensor:
        inputs, targets = self._batch(data, rows)
        with _blaming_the_model():
            return self._mean_loss(model(inputs), targets)

    def _gradients(self, model: torch.nn.Module, rows: Array) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        with torch.enable_grad():
            loss = self._loss(model, self._train, rows)
            return loss.detach(), torch.autograd.grad(loss, [*trainable(model).values()], materialize_grads=True)

    @torch.no_grad()
    def advance(self, rows: Array, table: Array) -> None:
        for step in range(rows.shape[1]):
            numbers = table[min(step, len(table) - 1)]
            seed = self._seed()
            for twin, model in enumerate(self._models):
                with self._seeded(seed):
                    gradients = self._gradients(model.train(), rows[twin, step])[1]
                for moves, x, gradient in zip(self._moves[twin], self._weights[twin].values(), gradients, strict=True):
                    moves.move(numbers, x, gradient.to_dense())

    def _second_moments(self, twin: int) -> list[torch.Tensor]:
        return [moves.state.get(SECOND_MOMENT, torch.zeros(1)) for moves in self._moves[twin]]

    @torch.no_grad()
    def distances(self) -> tuple[dict[str, float], float]:
        squares: dict[str, float] = defaultdict(float)
        for name, x in self._weights[0].items():
            squares[name.rpartition(".")[0] or name] += (x - self._weights[1][name]).square().sum().item()
        in_v = _norm([a - b for a, b in zip(self._second_moments(0), self._second_moments(1), strict=True)])
        return {name: math.sqrt(total) for name, total in squares.items()}, in_v

    @torch.no_grad()
    def losses(self, members: Array) -> tuple[float, float]:
        test = self._mean_over(self._test, np.arange(len(self._test[0]))) if self._test else math.nan
        return self._mean_over(self._train, members), test

    def _mean_over(self, data: Data, rows: Array) -> float:
        model = self._models[0].eval()
        parts = np.array_split(rows, -(-len(rows) // _EVALUATED_AT_ONCE))
        masses = [float(self._mean_loss.masses(data[1][torch.as_tensor(part)]).sum()) for part in parts]
        total = sum(
            mass * float(self._loss(model, data, part)) for mass, part in zip(masses, parts, strict=True) if mass
        )
        return total / sum(masses)

    def least_second_moment(self) -> float:
        return min(v.min().item() for twin in range(2) for v in self._second_moments(twin))

    @torch.no_grad()
    @torch_setting(torch.backends.cudnn, "enabled", False)  # its recurrent layers have no gradients in eval mode
    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        model = copy.deepcopy(self._models[0]).eval()
        loss, gradients = self._gradients(model, np.array([row]))
        size = _norm(gradients)
        for x, gradient in zip(trainable(model).values(), gradients, strict=True):
            x.add_(gradient, alpha=reach / (size or 1))
        changes = [
            after - before for after, before in zip(self._gradients(model, np.array([row]))[1], gradients, strict=True)
        ]
        return loss.item(), size, _norm(changes) / reach


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"The model or its loss failed on this data: {error}") from error


def _norm(parts: Sequence[torch.Tensor]) -> float:
    return math.sqrt(sum(part.square().sum().item() for part in parts))
