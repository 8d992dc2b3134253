"""The Numba kernels that take a rule's steps."""

from dataclasses import dataclass, field, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba import NumbaBackend, rehearsal
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems.least_squares import Examples

from .dense import DenseTraining
from .diagonal import DiagonalTraining
from .least_squares import GradientNoise

__all__ = ["GradientNoise", "OptimizerBackend"]


@dataclass
class OptimizerBackend(NumbaBackend):
    """A `AffineStep` here is the minibatch gradient, change·x + offset + spread·z."""

    training: OptimizerSpec = field(kw_only=True)
    noise: GradientNoise = field(kw_only=True)
    full_matrix: bool = field(kw_only=True)

    def launch(self, step: AffineStep, start: Array, block: Block, key: int) -> DiagonalTraining | DenseTraining:
        if step.change.ndim == 1:
            return DiagonalTraining(step, start, block, key, self.dtype, self.training, self.noise)
        return DenseTraining(step, start, block, key, self.dtype, self.training, self.noise, self.full_matrix)

    def _compile(self, dense: bool) -> None:
        examples = self.noise.examples and Examples(np.zeros((1, 1)), np.zeros(1))
        trial = replace(self, noise=replace(self.noise, examples=examples)).launch(*rehearsal(dense))
        trial.take(np.zeros((1, 1), self.dtype), 0)
        trial.begin_observing()
