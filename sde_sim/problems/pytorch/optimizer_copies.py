"""Copying a user's optimizer, and reading ahead in its scheduler. Neither is changed."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import cast

import torch
from torch.optim import Optimizer, lr_scheduler

from sde_sim.errors import InputError

from .model_loss import as_model_error

Groups = list[dict[str, object]]  # the settings of each parameter group
_SET_BY_SCHEDULER = ("step", "_opt_called")  # it wraps the instance's step, bound to that instance
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_FRAMEWORKS = ("accelerate", "lightning", "pytorch_lightning")


def without_framework(wrapper: object) -> object:
    """Return the optimizer or the scheduler inside Accelerate's or Lightning's wrapper, and anything else as it is.

    Any other wrapper, such as Lookahead, may change the step, so a copy of the run must keep it.
    """
    if not any(kind.__module__.partition(".")[0] in _FRAMEWORKS for kind in type(wrapper).__mro__):
        return wrapper
    inner = wrapper.scheduler if hasattr(wrapper, "scheduler") else getattr(wrapper, "optimizer", None)
    return wrapper if inner is None else without_framework(inner)


def has_hooks(optimizers: Iterable[Optimizer], weights: Iterable[torch.Tensor]) -> bool:
    """Return whether code of the user's runs in a backward pass or a step. A Recorder's only reads."""
    tables = [vars(optimizer).get(name) for optimizer in optimizers for name in _STEP_HOOKS]
    tables += [table for weight in weights for table in (weight._backward_hooks, weight._post_accumulate_grad_hooks)]
    hooks = [hook for table in tables if table for hook in table.values()]
    steps = [vars(optimizer)["step"] for optimizer in optimizers if "step" in vars(optimizer)]
    hooks += [step for step in steps if not hasattr(step, "_wrapped_by_lr_sched")]
    return any(not str(getattr(hook, "func", hook).__module__).startswith("sde_sim.") for hook in hooks)


def copy_optimizer(optimizer: Optimizer, memo: dict[int, object]) -> Optimizer:
    """Return a deep copy. `memo` is `copy.deepcopy`'s: it maps ids to replacements, and gains the copies made.

    `copy.deepcopy` alone would drop every attribute but the defaults, the state and the groups. Step hooks are left
    out, since they may act on the user's own objects.
    """
    result = memo[id(optimizer)] = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _SET_BY_SCHEDULER}
    attributes |= {name: OrderedDict() for name in _STEP_HOOKS if name in attributes}
    for value in attributes.values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and id(inner) not in memo:
                copy_optimizer(inner, memo)
    with as_model_error(f"This {type(optimizer).__name__} cannot be copied"):
        vars(result).update(copy.deepcopy(attributes, memo))
    return result


def scheduled_groups(scheduler: object, steps: int) -> list[Groups]:
    """Return the groups' settings at each of the next steps, if the scheduler is stepped after every one."""
    scheduler = without_framework(scheduler)
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau's rates depend on losses that are not known yet. Give lr_factor instead.")
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InputError(f"scheduler must be one of torch.optim.lr_scheduler's, not a {type(scheduler).__name__}.")
    optimizer = cast(Optimizer, without_framework(scheduler.optimizer))
    # The copy shares the weights and has no state, as only its groups are read.
    memo: dict[int, object] = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    memo[id(optimizer.state)] = defaultdict(dict)
    copied = memo[id(scheduler.optimizer)] = copy_optimizer(optimizer, memo)
    groups = copied.param_groups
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
