"""The Numba back end for an optimizer's own steps, on a quadratic or on least squares."""

from dataclasses import dataclass, field, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba import NumbaBackend, smallest_launch
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.schedule import OptimizerSpec
from sde_sim.problems.least_squares import Examples

from .dense import DenseOptimizerEnsemble
from .diagonal import DiagonalOptimizerEnsemble
from .least_squares import GradientNoise

__all__ = ["GradientNoise", "OptimizerBackend"]


@dataclass
class OptimizerBackend(NumbaBackend):
    """A back end that reads its `AffineStep` as the minibatch gradient, change·x + offset + spread·z."""

    spec: OptimizerSpec = field(kw_only=True)
    noise: GradientNoise = field(kw_only=True)
    full_matrix: bool = field(kw_only=True)

    def launch(
        self, step: AffineStep, start: Array, block: Block, key: int
    ) -> DiagonalOptimizerEnsemble | DenseOptimizerEnsemble:
        if step.change.ndim == 1:
            return DiagonalOptimizerEnsemble(step, start, block, key, self.dtype, self.spec, self.noise)
        return DenseOptimizerEnsemble(step, start, block, key, self.dtype, self.spec, self.noise, self.full_matrix)

    def _compile(self, coupled: bool) -> None:
        noise = self.noise
        if noise.examples is not None:
            noise = replace(noise, examples=Examples(np.zeros((1, 1)), np.zeros(1)))
        ensemble = replace(self, noise=noise).launch(*smallest_launch(coupled))
        ensemble.take_steps(np.zeros((1, 2), self.dtype), 0)
        ensemble.begin_observing()
