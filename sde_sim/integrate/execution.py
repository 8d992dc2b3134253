"""From a `RunPlan` to a `Run`: cutting it into blocks, choosing its observers, and checking that it fits in memory."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim._support.notes import Note
from sde_sim.laws.gaussian import UNKNOWN, Provenance
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.linalg import COORDINATES, Axes
from sde_sim.optimizer_runs.control_variates import ControlVariates
from sde_sim.optimizers.averaging import Average

from .autocorrelation import LaggedProducts
from .backends.protocol import Launcher
from .driver import Block, Observer, PathEnsemble
from .moments import Moments, group_count
from .observations import MeansAtSteps, Observation, ObservedFunction, TimeAverage
from .observers import Quantiles, StreamedMoments, Trajectories, error_dtype
from .options import RunOptions
from .planning.lengths import RunLength
from .run import Run, Statistics
from .systematic_errors import MeasuredErrors, NoLaw, SystematicErrors

_MOST_FINAL_VALUES = 2**24  # By default, more end states than this are not kept.
_BYTES_PER_STATE = 160  # of a block that is being stepped, with its set-up
_VARIANCES_ONLY = (
    "The coordinates act on each other, but are too many for a covariance matrix, so only their variances were kept."
)


class Review(NamedTuple):
    step_bias: float = 0.0  # the largest relative error that the step size is known to leave
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class RunPlan:
    """Everything about a run, decided before its first step."""

    # What to step.
    launcher: Launcher[PathEnsemble]
    start: Array  # one point, or one for each path
    length: RunLength
    options: RunOptions
    activity: str = "Simulating"  # for the progress display

    # What to measure, beyond what the options ask for.
    errors: SystematicErrors | None = None  # Without this model of them, the run measures its own.
    last_change: int = 0  # the step at which a schedule last changes a setting
    observers: tuple[Observer[PathEnsemble, object], ...] = ()
    review: Callable[[], Review] = Review  # It is called after the last step, to judge what those observers saw.
    control_variates: ControlVariates | None = None
    has_quantiles: bool = False
    linear_process: OrnsteinUhlenbeck | None = None  # for the closed form of the autocorrelation

    # How the result describes the run.
    method: str
    dt: float
    times: Callable[[range], Array] | None = None  # from steps to their times, where those are not multiples of dt
    average: Average | None = None
    rates: Array | None = None  # With per-mode steps, dt is divided by these.
    shortcut: str | None = None
    jump: int = 1
    axes: Axes = COORDINATES  # along which the paths are stepped
    multiplicities: Array | None = None
    provenance: Provenance = UNKNOWN
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return int(self.start.shape[-1])

    @property
    def observed_size(self) -> int:
        """The number of coordinates whose moments are summed. Control variates need the noise's too."""
        return self.size if self.control_variates is None else 2 * self.size

    @property
    def group_edges(self) -> Array:
        """The first path of each group, and then the number of paths."""
        paths = self.length.paths
        return even_edges(paths, group_count(paths, self.size, self.launcher.coupled))


def execute(plan: RunPlan) -> Run:
    """Step the paths past the observers that the plan calls for, and gather what they saw."""
    options = plan.options
    length = plan.length
    edges = plan.group_edges
    end = length.total_steps
    recorded_steps = range(length.burn_in, end + 1, options.record_every) if options.record_every else range(0)
    keep_final = options.keep_final
    if keep_final is None:
        keep_final = length.paths * plan.size <= _MOST_FINAL_VALUES
    kept_steps = range(0) if options.observe else recorded_steps
    if options.observe:
        plan = replace(plan, launcher=replace(plan.launcher, whole_points=True))
    _require_memory(plan, len(kept_steps), keep_final)

    observed_steps = length.whole_periods(length.steps)
    begin = end - observed_steps
    trajectories = Trajectories(kept_steps, length.paths, plan.size)
    final = Trajectories(range(end, end + 1) if keep_final else range(0), length.paths, plan.size)
    whole_run = StreamedMoments(begin, end, plan.observed_size, edges)
    first_half = StreamedMoments(None, begin + length.whole_periods((observed_steps + 1) // 2), plan.size, edges)
    functions = {name: _function_observer(plan, name, recorded_steps, begin) for name in options.observe}
    observers: list[Observer[PathEnsemble, object]] = [trajectories, final, *functions.values()]
    observers += [whole_run, *plan.observers]
    if plan.errors is None:  # Geweke's test then compares the first half with the whole.
        observers.append(first_half)
    lagged = quantiles = None
    if options.max_lag:
        time_unit = 1.0 if plan.method == "optimizer" else plan.dt
        lagged = LaggedProducts(options.max_lag, length, plan.size, edges, time_unit, plan.linear_process)
        observers.append(lagged)
    if plan.has_quantiles:
        quantiles = Quantiles(length, plan.size)
        observers.append(quantiles)
    _step_paths(plan, observers)
    step_bias, notes = plan.review()

    moments = whole_run.result()
    if plan.control_variates is not None:
        moments = plan.control_variates.corrected(moments)
    moments = replace(moments, axes=plan.axes)
    errors = plan.errors
    if plan.launcher.drops_correlations:
        errors = NoLaw(_VARIANCES_ONLY)
        notes += (_VARIANCES_ONLY,)
    if errors is None:
        errors = MeasuredErrors.from_halves(
            moments, first_half.result(), plan.start, length, plan.last_change, step_bias
        )
    autocorrelation = lagged.result() if lagged else None
    return Run(
        final=plan.axes.out_of(final.result()[0]) if keep_final else None,
        times=_times(plan, recorded_steps),
        trajectories=trajectories.result() if kept_steps else None,
        observed={name: observer.result() for name, observer in functions.items()},
        average=plan.average.given if plan.average else None,
        autocorrelation=autocorrelation,
        quantiles=quantiles.result() if quantiles else None,
        paths=length.paths,
        steps=length.steps,
        burn_in=length.burn_in,
        method=plan.method,
        shortcut=plan.shortcut,
        jump=plan.jump,
        backend=plan.launcher.backend,
        device=plan.launcher.device,
        dtype=plan.launcher.dtype,
        seed=options.seed,
        optimizer=plan.provenance.optimizer,
        seconds=time.perf_counter() - options.began,
        notes=tuple(map(Note, plan.notes + notes)) + (autocorrelation.notes if autocorrelation else ()),
        step_size=plan.dt,
        rates=plan.rates,
        start=plan.start,
        multiplicities=plan.multiplicities,
        provenance=plan.provenance,
        find_statistics=partial(Statistics, moments, errors),
    )


def _function_observer(plan: RunPlan, name: str, recorded: range, begin: int) -> Observer[PathEnsemble, Observation]:
    function = ObservedFunction(name, plan.options.observe[name], plan.axes, plan.start)
    if recorded:
        return MeansAtSteps(function, recorded, plan.group_edges)
    return TimeAverage(function, range(begin + 1, plan.length.total_steps + 1), plan.length.paths, plan.options.key)


def _times(plan: RunPlan, steps: range) -> Array | None:
    if not steps:
        return None
    return np.array(steps) * plan.dt if plan.times is None else plan.times(steps)


def uncorrected_moments(plan: RunPlan) -> Moments:
    """Run a plan for its moments alone, as they are before any control variates correct them."""
    _require_memory(plan, records=0, keeps_final=False)
    observer = StreamedMoments(plan.length.burn_in, plan.length.total_steps, plan.observed_size, plan.group_edges)
    _step_paths(plan, [observer])
    return observer.result()


def _step_paths(plan: RunPlan, observers: list[Observer[PathEnsemble, object]]) -> None:
    steps = plan.length.total_steps
    plan.launcher.run(plan.start, _blocks(plan), observers, steps=steps, options=plan.options, activity=plan.activity)


def _blocks(plan: RunPlan) -> list[Block]:
    """Cut the run into enough blocks to fill the workers, each small enough for the back end.

    Independent coordinates are cut into ranges first. The blocks of one range follow each other in the list, so that
    its moments can be summarised and its sums freed before the next range starts.
    """
    capacity = plan.launcher.capacity
    edges = plan.group_edges
    groups = len(edges) - 1
    states = plan.size * plan.length.paths
    count = min(capacity.workers, max(states // capacity.smallest_block, 1))
    if states > count * capacity.largest_block:
        count = capacity.workers * -(-states // (capacity.workers * capacity.largest_block))
    divides_unevenly = plan.size < 16 * count and count <= groups
    coordinate_ranges = min(count, plan.size) if plan.launcher.cuts_coordinates and not divides_unevenly else 1
    path_ranges = min(-(-count // coordinate_ranges), groups)
    coordinate_edges = even_edges(plan.size, coordinate_ranges).tolist()
    first_groups = even_edges(groups, path_ranges)
    return [
        Block(slice(coordinate_edges[i], coordinate_edges[i + 1]), edges[first_groups[j] : first_groups[j + 1] + 1])
        for i in range(coordinate_ranges)
        for j in range(path_ranges)
    ]


def even_edges(total: int, parts: int) -> Array:
    """Return the `parts` + 1 edges that divide range(total) as evenly as whole numbers can."""
    return np.array([total * part // parts for part in range(parts + 1)])


def _require_memory(plan: RunPlan, records: int, keeps_final: bool) -> None:
    size = plan.size
    paths = plan.length.paths
    coupled = plan.launcher.coupled
    groups = group_count(paths, size, coupled)
    what = f"Recording {records:,} x {paths:,} x {size:,} values (times x paths x d)"
    require_memory(8 * records * paths * size, what, "Raise record_every, or lower paths or steps")

    smallest_block = -(-paths // groups) * (1 if plan.launcher.cuts_coordinates else size)
    for_stepping = _BYTES_PER_STATE * smallest_block * min(plan.launcher.capacity.workers, groups)
    if coupled:
        for_moments = 16 * groups * plan.observed_size**2
    else:
        for_moments = size * (16 + 2 * groups * error_dtype(size)().itemsize)
    if plan.errors is None:
        for_moments *= 2  # for the first half of the run too
    for_states = 8 * (records + 1 if keeps_final else records) * paths * size
    what = f"A run of {paths:,} paths in d = {size:,}"
    require_memory(
        for_stepping + for_moments + for_states,
        what,
        "Lower paths or pass keep_final=False" if keeps_final else "Lower paths",
    )
