"""What the driver asks of a back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from sde_sim._support.checks import Array

# States are a float64 anchor plus a displacement in the working precision, which is folded into the
# anchor this often. So float32 resolves the noise however far the mean is from zero. The period is
# shorter in the burn-in, where displacements are large.
BURN_IN_PERIOD = 16
SAMPLING_PERIOD = 64


@dataclass(frozen=True, eq=False)
class Step:
    """x → x + change x + offset + spread z, with z standard normal. Vectors are diagonals."""

    change: Array
    offset: Array
    spread: Array
    stride: int  # a back end may observe only every stride-th step


@dataclass(frozen=True, eq=False)
class Block:
    """Whole groups of paths, in a range of coordinates."""

    coordinates: slice
    edges: Array  # the first path of each group, then one past the last path

    @property
    def paths(self) -> slice:
        return slice(int(self.edges[0]), int(self.edges[-1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.paths.stop - self.paths.start, self.coordinates.stop - self.coordinates.start


class Ensemble(Protocol):
    """A block in motion. Its states do not depend on how the steps are cut into calls."""

    def advance(self, steps: int) -> None: ...

    def begin_observing(self) -> None: ...

    def positions(self) -> Array:
        """The current states, (paths, coordinates)."""

    def moments(self) -> tuple[Array, Array]:
        """Each group's mean, and its variances or covariance about that mean. Called once, at the end."""


@dataclass(frozen=True)
class Capacity:
    workers: int  # blocks in motion at once
    least: int  # paths × coordinates below which a block is not worth a worker
    most: int  # paths × coordinates above which a block is cut


class Backend(Protocol):
    name: str
    dtype: str

    @property
    def device(self) -> str: ...

    def capacity(self, size: int, dense: bool) -> Capacity: ...

    def session(self, dense: bool, announce: Callable[[str], None]) -> AbstractContextManager[None]:
        """Held for the length of a run, in the calling thread."""

    def launch(self, step: Step, start: Array, block: Block, key: int) -> Ensemble:
        """`start` has the block's shape; `key` is the run's 64-bit seed."""
