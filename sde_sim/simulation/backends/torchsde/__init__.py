"""The back end that steps through `torchsde.sdeint`, on any torch device."""

from sde_sim._support.checks import Array
from sde_sim._support.devices import torch_device
from sde_sim.simulation.backends.protocol import Step
from sde_sim.simulation.backends.torch_common import TorchBackend
from sde_sim.simulation.protocols import Block, Paths

from .ensemble import SdeintEnsemble


class TorchsdeBackend(TorchBackend):
    name = "torchsde"

    def launch(self, step: Step, start: Array, block: Block, key: int) -> Paths:
        return SdeintEnsemble(step, start, block, key, self.target, self.dtype)


def create(device: str | None, dtype: str, threads: int | None) -> TorchsdeBackend:
    return TorchsdeBackend(torch_device(device, dtype), dtype, threads)
