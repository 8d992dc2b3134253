"""The regions that paths leave."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.problems import Problem


@dataclass(frozen=True, eq=False)
class Kicks:
    """A step's noise at each path: `spreads` times independent normals, mixed by a matrix if there is one."""

    spreads: Array
    mixing: Array | None = None

    def variances(self) -> Array:
        squares = np.square(self.spreads)
        return squares if self.mixing is None else squares @ np.square(self.mixing).T

    def variance_along(self, directions: Array) -> Array:
        loads = directions if self.mixing is None else directions @ self.mixing
        return np.asarray(np.square(loads * self.spreads).sum(axis=1, keepdims=True))


class Region(ABC):
    @abstractmethod
    def gaps(self, points: Array) -> Array:
        """(paths, walls), positive inside."""

    @abstractmethod
    def gap_variances(self, points: Array, kicks: Kicks) -> Array:
        """What the kicks add to the gaps."""


@dataclass(frozen=True, eq=False)
class Box(Region):
    """Only its finite walls are listed."""

    axes: Array
    levels: Array
    sides: Array  # 1 where the inside lies above

    def gaps(self, points: Array) -> Array:
        return np.asarray(self.sides * (points[:, self.axes] - self.levels))

    def gap_variances(self, points: Array, kicks: Kicks) -> Array:
        return kicks.variances()[:, self.axes]


@dataclass(frozen=True, eq=False)
class Ball(Region):
    centre: Array
    radius: float

    def gaps(self, points: Array) -> Array:
        return np.asarray(self.radius - np.linalg.norm(points - self.centre, axis=1, keepdims=True))

    def gap_variances(self, points: Array, kicks: Kicks) -> Array:
        offsets = points - self.centre
        return np.asarray(kicks.variance_along(offsets) / (np.square(offsets).sum(axis=1, keepdims=True) + 1e-300))


@dataclass(frozen=True, eq=False)
class Level(Region):
    problem: Problem
    level: float

    def gaps(self, points: Array) -> Array:
        return self.level - self.problem.loss(points)[:, None]

    def gap_variances(self, points: Array, kicks: Kicks) -> Array:
        return kicks.variance_along(self.problem.gradient(points))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """As the caller gave them."""

    lower: ArrayLike | None
    upper: ArrayLike | None
    radius: float | None
    loss_above: float | None

    def region(self, start: Array, problem: Problem | None) -> Region:
        region = self._unchecked(start, problem)
        points = np.atleast_2d(start)
        inside = (region.gaps(points) > 0).all(axis=1)
        if not inside.all():
            point = points[inside.argmin()]
            loss = (
                f", where the loss is {problem.loss(point[None])[0]:.6g},"
                if self.loss_above is not None and problem
                else ""
            )
            raise InputError(f"The start {brief(point)}{loss} is not inside the region. Change x0, or the limits.")
        return region

    def _unchecked(self, start: Array, problem: Problem | None) -> Region:
        boxed = self.lower is not None or self.upper is not None
        if boxed + (self.radius is not None) + (self.loss_above is not None) != 1:
            raise InputError("Give one region to leave: lower and/or upper, or radius, or loss_above.")
        if self.radius is not None:
            if start.ndim == 2:
                raise InputError("The ball is centred on x0, so give one point as x0.")
            return Ball(np.array(start), check.number("radius", self.radius, above=0))
        if self.loss_above is not None:
            if problem is None:
                raise InputError("A process has no loss of its own. Give loss=, a Quadratic or an Objective.")
            return Level(problem, check.number("loss_above", self.loss_above))
        size = start.shape[-1]
        levels = np.r_[_levels("lower", self.lower, -np.inf, size), _levels("upper", self.upper, np.inf, size)]
        walls = np.flatnonzero(np.isfinite(levels))
        if not walls.size:
            raise InputError("lower and upper are infinite, so there is nothing to leave.")
        return Box(walls % size, levels[walls], np.where(walls < size, 1.0, -1.0))


def _levels(name: str, given: ArrayLike | None, absent: float, size: int) -> Array:
    entries = np.array(absent if given is None else given, object)
    open_sides = entries == absent
    return np.where(open_sides, absent, check.vector(name, np.where(open_sides, 0.0, entries).tolist(), size))
