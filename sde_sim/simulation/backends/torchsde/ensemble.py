"""Paths advanced by `torchsde.sdeint`, a few steps a call, since it keeps every output and has no callback."""

import copy

import numpy as np
import torch
import torchsde

from sde_sim._support.checks import Array
from sde_sim._support.devices import has_float64
from sde_sim._support.workspace import Piece
from sde_sim.laws.torch_sde import LinearSDE
from sde_sim.simulation.backends.protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, Step
from sde_sim.simulation.backends.torch_common import to_device, wait_for
from sde_sim.simulation.protocols import Block

from .brownian import FreshIncrements
from .sums import CrossSums, ModeSums


class SdeintEnsemble:
    """Time counts steps, with dt folded into the coefficients: torchsde sums its time, which would drift."""

    def __init__(self, step: Step, start: Array, block: Block, key: int, device: torch.device, dtype: str) -> None:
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
        self._stride = step.stride
        self._sums: ModeSums | CrossSums | None = None
        self._clock = 0
        self._period = BURN_IN_PERIOD

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        end = self._clock + steps
        while self._clock < end:
            if self._clock % self._period == 0:
                self._fold()
            stops = (self._period, self._stride) if self._sums else (self._period,)
            taken = min(end - self._clock, *(stop - self._clock % stop for stop in stops))
            # Times on a GPU would make every step wait for it.
            times = torch.tensor([0, taken], dtype=torch.float64, device="cpu")
            self._shifts = torchsde.sdeint(self._sde, self._shifts, times, bm=self._brownian, method="euler", dt=1.0)[1]
            self._clock += taken
            if self._sums and self._clock % self._stride == 0:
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
