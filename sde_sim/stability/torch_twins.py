"""A rule applied to one of a model's tensors.

Twins of any PyTorch model, stepped by the same update rule as everything else.
"""

import math
from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, rebound
from sde_sim._support.devices import torch_setting
from sde_sim.errors import InputError
from sde_sim.integrate.backends.numba.optimizer.rules import OptimizerState
from sde_sim.optimizers.rule import Rule
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.examples import Examples, LazyExamples
from sde_sim.problems.pytorch.layout import Pool
from sde_sim.problems.pytorch.model_loss import LossFunction, ModelLoss
from sde_sim.problems.pytorch.randomness import global_sources, preserved, reseed
from sde_sim.problems.pytorch.replica import Replica, checked_model, trainable

from .twins import SECOND_MOMENT


class KernelMoves:
    """On the CPU, in the compiled loop, which takes any rule."""

    def __init__(self, rule: Rule, groups: Array, weights: torch.Tensor) -> None:
        self._dtype = str(weights.dtype).removeprefix("torch.")
        self._mover = OptimizerState(rule, groups, self._dtype)
        self.state = {name: torch.from_numpy(values) for name, values in self._mover.state.items()}

    def move(self, numbers: Array, weights: torch.Tensor, gradient: torch.Tensor) -> None:
        flat = weights.detach().contiguous().view(-1)
        self._mover.move(numbers[None].astype(self._dtype), 0, flat.numpy(), gradient.contiguous().view(-1).numpy())
        weights.copy_(flat.view(weights.shape))


class _TorchAs:
    """Stands in for NumPy or math inside a rule."""

    def __init__(self, module: object, like: torch.Tensor) -> None:
        self._module = module
        self._like = like

    def __getattr__(self, name: str) -> Any:
        if not callable(constant := getattr(self._module, name)):
            return constant

        def call(*arguments: Any) -> torch.Tensor:
            tensors = (part if torch.is_tensor(part) else self._like.new_tensor(part) for part in arguments)
            return getattr(torch, {"power": "pow", "fabs": "abs"}.get(name, name))(*tensors)

        return call


class TensorMoves:
    """On any device and in any precision, with torch's functions in place of NumPy's."""

    def __init__(self, rule: Rule, groups: Array, weights: torch.Tensor) -> None:
        self._rule = rule
        self._update = _on_tensors(rule.update, weights)
        self._coefficients = namedtuple("Coefficients", [name for name, _ in rule.widths], rename=True)  # type: ignore[misc]
        self._groups = weights.new_tensor(groups) if rule.grouped else None
        self.state = {name: weights.new_full((weights.numel(),), start) for name, start in rule.state.items()}

    def move(self, numbers: Array, weights: torch.Tensor, gradient: torch.Tensor) -> None:
        remaining = iter(numbers.tolist())
        values = (
            next(remaining) if width is None else tuple(islice(remaining, width)) for _, width in self._rule.widths
        )
        c: Any = self._coefficients(*values)
        if self._groups is not None:
            c = c._replace(lr=c.lr * self._groups[0], weight_decay=self._groups[1])
        try:
            result = self._update(c, weights.reshape(-1).clone(), gradient.reshape(-1), *self.state.values())
        except (RuntimeError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._rule.label}'s update does not work on whole {weights.dtype} tensors on {weights.device}: "
                f"{error}. Write np.where in place of `if`, or use float32 on the CPU."
            ) from error
        move, *held = result if self.state else (result,)
        self.state = dict(zip(self.state, held, strict=True))
        weights += move.view(weights.shape)


def _on_tensors(update: Callable[..., Any], like: torch.Tensor) -> Any:
    as_numpy = _TorchAs(np, like)

    def translate(value: object) -> object:
        if value is np or value is math:
            return _TorchAs(value, like)
        name = getattr(value, "__name__", "")
        return getattr(as_numpy, name) if value is getattr(np, name, None) is not None else value

    builtins = {"max": as_numpy.maximum, "min": as_numpy.minimum}
    return converted(update, lambda function: rebound(function, builtins), translate)


def moves_for(rule: Rule, groups: Array, weights: torch.Tensor) -> KernelMoves | TensorMoves:
    compiled = weights.device.type == "cpu" and weights.dtype in (torch.float32, torch.float64)
    return (KernelMoves if compiled else TensorMoves)(rule, groups, weights.detach())


_EVALUATED_AT_ONCE = 500


class TorchTwins:
    """They share their dropout masks. Whatever looks at a twin runs on a copy, as a forward pass may change it."""

    def __init__(
        self,
        model: object,
        loss_fn: LossFunction | None,
        data: LazyExamples,
        device: torch.device,
        training: OptimizerSpec,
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
