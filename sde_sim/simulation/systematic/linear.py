"""Systematic errors worked out from a linear chain: the one that was run, or one that relaxes alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.transition import decay_integral
from sde_sim.simulation.moments import Moments
from sde_sim.simulation.planning.chain import Chain

from .base import SystematicErrors, Transient

_SETTINGS = ("method", "step_size", "per_mode", "squarings", "euler_equivalent")
_ARRAYS = ("drift", "diffusion", "forcing")


class _Remainder(NamedTuple):
    shift: float
    excess: float
    deficit: float


@dataclass(frozen=True, eq=False)
class LinearErrors(SystematicErrors):
    kind = "linear"

    chain: Chain
    delay: int = 0  # steps that pass before the paths follow the chain

    def settled_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        process = self.chain.process._modes(modes)
        dt = self.chain.biasing_dt(modes)
        continuous = process._settled(0.0)
        return continuous, process._settled(dt) if np.any(dt) else continuous

    def leftover(self, burn_in: int, steps: int, mode_by_mode: bool) -> Transient:
        shift, excess, deficit = self._remainder(max(burn_in - self.delay, 0), steps, mode_by_mode)
        if burn_in < self.delay:
            # Until the delay is over, the paths may as well be where they started.
            early = min((self.delay - burn_in) / steps, 1)
            first = self._remainder(0, 1, mode_by_mode)
            shift += early * first.shift
            excess += early * first.excess
            deficit += early
        slowest = self.chain.decays().min()
        return Transient(shift=shift, excess=excess, deficit=deficit, elapsed=max(burn_in, self.delay), slowest=slowest)

    def _remainder(self, burn_in: int, steps: int, mode_by_mode: bool) -> _Remainder:
        if self.chain.coupled:
            return _dense_remainder(self.chain, burn_in, steps)
        parts = np.array([_modal_remainder(self.chain, modes, burn_in, steps) for modes in slices(self.chain.size)])
        shift, _, excess, deficit = parts.max(axis=0)
        return _Remainder(shift if mode_by_mode else math.sqrt(parts[:, 1].sum()), excess, deficit)

    def conditioning(self) -> tuple[float, float]:
        rates = self.chain.process._drift.eigenvalues
        return float(np.abs(rates).max() / rates.real.min()), float(1 / self.chain.decays().min())

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {name: getattr(self.chain, name) for name in _SETTINGS} | {"delay": self.delay}
        return settings, {name: getattr(self.chain.process, name) for name in _ARRAYS}

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        process = OrnsteinUhlenbeck(*(arrays[name] for name in _ARRAYS), multiplicities=arrays.get("multiplicities"))
        chain = Chain(process=process, start=arrays["start"], **{name: settings[name] for name in _SETTINGS})
        return cls(chain, settings["delay"])


def _modal_remainder(chain: Chain, modes: slice, burn_in: int, steps: int) -> tuple[float, float, float, float]:
    """The largest shift, the sum of the squared shifts, the largest excess and the largest deficit."""
    law = chain.process._modes(modes)._settled(chain.biasing_dt(modes))
    change = chain.transition(modes).change
    moving = law.variances > 0
    offsets = np.atleast_2d(np.abs(chain.start[..., modes] - law.mean)).max(axis=0)[moving]
    offsets /= np.sqrt(law.variances[moving])
    decays = -np.log1p(np.maximum(change * (2 + change), -1 + 1e-15))[moving] / 2

    def averaged(rates: Array) -> Array:
        """The mean of exp(−rate k) over the sampled steps."""
        geometric_sum = decay_integral(rates, steps) / decay_integral(rates, 1)
        return np.exp(-rates * (burn_in + 1)) * geometric_sum / steps

    shifts = offsets * averaged(decays)
    deficits = averaged(2 * decays)
    return shifts.max(initial=0), shifts @ shifts, (offsets**2 * deficits).max(initial=0), deficits.max(initial=0)


def _dense_remainder(chain: Chain, burn_in: int, steps: int) -> _Remainder:
    """Whitened by the chain's law, Φ is a contraction. So each stretch of steps is bounded by its first."""
    law = chain.process._settled(chain.biasing_dt())
    change = chain.transition().change
    whiten = law._whitener()[0]
    if whiten.size == 0:
        return _Remainder(0.0, 0.0, 0.0)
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
    return _Remainder(*(sums / steps))
