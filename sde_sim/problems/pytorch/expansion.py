"""One batch's loss to second order: products with its Hessian or its Gauss-Newton matrix."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from sde_sim.errors import InputError

from .batches import Batch
from .model_loss import Evaluation, ModelLoss, blaming
from .trees import map_tensors, tensors_in

Tensors = Sequence[torch.Tensor]
_NO_DERIVATIVE = "PyTorch could not take the derivatives of this model and loss"


def _pull_back(outputs: Tensors, sources: Tensors, vectors: Tensors, rows: int | None = None) -> list[torch.Tensor]:
    """Σ vector × the Jacobian of its output. With `rows`, each vector has a leading axis of that length."""
    live = [(output, vector) for output, vector in zip(outputs, vectors, strict=True) if output.requires_grad]
    found: Sequence[torch.Tensor | None] = [None] * len(sources)
    if live:
        ends, seeds = zip(*live, strict=True)
        with blaming(_NO_DERIVATIVE):
            found = torch.autograd.grad(
                ends, sources, seeds, retain_graph=True, allow_unused=True, is_grads_batched=rows is not None
            )
    leading = () if rows is None else (rows,)
    return [
        source.new_zeros((*leading, *source.shape)) if part is None else part
        for part, source in zip(found, sources, strict=True)
    ]


def _slopes(loss: torch.Tensor, sources: Tensors, graph: bool) -> Sequence[torch.Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(sources)
    with blaming(_NO_DERIVATIVE):
        return torch.autograd.grad(loss, sources, create_graph=graph, retain_graph=graph, allow_unused=True)


class Expansion(ABC):
    """Of the loss as the user's code gives it. It keeps the batch's graph alive, unless only `slopes` are wanted."""

    evaluation: Evaluation
    slopes: list[torch.Tensor]  # the first derivatives whose change the matrix gives

    @abstractmethod
    def __init__(self, model: ModelLoss, batch: Batch, seed: int, *, slopes_only: bool = False) -> None: ...

    @abstractmethod
    def to_weights(self, slopes: Tensors, rows: int | None = None) -> list[torch.Tensor]:
        """By the chain rule. Of `self.slopes` it makes the gradient."""

    @abstractmethod
    def product(self, vectors: Tensors, rows: int | None = None) -> list[torch.Tensor]: ...


class Hessian(Expansion):
    def __init__(self, model: ModelLoss, batch: Batch, seed: int, *, slopes_only: bool = False) -> None:
        self._weights = model.weights
        self.evaluation = model.evaluate(batch, seed)
        slopes = _slopes(self.evaluation.loss, self._weights, not slopes_only)
        self.slopes = [
            torch.zeros_like(part) if slope is None else slope
            for slope, part in zip(slopes, self._weights, strict=True)
        ]

    def to_weights(self, slopes: Tensors, rows: int | None = None) -> list[torch.Tensor]:
        return list(slopes)

    def product(self, vectors: Tensors, rows: int | None = None) -> list[torch.Tensor]:
        return _pull_back(self.slopes, self._weights, vectors, rows)


class GaussNewton(Expansion):
    """The Hessian with the model's outputs made linear in the weights. A penalty on the weights keeps its own."""

    def __init__(self, model: ModelLoss, batch: Batch, seed: int, *, slopes_only: bool = False) -> None:
        self._weights = model.weights
        outputs: list[torch.Tensor] = []
        held: list[torch.Tensor] = []

        def hold(output: torch.Tensor) -> torch.Tensor:
            if not output.requires_grad:
                return output
            outputs.append(output)
            held.append(output.detach().requires_grad_())
            return in_place_of(output, held[-1])

        self.evaluation = model.evaluate(batch, seed, lambda tree: map_tensors(hold, tree))
        penalised = self._weights
        if model.loss_fn is None:
            outputs = held = predictions(self.evaluation)
            penalised = []
        slopes = _slopes(self.evaluation.loss, [*held, *penalised], not slopes_only) if held else []
        used = [index for index in range(len(held)) if slopes[index] is not None]
        if not used:
            raise InputError(
                "The Gauss-Newton matrix needs the tensors from which the loss is worked out, and the model's "
                f"{type(self.evaluation.outputs).__name__} shows none. Return them, alone or in a tuple, dict or "
                'dataclass, or pass curvature="hessian".'
            )
        self._outputs = [outputs[index] for index in used]
        self._penalised = [index for index, slope in enumerate(slopes[len(held) :]) if slope is not None]
        self._sources = [held[index] for index in used] + [self._weights[index] for index in self._penalised]
        self.slopes = [slope for slope in slopes if slope is not None]
        if not slopes_only:
            # Jᵀu is linear in u, so pulling a vector back through it pushes that vector forward through J.
            self._dummies = [torch.zeros_like(output, requires_grad=True) for output in self._outputs]
            with blaming(_NO_DERIVATIVE):
                self._transposed = torch.autograd.grad(
                    self._outputs, self._weights, self._dummies, create_graph=True, materialize_grads=True
                )

    def to_weights(self, slopes: Tensors, rows: int | None = None) -> list[torch.Tensor]:
        count = len(self._outputs)
        result = _pull_back(self._outputs, self._weights, slopes[:count], rows)
        for index, slope in zip(self._penalised, slopes[count:], strict=True):
            result[index] = result[index] + slope
        return result

    def product(self, vectors: Tensors, rows: int | None = None) -> list[torch.Tensor]:
        moves = _pull_back(self._transposed, self._dummies, vectors, rows)
        moves += [vectors[index] for index in self._penalised]
        return self.to_weights(_pull_back(self.slopes, self._sources, moves, rows), rows)


def in_place_of(output: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """What the loss gets instead of an output. It is a copy, as the loss may work in place.

    A final log_softmax is applied again, which makes it part of the loss: NLLLoss alone has no curvature.
    """
    if type(output.grad_fn).__name__ != "LogSoftmaxBackward0":
        return values.clone()
    axis = ctypes.c_int64(output.grad_fn._saved_dim).value  # type: ignore[union-attr]  # autograd gives it unsigned
    return values.log_softmax(axis)


def predictions(evaluation: Evaluation) -> list[torch.Tensor]:
    """What the model returns besides a loss of its own: its logits, if it names any."""
    outputs = evaluation.outputs
    named = outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})
    logits = [value for name, value in named.items() if "logits" in str(name)]
    return [part for part in tensors_in(logits or outputs) if part.requires_grad and part.ndim]
