"""Settings that may differ from one coordinate to the next, as parameter groups make them."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.text import brief
from sde_sim.errors import InputError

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
