"""`observe=`: the means of users' own functions of the state, found as the paths go."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim._support.result import Result, Summary
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.linalg import Axes

from .driver import Block, Observer, PathEnsemble

Functions = Mapping[str, Callable[[Array], ArrayLike]]  # what users pass as `observe`
_MOST_CALLS = 2**18  # for an average over time, unless the paths are so many that each gets too few
_FEWEST_CALLS_FOR_A_PATH = 8
_MOST_SAMPLED_STEPS = 1024


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Observation(Result):
    """The mean over the paths of a function that `observe` named.

    Attributes
    ----------
    mean, standard_error : numpy.ndarray
        With `record_every` they have an entry for each of the run's `times`. Otherwise they are those of the average
        over the steps after the burn-in. Any further axes are those of the function's value.
    path_means : numpy.ndarray or None
        Without `record_every`, each path's own average. They are independent, so they give the error bar of any
        quantity that is made from several means.
    """

    mean: Array
    standard_error: Array
    path_means: Array | None = None

    def _summary(self) -> Summary:
        if self.mean.size == 1:
            return f"{self.mean.item():.6g} +/- {self.standard_error.item():.2g}", {}
        return f"{brief(self.mean)}, each +/- {self.standard_error.max():.2g} or less", {}


@dataclass(frozen=True)
class Vectorised:
    """One of the package's own functions, which takes a row for each of many points."""

    function: Callable[[Array], Array]

    def __call__(self, points: Array) -> Array:
        return self.function(points)


def checked_functions(observe: Functions | None) -> Functions:
    if observe is None:
        return {}
    if not isinstance(observe, Mapping) or not all(isinstance(name, str) for name in observe):
        raise InputError(f'observe must map names to functions, as {{"norm": np.linalg.norm}} does, got {observe!r}.')
    for name, function in observe.items():
        if not callable(function):
            raise InputError(f"observe[{name!r}] must be a function of one point, got {function!r}.")
    return dict(observe)


class ObservedFunction:
    """A user's function of one point, with its values checked. The first call is at once, so that a fault is too."""

    def __init__(self, name: str, function: Callable[[Array], ArrayLike], axes: Axes, start: Array) -> None:
        self._label = f"The value of observe[{name!r}]"
        self._function = function
        self._axes = axes
        self._lock = threading.Lock()  # The function need not be safe in threads.
        self.shape: tuple[int, ...] = self._values(np.atleast_2d(start)[:1], finite=False).shape[1:]

    def _values(self, components: Array, finite: bool) -> Array:
        points = np.array(self._axes.out_of(components), float)
        with self._lock:
            if isinstance(self._function, Vectorised):
                return self._function(points)
            with np.errstate(all="ignore"):
                values = [np.array(self._function(point)) for point in points]  # It may reuse its output.
        if len({value.shape for value in values}) > 1 or values[0].dtype.kind not in "biuf":
            raise InputError(f"{self._label} must be a real number, or an array of one shape, got {values[0]!r}.")
        array = np.array(values, float)
        if finite and not np.isfinite(array).all():
            point = points[np.argwhere(~np.isfinite(array))[0, 0]]
            raise InputError(f"{self._label} is not finite at {brief(point)}.")
        return array

    def __call__(self, components: Array) -> Array:
        values = self._values(components, finite=True)
        if values.shape[1:] != self.shape:
            raise InputError(f"{self._label} changed its shape from {self.shape} to {values.shape[1:]}.")
        return values


class MeansAtSteps(Observer[PathEnsemble, Observation]):
    """Finds a function's mean over the paths at each of some steps."""

    def __init__(self, function: ObservedFunction, steps: range, edges: Array) -> None:
        self._function = function
        self._steps = steps
        self._edges = edges
        shape = (len(steps), len(edges) - 1, *function.shape)
        require_memory(48 * math.prod(shape), f"Observing at {len(steps):,} times", "Raise record_every")
        # Each group of paths keeps its own, so the result does not depend on how they are shared among threads.
        self._means, self._squared_deviations = np.empty((2, *shape))

    def save_steps(self) -> range:
        return self._steps

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        values = self._function(ensemble.positions())
        first_group = int(np.searchsorted(self._edges, block.paths.start))
        for group, (begin, end) in enumerate(pairwise(block.edges - block.paths.start), first_group):
            index = self._steps.index(step), group
            self._means[index] = mean = values[begin:end].sum(axis=0) / (end - begin)
            self._squared_deviations[index] = np.square(values[begin:end] - mean).sum(axis=0)

    def result(self) -> Observation:
        sizes = np.diff(self._edges)
        mean = np.average(self._means, axis=1, weights=sizes)
        between_groups = np.einsum("tg...,g->t...", np.square(self._means - mean[:, None]), sizes)
        total = self._squared_deviations.sum(axis=1) + between_groups
        return Observation(mean=mean, standard_error=_standard_error(total, sizes.sum()))


class TimeAverage(Observer[PathEnsemble, Observation]):
    """Finds a function's mean over the paths and over a range of steps.

    Python is too slow to call at every step of a long run. So one step is drawn from each of many equal stretches,
    and the paths take turns at those. That has no bias, even where the law repeats with an epoch.
    """

    def __init__(self, function: ObservedFunction, steps: range, paths: int, key: int) -> None:
        self._function = function
        count = min(len(steps), _MOST_SAMPLED_STEPS)
        self._turns = max(min(count * paths // _MOST_CALLS, count // _FEWEST_CALLS_FOR_A_PATH), 1)
        self._calls = count // self._turns  # for each path
        count = self._calls * self._turns
        places = (np.arange(count) + np.random.default_rng(key).random(count)) * len(steps) / count
        self._steps = (steps.start + places.astype(int)).tolist()
        self._seen: dict[int, int] = {}  # how many of the steps each block has passed, by its first path
        require_memory(24 * paths * math.prod(function.shape), f"Observing {paths:,} paths", "Lower paths")
        self._sums = np.zeros((paths, *function.shape))

    def save_steps(self) -> list[int]:
        return list(self._steps)

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        first = block.paths.start
        self._seen[first] = self._seen.get(first, 0) + 1
        rows = slice((self._seen[first] - first) % self._turns, None, self._turns)
        if len(points := ensemble.positions()[rows]):
            self._sums[block.paths][rows] += self._function(points)

    def result(self) -> Observation:
        path_means = self._sums / self._calls
        mean = path_means.mean(axis=0)
        error = _standard_error(np.square(path_means - mean).sum(axis=0), len(path_means))
        return Observation(mean=mean, standard_error=error, path_means=check.frozen(path_means))


def _standard_error(squared_deviations: Array, paths: int) -> Array:
    return np.sqrt(squared_deviations / (paths * (paths - 1))) if paths > 1 else squared_deviations + math.inf
