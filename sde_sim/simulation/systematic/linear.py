"""Systematic errors worked out from a linear chain: the one that was run, or one that relaxes alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece, Workspace, farthest, library
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.transition import decay_integral
from sde_sim.simulation.moments import Moments
from sde_sim.simulation.planning.chain import Chain

from .base import SystematicErrors, Transient

_SETTINGS = ("method", "step_size", "per_mode", "squarings", "euler_equivalent")
_ARRAYS = ("drift", "diffusion", "forcing")


class _Remainder(NamedTuple):
    shift: float  # in the worst direction
    modal_shift: float  # in the worst independent mode
    excess: float
    deficit: float


@dataclass(frozen=True, eq=False)
class LinearErrors(SystematicErrors):
    kind = "linear"

    chain: Chain
    delay: int = 0  # steps that pass before the paths follow the chain
    # By burn-in and steps. The verdict and the KL both ask, and an answer takes a pass over all the modes.
    _remainders: dict[tuple[int, int], _Remainder] = field(default_factory=dict, init=False, repr=False)

    def settled_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        process = self.chain.process._modes(modes)
        dt = self.chain.biasing_dt(process)
        continuous = process._settled(0.0)
        return continuous, process._settled(dt) if np.any(dt) else continuous

    def settled_variances(self, moments: Moments, modes: slice, workspace: Workspace) -> tuple[Piece, Piece]:
        self.chain.process._require_stationary()
        return self.chain.settled_variances(self.chain.process._modes(modes, workspace))

    def leftover(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> Transient:
        remainder = np.array(self._remainder(max(burn_in - self.delay, 0), steps, workspace))
        if burn_in < self.delay:
            # Until the delay is over, the paths may as well be where they started.
            early = min((self.delay - burn_in) / steps, 1)
            remainder += early * np.array(self._remainder(0, 1, workspace)._replace(deficit=1.0))
        shift, modal_shift, excess, deficit = remainder
        return Transient(
            shift=modal_shift if mode_by_mode else shift,
            excess=excess,
            deficit=deficit,
            elapsed=max(burn_in, self.delay),
            slowest=self.chain.decays().min(),
        )

    def _remainder(self, burn_in: int, steps: int, workspace: Workspace) -> _Remainder:
        if self.chain.coupled:
            return _dense_remainder(self.chain, burn_in, steps)
        if (burn_in, steps) not in self._remainders:
            self._remainders[burn_in, steps] = _modal_remainder(self.chain, burn_in, steps, workspace)
        return self._remainders[burn_in, steps]

    def conditioning(self) -> tuple[float, float]:
        process = self.chain.process
        slowest, fastest = process._rate_range
        largest = np.abs(process._drift.eigenvalues).max() if self.chain.coupled else fastest
        return float(largest / slowest), float(1 / self.chain.decays().min())

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {name: getattr(self.chain, name) for name in _SETTINGS} | {"delay": self.delay}
        return settings, {name: getattr(self.chain.process, name) for name in _ARRAYS}

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        process = OrnsteinUhlenbeck(*(arrays[name] for name in _ARRAYS), multiplicities=arrays.get("multiplicities"))
        chain = Chain(process=process, start=arrays["start"], **{name: settings[name] for name in _SETTINGS})
        return cls(chain, settings["delay"])


def _modal_remainder(chain: Chain, burn_in: int, steps: int, workspace: Workspace) -> _Remainder:
    chain.process._require_stationary()
    shared = _memory(chain.unit_step.change, burn_in, steps) if chain.per_mode else None
    total = 0.0
    peaks = np.zeros(3)
    for modes in workspace.pieces(chain.size):
        part = chain.process._modes(modes, workspace)
        variances = chain.settled_variances(part)[1]
        kept, deficits = (
            map(workspace.put, shared) if shared else _memory(chain.transition(part).change, burn_in, steps)
        )
        if not variances.min() > 0:
            moving = variances > 0
            deficits = deficits * moving
            variances = library(variances).where(moving, variances, math.inf)
        offsets = farthest(workspace.put(chain.start[..., modes]) - part.forcing / part.drift) / variances**0.5
        shifts = offsets * kept
        total += float(shifts @ shifts)
        peaks = np.maximum(peaks, [float(each.max()) for each in (shifts, offsets**2 * deficits, deficits)])
    return _Remainder(math.sqrt(total), *peaks)


def _memory(change: Piece, burn_in: int, steps: int) -> tuple[Piece, Piece]:
    """The means of |Φ|ᵏ and of Φ²ᵏ over the sampled steps k."""
    xp = library(change)
    decays = -xp.log1p((change * (2 + change)).clip(min=-1 + 1e-15)) / 2

    def averaged(rates: Piece) -> Piece:
        geometric_sum = decay_integral(rates, steps) / decay_integral(rates, 1)
        return xp.exp(-rates * (burn_in + 1)) * geometric_sum / steps

    return averaged(decays), averaged(2 * decays)


def _dense_remainder(chain: Chain, burn_in: int, steps: int) -> _Remainder:
    """Whitened by the chain's law, Φ is a contraction. So each stretch of steps is bounded by its first."""
    law = chain.process._settled(chain.biasing_dt(chain.process))
    change = chain.transition(chain.process).change
    whiten = law._whitener()[0]
    if whiten.size == 0:
        return _Remainder(0.0, 0.0, 0.0, 0.0)
    offsets = np.atleast_2d(chain.start - law.mean).T
    memory = np.hstack([law.covariance @ whiten, offsets])  # Φᵏ times M^½ and the offsets
    power = change
    remaining = burn_in + 1
    while remaining:
        if remaining & 1:
            memory = memory + power @ memory
        power = 2 * power + power @ power
        remaining >>= 1
    sums = np.zeros(3)
    power = change
    length = 1
    while length <= steps:
        whitened = whiten.T @ memory
        shift = np.linalg.norm(whitened[:, whiten.shape[1] :], axis=0).max()
        terms = np.array([shift, shift**2, np.linalg.norm(whitened[:, : whiten.shape[1]], 2) ** 2])
        if terms.max() < 1e-6:
            break
        sums += min(length, steps - length + 1) * terms
        memory = memory + power @ memory
        power = 2 * power + power @ power
        length *= 2
    shift, excess, deficit = sums / steps
    return _Remainder(shift, shift, excess, deficit)
