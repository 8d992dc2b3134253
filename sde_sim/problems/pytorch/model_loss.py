"""The one way to run a user's model and loss on a batch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sde_sim._support.devices import full_precision_convolutions, torch_setting
from sde_sim.errors import InputError

from .batches import Batch
from .denominators import Denominator, Site
from .graph import nodes_behind
from .interception import Interception
from .kernels import Rewrites
from .replica import Replica
from .trees import map_tensors, tensors_in

LossFunction = Callable[..., object]
Call = tuple[list[object], dict[str, object]]
_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError, ZeroDivisionError)


class ModelError(InputError):
    """The user's code, or torch on its behalf, raised an error."""


@contextmanager
def blaming(what: str, batch: Batch | None = None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _FAILURES as error:
        shapes = "" if batch is None else f" ({batch.describe()})"
        raise ModelError(f"{what}{shapes}: {type(error).__name__}: {error}") from error


def checked_loss(loss_fn: object) -> LossFunction | None:
    if isinstance(loss_fn, type):
        raise InputError(f"loss_fn is the class {loss_fn.__name__}. Pass an instance: {loss_fn.__name__}().")
    if loss_fn is None or callable(loss_fn):
        return loss_fn
    raise InputError(f"loss_fn must be a function of outputs and targets, or None, not a {type(loss_fn).__name__}.")


@dataclass(frozen=True)
class Evaluation:
    outputs: object
    loss: torch.Tensor  # as the user's code gives it: a `Reduction` makes it a mean
    denominators: dict[Site, Denominator]


class ModelLoss:
    """A replica with its loss. Evaluate it inside `running`, or inside `frozen`."""

    def __init__(self, replica: Replica, loss_fn: LossFunction | None, rewrites: Rewrites | None = None) -> None:
        self.replica = replica
        self.loss_fn = loss_fn
        self.rewrites = rewrites or {}
        self.weights = list(replica.weights.values())
        self._frozen = False
        self._convention: int | None = None
        self._traced = False

    @contextmanager
    def running(self, *, train: bool | None) -> Iterator[None]:
        """As in training: buffers carry over from one pass to the next. `train=None` keeps the model's own mode."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            # Compiled code has no second derivatives. Nothing is compiled unless this slow import has been made.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.replica.installed())
            self.replica.set_mode(train)
            yield

    @contextmanager
    def frozen(self, *, train: bool | None) -> Iterator[None]:
        """For curvature: each pass starts from the same state, in kernels that have exact second derivatives."""
        device = self.replica.device
        with ExitStack() as stack:
            stack.enter_context(self.running(train=train))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if device.type in ("cpu", "cuda"):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            if device.type == "cuda":
                stack.enter_context(full_precision_convolutions())
                if any(isinstance(module, torch.nn.RNNBase) for module in self.replica.model.modules()):
                    stack.enter_context(torch_setting(torch.backends.cudnn, "enabled", False))
            self.replica.mark()
            stack.callback(self.replica.rewind)
            stack.enter_context(torch_setting(self, "_frozen", True))
            yield

    def evaluate(self, batch: Batch, seed: int, cut: Callable[[object], object] | None = None) -> Evaluation:
        """The `seed` fixes dropout's masks. `cut` stands between the model's outputs and `loss_fn`."""
        outputs, interception = self._forward(batch, seed)
        if self.loss_fn is None:
            loss = _own_loss(outputs)
        else:
            given = outputs if cut is None else cut(outputs)
            targets = map_tensors(self.replica.place, batch.targets)
            kind = "" if isinstance(outputs, torch.Tensor) else f" and the model's {type(outputs).__name__}"
            with blaming(f"loss_fn failed on this data{kind}", batch), interception:
                loss = self.loss_fn(given, targets)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise ModelError(f'The loss must be one number, the mean over the batch (reduction="mean"); got {got}.')
        if not self._traced and loss.requires_grad:
            self._require_no_originals(loss)
        return Evaluation(outputs, loss.reshape(()), interception.denominators)

    def gradients(self, loss: torch.Tensor) -> list[torch.Tensor]:
        if not loss.requires_grad:
            raise InputError("The loss does not depend on the trainable weights. Is it detached, or under no_grad?")
        with blaming("The backward pass failed on this data"):
            return [part.to_dense() for part in torch.autograd.grad(loss, self.weights, materialize_grads=True)]

    def _forward(self, batch: Batch, seed: int) -> tuple[object, Interception]:
        """Several inputs may be several arguments or one. The first way that works is kept."""
        failures = []
        conventions = range(len(_calls(batch.inputs))) if self._convention is None else [self._convention]
        for convention in conventions:
            if self._frozen:
                self.replica.rewind()
            self.replica.seed(seed)
            # The model gets a copy, as it may work in place.
            arguments, keywords = _calls(map_tensors(self.replica.place, batch.inputs))[convention]
            interception = Interception(self.replica.stand_ins, self.rewrites, self.replica.dtype == torch.float64)
            try:
                with blaming("The model failed on this data", batch), interception:
                    outputs = self.replica.model(*arguments, **keywords)
            except ModelError as failure:
                failures.append(failure)
            else:
                self._convention = convention
                return outputs, interception
        # A TypeError most likely says only that this was not the way to call it.
        raise next((each for each in failures if not isinstance(each.__cause__, TypeError)), failures[0])

    def _require_no_originals(self, loss: torch.Tensor) -> None:
        for node in nodes_behind(loss):
            leaf = getattr(node, "variable", None)
            if leaf is not None and self.replica.is_original(leaf):
                raise InputError(
                    f"The loss uses a tensor that was worked out from a weight of shape {tuple(leaf.shape)} before "
                    "this call, so it cannot follow the weights. Work it out inside forward or loss_fn."
                )
        self._traced = True


def _calls(inputs: object) -> list[Call]:
    whole: Call = ([inputs], {})
    if isinstance(inputs, dict):
        only: list[Call] = [([*inputs.values()], {})] if len(inputs) == 1 else []
        return [([], inputs), whole, *only]
    return [([*inputs], {}), whole] if type(inputs) is list else [whole]


def _own_loss(outputs: object) -> object:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if loss is not None:
        return loss
    tensors = tensors_in(outputs)
    if isinstance(outputs, torch.Tensor | tuple) and tensors and tensors[0].ndim == 0:
        return tensors[0]
    raise ModelError(
        f"With loss_fn=None the model must return its loss, but its {type(outputs).__name__} has none. "
        'Put the targets in the batch (Hugging Face models take them as "labels"), or pass a loss_fn.'
    )
