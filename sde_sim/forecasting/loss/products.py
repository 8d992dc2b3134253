"""The products g·(θ − θ̄) of an optimizer's gradient with its weights' distances from their own moving averages.

They are taken on a fixed random sample of the weights, so the work and the memory do not grow with the model.
Each time constant τ has its own distance d = θ − θ̄. It is kept in place of θ̄, since float32 would lose a small
difference of two large numbers. At each step:

    d ← d + Δθ          total ← total + g·d          d ← (1 − 1/τ) d
"""

import inspect
from functools import partial

import numpy as np
import torch

from sde_sim.errors import InputError

from .recording import TIME_CONSTANTS

_SAMPLE = 2**14  # weights, for each optimizer
_CALLERS = 16  # the most calls between a GradScaler's step and a hook


def unwrapped(optimizer: object) -> torch.optim.Optimizer:
    """Return the optimizer inside a wrapper, such as Accelerate's or Lightning's."""
    if isinstance(optimizer, torch.optim.lr_scheduler.LRScheduler):
        raise InputError("Recorder takes the optimizer, not its scheduler. It reads the rate at every step.")
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"Recorder takes a torch.optim optimizer or a list of them, not a {type(optimizer).__name__}.")
    return optimizer


def trained_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]


class Products:
    """Follows one optimizer. `total` is the sum of the products so far, with one entry for each time constant."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.tensors = trained_weights(optimizer)
        if not self.tensors:
            raise InputError("The optimizer has no weights that require a gradient, so there is nothing to record.")
        if any(hasattr(tensor, "device_mesh") or tensor.is_complex() for tensor in self.tensors):
            raise InputError("Recorder cannot follow sharded or complex weights. Forecast from the log, by load_log.")
        sizes = np.array([tensor.numel() for tensor in self.tensors])
        # Small tensors, such as biases, hold much noise for their size, so they get more than their share.
        shares = sizes**0.75 / (sizes**0.75).sum()
        counts = sizes if sizes.sum() <= _SAMPLE else np.minimum(np.ceil(_SAMPLE * shares).astype(int), sizes)
        rng = np.random.default_rng(0)
        device = self.tensors[0].device
        stands_for = np.repeat(sizes / np.maximum(counts, 1), counts)  # the number of weights, for each in the sample
        self._stands_for = torch.tensor(stands_for, dtype=torch.float32).to(device)
        self._decays = torch.tensor(1 - 1 / TIME_CONSTANTS[:, None], dtype=torch.float32).to(device)
        self._gradient, self._weights, self._previous = self._stands_for.new_zeros(3, counts.sum())
        self._distances = self._stands_for.new_zeros(len(TIME_CONSTANTS), counts.sum())
        self.total = self._stands_for.new_zeros(len(TIME_CONSTANTS))
        self._has_moved = False
        self._handles = []
        parts = zip(self._gradient.split(counts.tolist()), self._weights.split(counts.tolist()), strict=True)
        for tensor, count, (gradient, weights) in zip(self.tensors, counts, parts, strict=True):
            # One weight from each of `count` equal stretches.
            places = (np.arange(count) + rng.random(count)) * (tensor.numel() / max(count, 1))
            indices = torch.tensor(places.astype(np.int64), device=tensor.device)
            weights.copy_(tensor.detach().reshape(-1)[indices])
            self._handles.append(tensor.register_post_accumulate_grad_hook(partial(_copy, indices, gradient, weights)))
        self._handles.append(optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)))

    @torch.no_grad()
    def _after_step(self, *_: object) -> None:
        if self._has_moved:
            self._distances += self._weights - self._previous
        self._previous.copy_(self._weights)
        self._has_moved = True
        with torch.autocast(self.total.device.type, enabled=False):
            products = self._distances @ self._gradient.mul_(self._stands_for)
        self.total += products.nan_to_num_(0, 0, 0) / _loss_scale()  # A step that overflowed counts for nothing.
        self._distances *= self._decays
        self._gradient.zero_()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor.cpu().clone() for name, tensor in self._state().items()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if state["previous"].shape != self._previous.shape:
            raise InputError("This state is that of a recorder for other weights.")
        for name, tensor in self._state().items():
            tensor.copy_(state[name])
        self._weights.copy_(self._previous)
        self._has_moved = True

    def _state(self) -> dict[str, torch.Tensor]:
        return {"previous": self._previous, "distances": self._distances, "total": self.total}

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _copy(indices: torch.Tensor, gradient: torch.Tensor, weights: torch.Tensor, tensor: torch.Tensor) -> None:
    """Keep the sample of a gradient as the backward pass leaves it, before any clipping, and of its weights."""
    if tensor.grad is not None:
        indices = indices.to(tensor.device)
        gradient.copy_(tensor.grad.detach().to_dense().reshape(-1).index_select(0, indices))
        weights.copy_(tensor.detach().reshape(-1).index_select(0, indices))


def _loss_scale() -> float:
    """Return the factor of the GradScaler that is taking this step, or 1. Only the call stack knows of a scaler."""
    frame = inspect.currentframe()
    for _ in range(_CALLERS):
        if frame is None:
            break
        if frame.f_code.co_name == "step" and isinstance(scaler := frame.f_locals.get("self"), torch.amp.GradScaler):
            return scaler.get_scale()
        frame = frame.f_back
    return 1.0
