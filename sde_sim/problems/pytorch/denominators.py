"""What a mean divides by: examples, tokens that are not padding, or class weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch.nn import functional

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_BY_ELEMENT = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.poisson_nll_loss,
    functional.gaussian_nll_loss,
    functional.soft_margin_loss,
    functional.kl_div,
)
_MEANS = (torch.mean, torch.Tensor.mean)
_DIVISIONS = (torch.div, torch.Tensor.div, torch.Tensor.div_, torch.Tensor.__truediv__, torch.Tensor.__itruediv__)


class Denominator(NamedTuple):
    value: float | torch.Tensor  # a tensor stays on its device until it is needed
    of_loss: bool  # one of torch's loss functions divided by it
    live: bool = True  # the mean has a gradient, as a metric that is only logged has not


def denominator_of(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object], live: bool
) -> Denominator | None:
    """For a call that gave one number."""
    found = _denominator(function, arguments, keywords)
    return None if found is None else found._replace(live=live)


def _denominator(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
) -> Denominator | None:
    """torch's loss functions hand on all their options as keywords."""
    if not arguments or not isinstance(first := arguments[0], torch.Tensor):
        return None
    second = arguments[1] if len(arguments) > 1 else None
    if function in _MEANS:
        return Denominator(first.numel(), False)
    if function in _DIVISIONS:
        if isinstance(second, int | float | torch.Tensor):
            return Denominator(second.detach() if isinstance(second, torch.Tensor) else second, False)
    elif keywords.get("reduction") == "batchmean":
        return Denominator(len(first), True)
    elif keywords.get("reduction") == "mean" and isinstance(second, torch.Tensor):
        if function in _BY_ELEMENT:
            return Denominator(first.numel(), True)
        if function in _BY_CLASS:
            return Denominator(_class_mass(first, second, keywords), True)
    return None


def _class_mass(scores: torch.Tensor, labels: torch.Tensor, options: Mapping[str, object]) -> float | torch.Tensor:
    if labels.is_floating_point():
        return scores.numel() / scores.shape[min(1, scores.ndim - 1)]
    counted = labels.ne(cast(int, options.get("ignore_index", -100)))
    weight = options.get("weight")
    if not isinstance(weight, torch.Tensor):
        return counted.sum()
    return weight.detach()[labels[counted].long()].sum()
