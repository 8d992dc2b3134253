"""A user's loss as a weighted mean over examples, however it reduces a batch."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from sde_sim._support.warning import warn
from sde_sim.errors import CurvatureWarning, InputError

_PROBED = 16  # examples on which a plain function's reduction is found out


class MeanLoss:
    """A batch's loss is Σ mᵢ ℓᵢ / Σ mᵢ. The masses mᵢ are 1, unless classes are weighted or ignored."""

    def __init__(self, loss_fn: Any, device: Any, dtype: torch.dtype | None) -> None:
        if isinstance(loss_fn, type):
            raise InputError(f"loss_fn is the class {loss_fn.__name__}. Pass an instance: {loss_fn.__name__}().")
        if not callable(loss_fn):
            raise InputError(f"loss_fn must be a function of outputs and targets, not a {type(loss_fn).__name__}.")
        self._function = copy.deepcopy(loss_fn).to(device, dtype) if isinstance(loss_fn, torch.nn.Module) else loss_fn
        self._summed = getattr(loss_fn, "reduction", None) == "sum"

    def __call__(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        return self._as_given(outputs, targets) / (len(targets) if self._summed else 1)

    def _as_given(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        loss = self._function(outputs, targets)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            raise InputError('loss_fn must return one number, the mean over the batch (reduction="mean").')
        return loss.reshape(())

    def masses(self, targets: torch.Tensor) -> torch.Tensor:
        function: Any = self._function
        by_class = isinstance(function, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss) and not self._summed
        if not by_class or targets.is_floating_point():
            return torch.ones(len(targets), dtype=torch.float64)
        counted = (targets := targets.cpu()).ne(function.ignore_index)
        masses = counted.double()
        if function.weight is not None:
            # A label out of range is left for the loss itself to refuse.
            masses[counted] = function.weight.cpu().double()[targets[counted].long() % len(function.weight)]
        return masses.reshape(len(targets), -1).sum(dim=1)

    @torch.no_grad()
    def find_reduction(self, model: Callable[[torch.Tensor], Any], inputs: torch.Tensor, targets: torch.Tensor) -> None:
        """A plain function does not say whether it sums or averages, so compare a batch with its parts."""
        if hasattr(self._function, "reduction") or (count := min(len(inputs), _PROBED)) < 2:
            return
        parts = torch.arange(count).tensor_split(max(count // 2, 2))
        whole = float(self._as_given(model(inputs[:count]), targets[:count]))
        losses = [float(self._as_given(model(inputs[rows]), targets[rows])) for rows in parts]
        mean = sum(len(rows) * loss for rows, loss in zip(parts, losses, strict=True)) / count
        if math.isclose(whole, mean, rel_tol=1e-3, abs_tol=1e-6) or not math.isfinite(whole):
            return
        self._summed = math.isclose(whole, sum(losses), rel_tol=1e-3)
        if not self._summed:
            warn(
                "loss_fn is neither the mean nor the sum of one loss for each example, so the result depends on the "
                "batches. For class weights or ignored labels, pass a torch.nn.CrossEntropyLoss.",
                CurvatureWarning,
            )
