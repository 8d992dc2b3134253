"""Reading a torch.optim optimizer's state and parameter groups as flat vectors over the weights."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim.errors import ConventionWarning, InputError, OutOfRangeError
from sde_sim.forecasting.statistics import UpdateRule
from sde_sim.optimizers import Optimizer, Theory, checked_optimizer
from sde_sim.optimizers.rule import MomentCoefficients
from sde_sim.problems.pytorch.hvp import as_array, flat
from sde_sim.problems.pytorch.problem import TrainingSetup

_MEASURE = "A Recorder and continue_training take any optimizer."
_MOMENTA = ("exp_avg", "momentum_buffer")
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")


class Preconditioner:
    """The optimizer at the checkpoint. `sizes`, `rates` and `decays` have one entry for each tensor of weights."""

    def __init__(self, setup: TrainingSetup) -> None:
        optimizer, *others = setup.optimizers
        if others:
            raise OutOfRangeError(f"A forecast covers one optimizer, and there are {len(others) + 1}. {_MEASURE}")
        groups = _modelled_groups(optimizer)
        settings = next(filter(None, groups))
        owners = {id(weight): index for index, group in enumerate(optimizer.param_groups) for weight in group["params"]}
        group_by_tensor = [groups[owners[id(weight)]] for weight in setup.weights.values()]
        self._weights = list(setup.weights.values())
        self._states = [optimizer.state.get(weight, {}) for weight in self._weights]
        self._settings = settings
        self.clip_factor = 1.0
        self.sizes = [weight.numel() for weight in self._weights]
        self.rates = [group.lr if group else 0.0 for group in group_by_tensor]
        self.decays = [float(group.weight_decays) if group else 0.0 for group in group_by_tensor]
        coefficients = MomentCoefficients(*map(float, settings.moment_coefficients()))
        if (settings.adaptive or coefficients.beta1) and not any(self._states):
            raise OutOfRangeError(
                f"This {settings.label} has no state yet, and a forecast starts from it. Train for some hundreds of "
                "steps first, or load the checkpoint's with optimizer.load_state_dict."
            )
        self.stateless = [name for name, state in zip(setup.weights, self._states, strict=True) if not state]
        self.rule = UpdateRule(
            label=settings.full_label,
            rates=tuple(group.lr if group else 0.0 for group in groups),
            coefficients=coefficients,
            bias_corrected=bool(settings.moment_coefficients(1).v_scale != coefficients.v_scale),
            decoupled=settings.decoupled,
            steps_taken=max(int(state.get("step", 0)) for state in self._states),
        )

    def allow_for_clipping(self, factor: float) -> None:
        """Work with clipped gradients over their mean factor, which have the mean of the true ones."""
        self.clip_factor = factor
        if not self.rule.adaptive:
            self.rates = [factor * rate for rate in self.rates]
        if not self.rule.decoupled:
            self.decays = [decay / factor for decay in self.decays]

    def change(self, index: int, x: Array, state: Mapping[str, object]) -> Array:
        """Return the modelled step of some weights of one tensor, from this state, for a gradient of 1.

        Δx = −lr · (m_scale · (step_from_grad · g + step_from_momentum · m) / denominator(β₂ v + square_weight · g²))

        Weight decay adds λx to g, or if it is decoupled, to the outer bracket.
        """
        count = float(state.get("step", 0)) + 1  # type: ignore[arg-type]
        rule = self._settings.moment_coefficients(count)
        m, v = (
            sum(as_array(cast(torch.Tensor, state[key])) for key in keys if state.get(key) is not None)
            for keys in (_MOMENTA, _SECOND_MOMENTS)
        )
        decay = self.decays[index] * x
        gradient = 1 + (0 if self.rule.decoupled else decay)
        direction = rule.m_scale * (rule.step_from_grad * gradient + rule.step_from_momentum * m)
        direction = direction / rule.denominator(rule.beta2 * v + rule.square_weight * gradient**2)
        return np.asarray(-self.rates[index] * (direction + (decay if self.rule.decoupled else 0)))

    def past_gradients(self, like: torch.Tensor) -> torch.Tensor | None:
        """Return SGD's momentum, or without momentum the gradient that training left. It is None if there is none."""
        has_momentum = self.rule.coefficients.beta1 > 0
        past = torch.zeros_like(like)
        for piece, weight, state in zip(past.split(self.sizes), self._weights, self._states, strict=True):
            if (tensor := state.get("momentum_buffer") if has_momentum else weight.grad) is not None:
                piece.copy_(tensor.to_dense().reshape(-1))
        return past.div_(self.clip_factor) if past.any() else None

    def second_moment(self, like: torch.Tensor) -> torch.Tensor:
        """Return v with its bias corrected, in the type and on the device of `like`."""
        moment = torch.zeros_like(like)
        for piece, state in zip(moment.split(self.sizes), self._states, strict=True):
            for key in state.keys() & _SECOND_MOMENTS:
                piece.copy_(state[key].reshape(-1)).mul_(
                    self._settings.moment_coefficients(float(state["step"])).v_scale
                )
        return moment.div_(self.clip_factor**2)

    def decay_gradient(self, like: torch.Tensor) -> torch.Tensor:
        """Return the gradient λx of weight decay's penalty."""
        return self.scaled(flat(self._weights).to(like), self.decays)

    def scaled(self, vector: torch.Tensor, factors: list[float]) -> torch.Tensor:
        """Multiply a vector in place, by one factor for each tensor of weights."""
        for piece, factor in zip(vector.split(self.sizes), factors, strict=True):
            piece.mul_(factor)
        return vector


def _modelled_groups(optimizer: torch.optim.Optimizer) -> list[Optimizer | None]:
    """Return each group's settings, or None where its rate is zero. Refuse what a forecast does not cover."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConventionWarning)  # a scheduler is the forecast's business
            groups = [
                Optimizer.from_torch(optimizer, batch_size=1, group=index) if group.get("lr") != 0 else None
                for index, group in enumerate(optimizer.param_groups)
            ]
    except InputError as error:
        cause = str(error) if "not supported" in str(error) else f"This is {type(optimizer).__name__}."
        if hasattr(optimizer, "optimizer"):
            cause += " If that only wraps one of those, pass its .optimizer."
        raise OutOfRangeError(
            f"A forecast covers torch.optim's AdamW, Adam, RMSprop and SGD. {cause} {_MEASURE}"
        ) from error
    rules = {replace(group, lr=1.0, weight_decay=0.0) for group in groups if group}
    if not rules:
        raise OutOfRangeError("The optimizer's lr is 0, and a forecast multiplies it. Take the snapshot earlier.")
    if len(rules) > 1:
        raise OutOfRangeError(f"The parameter groups differ in more than lr and weight_decay. {_MEASURE}")
    settings = checked_optimizer(rules.pop(), settling=False)
    if Theory.PREDICTION not in settings.theories or settings.never_settles:
        raise OutOfRangeError(
            f"A forecast does not cover {settings.full_label}, whose steps keep shrinking. {_MEASURE}"
        )
    return [checked_optimizer(group) if group else None for group in groups]
