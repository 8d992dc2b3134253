"""A model in training: its loss, the batches that it is fed, and the weights that its optimizer moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from sde_sim.errors import InputError

from .batches import Batch, Data, read_data, sources_of
from .examples import layout_to_draw_from, pool_of
from .expansion import GaussNewton
from .kernels import Rewrites, twice_differentiable
from .layout import Pool
from .loaders import Fetcher, batching_of, can_fetch
from .model_loss import ModelLoss, checked_loss
from .modes import Behaviour, behaviour, names_of, training_layers
from .randomness import global_sources, preserved, reseed
from .replica import Replica, checked_model, trainable
from .survey import Coupling, Survey, on_trial_copy, survey
from .trees import tensors_in
from .verification import verify_derivatives

_SURVEYED = 32  # examples


class TorchProblem:
    """Build and use it inside `borrowed_randomness`. With `curvature`, its second derivatives are checked."""

    def __init__(
        self,
        model: object,
        loss_fn: object,
        data: object,
        optimizer: object,
        *,
        batch_size: int | None,
        sampling: str | None,
        curvature: bool,
    ) -> None:
        self.model = checked_model(model)
        self.loss_fn = checked_loss(loss_fn)
        self.optimizers = _checked_optimizers(optimizer)
        self.weights = _moved_weights(self.model, self.optimizers)
        self.device = next(iter(self.weights.values())).device
        fetcher = Fetcher(data, loss_fn is not None) if can_fetch(data) else None  # type: ignore[arg-type]
        held = read_data(data, has_targets=loss_fn is not None) if fetcher is None else _spread_over(fetcher)
        batching_of(data, 2**62, batch_size, sampling)  # before the work
        found, acts = self._examined(held, curvature)
        layout = layout_to_draw_from(found, held.batches[0])
        self.reduction = replace(found.reduction, layout=layout)
        self.is_mean = found.coupling is Coupling.NONE
        self.coupled = acts.batch_statistics or not self.is_mean  # a batch's examples affect one another
        self.examples: Pool | Fetcher = fetcher or pool_of(held.batches, layout, coupled=self.coupled)
        self.batching = batching_of(data, len(self.examples), batch_size, sampling)
        augmented = fetcher is not None and _differ(held.batches[0], _spread_over(fetcher).batches[0])
        self.random = acts.random or augmented  # the same examples give another gradient each time

    def _examined(self, data: Data, curvature: bool) -> tuple[Survey, Behaviour]:
        def study(trial: ModelLoss) -> tuple[Survey, Behaviour]:
            found = survey(trial, data)
            with trial.frozen(train=None):
                if curvature:
                    verify_derivatives(trial, GaussNewton, found.sample)
                return found, behaviour(trial, found)

        rewrites = twice_differentiable(trial=True) if curvature else {}
        return on_trial_copy(study, self.model, self.loss_fn, self.device, None, rewrites)

    def mode_notes(self) -> tuple[str, ...]:
        """A checkpoint is often taken just after an evaluation."""
        if self.model.training or not (layers := training_layers(self.model)):
            return ()
        return (
            f"The model is in eval mode, so its {names_of(layers)} added no noise. If you train in train mode, call "
            "model.train() first.",
        )

    def copy(self, dtype: torch.dtype | None = None, rewrites: Rewrites | None = None) -> ModelLoss:
        replica = Replica(self.model, self.loss_fn, self.device, dtype)
        replica.train_only(self.weights)
        return ModelLoss(replica, self.loss_fn, rewrites)


@contextmanager
def borrowed_randomness(data: object, rng: np.random.Generator) -> Iterator[None]:
    """A dataset's augmentation draws from these. They are seeded, and put back afterwards."""
    sources = [*global_sources(torch.device("cpu")), *sources_of(data)]
    with preserved(sources):
        reseed(sources, int(rng.integers(2**62)))
        yield


def _checked_optimizers(given: object) -> list[torch.optim.Optimizer]:
    """Several may share the weights between them, as Muon and AdamW do."""
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) and given else [given]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise InputError(f"optimizer must be the torch.optim instance that trains the model, not {kind}.")
        optimizers.append(optimizer)
    return optimizers


def _moved_weights(model: torch.nn.Module, optimizers: list[torch.optim.Optimizer]) -> dict[str, torch.nn.Parameter]:
    """In the model's order. One that no optimizer was given stays still."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    given = {id(part): part for group in groups for part in group["params"] if part.requires_grad}
    weights = {name: part for name, part in trainable(model).items() if id(part) in given}
    if not weights:
        raise InputError("The optimizer trains none of this model's parameters. Was it made for a copy of the model?")
    if foreign := given.keys() - set(map(id, weights.values())):
        raise InputError(
            f"The optimizer also trains {len(foreign)} tensor(s) that the model does not hold, one of shape "
            f"{tuple(given[foreign.pop()].shape)}. Put all that it trains into one module."
        )
    for name, part in weights.items():
        if part.is_complex():
            raise InputError(f"The model's {name} is complex. Store its real and imaginary parts, or freeze it.")
        for optimizer in optimizers:
            _require_fitting_state(name, part, optimizer.state.get(part, {}))
    return weights


def _require_fitting_state(name: str, weight: torch.Tensor, state: dict[str, object]) -> None:
    """`load_state_dict` does not compare shapes."""
    for key in ("exp_avg", "square_avg", "momentum_buffer"):
        held = state.get(key)
        if isinstance(held, torch.Tensor) and held.shape != weight.shape:
            raise InputError(
                f"The optimizer's {key} for {name} has shape {tuple(held.shape)}, and the weight has "
                f"{tuple(weight.shape)}. Was its state loaded from another model's checkpoint?"
            )


def _spread_over(fetcher: Fetcher) -> Data:
    """A few examples from all over the data, to learn how the model takes them."""
    if not len(fetcher):
        raise InputError("data holds no examples.")
    rows = np.unique(np.linspace(0, len(fetcher) - 1, _SURVEYED).astype(int))
    return Data(fetcher.take(rows), batched=True)


def _differ(first: Batch, second: Batch) -> bool:
    return not all(map(torch.equal, tensors_in(first), tensors_in(second)))
