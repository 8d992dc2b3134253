"""Twins of any PyTorch model, stepped by the same update rule as everything else."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.devices import torch_setting
from sde_sim.errors import InputError
from sde_sim.optimizers import rule
from sde_sim.problems.pytorch.curvature import trainable

Data = tuple[torch.Tensor, torch.Tensor]
_EVALUATED_AT_ONCE = 500


class TorchTwins:
    """They share their dropout masks. Global random state is borrowed and put back."""

    def __init__(
        self, model: Any, loss_fn: Any, train: Data, test: Data | None, device: Any, rng: np.random.Generator
    ) -> None:
        self._train, self._test, self._device, self._rng = train, test, device, rng
        self._loss_fn = copy.deepcopy(loss_fn).to(device) if isinstance(loss_fn, torch.nn.Module) else loss_fn
        self.examples = len(train[0])
        with self._seeded(self._seed()):
            first = model() if callable(model) and not isinstance(model, torch.nn.Module) else model
        trainable(first)
        self._models = [copy.deepcopy(first).to(device) for _ in range(2)]
        self._weights = [trainable(twin) for twin in self._models]
        self._moments = [{name: (0 * x.detach(),) * 2 for name, x in weights.items()} for weights in self._weights]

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

    def _loss(self, model: Any, data: Data, rows: Any) -> Any:
        inputs, targets = (part[torch.as_tensor(rows)].to(self._device) for part in data)
        try:
            loss = self._loss_fn(model(inputs), targets).reshape(())
        except RuntimeError as error:
            raise InputError(
                f"The model or its loss, which must give one number, failed on this data: {error}"
            ) from error
        return loss / len(rows) if getattr(self._loss_fn, "reduction", "") == "sum" else loss

    def _gradients(self, model: Any, rows: Any) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        with torch.enable_grad():
            loss = self._loss(model, self._train, rows)
            return loss.detach(), torch.autograd.grad(loss, [*trainable(model).values()], materialize_grads=True)

    @torch.no_grad()
    def advance(self, rows: Array, coefficients: rule.Coefficients) -> None:
        for step, c in enumerate(rule.each_step(coefficients, rows.shape[1])):
            seed = self._seed()
            for model, weights, moments, batch in zip(
                self._models, self._weights, self._moments, rows[:, step], strict=True
            ):
                with self._seeded(seed):
                    gradients = self._gradients(model.train(), batch)[1]
                for (name, x), gradient in zip(weights.items(), gradients, strict=True):
                    moved, m, v = rule.update(c, x, *moments[name], gradient, torch.sqrt)
                    moments[name] = m, v
                    x.copy_(moved)

    @torch.no_grad()
    def distances(self) -> tuple[dict[str, float], float]:
        squares: dict[str, float] = defaultdict(float)
        for name, x in self._weights[0].items():
            squares[name.rpartition(".")[0] or name] += (x - self._weights[1][name]).square().sum().item()
        in_v = sum((v - self._moments[1][name][1]).square().sum().item() for name, (_, v) in self._moments[0].items())
        return {name: math.sqrt(total) for name, total in squares.items()}, math.sqrt(in_v)

    @torch.no_grad()
    def losses(self, members: Array) -> tuple[float, float]:
        def mean(data: Data, rows: Array) -> float:
            parts = np.array_split(rows, -(-len(rows) // _EVALUATED_AT_ONCE))
            return sum(len(part) * float(self._loss(self._models[0].eval(), data, part)) for part in parts) / len(rows)

        return mean(self._train, members), mean(self._test, np.arange(len(self._test[0]))) if self._test else math.nan

    def least_second_moment(self) -> float:
        return min(v.min().item() for moments in self._moments for _, v in moments.values())

    @torch.no_grad()
    @torch_setting(torch.backends.cudnn, "enabled", False)  # its recurrent layers have no gradients in eval mode
    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        model = copy.deepcopy(self._models[0]).eval()
        loss, gradients = self._gradients(model, [row])
        size = _norm(gradients)
        for x, gradient in zip(trainable(model).values(), gradients, strict=True):
            x.add_(gradient, alpha=reach / (size or 1))
        changes = [after - before for after, before in zip(self._gradients(model, [row])[1], gradients, strict=True)]
        return loss.item(), size, _norm(changes) / reach


def _norm(parts: Any) -> float:
    return math.sqrt(sum(part.square().sum().item() for part in parts))
