"""The torch ensemble, which runs a solver on a user's SDE on any torch device."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.integrate.driver import Block
from sde_sim.integrate.sde import SDE, ConstantTerm, Diffusion, is_elementwise
from sde_sim.integrate.solvers import Solver, divergence

from .protocol import Launcher
from .torch_common import CrossSums, ModeSums, TorchBackend, float64_device, to_device
from .torchsde import UnitIncrements

Points = Any  # Solvers are annotated for NumPy arrays, and here they get tensors.


@dataclass(frozen=True)
class TensorTerm:
    """A user's function of one point, as a term on tensors. Given a NumPy array, it returns one."""

    name: str  # "drift" or "diffusion"
    function: Callable[[Points], Points]
    elementwise: bool
    backend: TorchBackend

    def __call__(self, t: float, points: Points) -> Points:
        if isinstance(points, np.ndarray):
            return self(t, _to_tensor(points, self.backend)).detach().cpu().numpy()
        try:
            return self._value(points) if self.elementwise else torch.vmap(self._value)(points)
        except Exception as error:
            raise InputError(
                f"{self.name} failed on a torch tensor: {error!r}. For this back end, write it with arithmetic and "
                "torch's functions, and torch.where in place of `if`."
            ) from error

    def _value(self, x: torch.Tensor) -> torch.Tensor:
        value = self.function(x.clone())  # The function may work in place.
        if isinstance(value, list | tuple):
            value = torch.stack(list(value))
        elif not isinstance(value, torch.Tensor):
            value = torch.tensor(value, dtype=x.dtype, device=x.device)
        may_be_a_number = self.name == "diffusion" or x.numel() == 1
        if value.shape != x.shape and not (value.ndim == 0 and may_be_a_number):
            raise ValueError(f"it returned shape {tuple(value.shape)} for a point of shape {tuple(x.shape)}")
        return value.expand(x.shape)


def tensor_sde(process: Diffusion, backend: TorchBackend) -> SDE:
    """Adapt a user's functions to tensors, as `SDE.from_diffusion` does to arrays."""
    drift = TensorTerm("drift", process.drift, is_elementwise(process.drift), backend)
    if not callable(process.diffusion):
        constant = ConstantTerm(np.asarray(process.diffusion))
        return SDE(drift=drift, diffusion=constant, noise="additive", coupled=not drift.elementwise)
    diffusion = TensorTerm("diffusion", process.diffusion, is_elementwise(process.diffusion), backend)
    noise = "diagonal" if diffusion.elementwise else "general"
    return SDE(drift=drift, diffusion=diffusion, noise=noise, coupled=not (drift.elementwise and diffusion.elementwise))


class TorchEnsemble:
    def __init__(
        self, solver: Solver, start: Array, block: Block, key: int, thinning: int, backend: TorchBackend
    ) -> None:
        sde = solver.sde
        if isinstance(sde.diffusion, ConstantTerm):
            constant: Points = _to_tensor(sde.diffusion.values[block.coordinates], backend)
            sde = replace(sde, diffusion=lambda t, x: constant)
        self._solver = type(solver)(sde, solver.dt)
        self._x: Points = _to_tensor(start, backend)
        self._unit_increments = UnitIncrements(self._x, None, block, key)
        self._edges = block.edges
        self._thinning = thinning
        self._sums: ModeSums | CrossSums | None = None
        self._steps_done = 0
        self._sums_began = 0

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        dt = self._solver.dt
        for _ in range(steps):
            dw: Points = math.sqrt(dt) * self._unit_increments()
            self._x = self._solver.step(self._steps_done * dt, self._x, dw)
            self._steps_done += 1
            if self._sums and (self._steps_done - self._sums_began) % self._thinning == 0:
                points = self._float64_points()
                self._sums.add(points.new_zeros(points.shape[1]), points)
        if not self._x.isfinite().all():  # Once a call is enough, and a GPU must stop to answer.
            raise divergence(self._steps_done)

    def positions(self) -> Array:
        return self._float64_points().cpu().numpy()

    def begin_observing(self) -> None:
        kind = CrossSums if self._solver.sde.coupled else ModeSums
        self._sums = kind(self._float64_points()[0], self._edges)
        self._sums_began = self._steps_done

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return (self._sums if last else copy.deepcopy(self._sums)).moments()

    def _float64_points(self) -> torch.Tensor:
        return self._x.to(float64_device(self._x.device)).double()


def torch_launcher(solver: Solver, size: int, thinning: int, backend: TorchBackend) -> Launcher[TorchEnsemble]:
    coupled = solver.sde.coupled
    return Launcher(
        launch=lambda block, start, key: TorchEnsemble(solver, start, block, key, thinning, backend),
        backend="torchsde",
        coupled=coupled,
        capacity=backend.capacity(size, coupled),
        session=partial(backend.session, coupled),
        device=backend.device,
        dtype=backend.dtype,
    )


def _to_tensor(values: Array, backend: TorchBackend) -> torch.Tensor:
    return to_device(values, backend.target, getattr(torch, backend.dtype))
