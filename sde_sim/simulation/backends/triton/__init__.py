"""The fused GPU back end, for diagonal processes."""

import os

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.devices import torch_device
from sde_sim.errors import InputError
from sde_sim.simulation.backends.protocol import Capacity, Step
from sde_sim.simulation.backends.torch_common import TorchBackend
from sde_sim.simulation.protocols import Block, Paths

from .ensemble import FusedEnsemble


class TritonBackend(TorchBackend):
    name = "triton"

    def capacity(self, size: int, dense: bool) -> Capacity:
        if dense:
            raise InputError('The triton back end takes only diagonal processes. Use backend="torchsde" for this one.')
        return super().capacity(size, dense)

    def launch(self, step: Step, start: Array, block: Block, key: int) -> Paths:
        return FusedEnsemble(step, start, block, key, self.target, self.dtype)

    def require_launch(self) -> None:
        """A first launch builds C code and compiles for this GPU, and nothing short of trying shows that it can."""
        zero = np.zeros(1)
        try:
            self.launch(Step(zero, zero, zero, 1), zero[None], Block(slice(0, 1), np.arange(2)), 0).advance(1)
        except Exception as error:  # the compilers, the linker and the driver each raise their own kinds
            raise InputError(
                f"Triton cannot launch a kernel on {self.device} ({type(error).__name__}: {error}). It needs a C "
                'compiler, Python\'s headers and a GPU that it supports. Or use backend="torchsde".'
            ) from error


def create(device: str | None, dtype: str, threads: int | None) -> TritonBackend:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    target = torch_device(device, dtype)
    if target.type != "cuda" and not (interpreted and target.type == "cpu"):
        raise InputError(
            f'The triton back end needs a CUDA GPU, and the device is {str(target)!r}. Use backend="numba" '
            "on a CPU; TRITON_INTERPRET=1 runs the kernel there slowly, for tests."
        )
    backend = TritonBackend(target, dtype, threads)
    if target.type == "cuda":
        backend.require_launch()
    return backend
