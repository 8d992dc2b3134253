"""What the back ends on torch devices share: their capacity, and the array ensemble on tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.devices import count_that_fits, has_float64
from sde_sim.errors import InputError
from sde_sim.integrate.driver import Announce, Block
from sde_sim.integrate.traced_steps import TracedStep
from sde_sim.tracing.torch_arrays import TorchArrays

from .array_ensemble import ArrayEnsemble, DrawSource
from .protocol import Capacity, Launcher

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


def array_launcher(backend: TorchBackend, step: TracedStep, **traits: Any) -> Launcher:
    """Run a traced step on a torch device. `traits` are those fields of the `Launcher` that any device would have."""
    arrays = TorchArrays(backend.target, backend.dtype)

    def launch(block: Block, start: Array, key: int) -> ArrayEnsemble:
        source = None if backend.target.type == "cpu" else _draws_on_device(step, block, key, backend.target)
        return ArrayEnsemble(step, start, block, key, arrays, source)

    return Launcher(
        launch=launch,
        backend="torchsde",
        capacity=backend.capacity(step.stepper.size, traits["coupled"]),
        session=partial(backend.session, traits["coupled"]),
        device=backend.device,
        arrays=TorchArrays(float64_device(backend.target), "float64"),
        **traits,
    )


def _draws_on_device(step: TracedStep, block: Block, key: int, device: torch.device) -> DrawSource:
    """Draw with the device's own generator. Each substep is a call of its own, for all of the block's paths, so that
    runs with longer steps, or with paths that have stopped, stay on the same Brownian paths.
    """
    seeds = np.random.SeedSequence([key, block.paths.start]).generate_state(2, np.uint64).tolist()
    generators = {
        kind: torch.Generator(device).manual_seed(seed) for kind, seed in zip(("normal", "uniform"), seeds, strict=True)
    }

    def draw(kind: str, paths: Array, first: int, steps: int) -> torch.Tensor:
        substeps = step.stepper.substeps if kind == "normal" else 1
        shape = steps, substeps, block.shape[0], step.widths[kind] // substeps
        draws = torch.empty(shape, dtype=getattr(torch, step.dtype), device=device)
        for part in draws.flatten(0, 1):
            if kind == "normal":
                part.normal_(generator=generators[kind])
            else:
                part.uniform_(2.0**-24, 1, generator=generators[kind])
        draws = draws.transpose(1, 2).flatten(2)
        return (
            draws if len(paths) == block.shape[0] else draws[:, torch.tensor(paths - block.paths.start, device=device)]
        )

    return draw
