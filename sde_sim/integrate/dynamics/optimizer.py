"""A rule on a quadratic, in the fused kernels."""

from contextlib import AbstractContextManager

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import AffineStep, Capacity
from sde_sim.integrate.control_variates import CONTROLLED, Control, Response
from sde_sim.integrate.driver import Announce, Block, PathEnsemble
from sde_sim.integrate.options import Options, core_count
from sde_sim.integrate.systematic_errors import SystematicErrors
from sde_sim.linalg import Dense, alike
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems import Quadratic
from sde_sim.theory.caveats import provenance_of

from .paths import Description, PathDynamics


def runaway_distance(problem: Quadratic, optimizer: Optimizer, start: Array) -> float:
    """A trillion times every length in the problem."""
    gain = 1.0 if optimizer.adaptive or not optimizer._theories else optimizer._moment_coefficients().gain
    noise = np.sqrt(problem._loss.covariance.diagonal().max() / optimizer.batch_size)
    kick = optimizer.lr * np.max(optimizer._scale) * gain * (1 + noise)
    return 1e12 * float(np.abs(start).max() + np.abs(problem._location).max() + kick)


def is_coupled(problem: Quadratic) -> bool:
    return not (problem._hessian.is_diagonal and problem._loss.covariance.is_diagonal)


def update_cost(problem: Quadratic, batch: int, *, full_matrix: bool = False, sde: bool = False) -> float:
    """In the diagonal updates that work is counted in."""
    size = problem.dim
    cost = 1 + is_coupled(problem) * size / 40
    if problem._examples is not None:
        # The nonlinear SDE weighs all the examples, by matrix products.
        cost = 1 + (len(problem._examples.targets) * (0.3 + 4 / size) if sde else batch * (0.8 + 4 / size))
    return cost + full_matrix * 9 * size**2


class OptimizerDynamics(PathDynamics[PathEnsemble]):
    """With `sde_length`, a step stands for that many of the optimizer's, and its noise is their Gaussian mean.

    With a `response`, control variates correct the moments.
    """

    def __init__(
        self,
        problem: Quadratic,
        optimizer: Optimizer,
        training: OptimizerSpec,
        options: Options,
        *,
        start: Array,
        thinning: int,
        resting_gradient: Array | float,
        errors: SystematicErrors | None,
        full_matrix: bool = False,
        sde_length: float | None = None,
        response: Response | None = None,
    ) -> None:
        from sde_sim.integrate.backends.numba.optimizer import GradientNoise, OptimizerBackend

        noise = 1 / (optimizer.batch_size * (sde_length or 1.0)) * problem._loss.covariance
        hessian, noise = alike(Dense(problem._hessian.matrix) if full_matrix else problem._hessian, noise)
        offset = resting_gradient - hessian.apply(problem._location)
        self._gradient = AffineStep(hessian.array, offset, noise.root().array, thinning)
        self._backend = OptimizerBackend(
            options.dtype,
            options.threads or core_count(),
            training=training,
            noise=GradientNoise(
                problem._examples, optimizer.batch_size, sde_length or 0.0, optimizer._shuffles, response is not None
            ),
            full_matrix=full_matrix,
        )
        self.start = start
        self.coupled = not hessian.is_diagonal
        self.workers = self._backend.threads
        self.errors = errors
        dt = optimizer.lr * (sde_length or 1.0)
        self.control = None if response is None else Control.of(response, noise.matrix, dt, thinning)
        self.description = Description(
            method="optimizer" if sde_length is None else "euler",
            backend="numba",
            dtype=options.dtype,
            dt=dt,
            shortcut=None if response is None else CONTROLLED,
            provenance=provenance_of(problem, optimizer),
        )

    @property
    def capacity(self) -> Capacity:
        return self._backend.capacity(self.start.shape[-1], self.coupled)

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        return self._backend.session(self.coupled, announce)

    def launch(self, block: Block, key: int) -> PathEnsemble:
        return self._backend.launch(self._gradient.part(block.coordinates), self.start_of(block), block, key)
