"""A linear SDE, on any back end."""

import math
from contextlib import AbstractContextManager

import numpy as np

from sde_sim._support.workspace import workspace_on
from sde_sim.integrate.backends.protocol import AffineStep, Backend, Capacity
from sde_sim.integrate.driver import Announce, Block, PathEnsemble
from sde_sim.integrate.planning.chain import Chain
from sde_sim.integrate.systematic_errors import LinearErrors
from sde_sim.laws.gaussian import Provenance
from sde_sim.linalg import as_operator
from sde_sim.linalg.decomposition import decomposing_on

from .paths import Description, PathDynamics


class LinearDynamics(PathDynamics[PathEnsemble]):
    def __init__(self, chain: Chain, thinning: int, backend: Backend, provenance: Provenance) -> None:
        self._chain = chain
        self._thinning = thinning
        self._backend = backend
        self._workspace = workspace_on(backend.device)
        self._shared_step: AffineStep | None = None
        self.start = chain.start
        self.coupled = chain.coupled
        self.workers = self.capacity.workers
        self.errors = LinearErrors(chain)
        self.description = Description(
            method=chain.method,
            backend=backend.name,
            device=backend.device,
            dtype=backend.dtype,
            dt=chain.step_size,
            rates=chain.process.drift if chain.per_mode else None,
            shortcut=chain.shortcut,
            jump=2**chain.squarings,
            axes=chain.axes,
            multiplicities=chain.process.multiplicities,
            provenance=provenance,
        )

    @property
    def capacity(self) -> Capacity:
        return self._backend.capacity(self._chain.size, self.coupled)

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        if self.coupled:
            with decomposing_on(self._backend.device):
                self._shared_step = self._coupled_step()
        return self._backend.session(self.coupled, announce)

    def launch(self, block: Block, key: int) -> PathEnsemble:
        step = self._shared_step or self._modal_step(block.coordinates)
        return self._backend.launch(step, self.start_of(block), block, key)

    def _modal_step(self, modes: slice) -> AffineStep:
        transition = self._chain.transition(self._chain.process._modes(modes, self._workspace))
        return AffineStep(transition.change, transition.offset, transition.covariance**0.5, self._thinning)

    def _coupled_step(self) -> AffineStep:
        chain = self._chain
        transition = chain.transition(chain.process)
        covariance = as_operator(transition.covariance)
        diffusion = chain.process.diffusion
        if covariance.is_uncorrelated(1e-10):
            spread = np.sqrt(np.abs(covariance.diagonal()))
        elif chain.method == "euler" and not chain.squarings and diffusion.shape[1] <= len(diffusion):
            spread = math.sqrt(chain.step_size) * diffusion
        else:
            spread = covariance.root().matrix
        return AffineStep(transition.change, transition.offset, spread, self._thinning)
