"""What a verdict asks about a run's systematic errors.

Systematic errors worked out from a linear chain: the one that was run, or one that relaxes alike.

Systematic errors that a run measures of itself, where no theory says how fast it relaxes.

Two things show an unfinished burn-in. Paths that remember for long have time averages that differ widely, which
is the method of batch means. And a law that still moves differs between the run's halves, as in Geweke's (1992) test.

The two errors of a run that more paths do not shrink: the step's bias, and what is left of the start.

They only ever widen an interval; no estimate is corrected.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece, Workspace, farthest, library
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.laws.transition import decay_integral
from sde_sim.linalg import Axes

from .moments import FEWEST_GROUPS, Moments
from .planning.chain import Chain
from .planning.lengths import RunLength


@dataclass(frozen=True, kw_only=True)
class Transient:
    """What the start leaves in a run's averages, in the chain's standard deviations and variances."""

    shift: float  # of the mean
    excess: float  # variance added by the moving mean
    deficit: float  # variance not yet built up
    elapsed: int  # steps from which on it decays
    slowest: float  # the rate at which it does so, for a step
    lower_bound: bool = False  # the run was too short to show that rate, which may be slower still

    @property
    def size(self) -> float:
        return max(self.shift, self.excess, self.deficit)

    def advice(self, target: float, burn_in: int) -> str:
        """How to bring this down to the target."""
        if self.lower_bound:
            return "The run is too short to show that it has forgotten its start. Raise steps, with 4 paths or more."
        needed = self.elapsed + math.ceil((1 + math.log(max(self.size / target, 1.0))) / self.slowest)
        return f"The paths have not forgotten their start. Raise burn_in from {burn_in:,} to about {needed:,}."


@dataclass(frozen=True, eq=False)
class SystematicErrors(ABC):
    kind: ClassVar[str]  # in a saved run
    rough_step_bias = 0.0  # of a variance, where `settled_laws` cannot give it

    @abstractmethod
    def settled_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        """Where the dynamics settle in continuous time and where their steps do, along the simulated axes."""

    def settled_variances(self, moments: Moments, modes: slice, workspace: Workspace) -> tuple[Piece, Piece]:
        """Those laws' variances, for independent modes."""
        continuous, chain = self.settled_laws(moments, modes)
        return workspace.put(continuous.variances), workspace.put(chain.variances)

    @abstractmethod
    def initial_transient(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> Transient:
        """The shift is the mean's in its worst direction, or with `mode_by_mode` in its worst independent mode."""

    def conditioning(self) -> tuple[float, float]:
        """The fastest rate over the slowest, and the longest relaxation time in steps. They amplify rounding."""
        return 1.0, 1.0

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Settings for JSON, and arrays."""
        return asdict(self), {}

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        return cls(**settings)


@dataclass(frozen=True, eq=False)
class NoLaw(SystematicErrors):
    """For paths that never settle."""

    kind = "no law"

    reason: str

    def settled_laws(self, moments: Moments, modes: slice) -> NoReturn:
        self._refuse()

    def initial_transient(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise InputError(f"{self.reason} Read this run from its trajectories or its end states.")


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

    def initial_transient(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> Transient:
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


_SHORTEST_RUN = 8  # relaxation times; a shorter run takes them for less than they are
_FALSE_ALARM = 1e-3
_ROUNDING = 1e-13  # of the mean; a smaller spread is not motion


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasuredErrors(SystematicErrors):
    kind = "measured"

    memory: float  # the longest relaxation time, in steps
    distance: float  # from the start to the mean, in standard deviations
    mean_drift: float  # of the first half from the whole, beyond sampling error
    variance_drift: float
    delay: int  # steps during which the settings still change
    rough_step_bias: float = 0.0

    @classmethod
    def of(cls, whole: Moments, first_half: Moments, start: Array, lengths: RunLength, delay: int) -> Self:
        axes, moving = _moving_axes(whole)
        if whole.groups < FEWEST_GROUPS or not moving.any():
            return cls(memory=lengths.steps, distance=0.0, mean_drift=0.0, variance_drift=0.0, delay=delay)
        variances, variance_errors = (part[..., moving] for part in whole.variances_along(axes))
        early, early_errors = (part[..., moving] for part in first_half.variances_along(axes))

        def standardised(points: Array) -> Array:
            return axes.into(points)[..., moving] / np.sqrt(variances)

        shifts = standardised(first_half.mean - whole.mean)
        return cls(
            memory=max(
                float(integrated_autocorrelation_times(whole, lengths.paths, lengths.steps).max()), lengths.least_memory
            ),
            distance=float(np.abs(standardised(start - whole.mean)).max()),
            mean_drift=_beyond_noise(shifts, standardised(first_half.mean_errors - whole.mean_errors)),
            variance_drift=_beyond_noise(early / variances - 1, (early_errors - variance_errors) / variances),
            delay=delay,
        )

    def settled_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        """The run itself is the best guess at its law."""
        law = moments.part(modes).law()
        return law, law

    def initial_transient(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> Transient:
        def averaged(time: float) -> float:
            """The mean of exp(−k / time) over the sampled steps."""
            return math.exp(-max(burn_in - self.delay, 0) / time) * -math.expm1(-steps / time) * time / steps

        too_short = steps < _SHORTEST_RUN * self.memory
        unknown = 1.0 if too_short else min(max(self.delay - burn_in, 0) / steps, 1.0)
        drifting = max(self.mean_drift, self.variance_drift) > 0
        return Transient(
            shift=max(self.distance * averaged(self.memory), self.mean_drift),
            excess=max(self.distance**2 * averaged(self.memory / 2), self.variance_drift),
            deficit=max(averaged(self.memory / 2), self.variance_drift, unknown),
            elapsed=max(burn_in + drifting * steps, self.delay),
            slowest=1 / self.memory,
            lower_bound=too_short,
        )


def _moving_axes(moments: Moments) -> tuple[Axes, Array]:
    """The principal axes of the paths, and which of them have a spread."""
    variances, axes = moments.spread.eigen()
    return axes, variances > np.square(_ROUNDING * axes.into(moments.mean))


def integrated_autocorrelation_times(moments: Moments, paths: int, steps: int) -> Array:
    """The integrated autocorrelation time along each axis that moves, in steps. It cannot exceed about steps / 2."""
    axes, moving = _moving_axes(moments)
    if not moving.any():
        return np.ones(1)
    variances = axes.variances(moments.spread)[moving]
    mean_noise = np.square(axes.into(moments.mean_errors)[:, moving], dtype=float).sum(axis=0)
    return np.maximum(paths * steps * mean_noise / (2 * variances), 0.5)


def _beyond_noise(changes: Array, errors: Array) -> float:
    """How much of the largest change, or of their root mean square, sampling error cannot explain."""
    groups, count = errors.shape
    noise = np.square(errors, dtype=float).sum(axis=0)
    reach = -scipy.special.stdtrit(groups - 1, _FALSE_ALARM / (2 * count))
    largest = (np.abs(changes) - reach * np.sqrt(noise)).max()
    # Laurent and Massart's (2000) bound on a sum of squared normals, doubled as their variances are estimates.
    level = -math.log(_FALSE_ALARM)
    allowance = 4 * (math.sqrt(level * (noise @ noise)) + level * noise.max())
    pooled = (changes @ changes - noise.sum() - allowance) / count
    return float(max(largest, math.sqrt(max(pooled, 0.0))))


KINDS: dict[str, type[SystematicErrors]] = {kind.kind: kind for kind in (LinearErrors, MeasuredErrors, NoLaw)}
