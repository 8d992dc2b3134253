"""What dynamics of points have in common, so that one function turns any of them into a `Run`."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import Capacity
from sde_sim.integrate.control_variates import Control
from sde_sim.integrate.driver import Announce, Block, PathEnsemble
from sde_sim.integrate.systematic_errors import SystematicErrors
from sde_sim.laws.gaussian import UNKNOWN, Provenance
from sde_sim.linalg import COORDINATES, Axes

Points_co = TypeVar("Points_co", bound=PathEnsemble, covariant=True)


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


class PathDynamics(Generic[Points_co]):
    """Dynamics of points, whose law a run estimates."""

    start: Array  # one point, or one for each path
    coupled: bool  # whether the coordinates act on each other
    description: Description
    errors: SystematicErrors | None = None  # without a model of them, a run measures its own
    control: Control | None = None  # with one, the paths sum the joint moments that it reads

    activity = "Simulating"
    workers = 1

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def launch(self, block: Block, key: int) -> Points_co: ...

    @property
    @abstractmethod
    def capacity(self) -> Capacity: ...

    @property
    def observed_size(self) -> int:
        return int(self.start.shape[-1]) * (1 if self.control is None else 2)

    def start_of(self, block: Block) -> Array:
        points = self.start if self.start.ndim == 1 else self.start[block.paths]
        return np.broadcast_to(points[..., block.coordinates], block.shape)
