"""Measuring what the step size does to a result, by a pilot run at dt and at dt/2 on the same Brownian paths.

The shared paths make the difference between the two far less noisy than either. For a method of weak order p, the
error at dt is that difference over 1 − 2⁻ᵖ (Richardson's extrapolation). The pilot begins with few paths, and takes
more only while it cannot tell on which side of 5% the error lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy

from sde_sim._support.checks import Array

from .backends.protocol import Launcher
from .driver import Block, Observer, PathEnsemble
from .options import RunOptions
from .planning.lengths import RunLength
from .solvers import Solver

LARGEST_QUIET_ERROR = 0.05
_FALSE_ALARM = 0.005  # for all the quantities together
_GROWTH = 4  # of the paths, from one round to the next
_FEWEST_STEPS = 1000  # A pilot repeats a shorter run whole, and of a longer one only the end.
_SHARE_OF_STEPS = 16
_LOOKS = 32
_MOST_VALUES = 2**19  # paths × coordinates


class StepError(NamedTuple):
    """The largest relative error that the pilot is sure of, among the quantities that it looked at."""

    value: float  # It is 0 if no error stands out from the pilot's own noise.
    quantity: str
    is_decided: bool  # whether the pilot knows on which side of 5% the errors lie

    @property
    def is_large(self) -> bool:
        return self.value > LARGEST_QUIET_ERROR


def extrapolated(differences: dict[str, Array], order: float) -> StepError:
    """Return the error at dt from each path's relative difference between dt and dt/2, as (paths, quantities)."""
    names = [name for name, values in differences.items() for _ in range(values.shape[1])]
    errors = np.hstack(list(differences.values())) / (1 - 2**-order)
    paths, count = errors.shape
    sizes = np.abs(errors.mean(axis=0))
    quantile = -scipy.special.stdtrit(paths - 1, _FALSE_ALARM / count)
    margins = quantile * errors.std(axis=0, ddof=1) / math.sqrt(paths)
    surest = int((sizes - margins).argmax())
    least = sizes[surest] - margins[surest]
    is_decided = least > LARGEST_QUIET_ERROR or (sizes + margins).max() < LARGEST_QUIET_ERROR
    return StepError(float(sizes[surest]) if least > 0 else 0.0, names[surest], bool(is_decided))


def until_decided(measure: Callable[[int], StepError], paths: int, most_paths: float) -> StepError:
    error = measure(paths)
    while not error.is_decided and paths * _GROWTH <= most_paths:
        paths *= _GROWTH
        error = measure(paths)
    return error


class _PathMoments(Observer[PathEnsemble, Array]):
    """Finds each path's mean and mean square about an origin, and its end. The result stacks the three."""

    def __init__(self, steps: list[int], origin: Array, paths: int) -> None:
        self._steps = steps
        self._origin = origin
        self._sums = np.zeros((3, paths, origin.size))

    def save_steps(self) -> list[int]:
        return self._steps

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        totals, squares, ends = self._sums[:, block.paths, block.coordinates]
        ends[:] = ensemble.positions() - self._origin[block.coordinates]
        totals += ends / len(self._steps)
        squares += ends**2 / len(self._steps)

    def result(self) -> Array:
        return self._sums


@dataclass(frozen=True, eq=False)
class MomentPilot:
    """The pilot for `simulate`. It looks at each coordinate's mean and variance, over time and at the end."""

    solver: Solver
    launcher_for: Callable[[Solver], Launcher[PathEnsemble]]
    length: RunLength
    options: RunOptions

    @property
    def steps(self) -> int:
        total = self.length.total_steps
        return min(total, max(total // _SHARE_OF_STEPS, _FEWEST_STEPS))

    @property
    def first_step(self) -> int:
        """The step of the run from whose points the pilot starts."""
        return self.length.total_steps - self.steps

    @property
    def first_paths(self) -> int:
        return int(np.clip(min(self.length.paths // 4, _MOST_VALUES // self.solver.sde.dim), 16, 128))

    def measure(self, starts: Array) -> StepError:
        solver = self.solver
        start_time = solver.time_at(self.first_step)
        coarse = self.launcher_for(solver.on_coarse_path(start_time))
        fine = self.launcher_for(type(solver)(solver.sde, solver.dt / 2).on_fine_path(start_time))
        first_look = max(self.length.burn_in - self.first_step, 0)
        looks = np.unique(np.ceil(np.linspace(first_look, self.steps, _LOOKS + 1)[1:]).astype(int))
        origin = starts.mean(axis=0)

        def measure(paths: int) -> StepError:
            points = np.resize(starts, (paths, origin.size))
            at_dt = self._run(coarse, points, looks, origin)
            at_half = self._run(fine, points, 2 * looks, origin)
            differences = _moment_differences(at_dt, at_half, starts, from_start=first_look == 0)
            return extrapolated(differences, solver.weak_order)

        # A pilot's path costs three of the run's for each step, and in all it may cost about as much as the run.
        affordable = self.length.paths * self.length.total_steps / (3 * self.steps)
        if coarse.backend == "numba":  # where that is next to nothing
            affordable = max(affordable, 1e7 / (self.steps * origin.size))
        return until_decided(measure, self.first_paths, min(affordable, _MOST_VALUES / origin.size))

    def _run(self, launcher: Launcher[PathEnsemble], points: Array, looks: Array, origin: Array) -> Array:
        paths, size = points.shape
        width = max(launcher.capacity.largest_block // paths, 1) if launcher.cuts_coordinates else size
        blocks = [Block(slice(j, min(j + width, size)), np.array([0, paths])) for j in range(0, size, width)]
        observer = _PathMoments(looks.tolist(), origin, paths)
        options = replace(self.options.for_pilot(), progress=self.options.progress and None)
        launcher.run(
            points, blocks, [observer], steps=looks[-1], options=options, activity="Measuring the step's error"
        )
        return observer.result()


def _moment_differences(coarse: Array, fine: Array, starts: Array, *, from_start: bool) -> dict[str, Array]:
    """Return each path's part in the relative differences of the means and the variances, over time and at the end.

    A mean is judged by the paths' spread. If they are watched `from_start`, that includes how far they have come.
    """

    def parts_of_variances(sums: Array) -> Array:
        means, squares, ends = sums
        centre = means.mean(axis=0)
        return np.array([squares - 2 * means * centre + centre**2, (ends - ends.mean(axis=0)) ** 2])

    fine_parts = parts_of_variances(fine)
    differences = parts_of_variances(coarse) - fine_parts
    fine_variances = fine_parts.mean(axis=1, keepdims=True)
    # Where paths draw together or have no noise, their own variance is no fair scale. Nor is rounding.
    rounding = 1e-12 * fine[1].mean(axis=0) + (1e-9 * starts.mean(axis=0)) ** 2 + 1e-300
    scales = np.maximum(fine_variances, starts.var(axis=0) if from_start else 0.0) + rounding
    # This is the delta method: a ratio's noise is that of its numerator, less its own value times the denominator's.
    ratios = differences.mean(axis=1, keepdims=True) / scales
    variances = (differences - ratios * (fine_parts - fine_variances)) / scales
    travel = fine[2].mean(axis=0) if from_start else 0.0
    means = (coarse - fine)[[0, 2]] / np.sqrt(np.maximum.accumulate(scales) + travel**2)
    return {"variance": np.hstack(list(variances)), "mean": np.hstack(list(means))}
