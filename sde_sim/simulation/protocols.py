"""What is stepped and what is measured. The driver needs to know no more of either."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece

Announce = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Block:
    """Whole groups of paths, in a range of coordinates. One thread takes it from its first step to its last."""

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


class Paths(Ensemble, Protocol):
    """An ensemble of points, which sums their moments as it goes because that is nearly free inside a kernel."""

    def positions(self) -> Array:
        """The current states, (paths, coordinates)."""

    def begin_observing(self) -> None: ...

    def moments(self, last: bool = True) -> tuple[Piece, Piece]:
        """Each group's mean so far, and its variances or covariance about that mean.

        The caller may overwrite them, and the `last` call may use up the sums. Variances may stay on a GPU.
        """


Moving_co = TypeVar("Moving_co", bound=Ensemble, covariant=True)
Moving_contra = TypeVar("Moving_contra", bound=Ensemble, contravariant=True)
Result_co = TypeVar("Result_co", covariant=True)


class Dynamics(ABC, Generic[Moving_co]):
    activity = "Simulating"  # as the progress display words it
    workers = 1  # blocks in motion at once

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        """Held for the length of a run, in the calling thread."""
        return nullcontext()

    @abstractmethod
    def launch(self, block: Block, key: int) -> Moving_co:
        """`key` is the run's 64-bit seed."""


class Observer(ABC, Generic[Moving_contra, Result_co]):
    """Several threads may call one observer at once, each with a block of its own."""

    @abstractmethod
    def marks(self) -> Iterable[int]:
        """The steps after which it looks, in rising order. Zero is the start."""

    @abstractmethod
    def observe(self, block: Block, ensemble: Moving_contra, step: int) -> None: ...

    def done(self, block: Block) -> bool:
        """Whether it needs no more of this block. A block stops once no observer does."""
        return False

    @property
    def share_done(self) -> float:
        """For the progress display, from an observer that expects to be done before its last mark."""
        return 0.0

    @abstractmethod
    def result(self) -> Result_co: ...
