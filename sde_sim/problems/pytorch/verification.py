"""Autograd's derivatives against finite differences of the loss itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError

from .batches import Batch
from .expansion import Expansion, GaussNewton, Tensors, predictions
from .graph import custom_functions
from .model_loss import ModelLoss
from .survey import directions
from .trees import tensors_in

# A step that crosses a kink, such as ReLU's, shows a jump that a shorter one misses. A wrong derivative is wrong at
# every step, so one step that agrees is enough. They are relative to each tensor's typical size.
_STEPS = (1e-8, 1e-10, -1e-10, 1e-6, -1e-8, 1e-4)
_FLOAT32_STEPS = (1e-3, -1e-3, 1e-4, -1e-4)
_TOLERANCE = 1e-3
_FLOAT32_TOLERANCE = 0.03
_ROUNDINGS = 8  # units in the last place by which a loss or a gradient may be off


def verify_derivatives(trial: ModelLoss, kind: type[Expansion], batch: Batch) -> None:
    """Along one random direction: the gradient against the loss, and the product against the gradient."""
    centre = kind(trial, batch, 0)
    loss = centre.evaluation.loss
    if not torch.isfinite(loss):  # the measurement will say so, or skip the batch if it has no mass
        return
    direction = list(directions(trial.weights, 1))
    comparison = _Comparison(centre, direction)
    precise = trial.replica.dtype == torch.float64
    tolerance = _TOLERANCE if precise else _FLOAT32_TOLERANCE
    first = second = (math.inf, 0)
    for step in _STEPS if precise else _FLOAT32_STEPS:
        with _moved(trial.weights, direction, step):
            moved = kind(trial, batch, 0, slopes_only=True)
        first = min(first, (comparison.gradient_error(moved, step), 0))
        second = min(second, comparison.product_error(moved, step))
        if max(first[0], second[0]) <= tolerance:
            return
    if first[0] > tolerance:
        finding = "Autograd's gradient does not match finite differences of the loss"
    else:
        name = list(trial.replica.weights)[second[1]]
        finding = f"Autograd's curvature is {second[0]:.1%} off finite differences of the gradient, at {name}"
    if not precise:
        warn(
            f"{finding}. The model does not run in float64, and in float32 this check cannot tell kinks and rounding "
            "from a wrong derivative. The curvature is unchecked.",
            CurvatureWarning,
        )
        return
    raise InputError(f"{finding}. {_cause(trial, centre, batch, direction)}")


@contextmanager
def _moved(weights: Tensors, direction: Tensors, step: float) -> Iterator[None]:
    """Through `.data`, which leaves the graph at the centre usable."""
    for part, change in zip(weights, direction, strict=True):
        part.data.add_(change, alpha=step)
    yield
    for part, change in zip(weights, direction, strict=True):
        part.data.sub_(change, alpha=step)


def _norms(parts: Tensors) -> list[float]:
    return [float(part.detach().norm()) for part in parts]


def _relative(error: float, rounding: float, size: float) -> float:
    if error <= rounding:
        return 0.0
    return (error - rounding) / size if size and math.isfinite(error) else math.inf


class _Comparison:
    def __init__(self, centre: Expansion, direction: Tensors) -> None:
        self._centre = centre
        self._rounding = _ROUNDINGS * torch.finfo(direction[0].dtype).eps
        self._product = centre.product(direction)
        self._product_sizes = _norms(self._product)
        gradient = centre.to_weights([slope.detach() for slope in centre.slopes])
        self._gradient_size = math.hypot(*_norms(gradient))
        self._rise = 0.0
        self._typical_rise = 0.0
        self._bend = 0.0
        for part, product, change in zip(gradient, self._product, direction, strict=True):
            terms = part * change
            self._rise += float(terms.sum())
            self._typical_rise = math.hypot(self._typical_rise, float(terms.norm()))
            self._bend += float(product.flatten() @ change.flatten())

    def gradient_error(self, moved: Expansion, step: float) -> float:
        before = self._centre.evaluation.loss.item()
        found = (moved.evaluation.loss.item() - before) / step
        error = abs(found - self._rise - step * self._bend / 2)
        # Shorter steps than the first drown the loss's change in rounding, and must not pass on that account.
        rounding = self._rounding * abs(before) / max(abs(step), _STEPS[0])
        return _relative(error, rounding, self._typical_rise)

    def product_error(self, moved: Expansion, step: float) -> tuple[float, int]:
        """The worst tensor's, with its index: a small layer's error would vanish in the sum."""
        if [part.shape for part in moved.slopes] != [part.shape for part in self._centre.slopes]:
            return math.inf, 0
        pairs = zip(moved.slopes, self._centre.slopes, strict=True)
        found = self._centre.to_weights([(after - before.detach()).div_(step) for after, before in pairs])
        floor = 0.01 * math.hypot(*self._product_sizes)
        rounding = self._rounding * self._gradient_size / abs(step)
        errors = [
            _relative(float(torch.dist(theirs, ours)), rounding, max(size, float(theirs.norm()), floor))
            for theirs, ours, size in zip(found, self._product, self._product_sizes, strict=True)
        ]
        return max(errors), errors.index(max(errors))


def _cause(trial: ModelLoss, centre: Expansion, batch: Batch, direction: Tensors) -> str:
    for part, change in zip(trial.weights, direction, strict=True):
        part.data.add_(change, alpha=0.01)  # out of any constraint that earlier passes have enforced
    before = [part.detach().clone() for part in trial.weights]
    evaluation = trial.evaluate(batch, 0)
    for (name, part), old in zip(trial.replica.weights.items(), before, strict=True):
        if not torch.equal(part, old):
            return changed_in_place(name)
    if (evaluation.loss - trial.evaluate(batch, 0).loss).abs() > 1e-12 * evaluation.loss.abs():
        return "The loss differs from one call to the next. Draw its random numbers from torch's global generator."
    if names := custom_functions(evaluation.loss):
        return (
            f"The model uses the custom autograd.Function {', '.join(names)}. Its backward must be exact and itself "
            "differentiable: not once_differentiable, and using no intermediate results of forward. Write it with "
            "torch's own operations."
        )
    if isinstance(centre, GaussNewton) and trial.loss_fn is None:
        return (
            "The model's own loss may depend on more than the logits that it returns, or part of it is detached. "
            'Pass a loss_fn, or curvature="hessian".'
        )
    return (
        "Something that depends on the weights is hidden from autograd: by detach, .data, no_grad, a hook that changes "
        "gradients, a straight-through estimator, or spectral_norm's iteration in train mode. Training then follows "
        "no loss's gradient. Take that out, or freeze the weights before it."
    )


def changed_in_place(name: str) -> str:
    return (
        f"The forward pass changes {name} in place, and a quadratic cannot hold such a constraint. "
        "Freeze that weight, or write the change as a function of it."
    )


def is_linear(trial: ModelLoss, batch: Batch) -> bool:
    """Whether the outputs are linear in the weights. The step is long, to cross a ReLU network's kinks."""

    def outputs() -> list[torch.Tensor]:
        evaluation = trial.evaluate(batch, 0)
        found = predictions(evaluation) if trial.loss_fn is None else tensors_in(evaluation.outputs)
        return [part.detach().clone() for part in found if part.requires_grad] or [evaluation.loss.detach()]

    direction = list(directions(trial.weights, 2))
    middle = outputs()
    ends = []
    try:
        for step in (100, -100):
            with _moved(trial.weights, direction, step):
                ends.append(outputs())
    except InputError:  # so far out, the loss left its domain
        return False
    tolerance = 1e4 * torch.finfo(direction[0].dtype).eps
    return all(
        up.shape == down.shape == here.shape and (up + down - 2 * here).norm() <= tolerance * (up.norm() + down.norm())
        for here, up, down in zip(middle, *ends, strict=False)
    )
