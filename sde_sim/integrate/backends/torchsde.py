"""The back end that steps a linear SDE through `torchsde.sdeint`, on any torch device.

sdeint keeps every output and has no callback, so it is called for a few steps at a time. It is given steps of length
1, with dt folded into the coefficients, because it finds its time by summing the steps, and that sum would drift.
"""

import numpy as np
import torch
import torchsde

from sde_sim._support.checks import Array
from sde_sim._support.devices import Device, torch_device
from sde_sim.integrate.driver import Block, FusedEnsemble
from sde_sim.laws.torch_sde import LinearSDE
from sde_sim.tracing.torch_arrays import TorchArrays

from .protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, AffineStep
from .sums import Sums
from .torch_common import TorchBackend, float64_device, to_device, wait_for


class TorchsdeBackend(TorchBackend):
    name = "torchsde"

    def launch(self, step: AffineStep, start: Array, block: Block, key: int) -> FusedEnsemble:
        return SdeintEnsemble(step, start, block, key, self.target, self.dtype)


def create(device: Device, dtype: str, threads: int | None) -> TorchsdeBackend:
    return TorchsdeBackend(torch_device(device, dtype), dtype, threads)


class SdeintEnsemble(FusedEnsemble):
    """A point is a float64 anchor, which all the paths share, plus the path's own shift. sdeint moves the shifts."""

    def __init__(
        self, step: AffineStep, start: Array, block: Block, key: int, device: torch.device, dtype: str
    ) -> None:
        precision = getattr(torch, dtype)
        self._anchor_device = float64_device(device)
        self._change = to_device(step.change, self._anchor_device)
        self._offset = to_device(step.offset, self._anchor_device)
        points = to_device(start, self._anchor_device)
        self._anchor = points[0].clone()
        self._shifts = (points - self._anchor).to(precision).to(device)
        noise_factor = to_device(step.noise_factor, device, precision)
        mixing = noise_factor if noise_factor.ndim == 2 else None
        # `UnitIncrements` applies any matrix, so torchsde sees diagonal noise. Its check of an SDE with other noise
        # would draw from torch's global generator.
        diffusion = noise_factor if mixing is None else noise_factor.new_ones(len(noise_factor))
        drift = -self._change.to(precision).to(device)  # A `LinearSDE` moves by forcing − drift·y.
        self._sde = LinearSDE(drift, diffusion, noise_factor.new_zeros(len(noise_factor)))
        self._brownian = UnitIncrements(self._shifts, mixing, block, key)
        self._edges = block.edges
        self._thinning = step.thinning
        self._sums: Sums | None = None
        self._clock = 0
        self._period = BURN_IN_PERIOD

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        end = self._clock + steps
        while self._clock < end:
            if self._clock % self._period == 0:
                self._recentre()
            periods = (self._period, self._thinning) if self._sums else (self._period,)
            taken = min(end - self._clock, *(period - self._clock % period for period in periods))
            times = torch.tensor([0, taken], dtype=torch.float64, device="cpu")  # On a GPU each step would wait for it.
            self._shifts = torchsde.sdeint(self._sde, self._shifts, times, bm=self._brownian, method="euler", dt=1.0)[1]
            self._clock += taken
            if self._sums and self._clock % self._thinning == 0:
                self._sums.add(self._points()[None])
        wait_for(self._shifts.device)

    def _recentre(self) -> None:
        """Move the anchor to the first path, and make the drift there the shifts' forcing."""
        first = self._shifts[0]
        self._anchor = self._anchor + first.to(self._anchor_device)
        self._shifts = self._shifts - first
        drift = self._change * self._anchor if self._change.ndim == 1 else self._change @ self._anchor
        self._sde.forcing.copy_((drift + self._offset).to(self._shifts.dtype))

    def begin_observing(self) -> None:
        arrays = TorchArrays(self._anchor_device, "float64")
        self._sums = Sums(arrays, self._points()[0], self._edges, coupled=self._change.ndim == 2)
        self._clock = 0
        self._period = SAMPLING_PERIOD

    def positions(self) -> Array:
        return self._points().cpu().numpy()

    def _points(self) -> torch.Tensor:
        return self._anchor + self._shifts.to(self._anchor_device)

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return self._sums.finished().moments()


class UnitIncrements(torchsde.BaseBrownian):
    """A Brownian motion for a solver that asks once for each unit step, in order. Each call draws afresh.

    torchsde's own motion keeps a tree of its past, which is slow and grows. With `mixing`, an increment is mixing z.
    """

    levy_area_approximation = "none"

    def __init__(self, like: torch.Tensor, mixing: torch.Tensor | None, block: Block, key: int) -> None:
        self._mixing = mixing
        self._shape = tuple(like.shape)
        paths, size = like.shape
        motions = size if mixing is None else mixing.shape[1]
        seed = np.random.SeedSequence([key, block.paths.start, block.coordinates.start]).generate_state(1, np.uint64)[0]
        if like.device.type == "cpu":
            # torch's CPU generator would take most of a step's time, and keeps only 32 bits of a seed.
            from .numba.noise import fill_normals, seed_streams

            pairs = like.new_empty((2, (paths * motions + 1) // 2))  # A stream gives two draws at a time.
            streams = seed_streams(seed, first_pair=0, pairs=1, first_coordinate=0, coordinates=pairs.shape[1])
            buffer = pairs.numpy()
            self._normals = pairs.view(-1)[: paths * motions].view(paths, motions)
            self._redraw = lambda: fill_normals(streams, buffer)
        else:
            generator = torch.Generator(like.device).manual_seed(int(seed))
            self._normals = normals = like.new_empty((paths, motions))
            self._redraw = lambda: normals.normal_(generator=generator)

    def __call__(
        self, ta: object = None, tb: object = None, return_U: bool = False, return_A: bool = False
    ) -> torch.Tensor:
        self._redraw()
        return self._normals if self._mixing is None else self._normals @ self._mixing.T

    @property
    def dtype(self) -> torch.dtype:
        return self._normals.dtype

    @property
    def device(self) -> torch.device:
        return self._normals.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __repr__(self) -> str:
        return f"UnitIncrements(shape={self._shape})"
