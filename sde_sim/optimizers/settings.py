"""Settings that may differ from one coordinate to the next, as parameter groups make them."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.text import brief, warn
from sde_sim.errors import ConventionWarning, InputError

Setting = float | Sequence[float] | Array
_PRINTED = 6  # entries


class PerCoordinate(tuple[float, ...]):
    """A tuple, so that optimizers still compare and hash. A long one prints as a summary."""

    @cached_property
    def array(self) -> Array:
        return frozen(np.array(self))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.array.data).hexdigest()

    def __repr__(self) -> str:
        if len(self) <= _PRINTED:
            return tuple.__repr__(self)
        return f"<{brief(self.array)}, #{self.digest[:8]}>"


def checked_setting(name: str, value: ArrayLike, *, zero_allowed: bool) -> float | PerCoordinate:
    if not hasattr(value, "__len__") or isinstance(value, str) or getattr(value, "shape", None) == ():
        return check.number(name, value, least=0) if zero_allowed else check.number(name, value, above=0)
    if isinstance(value, PerCoordinate) and (zero_allowed or value.array.min() > 0):
        return value
    values = check.vector(name, value)
    if (wrong := np.flatnonzero(values < 0 if zero_allowed else values <= 0)).size:
        allowed = "at least 0" if zero_allowed else "greater than 0"
        raise InputError(f"{name} must be {allowed}, but is {values[wrong[0]]:g} at index {wrong[0]}.")
    return PerCoordinate(values.tolist())


def numbers_of(setting: Setting) -> float | Array:
    return setting.array if isinstance(setting, PerCoordinate) else np.asarray(setting, float).item()


def require_size(scale: float | Array, decay: float | Array, size: int, owner: str, unit: str) -> None:
    """`owner` has `size` of `unit`, as in "the problem has 3 coordinates"."""
    for name, setting in (("weight_decay", decay), ("lr_scale", scale)):
        if np.ndim(setting) and np.size(setting) != size:
            raise InputError(
                f"{name} has {np.size(setting):,} values, but the {owner} has {size:,} {unit}s. "
                f"Give one number, or one for each {unit}."
            )


if TYPE_CHECKING:
    import torch

Settings = dict[str, Any]
# Each changes the update when it is set, unless our optimizer has a setting of that name.
_ALTERING = ("maximize", "dampening", "centered", "momentum")
_BY_GROUP = ("lr", "weight_decay")
_NOT_TORCHS = {"lr_scale", "batch_size", "sampling"}  # in a group, these keys are the user's own


def settings_of(
    optimizer: "torch.optim.Optimizer",
    known: Mapping[str, set[str]],
    group: int | None,
    model: "torch.nn.Module | None",
) -> tuple[str, Settings]:
    """`known` holds the names of the settings of each torch class that we model. Returns that class's name too."""
    source = type(optimizer)
    # A subclass may have a step of its own, so only torch's classes themselves are known.
    if not source.__module__.startswith("torch.optim.") or source.__name__ not in known:
        raise InputError(f"Expected an instance of torch.optim's {', '.join(known)}, got {source.__name__}.")
    groups = optimizer.param_groups
    if group is not None:
        if model is not None:
            raise InputError("Give model, for all the parameter groups, or group, for one of them; not both.")
        groups = [groups[check.choice("group", group, range(len(groups)))]]
    _check_scheduler(groups)
    if model is None:
        found = [_of_group(source.__name__, each, known) for each in groups]
        if any(each != found[0] for each in found):
            raise InputError(
                f"The parameter groups differ in {', '.join(_differences(found))}. "
                f"Take them all with model=, or choose one with group=0 to {len(found) - 1}."
            )
        return found[0]
    sizes, owners = _weights_by_group(model, groups)
    found = [_of_group(source.__name__, groups[owner], known) for owner in owners]
    if others := [name for name in _differences(found) if name not in _BY_GROUP]:
        raise InputError(
            f"The parameter groups differ in {', '.join(others)}, and only lr and weight_decay may. "
            f"Choose one group with group=0 to {len(groups) - 1}."
        )
    name, leading = found[owners.index(min(owners))]
    scales = [settings["lr"] / leading["lr"] for _, settings in found]
    decays = [settings["weight_decay"] for _, settings in found]
    return name, leading | {"lr_scale": _spread(scales, sizes), "weight_decay": _spread(decays, sizes)}


def _check_scheduler(groups: list[Settings]) -> None:
    """A scheduler leaves `initial_lr` in each group. ReduceLROnPlateau alone leaves no trace."""
    scheduled = next((group for group in groups if "initial_lr" in group), None)
    if scheduled is None:
        return
    key, role = ("max_lr", "peak") if "max_lr" in scheduled else ("initial_lr", "base rate")
    if not any(group["lr"] for group in groups):
        raise InputError(
            f"The optimizer's scheduler has its lr at 0, from a {role} of {_plain(scheduled[key]):.3g}. "
            "Convert the optimizer before attaching the scheduler, or at a step where the rate is positive."
        )
    cycled = " It also cycles the momentum." if "max_momentum" in scheduled else ""
    warn(
        f"This optimizer has a scheduler. Its present lr={_plain(scheduled['lr']):.3g} is taken as constant; "
        f"the schedule's {role} is {_plain(scheduled[key]):.3g}.{cycled} "
        "For another point of the schedule, use dataclasses.replace(result, lr=...).",
        ConventionWarning,
    )


def _of_group(source: str, group: Settings, known: Mapping[str, set[str]]) -> tuple[str, Settings]:
    name = "AdamW" if group.get("decoupled_weight_decay") else source
    for option in _ALTERING:
        if group.get(option) and option not in known[name]:
            raise InputError(f"{source} with {option}={group[option]!r} is not supported.")
    return name, {key: _plain(group[key]) for key in sorted(known[name] & group.keys() - _NOT_TORCHS)}


def _plain(value: Any) -> Any:
    """torch allows tensors of one element as rates and betas."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


def _differences(found: list[tuple[str, Settings]]) -> list[str]:
    first_name, first = found[0]
    keys = [key for key in first if any(settings[key] != first[key] for _, settings in found)]
    return keys + ["decoupled_weight_decay"] * any(name != first_name for name, _ in found)


def _weights_by_group(model: "torch.nn.Module", groups: list[Settings]) -> tuple[list[int], list[int]]:
    """The size of each trainable tensor, in the order of `model.parameters()`, and the index of its group."""
    if not hasattr(model, "named_parameters"):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    owner_of = {id(tensor): index for index, group in enumerate(groups) for tensor in group["params"]}
    trainable = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    if not owner_of.keys() & set(map(id, trainable.values())):
        raise InputError("The optimizer trains none of this model's parameters. Was it made for a copy of the model?")
    for name, tensor in trainable.items():
        if id(tensor) not in owner_of or not groups[owner_of[id(tensor)]]["lr"]:
            raise InputError(
                f"The optimizer does not move the model's {name}: it is in no group, or its group's lr is 0. "
                "To leave it out of the problem, call requires_grad_(False) on it."
            )
    return [tensor.numel() for tensor in trainable.values()], [owner_of[id(tensor)] for tensor in trainable.values()]


def _spread(values: list[float], sizes: list[int]) -> float | check.Array:
    return values[0] if len(set(values)) == 1 else np.repeat(values, sizes)
