"""Copies of a user's optimizer, and what a scheduler would do to it."""

import copy
import warnings
from collections import defaultdict

import torch
from torch.optim import Optimizer, lr_scheduler

from sde_sim.errors import InputError

from .model_loss import blaming

Groups = list[dict[str, object]]  # the settings of each parameter group
_FROM_A_SCHEDULER = ("step", "_opt_called")  # it wraps the instance's step, bound to that instance


def copy_of(optimizer: Optimizer, stand_ins: dict[int, object]) -> Optimizer:
    """`stand_ins` replace objects by their id, and gain the copies made.

    `copy.deepcopy` alone would drop every attribute but the defaults, the state and the groups.
    """
    result = stand_ins[id(optimizer)] = object.__new__(type(optimizer))
    held = {name: value for name, value in vars(optimizer).items() if name not in _FROM_A_SCHEDULER}
    for value in held.values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and id(inner) not in stand_ins:
                copy_of(inner, stand_ins)
    with blaming(f"This {type(optimizer).__name__} cannot be copied"):
        vars(result).update(copy.deepcopy(held, stand_ins))
    return result


def scheduled_groups(scheduler: object, steps: int) -> list[Groups]:
    """For each of the next steps, if the scheduler is stepped after every one. It and its optimizer do not change."""
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau's rates depend on losses that are not known yet. Give lr_factor instead.")
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InputError(f"scheduler must be one of torch.optim.lr_scheduler's, not a {type(scheduler).__name__}.")
    optimizer = scheduler.optimizer
    stand_ins: dict[int, object] = {id(part): part for group in optimizer.param_groups for part in group["params"]}
    stand_ins[id(optimizer.state)] = defaultdict(dict)
    groups = copy_of(optimizer, stand_ins).param_groups
    name = type(scheduler).__name__
    with blaming(f"This {name} does not last for {steps:,} more steps"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")  # the copy takes no steps
        ahead = copy.deepcopy(scheduler, stand_ins)
        found = [_settings(groups)]
        while len(found) < steps:
            ahead.step()
            found.append(_settings(groups))
    return found


def _settings(groups: Groups) -> Groups:
    """A rate may be a tensor, which a scheduler fills in place."""
    return [
        {
            key: value.item() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key in ("lr", "betas", "momentum", "weight_decay")
        }
        for group in groups
    ]
