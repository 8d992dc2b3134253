"""What linear dynamics ask of a back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece
from sde_sim.integrate.driver import Block, PathEnsemble

# States are a float64 anchor plus a displacement in the working precision, which is folded into the
# anchor this often. So float32 resolves the noise however far the mean is from zero. The period is
# shorter in the burn-in, where displacements are large.
BURN_IN_PERIOD = 16
SAMPLING_PERIOD = 64


@dataclass(frozen=True, eq=False)
class AffineStep:
    """x → x + change x + offset + spread z, with z standard normal. Vectors are diagonals.

    For independent modes, the parts are in the workspace of the back end's device.
    """

    change: Piece
    offset: Piece
    spread: Piece
    thinning: int  # a back end may observe only every stride-th step

    def part(self, modes: slice) -> "AffineStep":
        """Coupled coordinates are never divided, so their `modes` are all of them."""
        return AffineStep(self.change[modes], self.offset[modes], self.spread[modes], self.thinning)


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

    def launch(self, step: AffineStep, start: Array, block: Block, key: int) -> PathEnsemble:
        """`start` has the block's shape; `key` is the run's 64-bit seed."""
