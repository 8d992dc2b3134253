"""Products with a PyTorch model's Hessian or Gauss-Newton matrix, and the covariance of its gradients.

curvlinops offers these too, but brings BackPACK and five more packages that torch does not need.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sde_sim._support.checks import Array
from sde_sim._support.devices import torch_setting
from sde_sim._support.memory import require_memory, slices
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError
from sde_sim.linalg import symmetrised
from sde_sim.linalg.matrix_free import MatrixFree

from .loss import MeanLoss

_BATCH = 256  # examples, where the data come as one pair of tensors
_COLUMNS = 32  # of the exact matrix, in one batched backward pass
Product = Callable[[torch.Tensor], torch.Tensor]


def trainable(model: Any) -> dict[str, torch.nn.Parameter]:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not a {type(model).__name__}.")
    if not (found := {name: part for name, part in model.named_parameters() if part.requires_grad}):
        raise InputError("The model has no parameters with requires_grad=True.")
    return found


@contextmanager
def twice_differentiable(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, and only kernels that have exact second derivatives. All is put back afterwards."""
    modes, fast_path = (
        [(module, module.training) for module in model.modules()],
        torch.backends.mha.get_fastpath_enabled(),
    )
    recurrent = any(isinstance(module, torch.nn.RNNBase) for module, _ in modes)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))  # a shuffling DataLoader draws from it
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch_setting(cudnn := torch.backends.cudnn, "enabled", not recurrent))
        full_precision = (
            (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
        )
        stack.enter_context(torch_setting(*full_precision))
        try:
            model.eval()
            torch.backends.mha.set_fastpath_enabled(False)
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            for module, training in modes:
                module.training = training


def read_batches(data: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Read once, so that shuffling and augmentation cannot change the matrix between products."""
    if isinstance(data, torch.utils.data.Dataset):
        data = torch.utils.data.DataLoader(data, batch_size=_BATCH)
    if isinstance(data, tuple | list) and len(data) == 2 and all(hasattr(part, "shape") for part in data):
        inputs, targets = map(torch.as_tensor, data)
        if inputs.shape[:1] != targets.shape[:1]:
            raise InputError(f"The inputs have shape {tuple(inputs.shape)} and the targets {tuple(targets.shape)}.")
        data = zip(inputs.split(_BATCH), targets.split(_BATCH), strict=True)
    batches, size = [], 0
    for batch in data if hasattr(data, "__iter__") else [data]:
        if not (isinstance(batch, tuple | list) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
            raise InputError(f"data must be (inputs, targets), or batches of them; got a {type(batch).__name__}.")
        size += sum(part.numel() * part.element_size() for part in batch)
        require_memory(size, "Holding the data", "Pass a subset")
        batches += [(batch[0].detach(), batch[1].detach())] * bool(len(batch[0]))
    if not batches:
        raise InputError("data holds no examples.")
    return batches


def _pull_back(output: torch.Tensor, source: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Each of the vectors times the Jacobian of the output."""
    if output.requires_grad:
        several = len(vectors) > 1
        options = {"retain_graph": True, "allow_unused": True, "is_grads_batched": several}
        (result,) = torch.autograd.grad(output, source, vectors if several else vectors[0], **options)
        if result is not None:
            return result if several else result[None]
    return source.new_zeros((len(vectors), *source.shape))


class Network:
    """The mean loss over the data as a function of one flat vector. The model's own tensors are only read."""

    def __init__(
        self, model: Any, loss_fn: Any, data: Any, gauss_newton: bool, device: Any, dtype: torch.dtype
    ) -> None:
        self._model, self._gauss_newton, self._device, self._dtype = model, gauss_newton, device, dtype
        self._mean_loss = MeanLoss(loss_fn, device, dtype)
        parameters = trainable(model)
        self._shapes = {name: part.shape for name, part in parameters.items()}
        self.weights = torch.cat([self._placed(part).reshape(-1) for part in parameters.values()]).requires_grad_()
        others = [*model.named_parameters(), *model.named_buffers()]
        self._fixed = {name: self._placed(part).clone() for name, part in others if name not in parameters}
        batches = read_batches(data)
        self._examples = sum(len(inputs) for inputs, _ in batches)
        masses = [self._mean_loss.masses(targets).numpy() for _, targets in batches]
        if not (mass := sum(part.sum() for part in masses)):
            raise InputError("The loss ignores every example of this data, or gives it no weight.")
        # Each with its examples' shares of the loss.
        self._batches = [(*batch, part / mass) for batch, part in zip(batches, masses, strict=True) if part.any()]
        self._kept: Product | None = None
        inputs, targets, _ = self._batches[0]
        self._mean_loss.find_reduction(self._outputs, inputs, self._placed(targets))

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(self._device, self._dtype if tensor.is_floating_point() else None)

    def _outputs(self, inputs: torch.Tensor) -> Any:
        pieces = self.weights.split([shape.numel() for shape in self._shapes.values()])
        tensors = {name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)}
        return torch.func.functional_call(self._model, tensors | self._fixed, (self._placed(inputs),))

    def _loss(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        loss = self._mean_loss(outputs, self._placed(targets))
        if not torch.isfinite(loss):
            raise InputError(f"The loss is {loss.item()} on a batch of this data, so it has no curvature.")
        return loss

    def _batch_product(self, inputs: torch.Tensor, targets: torch.Tensor, shares: Array) -> Product:
        """One batch's share of the matrix, applied to rows. It keeps the batch's graph alive."""
        outputs, share = self._outputs(inputs), float(shares.sum())
        if not self._gauss_newton:
            (gradient,) = torch.autograd.grad(share * self._loss(outputs, targets), self.weights, create_graph=True)
            return lambda rows: _pull_back(gradient, self.weights, rows)
        # Jᵀu is linear in u, so pulling a vector back through it pushes that vector forward through J.
        dummy, held = torch.zeros_like(outputs, requires_grad=True), outputs.detach().requires_grad_()
        (transposed,) = torch.autograd.grad(outputs, self.weights, dummy, create_graph=True)
        (slope,) = torch.autograd.grad(share * self._loss(held, targets), held, create_graph=True)
        return lambda rows: _pull_back(
            outputs, self.weights, _pull_back(slope, held, _pull_back(transposed, dummy, rows))
        )

    def product(self, vector: torch.Tensor) -> torch.Tensor:
        if len(self._batches) == 1:
            self._kept = self._kept or self._batch_product(*self._batches[0])
            return self._kept(vector[None])[0]
        total = torch.zeros_like(vector)
        for batch in self._batches:
            total += self._batch_product(*batch)(vector[None])[0]
        return total

    def vector(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device).to(self._dtype)

    def curvature(self, display: Progress) -> MatrixFree:
        return MatrixFree(
            size=self.weights.numel(),
            product=self.product,
            to_vector=self.vector,
            to_array=lambda vector: vector.cpu().numpy(),
            assemble=lambda: self._matrix(display),
        )

    def _matrix(self, display: Progress) -> Array:
        size = self.weights.numel()
        matrix = np.zeros((size, size))
        for done, batch in enumerate(self._batches):
            product = self._batch_product(*batch)
            for rows in slices(size, _COLUMNS):
                matrix[rows] += product(self.vector(np.eye(rows.stop - rows.start, size, rows.start))).cpu().numpy()
                display.update((done + rows.stop / size) / len(self._batches))
        return symmetrised(matrix)

    def noise(self) -> Array:
        """The covariance of one example's gradient."""
        size = self.weights.numel()
        products = np.zeros((size, size))
        mean, cross, squares = np.zeros(size), np.zeros(size), 0.0
        for done, (inputs, targets, shares) in enumerate(self._batches):
            counted = np.flatnonzero(shares)
            losses = (self._loss(self._outputs(inputs[i : i + 1]), targets[i : i + 1]) for i in counted)
            gradients = torch.stack([torch.autograd.grad(loss, self.weights)[0] for loss in losses]).cpu().double()
            if not done:  # sums about one of the gradients lose no digits to their mean
                origin = gradients[0]
            terms = shares[counted, None] * (gradients - origin).numpy()
            products += terms.T @ terms
            mean += terms.sum(axis=0)
            cross += shares[counted] @ terms
            squares += shares @ shares
        # To first order in a minibatch's error, C = n Σ shareᵢ² (gᵢ − mean)(gᵢ − mean)ᵀ.
        centring = np.outer(cross - squares / 2 * mean, mean)
        return self._examples * (products - centring - centring.T)
