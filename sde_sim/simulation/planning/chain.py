"""A linear process, cut into steps."""

import math
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.transition import Transition, euler_step
from sde_sim.linalg import COORDINATES, Axes
from sde_sim.simulation.moments import POOLED_ABOVE

from .lengths import Lengths, Pace, Request

_FASTEST_DECAY = 5.0  # beyond this, successive steps are independent anyway


@dataclass(frozen=True, kw_only=True, eq=False)
class Chain:
    process: OrnsteinUhlenbeck  # along `axes`
    start: Array  # one point, or one for each path
    method: str
    step_size: float  # dt; with per_mode, rate × dt
    per_mode: bool = False
    squarings: int = 0  # one solver step is 2^squarings Euler steps
    axes: Axes = COORDINATES
    euler_equivalent: float = 0.0  # for exact steps that model biased ones: the Euler step with that bias

    @property
    def size(self) -> int:
        return len(self.process.drift)

    @property
    def coupled(self) -> bool:
        return not self.process.is_diagonal

    @property
    def shortcut(self) -> str | None:
        taken = {"eigenbasis": self.axes.basis is not None, "per-mode steps": self.per_mode, "jumps": self.squarings}
        return " + ".join(name for name, used in taken.items() if used) or None

    def dt(self, modes: slice = slice(None)) -> float | Array:
        return self.step_size / self.process.drift[modes] if self.per_mode else self.step_size

    def biasing_dt(self, modes: slice = slice(None)) -> float | Array:
        """The Euler step whose stationary law the paths settle at."""
        return self.euler_equivalent if self.method == "exact" else self.dt(modes)

    def transition(self, modes: slice = slice(None)) -> Transition:
        process = self.process._modes(modes)
        if self.method == "exact":
            return process.transition(self.step_size)
        step = euler_step(process._drift.operator, process.forcing, process._noise, self.dt(modes))
        return step._squared(self.squarings)

    def _scaled_rates(self) -> Array:
        """Eigenvalue × dt for each mode; of very many, only the extremes."""
        values = self.process._drift.eigenvalues
        if values.size > POOLED_ABOVE and not self.coupled:
            values = np.array([values.min(), values.max()])
        return np.full(values.size, self.step_size) if self.per_mode else values * self.step_size

    def decays(self) -> Array:
        """−ln |Φ| for one solver step of each mode."""
        scaled = self._scaled_rates()
        if self.method == "exact":
            return np.minimum(scaled.real, _FASTEST_DECAY)
        shrinkage = np.maximum(np.abs(scaled) ** 2 - 2 * scaled.real, -0.9999)
        return np.minimum(np.ldexp(-np.log1p(shrinkage) / 2, self.squarings), _FASTEST_DECAY)

    def pace(self, strictness: float = 1.0) -> Pace:
        scaled = self._scaled_rates()
        share = 1.0 if self.per_mode else self.biasing_dt() / self.step_size
        biases = np.divide(np.abs(scaled) ** 2, 2 * scaled.real, out=np.zeros(scaled.size), where=scaled.real > 0)
        return Pace(
            decays=self.decays(),
            biases=share * biases,
            size=self.size,
            coupled=self.coupled,
            cost=1 + self.coupled * self.size / (16 if self.squarings else 40),
            strictness=strictness,
        )

    def lengths(self, pace: Pace, request: Request, delay: int = 0) -> Lengths:
        """`delay` counts the steps that pass before the paths follow this chain."""

        def burn_in() -> int:
            return delay + math.ceil(math.log(1e3 * (1 + self._distance()) / pace.strictness) / pace.decays.min())

        return pace.lengths(request, burn_in)

    def _distance(self) -> float:
        """A bound on how many noise scales the paths must travel, from the drift where they start."""
        process = self.process
        if not self.coupled:
            return math.sqrt(sum(map(self._squared_modal_distance, slices(self.size))))
        strengths = process._noise.eigen()[0]
        weakest = strengths[strengths > 0].min(initial=np.inf) / (2 * np.abs(process._drift.eigenvalues).max())
        pull = np.linalg.norm(process.forcing - process._drift.operator.apply(self.start), axis=-1).max()
        return float(pull / process.rates.min() / math.sqrt(weakest))

    def _squared_modal_distance(self, modes: slice) -> float:
        part = self.process._modes(modes)
        noise = part._noise.array
        pull = np.atleast_2d(np.abs(part.forcing - part.drift * self.start[..., modes])).max(axis=0)
        return float(2 * np.divide(pull**2, part.drift * noise, out=np.zeros(noise.size), where=noise > 0).sum())
