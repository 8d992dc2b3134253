"""Products of a vector with the Hessian or the Gauss-Newton matrix of a model's loss, by double backpropagation.

A `BatchCurvature` gives them for one batch, with a vector held as one tensor for each tensor of weights.
`CurvatureOperator` averages over the data, and takes flat vectors.

curvlinops offers these too, but brings BackPACK and five more packages that torch does not need.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError
from sde_sim.linalg import symmetrised
from sde_sim.linalg.operators import MatrixFree

from .batches import Batch
from .model_loss import (
    NO_LOSS_WEIGHT,
    Evaluation,
    ModelError,
    ModelLoss,
    Reduction,
    as_model_error,
    require_differentiable,
    require_finite_loss,
)
from .random_state import batch_seed

Tensors = Sequence[torch.Tensor]
_NO_DERIVATIVE = "PyTorch could not take the derivatives of this model and loss"
_ROWS_AT_ONCE = 32  # of the dense matrix, in one batched backward pass


def flat(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().double().numpy()


class BatchCurvature(ABC):
    """The curvature of one batch's loss, as the user's code gives it.

    It keeps the batch's graph alive, unless it is built for the `first_order` derivatives alone. Where a method is
    given `stacked`, each of its tensors has a leading axis that holds that many vectors.
    """

    evaluation: Evaluation
    derivatives: list[torch.Tensor]  # the loss's first derivatives that a product differentiates again

    @abstractmethod
    def __init__(self, model: ModelLoss, batch: Batch, seed: int, *, first_order: bool = False) -> None: ...

    @abstractmethod
    def backpropagate(self, derivatives: Tensors, stacked: int | None = None) -> list[torch.Tensor]:
        """Turn tensors shaped like `self.derivatives` into derivatives in the weights, by the chain rule."""

    @abstractmethod
    def product(self, vector: Tensors, stacked: int | None = None) -> list[torch.Tensor]: ...

    def gradient(self) -> list[torch.Tensor]:
        return self.backpropagate([derivative.detach() for derivative in self.derivatives])


class Hessian(BatchCurvature):
    """Hv = ∇(∇L · v), so a product is one backward pass through the graph of the gradient."""

    def __init__(self, model: ModelLoss, batch: Batch, seed: int, *, first_order: bool = False) -> None:
        self._weights = model.weights
        self.evaluation = model.evaluate(batch, seed)
        derivatives = _differentiate(self.evaluation.loss, self._weights, keep_graph=not first_order)
        self.derivatives = [
            torch.zeros_like(weight) if derivative is None else derivative
            for derivative, weight in zip(derivatives, self._weights, strict=True)
        ]

    def backpropagate(self, derivatives: Tensors, stacked: int | None = None) -> list[torch.Tensor]:
        return list(derivatives)

    def product(self, vector: Tensors, stacked: int | None = None) -> list[torch.Tensor]:
        return _vjp(self.derivatives, self._weights, vector, stacked)


class GaussNewton(BatchCurvature):
    """JᵀHJ, with J the Jacobian of the model's outputs and H the Hessian of the loss in those outputs.

    A penalty on the weights inside `loss_fn` keeps its whole Hessian: such weights count as outputs too.
    """

    def __init__(self, model: ModelLoss, batch: Batch, seed: int, *, first_order: bool = False) -> None:
        self._weights = model.weights
        outputs: list[torch.Tensor] = []
        loss_inputs: list[torch.Tensor] = []  # the outputs, cut off from the model's graph

        def detach(output: torch.Tensor) -> torch.Tensor:
            if not output.requires_grad:
                return output
            outputs.append(output)
            loss_inputs.append(output.detach().requires_grad_())
            return substitute_output(output, loss_inputs[-1])

        self.evaluation = model.evaluate(batch, seed, detach)
        weights = self._weights
        if model.loss_fn is None:  # the graph cannot be cut inside the model, so a penalty cannot be told apart
            outputs = loss_inputs = self.evaluation.predictions()
            weights = []
        derivatives: Sequence[torch.Tensor | None] = []
        if loss_inputs:
            derivatives = _differentiate(self.evaluation.loss, [*loss_inputs, *weights], keep_graph=not first_order)
        used = [index for index in range(len(outputs)) if derivatives[index] is not None]
        if not used:
            raise InputError(
                "The Gauss-Newton matrix needs the tensors from which the loss is worked out, and the model's "
                f"{type(self.evaluation.outputs).__name__} shows none. Return them, alone or in a tuple, dict or "
                'dataclass, or pass curvature="hessian".'
            )
        self._outputs = [outputs[index] for index in used]
        self._penalised = [index for index in range(len(weights)) if derivatives[len(outputs) + index] is not None]
        self._loss_inputs = [loss_inputs[index] for index in used] + [weights[index] for index in self._penalised]
        self.derivatives = [derivative for derivative in derivatives if derivative is not None]
        if not first_order:
            # Jᵀu is linear in u, so backpropagating a vector v through it gives Jv.
            self._u = [torch.zeros_like(output, requires_grad=True) for output in self._outputs]
            with as_model_error(_NO_DERIVATIVE):
                self._jacobian_transpose_u = torch.autograd.grad(
                    self._outputs, self._weights, self._u, create_graph=True, materialize_grads=True
                )

    def backpropagate(self, derivatives: Tensors, stacked: int | None = None) -> list[torch.Tensor]:
        count = len(self._outputs)
        result = _vjp(self._outputs, self._weights, derivatives[:count], stacked)
        for index, derivative in zip(self._penalised, derivatives[count:], strict=True):
            result[index] = result[index] + derivative
        return result

    def product(self, vector: Tensors, stacked: int | None = None) -> list[torch.Tensor]:
        # Three backward passes give Jv, then H(Jv), and then Jᵀ(HJv).
        tangents = _vjp(self._jacobian_transpose_u, self._u, vector, stacked)
        tangents += [vector[index] for index in self._penalised]
        return self.backpropagate(_vjp(self.derivatives, self._loss_inputs, tangents, stacked), stacked)


def substitute_output(output: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return what the loss is to get in place of `output`: a copy of `values`, as the loss may work in place.

    A final log_softmax is applied again, which makes it part of the loss: NLLLoss alone has no curvature.
    """
    if type(output.grad_fn).__name__ != "LogSoftmaxBackward0":
        return values.clone()
    axis = ctypes.c_int64(output.grad_fn._saved_dim).value  # type: ignore[union-attr]  # autograd gives it unsigned
    return values.log_softmax(axis)


def _differentiate(loss: torch.Tensor, inputs: Tensors, *, keep_graph: bool) -> Sequence[torch.Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(inputs)
    with as_model_error(_NO_DERIVATIVE):
        return torch.autograd.grad(loss, inputs, create_graph=keep_graph, retain_graph=keep_graph, allow_unused=True)


def _vjp(outputs: Tensors, inputs: Tensors, vector: Tensors, stacked: int | None) -> list[torch.Tensor]:
    """Return the vector-Jacobian product, with zeros for the inputs on which no output depends."""
    pairs = [(output, cotangent) for output, cotangent in zip(outputs, vector, strict=True) if output.requires_grad]
    products: Sequence[torch.Tensor | None] = [None] * len(inputs)
    if pairs:
        outputs, cotangents = zip(*pairs, strict=True)
        with as_model_error(_NO_DERIVATIVE):
            products = torch.autograd.grad(
                outputs, inputs, cotangents, retain_graph=True, allow_unused=True, is_grads_batched=stacked is not None
            )
    leading = () if stacked is None else (stacked,)
    return [
        tensor.new_zeros((*leading, *tensor.shape)) if product is None else product
        for product, tensor in zip(products, inputs, strict=True)
    ]


class _Term(NamedTuple):
    curvature: BatchCurvature
    factor: float  # turns the loss as given into loss_weight × mean


class CurvatureOperator:
    """The curvature of the mean loss over some batches. Use it while the model is `frozen`.

    Each batch has a seed of its own, so its dropout masks are the same in every product. The first `cached_graphs`
    batches keep their graphs from one product to the next.
    """

    def __init__(
        self,
        model: ModelLoss,
        reduction: Reduction,
        batches: list[Batch],
        kind: type[BatchCurvature],
        seed: int,
        cached_graphs: int,
    ) -> None:
        self._model = model
        self._reduction = reduction
        self._batches = batches
        self._kind = kind
        self._seed = seed
        self._sizes = [weight.numel() for weight in model.weights]
        self.size = sum(self._sizes)
        self._cached_graphs = 1 if len(batches) == 1 else cached_graphs
        self._cache: dict[int, _Term] = {}
        self._can_stack = True
        # These come with the first pass over the data, which saves a pass of their own.
        self._loss_weights: dict[int, float] = {}
        self._denominator_ratios: list[list[float]] = []

    def products(self, vectors: Tensors) -> list[torch.Tensor]:
        """Return the product with each vector, in one pass over the data."""
        totals = [torch.zeros_like(vector) for vector in vectors]
        for curvature, factor in self._terms():
            for total, vector in zip(totals, vectors, strict=True):
                self._accumulate(total, curvature.product(self._unflatten(vector)), factor)
            del curvature  # frees its graph before the next is built
        return [total.div_(self._total_loss_weight()) for total in totals]

    def gradient(self) -> Array:
        """Return the gradient of the same mean loss, with the same dropout masks."""
        total = self.to_vector(np.zeros(self.size))
        for curvature, factor in self._terms():
            self._accumulate(total, curvature.gradient(), factor)
        return as_array(total) / self._total_loss_weight()

    def to_vector(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self._model.weights[0].dtype).to(self._model.replica.device)

    def matrix_free(self, display: Progress) -> MatrixFree:
        return MatrixFree(
            size=self.size,
            product=lambda vector: self.products([vector])[0],
            to_vector=self.to_vector,
            to_array=lambda vector: vector.cpu().numpy(),
            assemble=lambda: self._dense_matrix(display),
        )

    def has_one_denominator(self) -> bool:
        """Return False if the loss adds means whose denominators changed their ratio during the passes so far."""
        return all(np.allclose(ratios, self._denominator_ratios[0], rtol=1e-6) for ratios in self._denominator_ratios)

    def _terms(self) -> Iterator[_Term]:
        """Yield a term for each batch that has weight. Beside the cached graphs, only one is alive at a time."""
        for index in range(len(self._batches)):
            if self._loss_weights.get(index) == 0:
                continue
            term = self._cache.get(index) or self._build_term(index)
            if index < self._cached_graphs:
                self._cache[index] = term
            if term.factor:
                yield term
            del term

    def _build_term(self, index: int) -> _Term:
        curvature = self._kind(self._model, self._batches[index], batch_seed(self._seed, index))
        loss, loss_weight = self._reduction.mean(curvature.evaluation)
        if loss_weight:
            require_finite_loss(loss)
            require_differentiable(curvature.evaluation.loss)
            if index not in self._loss_weights:
                denominators = self._reduction.denominators(curvature.evaluation)
                self._denominator_ratios.append([denominator / loss_weight for denominator in denominators])
        self._loss_weights[index] = loss_weight
        return _Term(curvature, 1.0 if self._reduction.summed else loss_weight)

    def _total_loss_weight(self) -> float:
        total = sum(self._loss_weights.values())
        if not total:
            raise InputError(NO_LOSS_WEIGHT)
        return total

    def _unflatten(self, vectors: torch.Tensor) -> list[torch.Tensor]:
        pieces = zip(vectors.split(self._sizes, dim=-1), self._model.weights, strict=True)
        return [piece.view((*vectors.shape[:-1], *weight.shape)) for piece, weight in pieces]

    def _accumulate(self, total: torch.Tensor, tensors: Tensors, factor: float) -> None:
        for piece, tensor in zip(self._unflatten(total), tensors, strict=True):
            piece.add_(tensor, alpha=factor)

    def _dense_matrix(self, display: Progress) -> Array:
        matrix = np.zeros((self.size, self.size))
        for done, (curvature, factor) in enumerate(self._terms()):
            for rows in slices(self.size, _ROWS_AT_ONCE):
                unit_vectors = self.to_vector(np.eye(rows.stop - rows.start, self.size, rows.start))
                matrix[rows] += factor * as_array(self._stacked_products(curvature, unit_vectors))
                display.update((done + rows.stop / self.size) / len(self._batches))
        if not math.isfinite(matrix.sum()):
            raise InputError(
                "The loss is finite at these weights, but its second derivatives are not. "
                "Is there a norm, a root or a logarithm of zero?"
            )
        return symmetrised(matrix / self._total_loss_weight())

    def _stacked_products(self, curvature: BatchCurvature, vectors: torch.Tensor) -> torch.Tensor:
        if self._can_stack:
            try:
                tensors = curvature.product(self._unflatten(vectors), len(vectors))
                return torch.cat([tensor.reshape(len(vectors), -1) for tensor in tensors], dim=1)
            except ModelError:  # some backward passes, such as GroupNorm's, take one vector at a time
                self._can_stack = False
        return torch.stack([flat(curvature.product(self._unflatten(vector))) for vector in vectors])
