"""What dynamics of points have in common, so that one function turns any of them into a `Run`."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.provenance import UNKNOWN, Provenance
from sde_sim.linalg import COORDINATES, Axes
from sde_sim.simulation.backends.protocol import Capacity
from sde_sim.simulation.control import Control
from sde_sim.simulation.protocols import Block, Dynamics, Paths
from sde_sim.simulation.systematic import SystematicErrors

Points_co = TypeVar("Points_co", bound=Paths, covariant=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class Description:
    """What a run says of the dynamics that made it."""

    method: str
    backend: str
    dtype: str
    dt: float
    device: str = "cpu"
    rates: Array | None = None  # with per-mode steps, dt is divided by these
    shortcut: str | None = None
    jump: int = 1
    axes: Axes = COORDINATES  # that are simulated
    multiplicities: Array | None = None
    provenance: Provenance = UNKNOWN


class PathDynamics(Dynamics[Points_co]):
    """Dynamics of points, whose law a run estimates."""

    start: Array  # one point, or one for each path
    coupled: bool  # whether the coordinates act on each other
    description: Description
    errors: SystematicErrors | None = None  # without a model of them, a run measures its own
    control: Control | None = None  # with one, the paths sum the joint moments that it reads

    @property
    @abstractmethod
    def capacity(self) -> Capacity: ...

    @property
    def observed_size(self) -> int:
        return int(self.start.shape[-1]) * (1 if self.control is None else 2)

    def start_of(self, block: Block) -> Array:
        points = self.start if self.start.ndim == 1 else self.start[block.paths]
        return np.broadcast_to(points[..., block.coordinates], block.shape)
