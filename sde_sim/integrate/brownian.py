"""The Brownian motion that drives a solver, one step at a time.

An ensemble draws standard normal numbers in its own way, and a `Brownian` turns them into the step's `Increment`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sde_sim._support.checks import Array
from sde_sim.tracing.program import Value


class Increment(NamedTuple):
    """What a solver may know of a Brownian motion W over one step. Each field is (paths, noises).

    The space-time Lévy area is the mean over the step of W's distance from the straight line between its ends. It has
    the variance dt / 12, and is independent of `dw` (Foster, Lyons and Oberhauser, 2020).
    """

    dw: Value
    levy_area: Value = None  # only for a solver that asks for it

    def then(self, later: Increment, share: float) -> Increment:
        """Return the increment over this step and the next together. This one takes `share` of their time."""
        dw = self.dw + later.dw
        if self.levy_area is None:
            return Increment(dw)
        bend = ((1 - share) * self.dw - share * later.dw) / 2
        return Increment(dw, share * self.levy_area + (1 - share) * later.levy_area + bend)


@dataclass(frozen=True, eq=False)
class Brownian:
    dt: float
    has_levy_area: bool
    # Draw for the paths that have stopped too, so that two runs with one seed stay on the same Brownian paths.
    keeps_its_paths: bool = False

    @property
    def draws(self) -> int:
        """The normal numbers that one step takes, for each path and noise."""
        return 2 if self.has_levy_area else 1

    def increment(self, step: int, normals: Sequence[Value]) -> Increment:
        """Return the increment of the step with this number, from `draws` arrays of normal numbers."""
        dw = math.sqrt(self.dt) * normals[0]
        return Increment(dw, math.sqrt(self.dt / 12) * normals[1]) if self.has_levy_area else Increment(dw)


@dataclass(frozen=True, eq=False)
class CoarseBrownian(Brownian):
    """With the same seed, it follows the path of a `Brownian` whose steps are half as long."""

    @property
    def draws(self) -> int:
        return 2 * super().draws

    def increment(self, step: int, normals: Sequence[Value]) -> Increment:
        half = Brownian(self.dt / 2, self.has_levy_area)
        return half.increment(step, normals[: half.draws]).then(half.increment(step, normals[half.draws :]), 0.5)


@dataclass(frozen=True, eq=False, kw_only=True)
class GivenBrownian(Brownian):
    """The caller's own increments. They do not determine the Lévy areas, so those are drawn."""

    increments: Array  # (steps, paths, noises)

    def increment(self, step: int, normals: Sequence[Value]) -> Increment:
        return super().increment(step, normals)._replace(dw=self.increments[step])
