"""From a `torch.optim` instance to our settings."""

from dataclasses import fields
from typing import Any

from sde_sim._support import checks as check
from sde_sim.errors import InputError

from . import OPTIMIZERS, Optimizer

# Each changes the update when it is set, unless the optimizer has a field of that name.
_ALTERING = ("amsgrad", "maximize", "nesterov", "dampening", "centered", "momentum")


def convert(optimizer: Any, batch_size: int, group: int | None) -> Optimizer:
    kinds, source = {kind._torch_name: kind for kind in OPTIMIZERS.values()}, type(optimizer)
    # A subclass may have a step of its own, so only torch's classes themselves are known.
    if not source.__module__.startswith("torch.optim.") or source.__name__ not in kinds:
        raise InputError(f"Expected an instance of torch.optim's {', '.join(kinds)}, got {source.__name__}.")
    groups = optimizer.param_groups
    if group is not None:
        groups = [groups[check.choice("group", group, range(len(groups)))]]
    found = []
    for settings in groups:
        kind = kinds["AdamW" if settings.get("decoupled_weight_decay") else source.__name__]
        names = {field.name for field in fields(kind)}
        for option in _ALTERING:
            if settings.get(option) and option not in names:
                raise InputError(f"{source.__name__} with {option}={settings[option]!r} is not supported.")
        found.append(kind(batch_size=batch_size, **{name: settings[name] for name in names & set(settings)}))
    if len(set(found)) > 1:
        raise InputError(f"The parameter groups differ: {found}. Choose one with group=0 to {len(found) - 1}.")
    return found[0]
