"""Mistakes in a user's optimizer class that would otherwise change its results without a word."""

from dataclasses import fields
from typing import Any

from sde_sim._support.code import names_read
from sde_sim._support.warning import warn
from sde_sim.errors import AssumptionWarning, InputError

from .rule import is_ours

_NOT_FOR_THE_RULE = ("lr", "lr_scale", "batch_size", "sampling")


def check_subclass(optimizer: Any) -> None:
    kind = type(optimizer)
    settings = {field.name: field for field in fields(optimizer)}
    for owner in kind.__mro__:
        declared = vars(owner).get("__annotations__", {}) if "__dataclass_fields__" in vars(owner) else {}
        if lost := [name for name in settings if name in vars(owner) and name not in declared]:
            warn(
                f"{owner.__name__} sets {lost[0]}, but not as a field, so that value is ignored. Give it a type, as "
                f"in `{lost[0]}: float = ...`, and put @dataclass(frozen=True, kw_only=True) on the class.",
                AssumptionWarning,
            )
    if not hasattr(kind, "update") or is_ours(kind.update):
        return
    if "count" in settings:
        raise InputError(f"{kind.label} has a field named count, but c.count is the number of the step. Rename it.")
    for name in settings:
        if getattr(getattr(optimizer, name), "ndim", 0):
            raise InputError(
                f"{kind.label}'s {name} is an array. Only weight_decay and lr_scale may differ by coordinate; "
                "other settings are numbers, or tuples of them."
            )
    read = names_read(kind.update)
    if "random" in read:
        warn(f"{kind.label}'s update draws random numbers, which `rng` does not seed.", AssumptionWarning)
    parent = next(
        owner for owner in kind.__mro__ if str(owner.__module__).startswith("sde_sim.optimizers.") and owner is not kind
    )
    inactive = {field.name: field.default for field in fields(parent)} | {"weight_decay": 0.0}
    for name, default in inactive.items():
        if name not in (*read, *_NOT_FOR_THE_RULE) and getattr(optimizer, name) != default:
            warn(f"{kind.label}'s update never reads c.{name}, so that setting does nothing.", AssumptionWarning)
