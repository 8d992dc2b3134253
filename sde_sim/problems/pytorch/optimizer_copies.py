"""Copying a user's optimizer, and reading ahead in its scheduler. Neither is changed."""

import copy
import warnings
from collections import defaultdict

import torch
from torch.optim import Optimizer, lr_scheduler

from sde_sim.errors import InputError

from .model_loss import as_model_error

Groups = list[dict[str, object]]  # the settings of each parameter group
_SET_BY_SCHEDULER = ("step", "_opt_called")  # it wraps the instance's step, bound to that instance


def copy_optimizer(optimizer: Optimizer, memo: dict[int, object]) -> Optimizer:
    """Return a deep copy. `memo` is `copy.deepcopy`'s: it maps ids to replacements, and gains the copies made.

    `copy.deepcopy` alone would drop every attribute but the defaults, the state and the groups.
    """
    result = memo[id(optimizer)] = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _SET_BY_SCHEDULER}
    for value in attributes.values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and id(inner) not in memo:
                copy_optimizer(inner, memo)
    with as_model_error(f"This {type(optimizer).__name__} cannot be copied"):
        vars(result).update(copy.deepcopy(attributes, memo))
    return result


def scheduled_groups(scheduler: object, steps: int) -> list[Groups]:
    """Return the groups' settings at each of the next steps, if the scheduler is stepped after every one."""
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau's rates depend on losses that are not known yet. Give lr_factor instead.")
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InputError(f"scheduler must be one of torch.optim.lr_scheduler's, not a {type(scheduler).__name__}.")
    optimizer = scheduler.optimizer
    # The copy shares the weights and has no state, as only its groups are read.
    memo: dict[int, object] = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    memo[id(optimizer.state)] = defaultdict(dict)
    groups = copy_optimizer(optimizer, memo).param_groups
    name = type(scheduler).__name__
    with as_model_error(f"This {name} does not last for {steps:,} more steps"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")  # the copy takes no steps
        scheduler_copy = copy.deepcopy(scheduler, memo)
        settings_by_step = [_settings(groups)]
        while len(settings_by_step) < steps:
            scheduler_copy.step()
            settings_by_step.append(_settings(groups))
    return settings_by_step


def _settings(groups: Groups) -> Groups:
    # A rate may be a tensor, which a scheduler fills in place.
    return [
        {
            key: value.item() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key in ("lr", "betas", "momentum", "weight_decay")
        }
        for group in groups
    ]
