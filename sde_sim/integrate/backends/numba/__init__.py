"""The CPU back end: nogil Numba kernels, one block to a thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from sde_sim._support.blas import single_threaded_blas
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.integrate.backends.protocol import AffineStep, Capacity
from sde_sim.integrate.driver import Block, PathEnsemble
from sde_sim.integrate.options import core_count

from .compiler import announcing_compilation
from .dense import DenseEnsemble
from .diagonal import DiagonalEnsemble
from .noise import WIDTH


@dataclass
class NumbaBackend:
    dtype: str
    threads: int
    name: str = "numba"
    device: str = "cpu"

    def capacity(self, size: int, dense: bool) -> Capacity:
        if not dense:
            return Capacity(self.threads, WIDTH, 2**16)
        # Small blocks stay in cache, but a product needs some hundred rows to repay packing the matrix.
        return Capacity(self.threads, max(WIDTH, 8 * size), max(2**13, 256 * size))

    @contextmanager
    def session(self, dense: bool, announce: Callable[[str], None]) -> Iterator[None]:
        # Compile here rather than in a worker, where Ctrl-C cannot reach.
        with announcing_compilation(announce):
            self._compile(dense)
        with single_threaded_blas() if dense else nullcontext():
            yield

    def _compile(self, dense: bool) -> None:
        trial = self.launch(*rehearsal(dense))
        trial.begin_observing()
        trial.advance(1)
        trial.moments()

    def launch(self, step: AffineStep, start: Array, block: Block, key: int) -> PathEnsemble:
        kind = DiagonalEnsemble if step.change.ndim == 1 else DenseEnsemble
        return kind(step, start, block, key, self.dtype)


def rehearsal(dense: bool) -> tuple[AffineStep, Array, Block, int]:
    """The arguments that launch two paths of one coordinate."""
    zero = np.zeros((1, 1) if dense else 1)
    return AffineStep(zero, np.zeros(1), zero, 1), np.zeros((2, 1)), Block(slice(0, 1), np.array([0, 2])), 0


def create(device: str | None, dtype: str, threads: int | None) -> NumbaBackend:
    if device is not None and str(device) != "cpu":
        raise InputError(
            f'The numba back end runs on the CPU, not on {str(device)!r}. Add backend="auto" (--backend auto).'
        )
    return NumbaBackend(dtype, threads or core_count())
