"""One step of a rule over flat arrays. Every kernel but the diagonal one, which fuses it, shares this loop."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import fingerprint, rebound
from sde_sim.optimizers.rule import Rule
from sde_sim.simulation.backends.numba.compiler import Kernel, kernel, prefer_wide_vectors

from .rules import specialised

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


class Mover:
    """A rule's state for one flat array."""

    def __init__(self, rule: Rule, groups: Array, dtype: str = "float64") -> None:
        self._kernel = move_all(rule)
        self._groups = np.ascontiguousarray(groups, dtype)
        self._state = rule.fresh_state(groups.shape[1], dtype)
        self.state = dict(zip(rule.state, self._state, strict=True))

    def keep(self, entries: Array) -> None:
        self._groups = np.ascontiguousarray(self._groups[:, entries])
        self._state = np.ascontiguousarray(self._state[:, entries])
        self.state = dict(zip(self.state, self._state, strict=True))

    def move(self, table: Array, step: int, x: Array, gradient: Array, limit: float = np.inf) -> bool:
        return bool(self._kernel(table, step, self._groups, None, x, gradient, None, self._state.ravel(), limit))
