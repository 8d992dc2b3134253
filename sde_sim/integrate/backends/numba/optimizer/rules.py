"""Compiling a kernel for a rule.

A kernel is written once, against a global `RULE`. Each rule gets a copy whose `RULE` holds that rule's functions.
The copy's name carries the rule's digest, so Numba's cache never takes one rule, or an older form of it, for another.

One step of a rule over flat arrays. Every kernel but the diagonal one, which fuses it, shares this loop.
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
from sde_sim._support.code import converted, fingerprint, rebound
from sde_sim.errors import InputError
from sde_sim.integrate.backends.numba.compiler import Kernel, inlined, kernel, prefer_wide_vectors
from sde_sim.optimizers.rule import Rule, is_builtin

# The tuples' lengths differ from rule to rule, and Numba needs them spelled out.
_ADAPTERS = """
def numbers_at(table, step):
    row = table[min(step, len(table) - 1)]
    return ({numbers})

def load(state, at, stride):
    return ({loads})

def store(state, at, stride, held):
    {stores}

def step(numbers, scale, decay, x, gradient, size, held):
    c = Coefficients({coefficients})
    {targets} = update(c, x, gradient, {size}{held})
    total = {total}
    return move, ({kept}), total - total
"""

_functions: dict[str, ModuleType] = {}
_kernels: dict[tuple[Callable[..., Any], str], Kernel] = {}


def specialised(template: Callable[..., Any], rule: Rule) -> Kernel:
    if (template, rule.digest) not in _kernels:
        copy = rebound(template, {"RULE": functions_of(rule)}, rule.digest)
        _kernels.setdefault((template, rule.digest), kernel(copy))
    return _kernels[template, rule.digest]


def functions_of(rule: Rule) -> ModuleType:
    """What a kernel finds in `RULE`.

    - `numbers_at(table, step)`: that step's coefficients, as a flat tuple.
    - `load(state, at, thinning)` and `store(state, at, thinning, held)`: one coordinate's state.
    - `step(numbers, scale, decay, x, gradient, size, held)`: the move, the new state, and zero unless that overflowed.
    """
    if rule.digest not in _functions:
        _functions.setdefault(rule.digest, _build(rule))
    return _functions[rule.digest]


def _build(rule: Rule) -> ModuleType:
    def compiled(function: Callable[..., Any]) -> Kernel:
        # Under our module's name, since the cache must load where the user's module cannot be imported.
        return inlined(rebound(function, {"__name__": __name__}, rule.digest))

    coefficients = namedtuple("Coefficients", [name for name, _ in rule.widths], rename=True)  # type: ignore[misc]
    update = converted(rule.update, compiled)
    if not is_builtin(rule.update):
        _require_compilable(rule, update, coefficients)
    scope: dict[str, Any] = {"Coefficients": coefficients, "update": update, "uint64": np.uint64}
    exec(_source(rule), scope)
    module = ModuleType(f"rule_{rule.digest}")
    vars(module).update({name: compiled(scope[name]) for name in ("numbers_at", "load", "store", "step")})
    return module


def _source(rule: Rule) -> str:
    fields = []
    columns = 0
    for name, width in rule.widths:
        numbers = [f"numbers[{columns + index}]" for index in range(width or 1)]
        own = {"lr": f"{numbers[0]} * scale", "weight_decay": "decay"} if rule.grouped else {}
        fields.append(own.get(name, numbers[0]) if width is None else f"({_listed(numbers)})")
        columns += len(numbers)
    count = len(rule.state)
    kept = [f"kept{index}" for index in range(count)]
    places = [f"state[uint64(at + {index} * stride)]" for index in range(count)]
    return _ADAPTERS.format(
        numbers=_listed([f"row[{column}]" for column in range(columns)]),
        loads=_listed(places),
        stores="; ".join(f"{place} = held[{index}]" for index, place in enumerate(places)) or "pass",
        coefficients=_listed(fields),
        targets=", ".join(["move", *kept]),
        size="size, " * rule.sees_noise,
        held=_listed([f"held[{index}]" for index in range(count)]),
        total=" + ".join(kept) or "move",
        kept=_listed(kept),
    )


def _listed(parts: list[str]) -> str:
    return "".join(f"{part}, " for part in parts)


def _require_compilable(rule: Rule, update: Kernel, coefficients: Any) -> None:
    """Alone, so that an error is about the user's lines and not about our kernel."""
    example = coefficients(*(1.0 if width is None else (1.0,) * width for _, width in rule.widths))
    arguments = (numba.typeof(example), *[numba.float64] * (2 + len(rule.state)))
    try:
        update.compile(arguments)
    except Exception as error:  # Numba's errors have no common base
        names = ", ".join(f"c.{name}" for name, _ in rule.widths)
        raise InputError(
            f"Numba cannot compile {rule.label}'s update: {_essence(error)}\n"
            "It may use arithmetic, `if`, math, NumPy's functions of numbers, and plain functions that do likewise "
            "and are called by their bare names. "
            f"The numeric fields of its dataclass are {names}."
        ) from error
    returned: Any = update.overloads[arguments].signature.return_type
    parts = getattr(returned, "types", [returned]) if rule.state else [returned]
    numeric = all(isinstance(part, numba.types.Float | numba.types.Integer | numba.types.Boolean) for part in parts)
    if len(parts) != 1 + len(rule.state) or not numeric:
        expected = ", ".join(["the change in x", *rule.state])
        raise InputError(f"{rule.label}'s update must return numbers: {expected}. It returns {returned}.")


def _essence(error: Exception) -> str:
    """Numba's first sentence about the cause, and the line of source that it points at."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = lines[0] if lines else repr(error)
    if cause.endswith(":") and len(lines) > 1:
        cause += f" {lines[1]}"
    place = re.search(r'File "(.*)", line (\d+):', text)
    return cause if place is None else f"{cause} ({place[1]}, line {place[2]})"


RULE: Any = None  # see rules.py


def _move_all(
    table: Array, step: int, groups: Array, base: Any, x: Array, gradient: Array, sizes: Any, state: Array, limit: float
) -> bool:
    """The point is base + x; `base` and `sizes` may be None. Returns whether all stayed finite and within the limit."""
    prefer_wide_vectors()
    numbers = RULE.numbers_at(table, step)
    scales = groups[0]
    decays = groups[1]
    sound = True
    for i in range(x.size):
        point = x[i] if base is None else base[i] + x[i]
        size = gradient[i] if sizes is None else sizes[i]
        held = RULE.load(state, i, x.size)
        move, held, overflow = RULE.step(numbers, scales[i], decays[i], point, gradient[i], size, held)
        RULE.store(state, i, x.size, held)
        x[i] += move
        sound &= abs(x[i]) + overflow < limit
    return sound


def move_all(rule: Rule) -> Kernel:
    return specialised(_move_all, rule)


@cache
def moving_with(template: Callable[..., Any], moves: Kernel) -> Kernel:
    """A kernel that is written against a global `MOVE_ALL`."""
    return kernel(rebound(template, {"MOVE_ALL": moves}, fingerprint(moves.py_func.__qualname__)))


class OptimizerState:
    """A rule's state for one flat array."""

    def __init__(self, rule: Rule, groups: Array, dtype: str = "float64") -> None:
        self._kernel = move_all(rule)
        self._groups = np.ascontiguousarray(groups, dtype)
        self._state = rule.initial_state(groups.shape[1], dtype)
        self.state = dict(zip(rule.state, self._state, strict=True))

    def keep(self, entries: Array) -> None:
        self._groups = np.ascontiguousarray(self._groups[:, entries])
        self._state = np.ascontiguousarray(self._state[:, entries])
        self.state = dict(zip(self.state, self._state, strict=True))

    def move(self, table: Array, step: int, x: Array, gradient: Array, limit: float = np.inf) -> bool:
        return bool(self._kernel(table, step, self._groups, None, x, gradient, None, self._state.ravel(), limit))
