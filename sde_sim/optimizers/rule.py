"""An update rule: named state and one elementwise function, from which every kernel is compiled."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import fingerprint, plain_function
from sde_sim.errors import InputError

Number: TypeAlias = Any  # a float in a kernel; outside one, also an array over steps, or a tensor
Coefficients: TypeAlias = Any  # a named tuple of Numbers, whose fields each rule chooses
Values = Mapping[str, Number | tuple[Number, ...]]  # the coefficients by name


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`update(c, x, gradient, *state)` returns the change in x, then the new state."""

    label: str
    update: Callable[..., Number]
    widths: tuple[tuple[str, int | None], ...]  # c's fields; a tuple's length, or None for a number
    grouped: bool = False  # c.lr and c.weight_decay are each coordinate's own
    sees_noise: bool = False  # after the gradient, `update` is given the size of its noise

    @classmethod
    def of(cls, label: str, update: Callable[..., Number], values: Values, **traits: bool) -> "Rule":
        widths = tuple((name, len(value) if isinstance(value, tuple) else None) for name, value in values.items())
        function = plain_function(update)
        if function is None:
            raise InputError(f"{label}'s update must be a Python function, not {update!r}.")
        return cls(label=label, update=function, widths=widths, **traits)

    @cached_property
    def state(self) -> dict[str, float]:
        """The names of `update`'s further parameters, and where each starts: at its default, or at zero."""
        parameters = list(inspect.signature(self.update).parameters.values())
        positional = all(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)
        inputs = 3 + self.sees_noise
        if len(parameters) < inputs or not positional or parameters[0].name == "self":
            raise InputError(
                f"{self.label}'s update has the parameters {inspect.signature(self.update)}. It must be a static "
                "method of (c, x, gradient), and then one parameter for each number that it keeps."
            )
        starts = {each.name: 0.0 if each.default is each.empty else each.default for each in parameters[inputs:]}
        for name, start in starts.items():
            if not isinstance(start, numbers.Real):
                raise InputError(f"In {self.label}'s update, {name} must start at a number, not at {start!r}.")
        return starts

    @cached_property
    def digest(self) -> str:
        """Changes with the rule's code, and with any helper or constant that the code reads."""
        return fingerprint(self.update, self.widths, self.grouped, self.sees_noise)

    def initial_state(self, size: int, dtype: str = "float64") -> Array:
        """One row for each name."""
        return np.repeat(np.array([*self.state.values()], dtype)[:, None], size, axis=1)


def is_builtin(definition: object) -> bool:
    """Whether a class or a function is in the file of one of our rules, and so not a user's."""
    module = str(getattr(definition, "__module__", ""))
    return module.startswith("sde_sim.") and module != "sde_sim.optimizers.base"  # whose example is a user's


def as_table(values: Values, dtype: str = "float64") -> Array:
    """A row for each step, or one row for all; a column for each number, in the order of a rule's `widths`."""
    columns = [part for value in values.values() for part in (value if isinstance(value, tuple) else (value,))]
    table = np.empty((max(map(np.size, columns)), len(columns)), dtype)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table
