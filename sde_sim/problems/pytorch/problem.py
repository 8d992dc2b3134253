"""A PyTorch model as a problem to optimise.

`TorchProblem` is a private copy of a model with its mean loss, and gives minibatch gradients and Hessian-vector
products. `TrainingSetup` describes a user's training run (model, optimizers, data and batching), and makes such copies.

A *minibatch* is a list of batches, since examples that are padded to different lengths cannot share a tensor.
"""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils import data as torch_data

from sde_sim.errors import InputError
from sde_sim.problems.batching import Batching

from .batches import Batch, Data, as_batch, read_data, tensors_in
from .examples import ExamplePool
from .hvp import BatchCurvature, CurvatureOperator
from .interception import Overrides
from .loss_inspection import Coupling
from .model_inspection import inspect_model, layer_names, mode_dependent_layers
from .model_loss import (
    LossFunction,
    MeanLoss,
    ModelLoss,
    Reduction,
    as_model_error,
    checked_loss,
    require_differentiable,
)
from .module_state import Replica, checked_model, require_real, trainable_weights
from .random_state import batch_seed

_INSPECTED_EXAMPLES = 32
_UNIFORM_SAMPLERS = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.SubsetRandomSampler)


class MinibatchGradient(NamedTuple):
    tensors: list[torch.Tensor]  # one for each tensor of weights
    loss: torch.Tensor  # the mean
    loss_weight: float  # 0 if the loss ignores every example, and the rest is then zero too


class TorchProblem(ModelLoss):
    """A replica of a model whose `reduction` is known, so that its loss is a mean over examples."""

    def __init__(
        self, replica: Replica, loss_fn: LossFunction | None, reduction: Reduction, overrides: Overrides | None = None
    ) -> None:
        super().__init__(replica, loss_fn, overrides)
        self.reduction = reduction

    def minibatch_loss(self, minibatch: list[Batch], seed: int) -> MeanLoss:
        """Return the mean loss, with its graph. The seed fixes dropout's masks."""
        evaluations = (self.evaluate(batch, batch_seed(seed, index)) for index, batch in enumerate(minibatch))
        means = [mean for mean in map(self.reduction.mean, evaluations) if mean.loss_weight]
        if not means:
            return MeanLoss(torch.zeros(()), 0.0)
        if len(means) == 1:
            return means[0]
        total = sum(mean.loss_weight for mean in means)
        return MeanLoss(torch.stack([mean.loss * (mean.loss_weight / total) for mean in means]).sum(), total)

    def minibatch_gradient(self, minibatch: list[Batch], seed: int) -> MinibatchGradient:
        """Return the gradient of the mean loss, as dense tensors."""
        loss, loss_weight = self.minibatch_loss(minibatch, seed)
        if not loss_weight:
            return MinibatchGradient([torch.zeros_like(weight) for weight in self.weights], loss, loss_weight)
        require_differentiable(loss)
        with as_model_error("The backward pass failed on this data"):
            gradient = torch.autograd.grad(loss, self.weights, materialize_grads=True)
            return MinibatchGradient([tensor.to_dense() for tensor in gradient], loss.detach(), loss_weight)

    def hvp(
        self, batches: list[Batch], kind: type[BatchCurvature], seed: int, cached_graphs: int = 0
    ) -> CurvatureOperator:
        """Return the operator that multiplies by the Hessian or Gauss-Newton matrix of the mean over these batches."""
        return CurvatureOperator(self, self.reduction, batches, kind, seed, cached_graphs)


class TrainingSetup:
    """A user's model, loss, data and optimizers, checked and inspected. With `curvature`, so are its derivatives.

    A dataset's augmentation draws random numbers, so build and use it while the `data_generators` are `seeded`.
    """

    def __init__(
        self,
        model: object,
        loss_fn: object,
        data: object,
        optimizer: object,
        *,
        batch_size: int | None,
        sampling: str | None,
        curvature: type[BatchCurvature] | None = None,
    ) -> None:
        self.model = checked_model(model)
        self.loss_fn = checked_loss(loss_fn)
        self.optimizers = _checked_optimizers(optimizer)
        self.weights = _optimized_weights(self.model, self.optimizers)
        self.device = next(iter(self.weights.values())).device

        has_targets = loss_fn is not None
        dataset = _DatasetExamples(data, has_targets) if _is_indexable(data) else None  # type: ignore[arg-type]
        in_memory = read_data(data, has_targets=has_targets) if dataset is None else dataset.sample()
        _read_batching(data, 2**62, batch_size, sampling)  # refuses bad settings before the slow inspection
        inspection = inspect_model(self.model, self.loss_fn, in_memory, self.device, train=None, curvature=curvature)

        layout = inspection.minibatch_layout(in_memory)
        self.reduction = inspection.minibatch_reduction(layout)
        self.loss_is_mean = inspection.loss.coupling is Coupling.NONE
        self.coupled = inspection.coupled
        self.examples: ExamplePool | _DatasetExamples = dataset or inspection.example_pool(in_memory, layout)
        self.batching = _read_batching(data, len(self.examples), batch_size, sampling)
        augmented = dataset is not None and _differ(in_memory.batches[0], dataset.sample().batches[0])
        self.random = inspection.random or augmented  # the same examples give another gradient each time

    def new_problem(self, dtype: torch.dtype | None = None, overrides: Overrides | None = None) -> TorchProblem:
        """Return a copy of the model, in which only the weights that the optimizers hold are trainable."""
        replica = Replica(self.model, self.loss_fn, self.device, dtype)
        replica.train_only(self.weights)
        return TorchProblem(replica, self.loss_fn, self.reduction, overrides)

    def mode_notes(self) -> tuple[str, ...]:
        """Return a note if the model is in eval mode, as it often is when a checkpoint is taken."""
        if self.model.training or not (layers := mode_dependent_layers(self.model)):
            return ()
        return (
            f"The model is in eval mode, so its {layer_names(layers)} added no noise. If you train in train mode, call "
            "model.train() first.",
        )


def _checked_optimizers(given: object) -> list[torch.optim.Optimizer]:
    """Return the optimizers as a list. Several may share the weights between them, as Muon and AdamW do."""
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) and given else [given]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise InputError(f"optimizer must be the torch.optim instance that trains the model, not {kind}.")
        optimizers.append(optimizer)
    return optimizers


def _optimized_weights(
    model: torch.nn.Module, optimizers: list[torch.optim.Optimizer]
) -> dict[str, torch.nn.Parameter]:
    """Return the trainable weights that some optimizer holds, in the model's order."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    optimized = {id(weight): weight for group in groups for weight in group["params"] if weight.requires_grad}
    weights = {name: weight for name, weight in trainable_weights(model).items() if id(weight) in optimized}
    if not weights:
        raise InputError("The optimizer trains none of this model's parameters. Was it made for a copy of the model?")
    if foreign := optimized.keys() - set(map(id, weights.values())):
        raise InputError(
            f"The optimizer also trains {len(foreign)} tensor(s) that the model does not hold, one of shape "
            f"{tuple(optimized[foreign.pop()].shape)}. Put all that it trains into one module."
        )
    for name, weight in weights.items():
        require_real(name, weight)
        for optimizer in optimizers:
            _require_fitting_state(name, weight, optimizer.state.get(weight, {}))
    return weights


def _require_fitting_state(name: str, weight: torch.Tensor, state: dict[str, object]) -> None:
    # `load_state_dict` does not compare shapes.
    for key in ("exp_avg", "square_avg", "momentum_buffer"):
        moment = state.get(key)
        if isinstance(moment, torch.Tensor) and moment.shape != weight.shape:
            raise InputError(
                f"The optimizer's {key} for {name} has shape {tuple(moment.shape)}, and the weight has "
                f"{tuple(weight.shape)}. Was its state loaded from another model's checkpoint?"
            )


def _differ(first: Batch, second: Batch) -> bool:
    return not all(map(torch.equal, tensors_in(first), tensors_in(second)))


class _DatasetExamples:
    """Examples that are fetched by row, as a DataLoader does it.

    Nothing is read ahead, so the data may be of any size, and padding and augmentation are training's own.
    """

    def __init__(self, data: torch_data.DataLoader[object] | torch_data.Dataset[object], has_targets: bool) -> None:
        loader = data if isinstance(data, torch_data.DataLoader) else torch_data.DataLoader(data)
        if type(loader.sampler) not in _UNIFORM_SAMPLERS or type(loader.batch_sampler) is not torch_data.BatchSampler:
            sampler = loader.batch_sampler if loader.batch_size is None else loader.sampler
            name = type(sampler).__name__ if sampler else "batch_size=None"
            raise InputError(
                f"This DataLoader draws its batches with {name}, and only uniform draws are covered. If yours are "
                "uniform, pass loader.dataset with batch_size and sampling, or a DataLoader with shuffle=True."
            )
        self._loader = loader
        self._has_targets = has_targets
        self._indices: Sequence[int] = getattr(loader.sampler, "indices", range(len(loader.dataset)))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, rows: ArrayLike) -> list[Batch]:
        with as_model_error("Reading the data failed"):
            items = [self._loader.dataset[int(self._indices[row])] for row in np.asarray(rows).tolist()]
            return [as_batch(self._loader.collate_fn(items), self._has_targets)]

    def sample(self) -> Data:
        """Return a few evenly spaced examples, on which to inspect the model."""
        if not len(self):
            raise InputError("data holds no examples.")
        rows = np.unique(np.linspace(0, len(self) - 1, _INSPECTED_EXAMPLES).astype(int))
        return Data(self.take(rows), batched_by_user=True)


def _is_indexable(data: object) -> bool:
    if not isinstance(data, torch_data.DataLoader | torch_data.Dataset):
        return False
    dataset = data.dataset if isinstance(data, torch_data.DataLoader) else data
    return isinstance(dataset, Sized) and not isinstance(dataset, torch_data.IterableDataset)


def _read_batching(data: object, examples: int, batch_size: int | None, sampling: str | None) -> Batching:
    """Return how batches are drawn. A DataLoader supplies the settings that are not given."""
    drop_last = False
    if isinstance(data, torch_data.DataLoader):
        batch_size = data.batch_size if batch_size is None else batch_size
        sampling = _read_sampling(data) if sampling is None else sampling
        drop_last = data.drop_last
    if batch_size is None or sampling is None:
        raise InputError(
            'Only a DataLoader says how its batches are drawn. Give batch_size, and sampling="shuffle" for a new '
            'order each epoch or sampling="replacement" for independent draws.'
        )
    batching = Batching(examples=examples, batch_size=batch_size, sampling=sampling, drop_last=drop_last)
    batching.require_noise()
    return batching


def _read_sampling(loader: torch_data.DataLoader[object]) -> str:
    sampler = loader.sampler
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return "shuffle"
    if not isinstance(sampler, torch_data.RandomSampler):
        raise InputError(
            "This DataLoader does not shuffle, so all copies of the run would see the same batches. Pass the loader "
            'that you train with, or give sampling="shuffle" or "replacement".'
        )
    if not sampler.replacement and sampler.num_samples % len(sampler.data_source):
        raise InputError(
            f"This DataLoader's epochs hold {sampler.num_samples:,} of its {len(sampler.data_source):,} examples. "
            'Give sampling="replacement" if that is a small part of them, or "shuffle" if it is nearly all.'
        )
    return "replacement" if sampler.replacement else "shuffle"
