"""A user's own SDE through `torchsde.sdeint`, on any torch device."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torchsde

from sde_sim._support.checks import Array
from sde_sim._support.devices import has_float64
from sde_sim._support.workspace import Piece
from sde_sim.errors import InputError
from sde_sim.integrate.backends.protocol import Capacity
from sde_sim.integrate.backends.torch_common import TorchBackend, to_device
from sde_sim.integrate.backends.torchsde import CrossSums, FreshIncrements, ModeSums
from sde_sim.integrate.driver import Announce, Block, PathEnsemble
from sde_sim.integrate.sde import Diffusion, diverged, is_elementwise

from .paths import Description, PathDynamics

TensorField = Callable[[torch.Tensor], torch.Tensor]


def _on_rows(name: str, function: Callable[[Any], Any], elementwise: bool) -> TensorField:
    def at_point(x: torch.Tensor) -> torch.Tensor:
        value = function(x.clone())
        value = torch.stack(list(value)) if isinstance(value, list | tuple) else value
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(value, dtype=x.dtype, device=x.device)
        if value.shape != x.shape and (value.ndim or (name == "drift" and x.numel() > 1)):
            raise ValueError(f"it returned shape {tuple(value.shape)} for a point of shape {tuple(x.shape)}")
        return value.expand(x.shape)

    def field(points: torch.Tensor) -> torch.Tensor:
        try:
            return at_point(points) if elementwise else torch.vmap(at_point)(points)
        except Exception as error:
            raise InputError(
                f"{name} failed on a torch tensor: {error!r}. For this back end, write it with arithmetic and "
                "torch's functions, and torch.where in place of `if`."
            ) from error

    return field


class _Steps:
    """Time counts steps, with dt folded in: torchsde sums its time, which would drift."""

    noise_type = "diagonal"
    sde_type = "ito"

    def __init__(self, drift: TensorField, spreads: TensorField, dt: float) -> None:
        self._drift = drift
        self._spreads = spreads
        self._dt = dt

    def f(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self._dt * self._drift(y)

    def g(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return math.sqrt(self._dt) * self._spreads(y)


class TorchDiffusion(PathDynamics[PathEnsemble]):
    def __init__(self, process: Diffusion, dt: float, start: Array, thinning: int, backend: TorchBackend) -> None:
        self._process = process
        self._thinning = thinning
        self._backend = backend
        self.start = start
        self.coupled = not all(map(is_elementwise, filter(callable, (process.drift, process.diffusion))))
        self.description = Description(
            method="euler", backend="torchsde", device=backend.device, dtype=backend.dtype, dt=dt
        )

    @property
    def capacity(self) -> Capacity:
        return self._backend.capacity(self._process.dim, self.coupled)

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        return self._backend.session(self.coupled, announce)

    def _tensor(self, values: Array) -> torch.Tensor:
        return to_device(values, self._backend.target, getattr(torch, self._backend.dtype))

    def _fields(self, coordinates: slice) -> tuple[TensorField, TensorField]:
        drift = _on_rows("drift", self._process.drift, not self.coupled)
        diffusion = self._process.diffusion
        if callable(diffusion):
            return drift, _on_rows("diffusion", diffusion, not self.coupled)
        return drift, self._tensor(np.asarray(diffusion)[coordinates]).expand_as

    def drift(self, points: Array) -> Array:
        return self._fields(slice(None))[0](self._tensor(points)).detach().cpu().numpy()

    def spreads(self, points: Array) -> Array:
        return self._fields(slice(None))[1](self._tensor(points)).detach().cpu().numpy()

    def launch(self, block: Block, key: int) -> PathEnsemble:
        sde = _Steps(*self._fields(block.coordinates), self.description.dt)
        return _SdeintPaths(sde, self._tensor(self.start_of(block)), block, key, self._thinning, self.coupled)


class _SdeintPaths:
    def __init__(self, sde: _Steps, start: torch.Tensor, block: Block, key: int, thinning: int, coupled: bool) -> None:
        seed = np.random.SeedSequence([key, block.paths.start, block.coordinates.start]).generate_state(1, np.uint64)
        self._sde = sde
        self._x = start
        self._wide = start.device if has_float64(start.device) else torch.device("cpu")
        self._brownian = FreshIncrements(start, None, int(seed[0]))
        self._edges = block.edges
        self._thinning = thinning
        self._kind = CrossSums if coupled else ModeSums
        self._sums: ModeSums | CrossSums | None = None
        self._clock = 0
        self._began = 0

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        end = self._clock + steps
        while self._clock < end:
            to_next_look = self._thinning - (self._clock - self._began) % self._thinning
            taken = min(end - self._clock, to_next_look)
            times = torch.tensor([0, taken], dtype=torch.float64, device="cpu")
            self._x = torchsde.sdeint(self._sde, self._x, times, bm=self._brownian, method="euler", dt=1.0)[1]
            self._clock += taken
            if self._sums and taken == to_next_look:
                points = self._points()
                self._sums.add(points.new_zeros(points.shape[1]), points)
        if not self._x.isfinite().all():
            raise diverged(self._clock)

    def _points(self) -> torch.Tensor:
        return self._x.to(self._wide).double()

    def begin_observing(self) -> None:
        self._sums = self._kind(self._points()[0], self._edges)
        self._began = self._clock

    def positions(self) -> Array:
        return self._points().cpu().numpy()

    def moments(self, last: bool = True) -> tuple[Piece, Piece]:
        assert self._sums is not None
        return (self._sums if last else copy.deepcopy(self._sums)).moments()
