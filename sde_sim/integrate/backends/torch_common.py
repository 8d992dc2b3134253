"""What the back ends on torch devices share: their capacity, and sums of moments over tensors.

The sums are taken about a fixed *origin* near the paths, which keeps their digits. A point arrives as a float64
*anchor* that all the paths share, plus its own *shift*. Group g has the paths from `edges[g]` up to `edges[g + 1]`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.devices import count_that_fits, has_float64
from sde_sim.errors import InputError
from sde_sim.integrate.driver import Announce
from sde_sim.integrate.moments import centre_sums, pool_paths

from .protocol import Capacity

_BYTES_PER_STATE = 160  # for one coordinate of one path, with its sums and a step's temporaries
_FEWEST_COUPLED_PATHS = 256  # in a block, since a matrix product with fewer rows is slow


@dataclass
class TorchBackend:
    """The base of the torchsde and Triton back ends, which add a `name` and `launch`."""

    target: torch.device
    dtype: str
    threads: int | None

    @property
    def device(self) -> str:
        return str(self.target)

    def capacity(self, size: int, coupled: bool) -> Capacity:
        """Take one block at a time, which the device's own parallelism fills."""
        states = 2**18 if self.target.type == "cpu" else 2**24
        if self.target.type == "cuda":
            states = count_that_fits(self.target, _BYTES_PER_STATE, states)
        largest = max(states, _FEWEST_COUPLED_PATHS * size) if coupled else states
        return Capacity(workers=1, smallest_block=states, largest_block=largest)

    @contextmanager
    def session(self, coupled: bool, announce: Announce) -> Iterator[None]:
        threads_before = torch.get_num_threads()
        try:
            if self.threads:
                torch.set_num_threads(self.threads)
            yield
        except torch.cuda.OutOfMemoryError as error:
            raise InputError(f"{self.device} ran out of memory. Lower paths, or use float32.") from error
        finally:
            if self.threads:
                torch.set_num_threads(threads_before)


def wait_for(device: torch.device) -> None:
    """Wait for the device's queued work. Otherwise the progress display and Ctrl-C would run ahead of it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize()


def float64_device(device: torch.device) -> torch.device:
    """Return this device if it has float64, and otherwise the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def to_device(values: Array, device: torch.device, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """Copy an array to a device. A row that is only repeated crosses to it once."""
    if values.ndim and len(values) > 1 and values.strides[0] == 0:
        return to_device(values[0, ...], device, dtype).expand(values.shape)
    return torch.tensor(values, device=float64_device(device)).to(dtype).to(device)


class ModeSums:
    """Each path's sums of its deviations from an origin, and of their squares. It serves independent coordinates."""

    def __init__(self, origin: torch.Tensor, edges: Array) -> None:
        self._origin = origin
        self._edges = edges
        self._count = 0
        self._totals, self._squares = origin.new_zeros((2, int(edges[-1] - edges[0]), len(origin)))

    def add(self, anchor: torch.Tensor, shifts: torch.Tensor) -> None:
        """Add the points anchor + shifts."""
        deviations = shifts + (anchor - self._origin)
        self._totals += deviations
        self._squares.addcmul_(deviations, deviations)
        self._count += 1

    def moments(self) -> tuple[Array, Array]:
        """Return each group's mean and variances. This overwrites the sums."""
        shifts = self._totals.div_(self._count)
        variances = self._squares.div_(self._count).addcmul_(shifts, shifts, value=-1)
        return pool_paths(shifts.add_(self._origin).cpu().numpy(), variances.cpu().numpy(), self._edges)


class CrossSums:
    """Each group's sums of deviations and of their products. It serves coupled coordinates, as `ModeSums` does others.

    The groups are padded to one size, so that one batched product serves them all.
    """

    def __init__(self, origin: torch.Tensor, edges: Array) -> None:
        self._origin = origin
        self._sizes = np.diff(edges)
        self._count = 0
        places = np.arange(self._sizes.max())
        present = places < self._sizes[:, None]
        self._rows = torch.tensor((edges[:-1, None] - edges[0] + places) * present, device=origin.device)
        self._present = torch.tensor(present[..., None], device=origin.device)
        self._totals = origin.new_zeros((len(self._sizes), len(origin)))
        self._products = origin.new_zeros((len(self._sizes), len(origin), len(origin)))

    def add(self, anchor: torch.Tensor, shifts: torch.Tensor) -> None:
        deviations = (shifts[self._rows] + (anchor - self._origin)).mul_(self._present)
        self._totals += deviations.sum(1)
        self._products.baddbmm_(deviations.mT, deviations)
        self._count += 1

    def moments(self) -> tuple[Array, Array]:
        origin, totals, products = (tensor.cpu().numpy() for tensor in (self._origin, self._totals, self._products))
        return centre_sums(origin, totals, products, self._count * self._sizes)
