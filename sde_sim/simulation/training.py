"""What the kernels need to know of an optimizer's run, beyond the gradient's linear part."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._checks import Array
from ..models.balance import Landscape
from ..optimizers.rule import Coefficients
from ..problems.examples import Examples
from .arguments import Options, core_count
from .backends.protocol import Backend


@dataclass(frozen=True, kw_only=True, eq=False)
class Training:
    coefficients: Callable[[int, int], Coefficients]  # from (steps done, steps to take); one row may serve for all
    sde_length: float | None  # optimizer steps in a step of the nonlinear SDE; None for the optimizer itself
    examples: Examples | None
    batch_size: int
    full_matrix: bool
    runaway: float  # a path that moves this far has diverged
    cause: str  # of a divergence, should one come


def runaway_distance(landscape: Landscape, start: Array) -> float:
    """A trillion times every length in the problem."""
    problem, optimizer = landscape.problem, landscape.optimizer
    kick = optimizer.lr * optimizer._gain * (1 + np.sqrt(landscape.noise_at(problem._location).max()))
    return 1e12 * float(np.abs(start).max() + np.abs(problem._location).max() + kick)


def training_backend(training: Training, options: Options) -> Backend:
    from .backends.numba.training import TrainingBackend

    return TrainingBackend(options.dtype, options.threads or core_count(), training=training)
