"""What a model does in training and not in evaluation."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import nn
from torch.nn import functional

from sde_sim._support.devices import torch_setting

from .batches import Batch
from .model_loss import ModelError, ModelLoss
from .survey import Survey, rounding_of


def training_layers(model: nn.Module) -> list[nn.Module]:
    """torch's own layers that use dropout or batch statistics in training alone."""

    def differs(module: nn.Module) -> bool:
        if isinstance(module, nn.modules.dropout._DropoutNd):
            return module.p > 0
        if isinstance(module, nn.modules.batchnorm._NormBase):
            return module.track_running_stats
        if isinstance(module, nn.RNNBase):
            return module.dropout > 0 and module.num_layers > 1
        return isinstance(module, nn.RReLU) or (isinstance(module, nn.MultiheadAttention) and module.dropout > 0)

    return [module for module in model.modules() if differs(module)]


def names_of(layers: list[nn.Module]) -> str:
    return ", ".join(sorted({type(layer).__name__ for layer in layers}))


def differs_in_training(trial: ModelLoss, batch: Batch) -> bool:
    """For the user's own layers, such as one that calls `functional.dropout`."""
    with trial.frozen(train=False):
        evaluated = trial.evaluate(batch, 0).loss.item()
        drew = trial.replica.has_drawn(0)
    with trial.frozen(train=True):
        try:
            trained = trial.evaluate(batch, 0).loss.item()
        except ModelError:
            return True
        return trial.replica.has_drawn(0) != drew or abs(trained - evaluated) > 1e-6 * abs(evaluated)


@dataclass(frozen=True)
class Behaviour:
    random: bool
    batch_statistics: bool


def behaviour(model: ModelLoss, found: Survey) -> Behaviour:
    """In the model's present mode."""
    statistics = []

    def batch_norm(*arguments: torch.Tensor, **options: bool) -> torch.Tensor:
        statistics.append(options["training"])
        return functional.batch_norm(*arguments, **options)  # type: ignore[arg-type]

    with torch_setting(model, "rewrites", model.rewrites | {functional.batch_norm: batch_norm}):
        model.evaluate(found.sample, 0)
    random = model.replica.has_drawn(0)
    return Behaviour(random, any(statistics) or _mixes_in_training(model, found))


def _mixes_in_training(model: ModelLoss, found: Survey) -> bool:
    """For batch statistics that the user's own layers take.

    With the masks held, changing one example adds the same to the loss whatever another example is.
    """
    layout = found.reduction.layout
    if layout is None or found.pair is None or not model.replica.model.training:
        return False
    totals = []
    # RReLU draws only for negative inputs, so one example would shift the others' draws.
    rewrites = model.rewrites | {functional.rrelu: lambda input, *_, **__: functional.leaky_relu(input)}
    with torch_setting(model, "rewrites", rewrites):
        for first, second in product((0, 1), repeat=2):
            batch = layout.take(found.pair, [0, first, second])
            mean = found.reduction.mean(model.evaluate(batch, 0), batch)
            totals.append(mean.mass * mean.loss.item() if mean.mass else 0.0)
    return abs(totals[0] - totals[1] - totals[2] + totals[3]) > rounding_of(model) * sum(map(abs, totals))
