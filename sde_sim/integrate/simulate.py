"""Simulating a process."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Seed
from sde_sim._support.devices import Device, Precision, torch_device
from sde_sim._support.workspace import workspace_on
from sde_sim.errors import InputError
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.linalg.decomposition import decomposing_on
from sde_sim.theory.models import NonlinearSDE

from .backends import BACKENDS, fastest_backend, open_backend
from .diffusion_run import simulate_diffusion
from .dynamics.linear import LinearDynamics
from .execution import sample
from .nonlinear_run import nonlinear_dynamics
from .options import Options, optional_count, starting_points
from .planning.chain import plan_linear
from .planning.lengths import Request
from .run import Run
from .sde import Diffusion


def simulate(
    process: OrnsteinUhlenbeck | NonlinearSDE | Diffusion,
    *,
    paths: int | None = None,
    steps: int | None = None,
    dt: float | None = None,
    burn_in: int | None = None,
    tolerance: float = 0.05,
    x0: ArrayLike | None = None,
    method: str = "euler",
    shortcut: str | None = "auto",
    record_every: int | None = None,
    max_lag: int | None = None,
    keep_final: bool | None = None,
    threads: int | None = None,
    backend: str = "numba",
    device: Device = None,
    dtype: Precision = "float64",
    progress: bool | None = None,
    rng: Seed = None,
) -> Run:
    """Run independent paths of x ← x + (forcing − drift x) dt + diffusion √dt z, and stream their moments.

    - `paths`, `steps`, `dt`, `burn_in`: left out, they are chosen so that `compare` at `tolerance` is
      decisive. `steps` counts solver steps after the `burn_in` steps.
    - `x0`: one point, or one for each path. By default the process's `start`, which is x*.
    - `method`: "euler", or "exact" for the SDE's own transition.
    - `shortcut`: "auto" lets a stiff or large problem take one, which the result names; None
      forces plain steps. None is taken when `dt`, `record_every` or `max_lag` is given.
    - `record_every`: keep the states at the end of the burn-in and every so many steps after it.
    - `max_lag`: measure the `autocorrelation` and the mixing time, over lags up to this many steps.
    - `keep_final`: keep the end states. By default they are kept up to 2²⁴ values.
    - `threads`: by default all cores. The paths do not depend on it.
    - `backend`: "numba" (CPU), "torchsde" (any torch `device`), "triton" (CUDA, diagonal processes),
      or "auto" for the fastest one present. Each has noise of its own for a given seed.
    - `dtype`: "float64" or "float32", for the steps. Moments are summed in float64.
    - `progress`: by default shown on standard error after two seconds.
    - `rng`: a seed, a NumPy Generator or None.

    The "nonlinear" model runs on the Numba back end only. A `Diffusion` needs `dt` and `steps`, and by default
    starts at zero with no burn-in; its run's `backend` is "arrays" if Numba cannot compile its functions.

    >>> run = simulate(OrnsteinUhlenbeck([2.0], [1.0], forcing=[6.0]), rng=0)
    >>> print(run.estimate.mean.round(1), run.estimate.variances.round(2))
    [3.] [0.25]
    """
    options = Options.checked(record_every, keep_final, threads, dtype, progress, rng, max_lag)
    if not isinstance(process, OrnsteinUhlenbeck | NonlinearSDE | Diffusion):
        raise InputError(f"simulate takes a process, such as sde(problem, optimizer), not a {type(process).__name__}.")
    own_start = np.zeros(process.dim) if isinstance(process, Diffusion) else process.start
    start, paths = starting_points(x0, own_start, optional_count("paths", paths))
    may_shorten = check.choice("shortcut", shortcut, ("auto", None)) == "auto"
    request = Request(
        paths=paths,
        steps=optional_count("steps", steps),
        dt=None if dt is None else check.number("dt", dt, above=0),
        burn_in=optional_count("burn_in", burn_in, least=0),
        tolerance=check.tolerance(tolerance),
        method=check.choice("method", method, ("euler", "exact")),
        shortcuts=may_shorten and dt is None and not options.follows_paths,
    )
    automatic = check.choice("backend", backend, (*BACKENDS, "auto")) == "auto"
    if isinstance(process, Diffusion):
        return simulate_diffusion(process, start, request, options, backend, device)
    if isinstance(process, NonlinearSDE):
        if backend not in ("numba", "auto") or str(device) not in ("None", "cpu"):
            raise InputError('The "nonlinear" model runs on the CPU only, with backend="numba".')
        return sample(*nonlinear_dynamics(process, start, request, options), options)
    # "auto" needs the plan, but a named device is checked first, and helps to make it.
    engine = None if automatic else open_backend(backend, device=device, dtype=options.dtype, threads=options.threads)
    if automatic and device not in (None, "cpu"):
        device = torch_device(device, options.dtype)
    planning_on = engine.device if engine else device
    with decomposing_on(planning_on):
        chain, lengths = plan_linear(process, start, request, workspace_on(planning_on))
    if engine is None:
        total = lengths.burn_in + lengths.steps
        backend = fastest_backend(
            device, dtype=options.dtype, size=chain.size, dense=chain.coupled, paths=lengths.paths, steps=total
        )
        engine = open_backend(backend, device=device, dtype=options.dtype, threads=options.threads)
    run = sample(LinearDynamics(chain, lengths.thinning, engine, process._provenance), lengths, options)
    return replace(run, autocorrelation=run.autocorrelation and run.autocorrelation._beside(process))
