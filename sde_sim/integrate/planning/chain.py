"""A linear process, cut into steps.

Choosing a linear process's step, and the mildest shortcut that brings its work within reach.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.workspace import HOST, Piece, Workspace, farthest, library
from sde_sim.integrate.moments import POOLED_ABOVE
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.laws.transition import Transition, euler_step
from sde_sim.linalg import COORDINATES, Axes, Diagonal, RotatedAxes

from .lengths import MixingEstimate, Request, RunLength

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

    def biasing_dt(self, part: OrnsteinUhlenbeck) -> float | Piece:
        """The Euler step at whose stationary law the paths settle, for the process or some of its modes."""
        if self.method == "exact":
            return self.euler_equivalent
        return self.step_size / part.drift if self.per_mode else self.step_size

    def settled_variances(self, part: OrnsteinUhlenbeck) -> tuple[Piece, Piece]:
        """Of some independent modes: in continuous time, and under these steps."""
        continuous = part._noise.array / (2 * part.drift)
        if self.per_mode:
            return continuous, continuous * (1 / (1 - self.step_size / 2))
        return continuous, continuous / (1 - self.biasing_dt(part) / 2 * part.drift)

    def transition(self, part: OrnsteinUhlenbeck) -> Transition:
        """One solver step of the process, or of some of its modes."""
        if self.method == "exact":
            return part.transition(self.step_size)
        if not self.per_mode:
            step = euler_step(part._drift.operator, part.forcing, part._noise, self.step_size)
            return step._squared(self.squarings)
        unit = self.unit_step
        times = 1 / part.drift
        return Transition(
            library(times).full_like(times, unit.change.item()),
            unit.offset.item() * times * part.forcing,
            unit.covariance.item() * times * part._noise.array,
        )

    @cached_property
    def unit_step(self) -> Transition:
        """Of a mode whose rate, forcing and noise are 1. With per-mode steps all modes are this one, rescaled."""
        one = np.ones(1)
        return euler_step(Diagonal(one), one, Diagonal(one), self.step_size)._squared(self.squarings)

    def _scaled_rates(self) -> Array:
        """Eigenvalue × dt for each mode; of very many, only the extremes."""
        values = self.process._drift.eigenvalues
        if values.size > POOLED_ABOVE and not self.coupled:
            values = np.array(self.process._rate_range)
        return np.full(values.size, self.step_size) if self.per_mode else values * self.step_size

    def decays(self) -> Array:
        """−ln |Φ| for one solver step of each mode."""
        scaled = self._scaled_rates()
        if self.method == "exact":
            return np.minimum(scaled.real, _FASTEST_DECAY)
        shrinkage = np.maximum(np.abs(scaled) ** 2 - 2 * scaled.real, -0.9999)
        return np.minimum(np.ldexp(-np.log1p(shrinkage) / 2, self.squarings), _FASTEST_DECAY)

    def pace(self, strictness: float = 1.0) -> MixingEstimate:
        scaled = self._scaled_rates()
        share = 1.0 if self.per_mode else self.biasing_dt(self.process) / self.step_size
        biases = np.divide(np.abs(scaled) ** 2, 2 * scaled.real, out=np.zeros(scaled.size), where=scaled.real > 0)
        return MixingEstimate(
            decays=self.decays(),
            biases=share * biases,
            size=self.size,
            coupled=self.coupled,
            cost=1 + self.coupled * self.size / (16 if self.squarings else 40),
            strictness=strictness,
        )

    def lengths(self, pace: MixingEstimate, request: Request, delay: int = 0, workspace: Workspace = HOST) -> RunLength:
        """`delay` counts the steps that pass before the paths follow this chain."""

        def burn_in() -> int:
            distance = self._distance(workspace)
            return delay + math.ceil(math.log(1e3 * (1 + distance) / pace.strictness) / pace.decays.min())

        return pace.lengths(request, burn_in)

    def _distance(self, workspace: Workspace) -> float:
        """A bound on how many noise scales the paths must travel, from the drift where they start."""
        process = self.process
        if not self.coupled:
            return math.sqrt(sum(self._squared_distance(modes, workspace) for modes in workspace.pieces(self.size)))
        strengths = process._noise.eigen()[0]
        weakest = strengths[strengths > 0].min(initial=np.inf) / (2 * np.abs(process._drift.eigenvalues).max())
        pull = np.linalg.norm(process.forcing - process._drift.operator.apply(self.start), axis=-1).max()
        return float(pull / process.rates.min() / math.sqrt(weakest))

    def _squared_distance(self, modes: slice, workspace: Workspace) -> float:
        part = self.process._modes(modes, workspace)
        pull = farthest(part.forcing - part.drift * workspace.put(self.start[..., modes]))
        noise = part._noise.array
        if not noise.min() > 0:
            noise = library(noise).where(noise > 0, noise, math.inf)
        return 2 * float((pull**2 / (part.drift * noise)).sum())


_PLAIN_STEP = 0.02  # rate × dt of the fastest mode: a variance bias of 1%
_JUMP = 0.5  # rate × time of the slowest mode in one jump; a longer one would only sample a Lyapunov solution
_STEP_IN_JUMP = 0.002  # Euler steps inside a jump are free, so they are short: a bias of 0.1%
_PLAIN_WORK = 4e9
_DENSE_WORK = 3e10


def plan_linear(
    process: OrnsteinUhlenbeck, start: Array, request: Request, workspace: Workspace = HOST
) -> tuple[Chain, RunLength]:
    if process._rate_range[0] < 0 or None in (request.dt, request.steps, request.burn_in):
        process._require_stationary()
    strictness = request.strictness
    if request.method == "exact":
        dt = request.dt or _JUMP / process._rate_range[0]
    else:
        dt = process._stable_step(request.dt or strictness * _PLAIN_STEP / 2 * process.max_stable_dt)
    chain = Chain(process=process, start=start, method=request.method, step_size=float(dt))
    pace = chain.pace(strictness)
    if request.shortcuts and request.method == "euler" and pace.work > _PLAIN_WORK:
        chain = _with_shortcut(chain, strictness)
        pace = chain.pace(strictness)
    if request.steps is None:
        remedies = ["Give steps", *["raise tolerance"] * (strictness < 1)]
        remedies += ['allow a shortcut (no dt, no record_every, shortcut="auto")'] * (not request.shortcuts)
        pace.require_affordable(", or ".join(remedies))
    return chain, chain.lengths(pace, request, workspace=workspace)


def _with_shortcut(chain: Chain, strictness: float) -> Chain:
    process = chain.process
    in_jump = strictness * _STEP_IN_JUMP
    if not chain.coupled:
        per_mode = replace(chain, per_mode=True, step_size=strictness * _PLAIN_STEP)
        return per_mode if per_mode.pace(strictness).work <= _PLAIN_WORK else _with_jumps(per_mode, _JUMP, in_jump)
    jumps = _with_jumps(chain, _JUMP / process.rates.min(), in_jump / 2 * process.max_stable_dt)
    if jumps.pace(strictness).work <= _DENSE_WORK or process._drift.symmetric_axes is None:
        return jumps
    rates, basis = process._drift.symmetric_axes
    noise = process._noise.seen_from(basis)
    if not noise.is_uncorrelated(1e-6):
        return jumps
    variances = noise.diagonal()
    spreads = np.sqrt(np.where(variances > 1e-14 * len(rates) * variances.max(), variances, 0.0))
    axes = RotatedAxes(basis)
    modes = OrnsteinUhlenbeck(rates, spreads, axes.into(process.forcing))
    return _with_shortcut(replace(chain, process=modes, start=axes.into(chain.start), axes=axes), strictness)


def _with_jumps(chain: Chain, length: float, longest_step: float) -> Chain:
    squarings = math.ceil(math.log2(length / longest_step))
    return replace(chain, squarings=squarings, step_size=math.ldexp(length, -squarings))
