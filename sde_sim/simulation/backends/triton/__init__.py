"""The fused GPU back end, for diagonal processes."""

import os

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


def create(device: str | None, dtype: str, threads: int | None) -> TritonBackend:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    target = torch_device(device, dtype)
    if target.type != "cuda" and not (interpreted and target.type == "cpu"):
        raise InputError(
            f'The triton back end needs a CUDA GPU, and the device is {str(target)!r}. Use backend="numba" '
            "on a CPU; TRITON_INTERPRET=1 runs the kernel there slowly, for tests."
        )
    return TritonBackend(target, dtype, threads)
