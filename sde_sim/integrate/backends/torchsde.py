"""Brownian increments for a solver that asks once for each unit step, in order.

Streamed moments of states held in torch tensors.

Paths advanced by `torchsde.sdeint`, a few steps a call, since it keeps every output and has no callback.

The back end that steps through `torchsde.sdeint`, on any torch device.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchsde

from sde_sim._support.checks import Array
from sde_sim._support.devices import has_float64, torch_device
from sde_sim._support.workspace import Piece, as_piece
from sde_sim.integrate.driver import Block, PathEnsemble
from sde_sim.integrate.moments import centre_sums, pool_paths
from sde_sim.laws.torch_sde import LinearSDE

from .protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, AffineStep
from .torch_common import TorchBackend, to_device, wait_for

Source = tuple[torch.Tensor, Callable[[], object]]  # a buffer, and the call that fills it with fresh normals


def _on_device(like: torch.Tensor, shape: tuple[int, int], seed: int) -> Source:
    draws = like.new_empty(shape)
    generator = torch.Generator(like.device).manual_seed(seed)
    return draws, lambda: draws.normal_(generator=generator)


def _on_cpu(like: torch.Tensor, shape: tuple[int, int], seed: int) -> Source:
    """torch's CPU generator would take most of a step's time, and keeps only 32 bits of a seed."""
    from .numba.noise import fill_normals, seed_streams

    size = shape[0] * shape[1]
    halves = like.new_empty((2, (size + 1) // 2))
    streams = seed_streams(np.uint64(seed), 0, 1, 0, halves.shape[1])
    target = halves.numpy()
    return halves.view(-1)[:size].view(shape), lambda: fill_normals(streams, target)


class FreshIncrements(torchsde.BaseBrownian):
    """Draws from a private generator. torchsde's own motion keeps a tree, which is slow and grows.

    With `mixing`, the motion is correlated: its increments are mixing z.
    """

    levy_area_approximation = "none"

    def __init__(self, like: torch.Tensor, mixing: torch.Tensor | None, seed: int) -> None:
        self._mixing = mixing
        self._shape = tuple(like.shape)
        shape = (len(like), like.shape[1] if mixing is None else mixing.shape[1])
        self._draws, self._refill = (_on_cpu if like.device.type == "cpu" else _on_device)(like, shape, seed)

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> torch.Tensor:
        self._refill()
        return self._draws if self._mixing is None else self._draws @ self._mixing.T

    @property
    def dtype(self) -> torch.dtype:
        return self._draws.dtype

    @property
    def device(self) -> torch.device:
        return self._draws.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __repr__(self) -> str:
        return f"FreshIncrements(shape={self._shape})"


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


class SdeintEnsemble:
    """Time counts steps, with dt folded into the coefficients: torchsde sums its time, which would drift."""

    def __init__(
        self, step: AffineStep, start: Array, block: Block, key: int, device: torch.device, dtype: str
    ) -> None:
        working = getattr(torch, dtype)
        self._wide = wide = device if has_float64(device) else torch.device("cpu")
        self._change = to_device(step.change, wide)
        self._offset = to_device(step.offset, wide)
        points = to_device(start, wide)
        self._anchor = points[0].clone()
        self._shifts = (points - self._anchor).to(working).to(device)
        spread = to_device(step.spread, device, working)
        mixed = step.spread.ndim == 2
        # Given only f and g, torchsde's check of the SDE draws nothing from torch's global generator.
        diffusion = spread.new_ones(len(spread)) if mixed else spread
        self._sde = LinearSDE(-self._change.to(working).to(device), diffusion, spread.new_zeros(len(spread)))
        seed = np.random.SeedSequence([key, block.paths.start, block.coordinates.start]).generate_state(1, np.uint64)
        self._brownian = FreshIncrements(self._shifts, spread if mixed else None, int(seed[0]))
        self._edges = block.edges
        self._thinning = step.thinning
        self._sums: ModeSums | CrossSums | None = None
        self._clock = 0
        self._period = BURN_IN_PERIOD

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        end = self._clock + steps
        while self._clock < end:
            if self._clock % self._period == 0:
                self._fold()
            stops = (self._period, self._thinning) if self._sums else (self._period,)
            taken = min(end - self._clock, *(stop - self._clock % stop for stop in stops))
            # Times on a GPU would make every step wait for it.
            times = torch.tensor([0, taken], dtype=torch.float64, device="cpu")
            self._shifts = torchsde.sdeint(self._sde, self._shifts, times, bm=self._brownian, method="euler", dt=1.0)[1]
            self._clock += taken
            if self._sums and self._clock % self._thinning == 0:
                self._sums.add(self._anchor, self._shifts.to(self._wide))
        wait_for(self._shifts.device)

    def _fold(self) -> None:
        first = self._shifts[0]
        self._anchor = self._anchor + first.to(self._wide)
        self._shifts = self._shifts - first
        pull = self._change * self._anchor if self._change.ndim == 1 else self._change @ self._anchor
        self._sde.forcing.copy_((pull + self._offset).to(self._shifts.dtype))

    def begin_observing(self) -> None:
        kind = ModeSums if self._change.ndim == 1 else CrossSums
        self._sums = kind(self._anchor + self._shifts[0].to(self._wide), self._edges)
        self._clock = 0
        self._period = SAMPLING_PERIOD

    def positions(self) -> Array:
        return (self._anchor + self._shifts.to(self._wide)).cpu().numpy()

    def moments(self, last: bool = True) -> tuple[Piece, Piece]:
        assert self._sums is not None
        return (self._sums if last else copy.deepcopy(self._sums)).moments()


class TorchsdeBackend(TorchBackend):
    name = "torchsde"

    def launch(self, step: AffineStep, start: Array, block: Block, key: int) -> PathEnsemble:
        return SdeintEnsemble(step, start, block, key, self.target, self.dtype)


def create(device: str | None, dtype: str, threads: int | None) -> TorchsdeBackend:
    return TorchsdeBackend(torch_device(device, dtype), dtype, threads)
