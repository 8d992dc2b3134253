"""From dynamics and lengths to a `Run`: the blocks, the observers and the memory that they need."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory

from .blocks import cut, even_edges
from .driver import Observer, PathEnsemble, drive
from .dynamics.paths import PathDynamics
from .moments import Moments, group_count
from .observers import LaggedProducts, StreamedMoments, Trajectories, error_type
from .options import Options
from .planning.lengths import RunLength
from .run import QUANTILE_LEVELS, Run
from .systematic_errors import MeasuredErrors

_KEEP_FINAL_UP_TO = 2**24  # values
_QUANTILE_VALUES = 2**22
_BYTES_PER_STATE = 160  # of a block in motion, with its setup


def sample(
    dynamics: PathDynamics[PathEnsemble],
    lengths: RunLength,
    options: Options,
    *,
    delay: int = 0,
    quantiles: bool = False,
) -> Run:
    """`delay` counts the steps during which the settings still change."""
    size = dynamics.start.shape[-1]
    paths = lengths.paths
    end = lengths.burn_in + lengths.steps
    recorded = range(lengths.burn_in, end + 1, options.record_every) if options.record_every else range(0)
    keep_final = paths * size <= _KEEP_FINAL_UP_TO if options.keep_final is None else options.keep_final
    capacity = dynamics.capacity
    groups = group_count(paths, size, dynamics.coupled)
    _require_room(dynamics, paths, groups, len(recorded), keep_final)

    edges = even_edges(paths, groups)
    observed = lengths.whole_periods(lengths.steps)
    begin = end - observed
    whole = StreamedMoments(begin, end, dynamics.observed_size, edges)
    first_half = StreamedMoments(None, begin + lengths.whole_periods((observed + 1) // 2), size, edges)
    trajectories = Trajectories(recorded, paths, size)
    final = Trajectories(range(end, end + keep_final), paths, size)
    observers: list[Observer[PathEnsemble, Any]] = [
        trajectories,
        final,
        whole,
        *[first_half] * (dynamics.errors is None),
    ]
    about = dynamics.description
    lagged = None
    if options.max_lag:
        lagged = LaggedProducts(options.max_lag, lengths, size, edges, 1.0 if about.method == "optimizer" else about.dt)
    looks = Trajectories(_quantile_marks(lengths, size), paths, size) if quantiles else None
    observers += filter(None, (lagged, looks))
    blocks = cut(size, edges, dynamics.coupled, capacity)
    drive(
        lambda block: dynamics.launch(block, options.key),
        observers,
        blocks,
        steps=end,
        activity=dynamics.activity,
        workers=dynamics.workers,
        session=dynamics.session,
        progress=options.progress,
    )

    moments = whole.result() if dynamics.control is None else dynamics.control.corrected(whole.result())
    moments = replace(moments, axes=about.axes)
    errors = dynamics.errors or MeasuredErrors.of(moments, first_half.result(), dynamics.start, lengths, delay)
    return Run(
        estimate=moments.law(about.multiplicities, about.provenance),
        final=about.axes.out_of(final.result()[0]) if keep_final else None,
        times=np.array(recorded) * about.dt if recorded else None,
        trajectories=trajectories.result() if recorded else None,
        autocorrelation=lagged.result() if lagged else None,
        quantiles=_quantiles(looks.result()) if looks else None,
        paths=paths,
        steps=lengths.steps,
        burn_in=lengths.burn_in,
        method=about.method,
        shortcut=about.shortcut,
        jump=about.jump,
        backend=about.backend,
        device=about.device,
        dtype=about.dtype,
        seed=options.seed,
        optimizer=about.provenance.optimizer,
        seconds=time.perf_counter() - options.began,
        _dt=about.dt,
        _rates=about.rates,
        _start=dynamics.start,
        _moments=moments,
        _errors=errors,
    )


def _quantile_marks(lengths: RunLength, size: int) -> range:
    """Evenly spread, and as many as a fixed memory holds."""
    looks = min(max(_QUANTILE_VALUES // (lengths.paths * size), 1), lengths.steps)
    return range(lengths.burn_in + lengths.steps, lengths.burn_in, -lengths.steps // looks)[::-1]


def _quantiles(states: Array) -> dict[float, Array]:
    return dict(zip(QUANTILE_LEVELS, np.quantile(states, QUANTILE_LEVELS, axis=(0, 1)), strict=True))


def joint_moments(dynamics: PathDynamics[PathEnsemble], lengths: RunLength, key: int, progress: bool | None) -> Moments:
    """What controlled dynamics observe, before any correction."""
    size = dynamics.start.shape[-1]
    groups = group_count(lengths.paths, size, dynamics.coupled)
    _require_room(dynamics, lengths.paths, groups, 0, False)
    edges = even_edges(lengths.paths, groups)
    end = lengths.burn_in + lengths.steps
    observer = StreamedMoments(lengths.burn_in, end, dynamics.observed_size, edges)
    blocks = cut(size, edges, dynamics.coupled, dynamics.capacity)
    drive(
        lambda block: dynamics.launch(block, key),
        [observer],
        blocks,
        steps=end,
        activity=dynamics.activity,
        workers=dynamics.workers,
        session=dynamics.session,
        progress=progress,
    )
    return observer.result()


def _require_room(
    dynamics: PathDynamics[PathEnsemble], paths: int, groups: int, records: int, keep_final: bool
) -> None:
    size = dynamics.start.shape[-1]
    what = f"Recording {records:,} x {paths:,} x {size:,} values (times x paths x d)"
    require_memory(8 * records * paths * size, what, "Raise record_every, or lower paths or steps")
    smallest_block = -(-paths // groups) * (size if dynamics.coupled else 1)
    moving = _BYTES_PER_STATE * smallest_block * min(dynamics.workers, groups)
    moments = size * (16 + 2 * groups * error_type(size)().itemsize)
    if dynamics.coupled:
        moments = 16 * groups * dynamics.observed_size**2
    windows = 2 if dynamics.errors is None else 1
    kept = 8 * (records + keep_final) * paths * size
    what = f"A run of {paths:,} paths in d = {size:,}"
    require_memory(windows * moments + kept + moving, what, "Lower paths or pass keep_final=False")
