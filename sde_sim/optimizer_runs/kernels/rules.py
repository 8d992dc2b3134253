"""Compile kernels for an optimizer's rule.

A *template* is a kernel that is written once, against a global `RULE`. Each rule gets a copy in which `RULE` holds
these functions:

- `coefficients_at(table, step)` returns that step's coefficients, as a flat tuple.
- `load(state, at, stride)` and `store(state, at, stride, kept)` read and write the numbers kept for one coordinate.
- `step(numbers, scale, decay, x, gradient, noise_size, kept)` returns the move, the new numbers to keep, and a
  number that is zero unless those overflowed.

One template is here: a single step over flat arrays. Everything uses it but the diagonal kernel, which has its own.
"""

import re
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numba
import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, rebound
from sde_sim._support.jit import Kernel
from sde_sim.errors import InputError
from sde_sim.integrate.backends.numba.compiler import (
    in_place_kernel,
    inlined,
    inlined_user_function,
    kernel,
    prefer_wide_vectors,
)
from sde_sim.optimizers.rule import Rule, is_builtin

RULE: Any = None  # `specialised` replaces it
# The tuples' lengths differ from rule to rule, and Numba needs them spelled out.
_RULE_FUNCTIONS = """
def coefficients_at(table, step):
    row = table[min(step, len(table) - 1)]
    return ({numbers})

def load(state, at, stride):
    return ({loads})

def store(state, at, stride, kept):
    {stores}

def step(numbers, scale, decay, x, gradient, noise_size, kept):
    c = Coefficients({coefficients})
    {results} = update(c, x, gradient, {arguments})
    total = {total}
    return move, ({new_state}), total - total
"""

_functions: dict[str, ModuleType] = {}  # by the rule's digest
_kernels: dict[tuple[Callable[..., Any], str], Kernel] = {}  # by the template and the rule's digest


class OptimizerState:
    """A rule's state for one flat array of weights, for callers that work out the gradient outside a kernel."""

    def __init__(self, rule: Rule, groups: Array, dtype: str = "float64") -> None:
        self._kernel = move_all(rule)
        self._groups = np.ascontiguousarray(groups, dtype)
        self._state = rule.initial_state(groups.shape[1], dtype)
        self.state = dict(zip(rule.state, self._state, strict=True))

    def keep(self, entries: Array) -> None:
        """Forget all weights but these."""
        self._groups = np.ascontiguousarray(self._groups[:, entries])
        self._state = np.ascontiguousarray(self._state[:, entries])
        self.state = dict(zip(self.state, self._state, strict=True))

    def move(self, table: Array, step: int, x: Array, gradient: Array, limit: float = np.inf) -> bool:
        """Take one step in place, and return whether x stayed finite and within the limit."""
        return bool(self._kernel(table, step, self._groups, None, x, gradient, None, self._state.ravel(), limit))


def compiled_update(rule: Rule, table: Array, groups: Array, x: Array, gradient: Array, state: Array) -> Array:
    """Return what the compiled update gives for the table's first row: a row of changes, and then the new state."""
    results = np.array([np.zeros(x.size), *state])
    move_all(rule)(table, 0, np.array(groups, order="C"), x, results[0], gradient, None, results[1:].ravel(), np.inf)
    return results


def move_all(rule: Rule) -> Kernel:
    """Return the kernel that takes one step of the rule over flat arrays."""
    return specialised(_move_all, rule)


def _move_all(
    table: Array,
    step: int,
    groups: Array,
    base: Array | None,
    x: Array,
    gradient: Array,
    noise_sizes: Array | None,
    state: Array,
    limit: float,
) -> bool:
    """Move x in place, and return whether it stayed finite and within the limit.

    The weights are base + x, or x alone. `groups` has a row of each weight's lr_scale and one of its weight_decay.
    """
    prefer_wide_vectors()
    coefficients = RULE.coefficients_at(table, step)
    scales = groups[0]
    decays = groups[1]
    finite = True
    for i in range(x.size):
        point = x[i] if base is None else base[i] + x[i]
        noise_size = gradient[i] if noise_sizes is None else noise_sizes[i]
        kept = RULE.load(state, i, x.size)
        move, kept, overflow = RULE.step(coefficients, scales[i], decays[i], point, gradient[i], noise_size, kept)
        RULE.store(state, i, x.size, kept)
        x[i] += move
        finite &= abs(x[i]) + overflow < limit
    return finite


@cache
def moving_with(template: Callable[..., Any], moves: Kernel) -> Kernel:
    """Compile a function that is written against a global `MOVE_ALL`, with the kernel `moves` in its place."""
    return kernel(rebound(template, {"MOVE_ALL": moves}))


def specialised(template: Callable[..., Any], rule: Rule) -> Kernel:
    """Return the template's kernel for this rule."""
    # If two threads get here at once, setdefault gives both the same object.
    if rule.digest not in _functions:
        _functions.setdefault(rule.digest, _rule_functions(rule))
    if (template, rule.digest) not in _kernels:
        copy = rebound(template, {"RULE": _functions[rule.digest]})
        _kernels.setdefault((template, rule.digest), in_place_kernel(copy))
    return _kernels[template, rule.digest]


def _rule_functions(rule: Rule) -> ModuleType:
    """Return what a template finds in `RULE`."""

    def renamed(function: Callable[..., Any]) -> Callable[..., Any]:
        # Under our module's name, since the cache must load where the user's module cannot be imported.
        return rebound(function, {"__name__": __name__}, rule.digest)

    coefficients = namedtuple("Coefficients", [name for name, _ in rule.widths], rename=True)  # type: ignore[misc]
    update = converted(rule.update, lambda function: inlined_user_function(renamed(function)))
    if not is_builtin(rule.update):
        _require_compilable(rule, update, coefficients)
    scope: dict[str, Any] = {"Coefficients": coefficients, "update": update, "uint64": np.uint64}
    exec(_source(rule), scope)
    functions = ModuleType(f"rule_{rule.digest}")
    for name in ("coefficients_at", "load", "store", "step"):
        setattr(functions, name, inlined(renamed(scope[name])))
    return functions


def _source(rule: Rule) -> str:
    """Fill in `_RULE_FUNCTIONS` for this rule."""
    fields = []
    columns = 0
    for name, width in rule.widths:
        numbers = [f"numbers[{columns + index}]" for index in range(width or 1)]
        columns += len(numbers)
        if width is not None:
            fields.append(f"({_listed(numbers)})")
        elif rule.grouped and name == "lr":
            fields.append(f"{numbers[0]} * scale")
        elif rule.grouped and name == "weight_decay":
            fields.append("decay")
        else:
            fields.append(numbers[0])
    indices = range(len(rule.state))
    old_state = [f"kept[{index}]" for index in indices]
    new_state = [f"new{index}" for index in indices]
    entries = [f"state[uint64(at + {index} * stride)]" for index in indices]
    return _RULE_FUNCTIONS.format(
        numbers=_listed([f"row[{column}]" for column in range(columns)]),
        loads=_listed(entries),
        stores="; ".join(f"{entry} = kept[{index}]" for index, entry in enumerate(entries)) or "pass",
        coefficients=_listed(fields),
        results=", ".join(["move", *new_state]),
        arguments=_listed(["noise_size", *old_state] if rule.sees_noise else old_state),
        total=" + ".join(new_state) or "move",
        new_state=_listed(new_state),
    )


def _listed(expressions: list[str]) -> str:
    """Join with a comma after each, so that even one expression makes a tuple."""
    return "".join(f"{expression}, " for expression in expressions)


def _require_compilable(rule: Rule, update: Kernel, coefficients: Any) -> None:
    """Compile the update alone, so that an error is about the user's lines and not about our kernel."""
    example = coefficients(*(1.0 if width is None else (1.0,) * width for _, width in rule.widths))
    arguments = (numba.typeof(example), *[numba.float64] * (2 + len(rule.state)))
    try:
        update.compile(arguments)
    except Exception as error:  # Numba's errors have no common base
        names = ", ".join(f"c.{name}" for name, _ in rule.widths)
        raise InputError(
            f"Numba cannot compile {rule.label}'s update: {_summarise(error)}\n"
            "It may use arithmetic, `if`, math, NumPy's functions of numbers, and plain functions that do likewise "
            "and are called by their bare names. "
            f"The numeric fields of its dataclass are {names}."
        ) from error
    returned: Any = update.overloads[arguments].signature.return_type
    results = getattr(returned, "types", [returned]) if rule.state else [returned]
    numeric = all(
        isinstance(result, numba.types.Float | numba.types.Integer | numba.types.Boolean) for result in results
    )
    if len(results) != 1 + len(rule.state) or not numeric:
        expected = ", ".join(["the change in x", *rule.state])
        raise InputError(f"{rule.label}'s update must return numbers: {expected}. It returns {returned}.")


def _summarise(error: Exception) -> str:
    """Return Numba's first sentence about the cause, and the line of source that it points at."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = lines[0] if lines else repr(error)
    if cause.endswith(":") and len(lines) > 1:
        cause += f" {lines[1]}"
    location = re.search(r'File "(.*)", line (\d+):', text)
    return cause if location is None else f"{cause} ({location[1]}, line {location[2]})"
