"""The Numba kernels that take an optimizer's steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.optimizers.rule import Coefficients
from sde_sim.problems.examples import Examples
from sde_sim.simulation.backends.numba import NumbaBackend
from sde_sim.simulation.backends.protocol import Block, Ensemble, Step
from sde_sim.simulation.backends.training_protocol import Training

from .dense import DenseTraining
from .diagonal import DiagonalTraining


@dataclass
class TrainingBackend(NumbaBackend):
    training: Training = field(kw_only=True)

    def session(self, dense: bool, announce: Callable[[str], None]) -> AbstractContextManager[None]:  # type: ignore[override]
        """The same kernels, rehearsed on one coordinate that stands still."""
        rehearsal = replace(
            self.training,
            coefficients=lambda *_: Coefficients(step=0.0, eps_outside=1.0),
            examples=self.training.examples and Examples(np.zeros((1, 1)), np.zeros(1)),
        )
        return NumbaBackend.session(replace(self, training=rehearsal), dense, announce)

    def launch(self, step: Step, start: Array, block: Block, key: int) -> Ensemble:
        kind = DiagonalTraining if step.change.ndim == 1 else DenseTraining
        return kind(step, start, block, key, self.dtype, self.training)
