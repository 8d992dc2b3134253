"""Intercepting the torch functions that a model and its loss call, and noting what their means divide by.

That *denominator* may be a number of examples, of tokens that are not padding, or a sum of class weights. It says how
to average the losses of several batches. A way of taking a mean that is not recognised here should be refused with a
clear error, rather than added.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Overrides = dict[object, Callable[..., object]]  # what to call in place of some of torch's functions

_LOW_PRECISION = (torch.float32, torch.float16, torch.bfloat16)
_DOWNCASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_ELEMENTWISE_LOSSES = (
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
# A stack frame outside these folders is the user's, so all code that calls the model or the loss must stay in this one.
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class CallSite(NamedTuple):
    """Where in the user's code a mean is taken. That finds it again in another batch, whichever branches ran."""

    file: str
    line: int
    occurrence: int  # how many means were taken there before this one


class Denominator(NamedTuple):
    value: float | torch.Tensor  # a tensor stays on its device until it is needed
    in_torch_loss: bool  # one of torch's loss functions divided by it
    requires_grad: bool = True  # false for a metric that is only logged


class Interception(TorchFunctionMode):
    """The context of one forward pass. It does four things.

    - It replaces the user's tensors, which a closure may hold directly, with their `copies`.
    - It calls the `overrides` in place of torch's functions.
    - With `force_float64` it keeps all in float64, also where the code asks for less, as Hugging Face's losses do.
    - It notes the `denominators` of means.
    """

    def __init__(self, copies: Mapping[int, object], overrides: Overrides, force_float64: bool) -> None:
        super().__init__()
        self._copies = copies
        self._overrides = overrides
        self._force_float64 = force_float64
        self._upcasts: dict[int, torch.Tensor] = {}  # by the id of each original
        self._originals: list[torch.Tensor] = []  # held, so that their ids are not used again
        self.denominators: dict[CallSite, Denominator] = {}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        arguments = [self._substitute(value) for value in args]
        keywords = {name: self._substitute(value) for name, value in (kwargs or {}).items()}
        if self._force_float64 and func in _DOWNCASTS:
            func = torch.Tensor.double
        result = self._overrides.get(func, func)(*arguments, **keywords)
        if not isinstance(result, torch.Tensor):
            return result
        if result.numel() == 1:
            denominator = _find_denominator(func, arguments, keywords)
            if denominator is not None:
                site = _current_call_site(self.denominators)
                self.denominators[site] = denominator._replace(requires_grad=result.requires_grad)
        return result.double() if self._force_float64 and result.dtype in _LOW_PRECISION else result

    def _substitute(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            if id(value) in self._copies:
                return self._copies[id(value)]
            if self._force_float64 and value.dtype in _LOW_PRECISION:
                # One copy serves all its uses, as the code may write to it.
                if id(value) not in self._upcasts:
                    self._upcasts[id(value)] = value.double()
                    self._originals.append(value)
                return self._upcasts[id(value)]
        elif type(value) is list or type(value) is tuple:
            return type(value)(map(self._substitute, value))
        elif self._force_float64 and isinstance(value, torch.dtype) and value in _LOW_PRECISION:
            return torch.float64
        return value


def _current_call_site(earlier: Mapping[CallSite, Denominator]) -> CallSite:
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        # If loss_fn is one of torch's own, no frame before `ModelLoss.evaluate` is the user's.
        if frame.f_code.co_name == "evaluate" or frame.f_back is None:
            break
        frame = frame.f_back
    site = CallSite(frame.f_code.co_filename, frame.f_lineno, 0)
    while site in earlier:
        site = site._replace(occurrence=site.occurrence + 1)
    return site


def _find_denominator(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
) -> Denominator | None:
    """Return what a call that gave one number divided by. torch's losses hand on all their options as keywords."""
    if not arguments or not isinstance(first := arguments[0], torch.Tensor):
        return None
    second = arguments[1] if len(arguments) > 1 else None
    if function in _MEANS:
        return Denominator(first.numel(), in_torch_loss=False)
    if function in _DIVISIONS:
        if isinstance(second, int | float | torch.Tensor):
            return Denominator(second.detach() if isinstance(second, torch.Tensor) else second, in_torch_loss=False)
    elif keywords.get("reduction") == "batchmean":
        return Denominator(len(first), in_torch_loss=True)
    elif keywords.get("reduction") == "mean" and isinstance(second, torch.Tensor):
        if function in _ELEMENTWISE_LOSSES:
            return Denominator(first.numel(), in_torch_loss=True)
        if function in _CLASS_LOSSES:
            return Denominator(_label_weight(first, second, keywords), in_torch_loss=True)
    return None


def _label_weight(scores: torch.Tensor, labels: torch.Tensor, options: Mapping[str, object]) -> float | torch.Tensor:
    """Return the number of labels that are not ignored, or the sum of their class weights."""
    if labels.is_floating_point():
        return scores.numel() / scores.shape[min(1, scores.ndim - 1)]
    counted = labels.ne(cast(int, options.get("ignore_index", -100)))
    class_weights = options.get("weight")
    if not isinstance(class_weights, torch.Tensor):
        return counted.sum()
    return class_weights.detach()[labels[counted].long()].sum()
