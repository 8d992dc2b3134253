"""Events, which say when a path stops: on leaving a box or a ball, or on reaching a level of the loss.

An SDE's path can cross a boundary and come back within one step. Given its two ends it is nearly a Brownian bridge,
for which the chance of that is known. So each path has a *survival weight*, which starts at 1 / U for a uniform U and
is multiplied at every step by the chance of not having crossed. The path stops once its weight is below 1. That has
the same law as tossing a coin at every step, and takes one random number in all.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.problems import Problem

from .driver import PathEnsemble


@dataclass(frozen=True, eq=False)
class NoiseIncrement:
    """The noise that a step adds to each path: `root` times standard normal numbers."""

    root: Array  # (paths, d), or if it is a matrix (paths, d, noises) or (d, noises)
    is_matrix: bool

    def variances(self) -> Array:
        """Return its variance in each coordinate."""
        squares = np.square(self.root)
        return np.asarray(squares.sum(axis=-1) if self.is_matrix else squares)

    def variance_along(self, directions: Array) -> Array:
        """Return, as a column, the variance of its dot product with each path's direction."""
        if not self.is_matrix:
            loads = directions * self.root
        elif self.root.ndim == 2:
            loads = directions @ self.root
        else:
            loads = np.einsum("pi,pik->pk", directions, self.root)
        return np.asarray(np.square(loads).sum(axis=1, keepdims=True))


class Event(Protocol):
    """A path stops when it reaches one of the event's boundaries.

    Any class with these two methods runs in the NumPy ensemble. The Numba ensemble also knows `Box` and `Ball`.
    """

    def signed_distance(self, points: Array) -> Array:
        """Return how far each point is from each boundary, with shape (paths, boundaries). It is positive inside."""

    def distance_variance(self, points: Array, noise: NoiseIncrement) -> Array:
        """Return the variance that one step's noise gives to those distances."""


class Box(NamedTuple):
    """Boundary b is the plane on which coordinate `axes[b]` equals `levels[b]`."""

    axes: Array
    levels: Array
    sides: Array  # 1 where the inside lies above the level, and −1 where it lies below

    def signed_distance(self, points: Array) -> Array:
        return np.asarray(self.sides * (points[:, self.axes] - self.levels))

    def distance_variance(self, points: Array, noise: NoiseIncrement) -> Array:
        return noise.variances()[..., self.axes]


class Ball(NamedTuple):
    centre: Array
    radius: float

    def signed_distance(self, points: Array) -> Array:
        return np.asarray(self.radius - np.linalg.norm(points - self.centre, axis=1, keepdims=True))

    def distance_variance(self, points: Array, noise: NoiseIncrement) -> Array:
        offsets = points - self.centre
        return np.asarray(noise.variance_along(offsets) / (np.square(offsets).sum(axis=1, keepdims=True) + 1e-300))


class LossLevel(NamedTuple):
    """The boundary is where the loss equals `level`. Distances are measured in units of the loss."""

    problem: Problem
    level: float
    side: float = -1.0  # 1 where the inside lies above the level, and −1 where it lies below

    def signed_distance(self, points: Array) -> Array:
        return self.side * (self.problem.loss(points)[:, None] - self.level)

    def distance_variance(self, points: Array, noise: NoiseIncrement) -> Array:
        return noise.variance_along(self.problem.gradient(points))


def bridge_survival(distance_product: Array, variance: Array) -> Array:
    """Return the chance that a Brownian bridge does not touch a plane, which is 1 − exp(−2ab / variance).

    Its ends lie at the signed distances a and b from the plane, and `distance_product` is ab.
    This works on numbers too, and the Numba ensemble compiles it.
    """
    return -np.expm1(-2 * np.maximum(distance_product, 0.0) / (variance + 1e-300))


@dataclass(frozen=True, eq=False)
class Stopping:
    """An event, and the survival weight with which each path of the run starts."""

    event: Event
    survival_weights: Array


class Exits:
    """What has become of the paths of one block."""

    def __init__(self, paths: int) -> None:
        self.exit_step = np.full(paths, np.inf)  # the step in which each path stopped, from 0; infinite until then
        self.boundary = np.zeros(paths, int)  # the one at which it stopped
        self.path_steps = 0  # the steps taken so far, summed over the paths


class StoppingEnsemble(PathEnsemble, Protocol):
    """An ensemble that was given a `Stopping`."""

    exits: Exits

    def count_active(self) -> int:
        """Bring `exits` up to date, and return the number of paths that have not stopped."""
