"""Training and test examples to draw minibatches from."""

from dataclasses import dataclass, replace

import torch

from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError

from .batches import Batch, Data, read_data
from .layout import Layout, Pool, possible_layouts
from .loss import Reduction
from .model_loss import LossFunction, ModelLoss
from .modes import behaviour
from .survey import NOT_A_MEAN, Coupling, Survey, on_trial_copy, survey


@dataclass(frozen=True)
class Examples:
    train: Pool
    test: Pool | None
    reduction: Reduction


class LazyExamples:
    """The data are copied at once. Where their examples lie is found with the first model, and kept for the others."""

    def __init__(self, train: object, test: object, *, has_targets: bool) -> None:
        parts = [train] if test is None else [train, test]
        self._data = [read_data(part, has_targets=has_targets, own=True) for part in parts]
        self._examples: Examples | None = None

    def for_model(self, model: torch.nn.Module, loss_fn: LossFunction | None, device: torch.device) -> Examples:
        if self._examples is None:
            self._examples = _pooled(model, loss_fn, device, *self._data)
            self._data = []  # the pools hold them now
        return self._examples


def _pooled(
    model: torch.nn.Module, loss_fn: LossFunction | None, device: torch.device, train: Data, test: Data | None = None
) -> Examples:
    def study(trial: ModelLoss) -> tuple[Survey, bool]:
        found = survey(trial, train)
        with trial.frozen(train=True):
            return found, behaviour(trial, found).batch_statistics

    found, batch_statistics = on_trial_copy(study, model, loss_fn, device, None, {})
    layout = layout_to_draw_from(found, train.batches[0])
    if found.coupling is not Coupling.NONE:
        assumed = " Axis 0 is taken to hold the examples." if found.coupling is Coupling.UNKNOWN else ""
        warn(NOT_A_MEAN + assumed, CurvatureWarning)
    if found.sensitivity:
        warn(found.sensitivity, CurvatureWarning)
    pool = pool_of(train.batches, layout, coupled=batch_statistics or found.coupling is not Coupling.NONE)
    return Examples(pool, None if test is None else Pool(test.batches, layout), replace(found.reduction, layout=layout))


def layout_to_draw_from(found: Survey, first: Batch) -> Layout:
    layout = found.reduction.layout or next(possible_layouts(first), None)
    if layout is None or (found.coupling is Coupling.UNKNOWN and set(layout.axes) != {0}):
        raise InputError(
            f"Minibatches cannot be drawn from {first.describe()}: no axis holds separate examples. "
            "Give every tensor one row for each example."
        )
    return layout


def pool_of(batches: list[Batch], layout: Layout, *, coupled: bool) -> Pool:
    pool = Pool(batches, layout)
    if pool.is_ragged and coupled:
        raise InputError(
            "The batches differ in shape, and the examples of a batch affect one another, so they cannot be regrouped. "
            "Pad all batches to one length."
        )
    return pool
