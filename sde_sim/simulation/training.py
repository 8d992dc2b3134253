"""Set-up shared by the real optimizer and the nonlinear SDE."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.models.prediction.balance import Landscape

from .arguments import Options, core_count
from .backends.protocol import Backend
from .backends.training_protocol import Training


def runaway_distance(landscape: Landscape, start: Array) -> float:
    """A trillion times every length in the problem."""
    problem, optimizer = landscape.problem, landscape.optimizer
    kick = optimizer.lr * optimizer._gain * (1 + np.sqrt(landscape.noise_at(problem._location).max()))
    return 1e12 * float(np.abs(start).max() + np.abs(problem._location).max() + kick)


def training_backend(training: Training, options: Options) -> Backend:
    from .backends.numba.training import TrainingBackend

    return TrainingBackend(options.dtype, options.threads or core_count(), training=training)
