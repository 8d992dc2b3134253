"""A model's loss at other outputs than its own, also where the model works out that loss itself."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from sde_sim.errors import InputError

from .batches import Batch
from .expansion import in_place_of, predictions
from .model_loss import Evaluation, ModelLoss
from .trees import map_tensors, tensors_in


class _Calls(TorchFunctionMode):
    """Counts the calls that give a tensor with a gradient, and lets `values` stand for the results of some."""

    def __init__(self, values: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._values = values
        self._count = 0
        self.origins: dict[int, int] = {}  # by a tensor's id, the last call that gave it

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if not isinstance(result, torch.Tensor) or result.grad_fn is None:
            return result
        self._count += 1
        self.origins[id(result)] = self._count
        return in_place_of(result, self._values[self._count]) if self._count in self._values else result


def outputs_of(model: ModelLoss, evaluation: Evaluation) -> list[torch.Tensor]:
    """Those that follow the weights."""
    if model.loss_fn is None:
        return predictions(evaluation)
    return [part for part in tensors_in(evaluation.outputs) if part.requires_grad]


def evaluate_at(model: ModelLoss, batch: Batch, seed: int, outputs: Sequence[torch.Tensor]) -> Evaluation:
    """With `outputs` in place of those that `outputs_of` names."""
    if model.loss_fn is not None:
        remaining = iter(outputs)

        def swap(own: torch.Tensor) -> torch.Tensor:
            return in_place_of(own, next(remaining)) if own.requires_grad else own

        return model.evaluate(batch, seed, lambda tree: map_tensors(swap, tree))
    with _Calls({}) as trace:
        evaluation = model.evaluate(batch, seed)
    calls = [trace.origins.get(id(part), 0) for part in predictions(evaluation)]
    if not calls or not all(calls):
        raise InputError(
            "The noise loss needs the tensors from which the model works out its loss, and they cannot be traced. "
            "Return the logits beside the loss, or pass a loss_fn."
        )
    del evaluation
    with _Calls(dict(zip(calls, outputs, strict=True))):
        return model.evaluate(batch, seed)
