"""A rule applied to one of a model's tensors."""

import math
from collections import namedtuple
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, rebound
from sde_sim.errors import InputError
from sde_sim.optimizers.rule import Rule
from sde_sim.simulation.backends.numba.training.moves import Mover


class KernelMoves:
    """On the CPU, in the compiled loop, which takes any rule."""

    def __init__(self, rule: Rule, groups: Array, weights: torch.Tensor) -> None:
        self._dtype = str(weights.dtype).removeprefix("torch.")
        self._mover = Mover(rule, groups, self._dtype)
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
