"""The times that the paths took to leave.

How long paths take to leave a region.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary, warn
from sde_sim.errors import AssumptionWarning, InputError
from sde_sim.integrate.array_problems import array_problem
from sde_sim.integrate.blocks import even_edges
from sde_sim.integrate.driver import Block, drive
from sde_sim.integrate.events import Limits
from sde_sim.integrate.options import core_count, optional_count, seed_and_key, starting_points
from sde_sim.integrate.planning.lengths import WORK_LIMIT
from sde_sim.integrate.sde import Diffusion
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.optimizers import Optimizer, require_optimizer
from sde_sim.problems import Objective, Quadratic
from sde_sim.problems.problem import checked_tail_index

if TYPE_CHECKING:
    from .passage import Escaping, Passages


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Escape:
    """Times are a process's own, or an optimizer's steps. If any path is censored, `mean` is only a lower bound."""

    times: Array  # one for each path; a censored path's is `max_time`
    escaped: Array  # for each path, whether it left
    max_time: float  # for how long the paths would have been watched
    dt: float | None  # None for an optimizer
    backend: str  # "numba" for the fused kernel, or "arrays"
    seed: int | None
    optimizer: str | None
    notes: tuple[str, ...]

    @property
    def censored(self) -> int:
        """How many paths were still inside at `max_time`."""
        return int((~self.escaped).sum())

    @property
    def mean(self) -> float:
        return float(self.times.mean())

    @property
    def standard_error(self) -> float:
        paths = len(self.times)
        return float(self.times.std(ddof=1) / math.sqrt(paths)) if paths > 1 else math.inf

    @property
    def interval(self) -> tuple[float, float]:
        """Holds the mean with 95% confidence. It has no upper end if any path is censored."""
        reach = self.standard_error * float(scipy.special.stdtrit(max(len(self.times) - 1, 1), 0.975))
        return max(self.mean - reach, 0.0), math.inf if self.censored else self.mean + reach

    def __repr__(self) -> str:
        median = float(np.median(np.where(self.escaped, self.times, np.inf)))
        unit = " steps" * (self.dt is None)
        error = f" +/- {self.standard_error:.2g}" * bool(self.escaped.any())
        rows = {
            "mean time": f"{'at least ' * bool(self.censored)}{self.mean:.5g}{error}{unit}",
            "median": f"{median:.5g}{unit}" if math.isfinite(median) else f"over {self.max_time:.5g}{unit}",
            "censored": f"{self.censored:,} at {self.max_time:.6g}{unit}" if self.censored else "none",
            "dt": self.dt,
            "back end": self.backend,
            "seed": None if self.seed is None else str(self.seed),
        }
        return "\n  Note: ".join([summary(f"Escape of {len(self.times):,} paths", rows), *self.notes])


_PATHS = 1024
_TILE = 128  # paths that the fused kernel steps together
_DEFAULT_WORK = 3e10  # in diagonal updates: about half a minute on one core
_STEP_SHARE = 0.01  # of the fastest relaxation time, for a default step
_LARGEST_BIAS = 0.05
_FEWEST_STEPS = 20  # in a mean escape
_BYTES_PER_STATE = 400


def escape(
    subject: Diffusion | OrnsteinUhlenbeck | Quadratic | Objective,
    optimizer: Optimizer | None = None,
    *,
    x0: ArrayLike | None = None,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    radius: float | None = None,
    loss_above: float | None = None,
    loss: Quadratic | Objective | None = None,
    dt: float | None = None,
    paths: int | None = None,
    max_time: float | None = None,
    tail_index: float | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    rng: Seed = None,
) -> Escape:
    """The times at which a process, or an optimizer on a problem, first leaves a region. An optimizer's are in steps.

    - `lower`, `upper`: limits for every coordinate, or one for each, which may be infinite.
    - `radius`: of a ball about x0.
    - `loss_above`: a level of the problem's loss, which for a quadratic is zero at its minimum. A process needs `loss`.
    - `dt`: a process's step. Crossings between steps are counted, so the error is of order dt, and not √dt.
    - `max_time`: paths still inside then are `censored`. By default it allows about half a minute's work.
    - `tail_index`: as in `run_optimizer`.

    >>> well = Diffusion(drift=lambda x: x - x**3, diffusion=0.5, dim=1)
    >>> out = escape(well, x0=-1, upper=0, dt=0.01, paths=4000, rng=0)
    >>> 17 < out.mean < 20, out.censored
    (True, 0)
    """
    from . import setups

    limits = Limits(lower=lower, upper=upper, radius=radius, loss_above=loss_above)
    paths = optional_count("paths", paths)
    threads = optional_count("threads", threads) or core_count()
    max_time = None if max_time in (None, math.inf) else check.number("max_time", max_time, above=0)
    seed, key = seed_and_key(rng)
    generator = np.random.default_rng(key)
    stepping = None
    if isinstance(subject, Diffusion | OrnsteinUhlenbeck):
        if optimizer is not None or tail_index is not None:
            raise InputError("An optimizer and a tail_index go with a problem, and this is a process. Leave them out.")
        own_start = np.zeros(subject.dim) if isinstance(subject, Diffusion) else subject.start
        start, paths = starting_points(x0, own_start, paths)
        dt = _checked_step(subject, dt)
        region = limits.region(start, setups.loss_of(loss, start))
        stepping = setups.stepping(subject, start, dt)
        starts = _for_each_path(start, paths)
        dynamics = setups.process_escaping(stepping, region, starts, generator, threads)
    elif isinstance(subject, Quadratic | Objective):
        require_optimizer(optimizer, settling=False)
        assert optimizer is not None
        if dt is not None or loss is not None:
            raise InputError("An optimizer takes its own steps on the problem's own loss. Leave out dt and loss.")
        problem, start, paths = array_problem(subject, optimizer, x0, paths, checked_tail_index(tail_index))
        starts = _for_each_path(start, paths)
        dynamics = setups.optimizer_escaping(
            subject, problem, optimizer, limits.region(start, problem), starts, generator
        )
    else:
        raise InputError(
            f"escape takes a Diffusion or a linear SDE, or a problem and an optimizer, not a {type(subject).__name__}."
        )
    wanted = math.inf if max_time is None else math.ceil(min(max_time / (dt or 1), 1e18) * (1 - 1e-12))
    found = _watch(dynamics, starts.shape, wanted, progress)
    cut_short = found.watched < wanted and bool(np.isinf(found.left_in).any())
    limit = found.watched * (dt or 1.0) if cut_short else max_time or math.inf
    # A crossing is dated to the middle of its step.
    times = found.left_in + 1 if dt is None else (found.left_in + 0.5) * dt
    escaped = np.isfinite(times) & (times <= limit)
    notes = _censoring_notes(int((~escaped).sum()), cut_short, max_time, _longest(dynamics, len(starts)) * (dt or 1))
    if stepping is not None:
        mean_steps = float(np.minimum(found.left_in + 0.5, found.watched).mean())
        notes += _step_notes(stepping.time_bias(np.r_[starts[:8], found.last_inside[:8]], mean_steps), mean_steps)
    for note in notes:
        warn(note, AssumptionWarning)
    return Escape(
        times=frozen(np.minimum(times, limit)),
        escaped=frozen(escaped),
        max_time=limit,
        dt=dt,
        backend=dynamics.backend,
        seed=seed,
        optimizer=optimizer.name if optimizer else None,
        notes=tuple(notes),
    )


def _checked_step(process: Diffusion | OrnsteinUhlenbeck, dt: float | None) -> float:
    if dt is not None:
        return check.number("dt", dt, above=0)
    if isinstance(process, Diffusion) or not math.isfinite(process.max_stable_dt) or process.max_stable_dt <= 0:
        raise InputError("Nothing says how fast this process moves. Give dt.")
    return _STEP_SHARE * process.max_stable_dt / 2


def _for_each_path(start: Array, paths: int | None) -> Array:
    shape = paths or _PATHS, start.shape[-1]
    require_memory(_BYTES_PER_STATE * math.prod(shape), f"{shape[0]:,} paths in d = {shape[1]:,}", "Lower paths")
    return np.broadcast_to(start, shape)


def _longest(dynamics: "Escaping", paths: int) -> float:
    """The most steps that are run as given."""
    return WORK_LIMIT / (dynamics.overhead + dynamics.cost * max(paths, _TILE))


def _watch(dynamics: "Escaping", shape: tuple[int, ...], wanted: float, progress: bool | None) -> "Passages":
    """The limits depend on neither the machine nor the threads."""
    from .passage import FirstPassage

    paths, size = shape
    fused = dynamics.backend == "numba"
    steps = wanted
    work = math.inf
    if wanted > _longest(dynamics, paths):
        # The fused kernel's blocks cannot share a budget, so each gets as many steps as all paths could afford.
        steps = min(wanted, math.ceil(_DEFAULT_WORK / dynamics.cost / (max(paths, _TILE) if fused else 1)))
        work = _DEFAULT_WORK
    tiles = -(-paths // _TILE)
    edges = np.minimum(_TILE * even_edges(tiles, min(dynamics.workers, tiles)), paths)
    blocks = [Block(slice(0, size), edges[index : index + 2]) for index in range(len(edges) - 1)]
    observer = FirstPassage((paths, size), int(steps), work, first_look=256 if fused else 1)
    drive(
        dynamics.leavers,
        [observer],
        blocks,
        steps=int(steps),
        activity=dynamics.activity,
        workers=dynamics.workers,
        session=dynamics.session,
        progress=progress,
    )
    return observer.result()


def _censoring_notes(censored: int, cut_short: bool, max_time: float | None, longest: float) -> list[str]:
    if not censored:
        return []
    note = f"{censored:,} of the paths had not left, so the mean is only a lower bound. "
    if not cut_short:
        return [note + "Raise max_time."]
    cause = (
        "The default work was spent"
        if max_time is None
        else f"max_time = {max_time:g} was cut short, as it could take hours"
    )
    return [
        note + f"{cause}. A max_time up to {0.99 * longest:.3g} is run as given, and a longer one with fewer paths."
    ]


def _step_notes(bias: float, mean_steps: float) -> list[str]:
    if bias > _LARGEST_BIAS:
        return [f"The step size alone may change the times by some {min(bias, 1):.0%}. Lower dt, and compare."]
    if mean_steps < _FEWEST_STEPS:
        return [f"A path takes only {mean_steps:.1f} steps on average, which is too coarse. Lower dt."]
    return []
