"""How many paths and steps make a comparison decisive, and whether that is affordable.

How many samples make a default comparison decisive, judged from the rates alone.

These mirror the intervals of `analysis`; validation/calibration.py measures how well.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.text import duration
from sde_sim.errors import InputError
from sde_sim.integrate.moments import POOLED_ABOVE, group_count

TOLERANCE = 0.05  # the default steps suit this one, and shrink in proportion to a tighter one
# Work is counted in diagonal updates, about a nanosecond each, so a plan is the same on every machine.
WORK_LIMIT = 1e12
MAX_THINNING = 32
_SLOWEST = 1e-30  # of the decays; a slower one is as unaffordable, and would overflow


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the caller fixed. None is ours to choose."""

    paths: int | None
    steps: int | None
    burn_in: int | None
    dt: float | None = None
    method: str = "euler"
    shortcuts: bool = False
    tolerance: float = TOLERANCE

    @property
    def strictness(self) -> float:
        """The tolerance aimed at over the default one, at most 1."""
        return min(self.tolerance / TOLERANCE, 1.0)


@dataclass(frozen=True, kw_only=True)
class RunLength:
    paths: int
    steps: int
    burn_in: int
    thinning: int = 1  # a back end may observe only every stride-th step
    period: int = 1  # after this many steps, the observations have met every part of a repeating law equally
    least_memory: float = 0.0  # a relaxation time, in steps, that the run's own paths may not show

    def whole_periods(self, steps: int) -> int:
        """As many of these steps as make whole periods; all of them if they make none."""
        return steps - steps % self.period or steps


def thinning_within(steps: int, wanted: int) -> int:
    """Even a short run is observed several times."""
    return min(wanted, max(steps // 8, 1))


def default_paths(size: int, coupled: bool) -> int:
    if coupled or size < 8:
        return 512
    return 4 if size > POOLED_ABOVE else 256


@dataclass(frozen=True, kw_only=True, eq=False)
class MixingEstimate:
    """How fast the paths forget, and what a step costs."""

    decays: Array  # −ln |Φ| for one step of each mode; of very many, only the extremes
    biases: Array  # what the step size adds to each of those modes' variance
    size: int
    coupled: bool
    cost: float  # of one update
    strictness: float = 1.0

    @property
    def thinning(self) -> int:
        """Neighbouring steps are nearly equal, so observing a few in each relaxation time loses little."""
        return int(np.clip(0.25 / max(self.decays.min(), 1e-9), 1, MAX_THINNING))

    def path_steps(self, paths: int) -> float:
        groups = group_count(paths, self.size, self.coupled)
        biases = self.biases / self.strictness
        needed = observations_needed(
            self.thinning * np.maximum(self.decays, _SLOWEST), biases, self.size, self.coupled, groups
        )
        return self.thinning * needed / self.strictness**2

    @property
    def work(self) -> float:
        return self.path_steps(default_paths(self.size, self.coupled)) * self.size * self.cost

    def require_affordable(self, remedy: str) -> None:
        if self.work > WORK_LIMIT:
            raise InputError(
                f"The slowest mode relaxes in {1 / max(self.decays.min(), _SLOWEST):.3g} steps. A decisive run needs "
                f"the work of {self.work:.1e} updates, roughly {duration(1e-9 * self.work)} on one core, which is "
                f"over the limit of {WORK_LIMIT:.0e} for a length that you did not choose. {remedy}."
            )

    def lengths(self, request: Request, burn_in_needed: Callable[[], int]) -> RunLength:
        paths = request.paths or default_paths(self.size, self.coupled)
        steps = request.steps or math.ceil(self.path_steps(paths) / paths)
        burn_in = request.burn_in
        if burn_in is None:
            burn_in = burn_in_needed()
            if (work := float(burn_in) * paths * self.size * self.cost) > WORK_LIMIT:
                raise InputError(
                    f"The slowest mode needs a burn-in of {burn_in:.1e} steps, or {work:.1e} updates, over the limit "
                    f"of {WORK_LIMIT:.0e} for a length that you did not choose. Give burn_in, or longer steps."
                )
        return RunLength(paths=paths, steps=steps, burn_in=burn_in, thinning=thinning_within(steps, self.thinning))


_ROOM = 0.047  # the default tolerance, less its asymmetry as a ratio and the burn-in's remainder
_POOLED_SAMPLES = 2000


def observations_needed(decays: Array, biases: Array, size: int, dense: bool, groups: int) -> float:
    """Paths × observations, for modes that decay by exp(−decays) between observations."""
    room = _ROOM - np.minimum(biases, 0.02)
    variance_noise = 2 / np.tanh(decays)  # the relative variance of a variance, times the observations
    freedom = max(groups, 4) - 1
    if dense:
        return _for_matrix(decays, variance_noise, room, freedom)
    if size > POOLED_ABOVE:
        # The spread of the errors over the modes must be known to a tenth of the tolerance.
        return float(variance_noise.max() * max(_POOLED_SAMPLES / 2, 13 / (room.min() / 10) ** 2 / math.sqrt(size)))
    reach = -scipy.special.stdtrit(freedom, 0.0025 / size) - 1.15 * scipy.special.ndtri(0.0005 / size)
    return max(float((variance_noise * (reach / room) ** 2).max()), _for_mean(decays, freedom))


def _for_matrix(decays: Array, variance_noise: Array, room: Array, freedom: int) -> float:
    # A random symmetric matrix has a norm of about twice its rows' length. It counts once for
    # the error and once for the interval.
    extremes = [int(decays.argmin()), int(decays.argmax())]
    rows = np.sqrt((1 / np.tanh(np.add.outer(decays[extremes], decays) / 2)).sum(axis=1))
    reach = 4 * rows + (2 - 1.2 * scipy.special.stdtrit(freedom, 0.005)) * np.sqrt(variance_noise[extremes])
    return float(((reach / room[extremes]) ** 2).max())


def _for_mean(decays: Array, freedom: int) -> float:
    noise = 1 / np.tanh(decays / 2)
    noise *= (scipy.special.stdtrit(freedom, 0.0025) / scipy.special.ndtri(0.0025)) ** 2
    largest = noise.max() * (1 + math.sqrt(4 * math.log(noise.size) / freedom))  # as the noisiest estimate has it
    total = float(noise @ noise)
    limit = _ROOM**2
    needed = float(noise.max())
    while True:
        chance = 2 * math.sqrt(4 * total) / needed + 8 * noise.max() / needed
        if chance + 2 * math.sqrt(6 * (total / needed**2 + 2 * limit * largest / needed)) <= limit:
            return needed
        needed *= 1.05
