"""The inspection that every use of a PyTorch model starts with.

It tries out a copy of the model on a few examples. It finds the structure of the loss, whether the model draws random
numbers or takes batch statistics, and, where curvature is wanted, whether autograd's derivatives are right.
"""

from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import nn
from torch.nn import functional

from sde_sim._support.devices import has_float64
from sde_sim.errors import InputError

from .batches import Batch
from .derivative_checks import is_linear, random_direction, verify_derivatives
from .double_backward import twice_differentiable
from .examples import Examples
from .hvp import BatchCurvature
from .layout import possible_layouts
from .loss_inspection import Coupling, LossStructure, inspect_loss, loss_tolerance
from .model_loss import LossFunction, ModelError, ModelLoss, Reduction
from .module_state import Replica

_PERTURBATION = 1e-3  # of each tensor's typical size


@dataclass(frozen=True, kw_only=True)
class Inspection:
    loss: LossStructure
    random: bool  # the forward pass draws random numbers, as dropout does
    batch_statistics: bool
    differs_in_training: bool  # tested only in eval mode
    nonlinear: bool  # the outputs are not linear in the weights; tested only by a thorough inspection

    @property
    def coupled(self) -> bool:
        """Whether the examples of a batch affect one another."""
        return self.batch_statistics or self.loss.coupling is not Coupling.NONE

    def arrange(self, data: Examples) -> Reduction:
        """Make the data ready to give minibatches, and return how the loss combines one."""
        first = data.batches[0]
        # Where no layout was found, axis 0 is assumed if it fits.
        layout = self.loss.reduction.layout or next(possible_layouts(first), None)
        if layout is None or (self.loss.coupling is Coupling.UNKNOWN and set(layout.axes) != {0}):
            raise InputError(
                f"Minibatches cannot be drawn from {first.describe()}: no axis holds separate examples. "
                "Give every tensor one row for each example."
            )
        data.arrange(layout)
        if data.is_ragged and self.coupled:
            raise InputError(
                "The batches differ in shape, and the examples of a batch affect one another, so they cannot be "
                "regrouped. Pad all batches to one length."
            )
        return replace(self.loss.reduction, layout=layout)


def inspect_model(
    model: nn.Module,
    loss_fn: LossFunction | None,
    data: Examples,
    device: torch.device,
    *,
    train: bool | None,
    curvature: type[BatchCurvature] | None = None,
    thorough: bool = False,
    fallback_dtype: torch.dtype | None = None,
) -> Inspection:
    """Inspect a copy of the model in float64, or in `fallback_dtype` if it fails there (None is its own precision).

    `train` is the mode, and None keeps the model's own. With `curvature`, a model whose derivatives are wrong is
    refused. A `thorough` inspection checks them on a whole batch too, which reaches more of the model's branches.
    """

    def inspect_on(device: torch.device, dtype: torch.dtype | None) -> Inspection:
        overrides = twice_differentiable(inspecting=True) if curvature else None
        copy = ModelLoss(Replica(model, loss_fn, device, dtype), loss_fn, overrides)
        # This moves the weights off exact kinks and ties, and off zeros that would hide a whole layer.
        for weight, change in zip(copy.weights, random_direction(copy.weights, seed=0), strict=True):
            weight.data.add_(change, alpha=_PERTURBATION)
        loss = inspect_loss(copy, data)
        samples = [loss.sample]
        if thorough:
            samples.append(loss.batches_for_passes(data)[0])
        with copy.frozen(train=train):
            if curvature:
                for sample in samples:
                    verify_derivatives(copy, curvature, sample)
            uses_batch_norm = _uses_batch_norm_statistics(copy, loss.sample)
            random = copy.replica.has_drawn_since(0)
            batch_statistics = uses_batch_norm or _mixes_examples(copy, loss)
        differs = train is False and bool(mode_dependent_layers(model) or _differs_in_training(copy, loss.sample))
        nonlinear = False
        if thorough:
            with copy.frozen(train=train):
                nonlinear = not is_linear(copy, samples[-1])
        return Inspection(
            loss=loss,
            random=random,
            batch_statistics=batch_statistics,
            differs_in_training=differs,
            nonlinear=nonlinear,
        )

    try:
        return inspect_on(device if has_float64(device) else torch.device("cpu"), torch.float64)
    except ModelError:
        if fallback_dtype == torch.float64:
            raise
    return inspect_on(device, fallback_dtype)


def mode_dependent_layers(model: nn.Module) -> list[nn.Module]:
    """Return those of torch's own layers that use dropout or batch statistics in training alone."""

    def depends_on_mode(module: nn.Module) -> bool:
        if isinstance(module, nn.modules.dropout._DropoutNd):
            return module.p > 0
        if isinstance(module, nn.modules.batchnorm._NormBase):
            return module.track_running_stats
        if isinstance(module, nn.RNNBase):
            return module.dropout > 0 and module.num_layers > 1
        return isinstance(module, nn.RReLU) or (isinstance(module, nn.MultiheadAttention) and module.dropout > 0)

    return [module for module in model.modules() if depends_on_mode(module)]


def layer_names(layers: list[nn.Module]) -> str:
    return ", ".join(sorted({type(layer).__name__ for layer in layers}))


def _differs_in_training(model: ModelLoss, batch: Batch) -> bool:
    """Compare the two modes, which finds the user's own layers, such as one that calls `functional.dropout`."""
    with model.frozen(train=False):
        eval_loss = model.evaluate(batch, 0).loss.item()
        random_in_eval = model.replica.has_drawn_since(0)
    with model.frozen(train=True):
        try:
            train_loss = model.evaluate(batch, 0).loss.item()
        except ModelError:
            return True
        random_in_training = model.replica.has_drawn_since(0)
    return random_in_training != random_in_eval or abs(train_loss - eval_loss) > 1e-6 * abs(eval_loss)


def _uses_batch_norm_statistics(model: ModelLoss, batch: Batch) -> bool:
    """Run one forward pass with seed 0, and return whether a batch norm took its statistics from the batch."""
    training_flags = []

    def batch_norm(*arguments: torch.Tensor, **options: bool) -> torch.Tensor:
        training_flags.append(options["training"])
        return functional.batch_norm(*arguments, **options)  # type: ignore[arg-type]

    with model.overriding({functional.batch_norm: batch_norm}):
        model.evaluate(batch, 0)
    return any(training_flags)


def _mixes_examples(model: ModelLoss, structure: LossStructure) -> bool:
    """Return whether the user's own layers take batch statistics in train mode.

    If they do not, and the masks are held, changing one example adds the same to the loss whatever another one is.
    """
    layout = structure.reduction.layout
    if layout is None or structure.distinct_pair is None or not model.replica.model.training:
        return False
    totals = {}
    # RReLU draws only for negative inputs, so one example would shift the others' draws.
    with model.overriding({functional.rrelu: lambda input, *_, **__: functional.leaky_relu(input)}):
        for rows in product((0, 1), repeat=2):
            batch = layout.take(structure.distinct_pair, [0, *rows])
            loss, loss_weight = structure.reduction.mean(model.evaluate(batch, 0))
            totals[rows] = loss_weight * loss.item() if loss_weight else 0.0
    interaction = totals[0, 0] - totals[0, 1] - totals[1, 0] + totals[1, 1]
    return abs(interaction) > loss_tolerance(model) * sum(map(abs, totals.values()))
