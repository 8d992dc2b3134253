"""Holding the fast paths against plain Python calls, at real points of every run.

Tracing and Numba each can change what a function means, in more ways than could be listed. So none is looked for.
A run keeps a few of its points, and there the fast path must give what Python gives. If it does not, the run is
repeated on plain calls. If two plain calls differ too, the function is not one of its arguments, and is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from sde_sim._support.checks import Array, agree
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.optimizers.rule import Rule, as_table, is_builtin
from sde_sim.optimizers.schedule import OptimizerSpec
from sde_sim.tracing.program import Program

from .driver import Block, Observer, PathEnsemble
from .solvers import Solver
from .terms import PlainTerm

Route = TypeVar("Route")
Result = TypeVar("Result")
SAMPLED_PATHS = 4
_SAMPLED_STEPS = 10
_SAMPLED_COORDINATES = 4  # for an update rule, which treats each alone
_ROUNDING = 1e-14


class Sample(NamedTuple):
    step: int
    points: Array  # a row for each of a few paths, after that many steps


class FastPathDiffers(Exception):
    """A fast path did not give what Python gives."""


def fastest_verified(run: Callable[[Route], Result], fast: Route, plain: Route) -> Result:
    """Return the result of the fast route, or of the plain one if `run` finds that the two differ."""
    try:
        return run(fast)
    except FastPathDiffers:
        return run(plain)


def sampled_steps(steps: int) -> list[int]:
    """Return a few of the steps that a run begins, some close to its start and some spread evenly over it."""
    early = np.geomspace(1, steps, _SAMPLED_STEPS // 2) - 1
    spread = np.linspace(0, steps - 1, _SAMPLED_STEPS // 2 + 1)
    return sorted({round(step) for step in (*early, *spread)})


class Samples(Observer[PathEnsemble, list[Sample]]):
    """Keeps the points of the first paths at some steps."""

    def __init__(self, steps: Sequence[int], paths: int, size: int) -> None:
        self._points = {step: np.empty((paths, size)) for step in steps}
        self._paths = paths

    def save_steps(self) -> list[int]:
        return list(self._points)

    def done(self, block: Block) -> bool:
        return block.paths.start >= self._paths

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        rows = self._points[step][block.paths, block.coordinates]
        rows[:] = ensemble.positions()[: len(rows)]

    def result(self) -> list[Sample]:
        return [Sample(step, points) for step, points in self._points.items()]


def verify_solver(solver: Solver, samples: Iterable[Sample]) -> None:
    """Check at these points that the terms are the user's functions, and that the method suits the noise."""
    sde = solver.sde
    for step, points in samples:
        t = solver.time_at(step)
        # A value that cancels to nearly nothing is judged by whether its error could move the point.
        rounding = _ROUNDING * np.abs(points).max() / solver.dt
        for term, plain in zip(sde.terms, (sde.plain_drift, sde.plain_diffusion), strict=True):
            if not isinstance(plain, PlainTerm):
                continue
            expected = plain(t, points)
            if agree(term(t, points), expected, rounding):
                continue
            if term is not plain and agree(plain(t, points), expected, rounding):
                raise FastPathDiffers
            raise InputError(
                f"{plain.name} gave two values for the same arguments, near {plain.where(t, points[0])}. "
                "It may not draw random numbers or keep a state: an SDE's noise is diffusion times dW."
            )
        solver.require_suitable(sde, t, np.vstack([points, sde.probes[1:3]]) if len(points) < 2 else points)


def verify_rule(
    spec: OptimizerSpec, samples: Iterable[Sample], gradient: Callable[[Array], Array], traced: Program | None = None
) -> None:
    """Check at these points that a user's update, as `traced` or else as Numba has it, gives what Python gives.

    A few coordinates of one path take a step from each sample, with that step's settings, and carry their state on.
    """
    from sde_sim.optimizer_runs.kernels.rules import compiled_update  # Numba is slow to import.

    rule = spec.rule
    if is_builtin(rule.update):
        return
    state = None
    for step, points in samples:
        chosen = np.unique(np.linspace(0, points.shape[1] - 1, _SAMPLED_COORDINATES).astype(int))
        groups = spec.groups(slice(0, points.shape[1]))[:, chosen]
        state = rule.initial_state(len(chosen)) if state is None else state
        table = as_table(spec.coefficients(step, 1))
        x = points[0, chosen]
        g = gradient(points[:1])[0, chosen]
        row = table[0].tolist()
        arguments = [(rule.settings(row, *groups[:, i]), x[i], g[i], *state[:, i]) for i in range(len(chosen))]
        if traced is None:
            actual = compiled_update(rule, table, groups, x, g, state)
        else:
            actual = np.array(
                [np.broadcast_to(output, x.shape) for output in traced.evaluate([*row, *groups, x, g, *state])]
            )
        expected = _updates_in_python(rule, arguments)
        state = expected.T[1:]
        if agree(actual.T, expected):
            continue
        if traced is not None:
            raise FastPathDiffers
        # An update that draws random numbers has had its warning, and cannot be checked.
        if agree(_updates_in_python(rule, arguments), expected):
            raise InputError(
                f"Once Numba has compiled {rule.label}'s update, it does not give what Python gives. At step "
                f"{step + 1:,} it returns {brief(actual[:, 0])}, and Python {brief(expected[0])}. Write whole numbers "
                "as floats, as in 2.0**-1, and keep settings in the optimizer's fields."
            )


def _updates_in_python(rule: Rule, arguments: list[tuple[object, ...]]) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.array([rule.update(*row) for row in arguments], float).reshape(len(arguments), -1)
    except ArithmeticError:  # where the compiled code gives inf or NaN, and the run reports a divergence
        return np.full((len(arguments), 1 + len(rule.state)), math.nan)
    except Exception as error:
        raise InputError(f"{rule.label}'s update failed in Python: {error!r}") from error
