"""What a run asks of a back end."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from sde_sim._support.checks import Array
from sde_sim.integrate.driver import Announce, Block, FusedEnsemble, PathEnsemble, Session
from sde_sim.tracing.evaluation import Arrays

# The fused kernels keep a point as a float64 anchor plus a shift in the working precision, so that float32 resolves
# the noise however far the mean is from zero. They move the anchor to the point once in this many steps, and more
# often during the burn-in, when the shifts are large. A back end that works in float64 alone may ignore this.
BURN_IN_PERIOD = 16
SAMPLING_PERIOD = 64


@dataclass(frozen=True)
class Capacity:
    """How a run should be cut into blocks. A block's size is its paths × its coordinates."""

    workers: int  # the number of blocks that are stepped at once
    smallest_block: int  # A smaller one is not worth a worker.
    largest_block: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Launcher:
    """How to start the ensembles of one run, and where they will run."""

    launch: Callable[[Block, Array, int], PathEnsemble]  # from a block, its paths' starting points and the run's key
    backend: str
    # Its ensembles are `FusedEnsemble`s, and a block may hold only some independent coordinates.
    is_fused: bool = False
    coupled: bool  # If so, its moments are a covariance matrix.
    drops_correlations: bool = False  # The coordinates act on each other, but are too many for a covariance matrix.
    capacity: Capacity
    session: Session = nullcontext
    device: str = "cpu"
    dtype: str = "float64"
    arrays: Arrays = field(default_factory=Arrays)  # the kind in which its ensembles record their points
    why_not_compiled: str | None = None
    # The work of a step for each path, and however few the paths are, in the updates of `planning.lengths`.
    path_cost: float = math.inf
    step_cost: float = 0.0

    @property
    def cuts_coordinates(self) -> bool:
        return self.is_fused and not self.coupled


@dataclass(frozen=True, eq=False)
class AffineStep:
    """The map x → x + change x + offset + noise_factor z, for standard normal z. A vector stands for a diagonal."""

    change: Array
    offset: Array
    noise_factor: Array
    thinning: int  # A back end need only sum the moments once in this many steps.

    def part(self, coordinates: slice) -> "AffineStep":
        """Return the step of some coordinates. Coupled ones are never divided, so the slice then takes them all."""
        return AffineStep(
            self.change[coordinates], self.offset[coordinates], self.noise_factor[coordinates], self.thinning
        )


class Backend(Protocol):
    """A kind of machine with fused kernels, which repeat an `AffineStep` and sum the moments as they go."""

    name: str
    dtype: str

    @property
    def device(self) -> str: ...

    def capacity(self, size: int, coupled: bool) -> Capacity:
        """Return how to cut a run whose points have `size` coordinates, which are `coupled` or else independent."""

    def session(self, coupled: bool, announce: Announce) -> AbstractContextManager[None]:
        """Return a context that the calling thread holds for the length of a run. `announce` prints a message."""

    def launch(self, step: AffineStep, start: Array, block: Block, key: int) -> FusedEnsemble:
        """Start an ensemble. `start` has the block's shape, and `key` is the run's 64-bit seed."""


def fused_launcher(backend: Backend, step_of: Callable[[slice], AffineStep], size: int, coupled: bool) -> Launcher:
    """Run on a back end's fused kernels. `step_of` gives the step for a block's coordinates."""
    return Launcher(
        launch=lambda block, start, key: backend.launch(step_of(block.coordinates), start, block, key),
        backend=backend.name,
        is_fused=True,
        path_cost=size * (10 + size / 10 if coupled else 4),  # on the high side, since a step may be an optimizer's
        coupled=coupled,
        capacity=backend.capacity(size, coupled),
        session=partial(backend.session, coupled),
        device=backend.device,
        dtype=backend.dtype,
    )
