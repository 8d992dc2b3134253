"""What a mean divides by: examples, tokens that are not padding, or class weights."""

import os
import sys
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
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class Site(NamedTuple):
    """Where in the user's code a mean is taken. That finds it again in another batch, whichever branches ran."""

    file: str
    line: int
    turn: int  # how many were taken there before it


class Denominator(NamedTuple):
    value: float | torch.Tensor  # a tensor stays on its device until it is needed
    of_loss: bool  # one of torch's loss functions divided by it
    live: bool = True  # the mean has a gradient, as a metric that is only logged has not


def next_site(taken: Mapping[Site, Denominator]) -> Site:
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        if frame.f_code.co_name == "evaluate" or frame.f_back is None:  # loss_fn is one of torch's own
            break
        frame = frame.f_back
    site = Site(frame.f_code.co_filename, frame.f_lineno, 0)
    while site in taken:
        site = site._replace(turn=site.turn + 1)
    return site


def denominator_of(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
) -> Denominator | None:
    """For a call that gave one number. torch's loss functions hand on all their options as keywords."""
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
