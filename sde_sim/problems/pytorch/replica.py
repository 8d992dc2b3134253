"""A model's own code, run on private copies of all that it holds.

`copy.deepcopy` would not do. It fails on some layers, and a loss or a hook that refers to the model would still see the
original. So the copies are put into the model while it runs, and its own state is put back afterwards.
"""

import copy
import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import nn

from sde_sim.errors import InputError

from .holdings import Contents, Holdings, replaced
from .randomness import global_sources, next_draws, preserved, reseed

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"The model's {name} is lazy, and has no values yet. Run a batch through the model first.")
        if tensor.is_meta:
            raise InputError(f"The model's {name} is on the meta device, and has no values. Load the weights first.")
    if not trainable(model):
        raise InputError("The model has no parameters with requires_grad=True.")
    return model


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: part for name, part in model.named_parameters() if part.requires_grad}


class Replica:
    """It costs one copy of the model's tensors. A `dtype` of None keeps theirs."""

    def __init__(self, model: nn.Module, loss_fn: object, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device = device
        self.dtype = dtype
        self._loss_fn = loss_fn
        originals = trainable(model)
        self._trained = set(map(id, originals.values()))
        self._holdings = Holdings([model, *_modules_behind(loss_fn)])
        self._sources = [*global_sources(device), *self._holdings.sources]
        # By the id of each original. `_originals` keeps those ids from being used again.
        self.stand_ins: dict[int, object] = {}
        self._originals: list[object] = []
        with torch.inference_mode(False), torch.enable_grad():
            self._contents = replaced(self._holdings.read(), self._stand_in)
            self.model = self._scripted(model) if isinstance(model, torch.jit.ScriptModule) else model
            self.weights = {name: self._tensor(part) for name, part in originals.items()}
        self._start: Contents = []
        self._own_modes = [module.training for module in model.modules()]

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None, copy=True)

    def _stand_in(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.jit.ScriptModule):
            return self._scripted(value)
        return value.copy() if type(value) is np.ndarray else value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        known = self.stand_ins.get(id(tensor))
        if isinstance(known, torch.Tensor):
            return known
        # One that was worked out from the weights keeps its graph, so that a loss which uses it can be refused.
        result = self.place(tensor.detach() if tensor.is_leaf else tensor)
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._trained:
            result = nn.Parameter(result, requires_grad=id(tensor) in self._trained)
            vars(result).update(vars(tensor))
        self.stand_ins[id(tensor)] = result
        self._originals.append(tensor)
        return result

    def _scripted(self, module: torch.jit.ScriptModule) -> nn.Module:
        """TorchScript keeps its state outside Python, so such a module is copied."""
        result = copy.deepcopy(module)
        for theirs, ours in zip(module.modules(), result.modules(), strict=True):
            for name, tensor in [*theirs.named_parameters(recurse=False), *theirs.named_buffers(recurse=False)]:
                setattr(ours, name, self._tensor(tensor))
        return result

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Inside, the model holds the replica's state. That state lasts from one use to the next."""
        theirs = self._holdings.read()
        with preserved(self._sources):
            try:
                self._holdings.write(self._contents)
                for module in self.model.modules():
                    if isinstance(module, _PARALLEL):  # one device does all the work
                        vars(module)["forward"] = module.module.__call__
                yield
                self._contents = self._holdings.read()
            finally:
                self._holdings.restore(theirs)

    def copy(self) -> "Replica":
        with self.installed():
            result = Replica(self.model, self._loss_fn, self.device, self.dtype)
        result.stand_ins |= {key: result.stand_ins.get(id(ours), ours) for key, ours in self.stand_ins.items()}
        result._originals += self._originals
        return result

    def set_mode(self, train: bool | None) -> None:
        """None gives each layer the mode that it had in the user's model."""
        if train is not None:
            self.model.train(train)
            return
        for module, training in zip(self.model.modules(), self._own_modes, strict=False):
            module.training = training

    def train_only(self, names: Collection[str]) -> None:
        for name in self.weights.keys() - set(names):
            self.weights.pop(name).requires_grad_(False)

    def seed(self, seed: int) -> None:
        reseed(self._sources, seed)

    def has_drawn(self, seed: int) -> bool:
        """Whether random numbers were drawn since `seed` was given."""
        now = next_draws(self._sources)
        self.seed(seed)
        return now != next_draws(self._sources)

    def mark(self) -> None:
        """Remember the present state, for `rewind`."""
        self._start = self._holdings.read()

    def rewind(self) -> None:
        """Undo what forward passes did to buffers, counters and caches. The weights stay."""
        fresh: dict[int, object] = {}

        def renewed(value: object) -> object:
            if isinstance(value, nn.Parameter) or not isinstance(value, torch.Tensor | np.ndarray):
                return value
            if id(value) not in fresh:
                fresh[id(value)] = value.clone() if isinstance(value, torch.Tensor) else value.copy()
            return fresh[id(value)]

        self._holdings.write(replaced(self._start, renewed))

    def is_original(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._trained


def _modules_behind(function: object) -> list[nn.Module]:
    """The loss if it is a module, and otherwise those that it names, such as a criterion or a teacher."""
    found = [function, getattr(function, "__self__", None)]
    if isinstance(function, partial):
        found += [*_modules_behind(function.func), *function.args, *function.keywords.values()]
    if inspect.isfunction(function):
        with suppress(ValueError):  # a variable that has no value yet
            named = inspect.getclosurevars(function)
            found += [*named.nonlocals.values(), *named.globals.values()]
    return [each for each in found if isinstance(each, nn.Module)]
