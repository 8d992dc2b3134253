"""Streamed moments of states held in torch tensors."""

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece, as_piece
from sde_sim.simulation.moments import centre_sums, pool_paths


class ModeSums:
    """Each path's sums of its deviations from an origin, and of their squares."""

    def __init__(self, origin: torch.Tensor, edges: Array) -> None:
        self._origin = origin
        self._edges = edges
        self._count = 0
        self._totals, self._squares = origin.new_zeros((2, int(edges[-1] - edges[0]), len(origin)))

    def add(self, anchor: torch.Tensor, shifts: torch.Tensor) -> None:
        deviations = shifts + (anchor - self._origin)
        self._totals += deviations
        self._squares.addcmul_(deviations, deviations)
        self._count += 1

    def moments(self) -> tuple[Piece, Piece]:
        """Uses up the sums."""
        shifts = self._totals.div_(self._count)
        variances = self._squares.div_(self._count).addcmul_(shifts, shifts, value=-1)
        return pool_paths(as_piece(shifts.add_(self._origin)), as_piece(variances), self._edges)


class CrossSums:
    """Each group's sums of deviations and of their products. Groups are padded to one size for one batched product."""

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
        origin, totals, products = (part.cpu().numpy() for part in (self._origin, self._totals, self._products))
        return centre_sums(origin, totals, products, self._count * self._sizes)
