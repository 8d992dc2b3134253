"""Simulating a process."""

import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks as check
from .._decomposition import decomposing_on
from .._devices import torch_device
from ..errors import InputError
from ..gaussian import Gaussian
from ..process import OrnsteinUhlenbeck
from .arguments import optional_count, seed_and_key, starting_points
from .backends import BACKENDS, fastest_backend, open_backend
from .backends.protocol import Block, Ensemble
from .driver import Driver, Schedule
from .plan import Request, make_plan
from .progress import Progress
from .run import Run


def simulate(
    process: OrnsteinUhlenbeck,
    *,
    paths: int | None = None,
    steps: int | None = None,
    dt: float | None = None,
    burn_in: int | None = None,
    x0: ArrayLike | None = None,
    method: str = "euler",
    shortcut: str | None = "auto",
    record_every: int | None = None,
    keep_final: bool | None = None,
    threads: int | None = None,
    backend: str = "numba",
    device: Any = None,
    dtype: Any = "float64",
    progress: bool | None = None,
    rng: Any = None,
) -> Run:
    """Run independent paths of x ← x + (forcing − drift x) dt + diffusion √dt z, and stream their moments.

    - `paths`, `steps`, `dt`, `burn_in`: left out, they are chosen so that a default `compare` is
      decisive. `steps` counts solver steps after the `burn_in` steps.
    - `x0`: one point, or one for each path. By default the process's `start`, which is x*.
    - `method`: "euler", or "exact" for the SDE's own transition.
    - `shortcut`: "auto" lets a stiff or large problem take one, which the result names; None
      forces plain steps. None is taken when `dt` or `record_every` is given.
    - `record_every`: keep the states at the end of the burn-in and every so many steps after it.
    - `keep_final`: keep the end states. By default they are kept up to 2²⁴ values.
    - `threads`: by default all cores. The paths do not depend on it.
    - `backend`: "numba" (CPU), "torchsde" (any torch `device`), "triton" (CUDA, diagonal processes),
      or "auto" for the fastest one present. Each has noise of its own for a given seed.
    - `dtype`: "float64" or "float32", for the steps. Moments are summed in float64.
    - `progress`: by default shown on standard error after two seconds.
    - `rng`: a seed, a NumPy Generator or None.

    >>> run = simulate(OrnsteinUhlenbeck([2.0], [1.0], forcing=[6.0]), rng=0)
    >>> print(run.estimate.mean.round(1), run.estimate.variances.round(2))
    [3.] [0.25]
    """
    began = time.perf_counter()
    if not isinstance(process, OrnsteinUhlenbeck):
        raise InputError(f"simulate takes a process, such as sde(problem, optimizer), not a {type(process).__name__}.")
    start, paths = starting_points(x0, process.start, optional_count("paths", paths))
    record_every = optional_count("record_every", record_every)
    request = Request(
        paths=paths,
        steps=optional_count("steps", steps),
        dt=None if dt is None else check.number("dt", dt, above=0),
        burn_in=optional_count("burn_in", burn_in, least=0),
        method=check.choice("method", method, ("euler", "exact")),
        shortcuts=check.choice("shortcut", shortcut, ("auto", None)) == "auto" and dt is None and record_every is None,
    )
    dtype, threads = check.precision(dtype), optional_count("threads", threads)
    seed, key = seed_and_key(rng)
    size = len(process.drift)
    # "auto" needs the plan, but a named device is checked first, and helps to make it.
    automatic = check.choice("backend", backend, (*BACKENDS, "auto")) == "auto"
    engine = None if automatic else open_backend(backend, device=device, dtype=dtype, threads=threads)
    if automatic and device not in (None, "cpu"):
        device = torch_device(device, dtype)
    with decomposing_on(engine.device if engine else device):
        plan = make_plan(process, start, request)
        dense = not plan.process.is_diagonal
        shared_step = plan.step() if dense else None
    if engine is None:
        backend = fastest_backend(device, size=size, dense=dense, paths=plan.paths, steps=plan.burn_in + plan.steps)
        engine = open_backend(backend, device=device, dtype=dtype, threads=threads)
    schedule = Schedule(
        size=size,
        dense=dense,
        paths=plan.paths,
        burn_in=plan.burn_in,
        steps=plan.steps,
        record_every=record_every,
        keep_final=keep_final,
    )
    driver = Driver(schedule, engine.capacity(size, dense))

    def launch(block: Block) -> Ensemble:
        points = np.broadcast_to(plan.start, (plan.paths, size))[block.paths, block.coordinates]
        return engine.launch(shared_step or plan.step(block.coordinates), points, block, key)

    with Progress(progress) as display, engine.session(dense, display.announce):
        outcome = driver.run(launch, display)
    mean, final = outcome.moments.mean, outcome.final
    if plan.basis is not None:
        mean, final = plan.basis @ mean, None if final is None else final @ plan.basis.T
    return Run(
        estimate=Gaussian._of(mean, outcome.moments.covariance, plan.basis, process.multiplicities),
        final=final,
        times=(plan.burn_in + np.arange(0, plan.steps + 1, record_every)) * plan.step_size if record_every else None,
        trajectories=outcome.trajectories,
        paths=plan.paths,
        steps=plan.steps,
        burn_in=plan.burn_in,
        method=method,
        shortcut=plan.shortcut,
        jump=2**plan.squarings,
        backend=engine.name,
        device=engine.device,
        dtype=engine.dtype,
        seed=seed,
        seconds=time.perf_counter() - began,
        _moments=outcome.moments,
        _plan=plan,
    )
