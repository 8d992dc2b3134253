"""Running a solver on any SDE: on the fastest ensemble that takes it, verified, and with its step's error measured."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.devices import Device
from sde_sim._support.text import warn
from sde_sim.errors import AssumptionWarning, InputError

from .backends import open_backend
from .backends.protocol import Launcher
from .brownian import GivenBrownian
from .driver import PathEnsemble
from .ensemble import numpy_launcher
from .execution import Review, RunPlan, execute
from .options import RunOptions, core_count
from .planning.lengths import RunLength, default_paths
from .run import Run
from .sde import SDE, Diffusion
from .solvers import Solver, choose_solver
from .step_error import MomentPilot
from .traced_steps import trace_solver
from .verification import SAMPLED_PATHS, Sample, Samples, fastest_verified, sampled_steps, verify_solver

if TYPE_CHECKING:
    from .backends.torch_common import TorchBackend

WORTH_COMPILING = 300_000  # calls in Python, which take about as long as Numba needs to compile a function
_THINNING = 7  # It is odd, so that it cannot fall in step with an oscillation of period two.
_WARNED_ERROR = 0.25  # Coarse steps are often meant, so a smaller error is only noted in the result.


def run_solver(
    process: Diffusion,
    start: Array,
    options: RunOptions,
    method: str | None,
    increments: Array | None,
    backend_name: str,
    device: Device,
) -> Run:
    """Simulate a process for which the options have `dt` and `steps`."""
    dt = options.dt
    if dt is None or options.steps is None:
        raise InputError("Nothing says how fast this process moves or relaxes. Give dt and steps, or dt and until.")
    if backend_name == "triton":
        raise InputError(
            'The triton back end takes only linear processes, by "euler" or "exact". Use backend="torchsde".'
        )
    if backend_name == "auto":
        backend_name = "numba" if str(device) in ("None", "cpu") else "torchsde"
    backend = open_backend(backend_name, device=device, dtype=options.dtype, threads=options.threads)
    if options.keep_final is None:
        options = replace(options, keep_final=True)
    length = RunLength.as_given(options, default_paths(process.dim, coupled=False), _THINNING)

    launcher_for: Callable[[Solver], Launcher[PathEnsemble]]
    if backend_name == "torchsde":
        from .backends.torch_ensemble import callable_on_arrays, torch_launcher

        torch_backend = cast("TorchBackend", backend)
        plain = SDE.plain(callable_on_arrays(process, start, torch_backend), start, dt)
        fast = plain.accelerated(may_compile=False)

        def launcher_for(solver: Solver) -> Launcher[PathEnsemble]:
            return torch_launcher(solver, process, length.thinning, torch_backend)

    else:
        from .backends.numba.ensemble import numba_launcher  # Numba is slow to import.

        if options.dtype != "float64":
            raise InputError('On the CPU this process runs in float64. Leave dtype out, or use backend="torchsde".')
        plain = SDE.plain(process, start, dt)
        fast = plain.accelerated(may_compile=length.paths * length.total_steps > WORTH_COMPILING)

        def launcher_for(solver: Solver) -> Launcher[PathEnsemble]:
            traced = trace_solver(solver, with_diffusion=False) if increments is None else None
            threads = options.threads or core_count()
            compiled = numba_launcher(solver, traced, process.dim, threads, thinning=length.thinning)
            return compiled or numpy_launcher(solver, process.dim, solver.sde.route, independent=solver.sde.entrywise)

    def run(sde: SDE) -> Run:
        kind = choose_solver(method, sde)
        brownian = None if increments is None else GivenBrownian(dt, kind.uses_levy_area, increments=increments)
        return _verified_run(kind(sde, dt, brownian), launcher_for, start, length, options)

    return fastest_verified(run, fast, plain)


def _verified_run(
    solver: Solver,
    launcher_for: Callable[[Solver], Launcher[PathEnsemble]],
    start: Array,
    length: RunLength,
    options: RunOptions,
) -> Run:
    sde = solver.sde
    verify_solver(solver, [Sample(0, sde.probes)])  # Most differences show here, before any work is lost.
    pilot = MomentPilot(solver, launcher_for, length, options)
    samples = Samples(sampled_steps(length.total_steps), min(SAMPLED_PATHS, length.paths), sde.dim)
    pilot_start = Samples([pilot.first_step], min(pilot.first_paths, length.paths), sde.dim)

    def review() -> Review:
        verify_solver(solver, samples.result())
        if isinstance(solver.brownian, GivenBrownian):
            return Review(notes=_increment_notes(solver.brownian))
        return _review_step(pilot, pilot_start.result()[0].points)

    plan = RunPlan(
        launcher=launcher_for(solver),
        start=start,
        length=length,
        options=options,
        observers=(samples, pilot_start),
        review=review,
        method=solver.name,
        dt=solver.dt,
    )
    return execute(plan)


def _review_step(pilot: MomentPilot, starts: Array) -> Review:
    try:
        error = pilot.measure(starts)
    except InputError as failure:
        return Review(notes=(f"The step's error is not known, because a pilot run with other noise failed. {failure}",))
    if not error.is_large:
        return Review(step_bias=error.value)
    amount = f"about {error.value:.0%}" if error.value < 1 else "over 100%"
    if error.quantity == "mean":
        amount += " of the paths' spread"
    note = f"The step size alone moves a {error.quantity} by {amount}, going by a pilot run at half of it. Lower dt."
    if error.value > _WARNED_ERROR:
        warn(note, AssumptionWarning)
    return Review(step_bias=error.value, notes=(note,))


def _increment_notes(brownian: GivenBrownian) -> tuple[str, ...]:
    """Note increments that are too large to be Brownian, as standard normal numbers are for a short step."""
    increments = brownian.increments
    ratio = float(np.vdot(increments, increments)) / increments.size / brownian.dt
    if ratio < 2 + 10 * math.sqrt(2 / increments.size) + 20 / increments.size:
        return ()
    note = f"The increments' variance is {ratio:.3g} times dt, and should be dt. Are they scaled by sqrt(dt)?"
    warn(note, AssumptionWarning)
    return (note,)
