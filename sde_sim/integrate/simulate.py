"""`simulate`: running an SDE. Each of the three kinds of process gets a plan of its own, and `execute` runs it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
from sde_sim._support.devices import Device, Precision, torch_device
from sde_sim.errors import InputError
from sde_sim.laws.linear_process import LinearProcess
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck, unwrap_process
from sde_sim.linalg import as_operator
from sde_sim.linalg.decomposition import decomposing_on
from sde_sim.theory.nonlinear import NonlinearSDE

from .backends import BACKENDS, fastest_backend, open_backend
from .backends.protocol import AffineStep, Launcher, fused_launcher
from .driver import PathEnsemble
from .ensemble import numpy_launcher
from .execution import RunPlan, execute
from .optimizer_plans import plan_nonlinear_sde
from .options import RunOptions, core_count
from .planning.chain import Chain, choose_chain
from .planning.lengths import RunLength, default_paths
from .run import Run
from .sde import SDE, Diffusion
from .solvers import SOLVERS
from .systematic_errors import LinearErrors

if TYPE_CHECKING:
    from .backends.torch_common import TorchBackend

_THINNING = 7  # for a `Diffusion`; it is odd, so that it cannot fall in step with an oscillation of period two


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
    """Simulate independent paths of an SDE, and estimate the mean and covariance at which they settle.

    The moments are summed as the paths go, so the memory does not grow with the steps.

    Parameters
    ----------
    process : OrnsteinUhlenbeck or Diffusion
        What `sde(problem, optimizer)` returns, or a process of your own.
    paths, steps, burn_in : int, optional
        The number of paths, of steps that are averaged over, and of steps before those. By default they are chosen so
        that `compare` at `tolerance` is decisive. A `Diffusion` needs `steps`, and has no burn-in by default.
    dt : float, optional
        The step size. By default its bias is a fifth of the tolerance. A `Diffusion` needs it.
    tolerance : float, default 0.05
        The tolerance that the default lengths and step are to suit.
    x0 : array_like, optional
        One point, or a row for each path. The default is the process's `start`, or zero for a `Diffusion`.
    method : {"euler", "exact"}
        Euler–Maruyama steps, or for a linear SDE its exact transition.
    shortcut : {"auto", None}
        "auto" lets a stiff or large problem take a shortcut, which the result names. None forces plain steps, and so
        does giving `dt`, `record_every` or `max_lag`.
    record_every : int, optional
        Keep the states at the end of the burn-in, and then once in this many steps.
    max_lag : int, optional
        Measure the autocorrelation and the mixing time, over lags of up to this many steps.
    keep_final : bool, optional
        Whether to keep the end states. By default they are kept up to 2²⁴ values.
    threads : int, optional
        By default all the cores. The paths do not depend on it.
    backend : {"numba", "torchsde", "triton", "auto"}
        "numba" runs on the CPU, "torchsde" on any torch device, and "triton" runs diagonal linear processes on a CUDA
        GPU. "auto" takes the fastest one present. Each has noise of its own for a given seed. The "nonlinear" model
        needs "numba". If Numba cannot compile a `Diffusion`, it runs in NumPy, and the result says "arrays".
    device : str or torch.device, optional
        The device for a torch back end.
    dtype : {"float64", "float32"}
        The precision of the steps. Moments are always summed in float64.
    progress : bool, optional
        Whether to show the progress on standard error. By default it is shown after two seconds.
    rng : int or numpy.random.Generator, optional
        The seed or the source of the noise.

    Returns
    -------
    Run
        Its `estimate` is the Gaussian with the paths' mean and covariance.

    Raises
    ------
    InputError
        If the step is unstable, or the run would need more time or memory than the limits allow.
    DivergenceError
        If a path runs away.

    Examples
    --------
    >>> run = simulate(OrnsteinUhlenbeck([2.0], [1.0], forcing=[6.0]), rng=0)
    >>> print(run.estimate.mean.round(1), run.estimate.variances.round(2))
    [3.] [0.25]
    """
    options = RunOptions.checked(
        paths=paths,
        steps=steps,
        burn_in=burn_in,
        dt=dt,
        tolerance=tolerance,
        shortcut=shortcut,
        record_every=record_every,
        max_lag=max_lag,
        keep_final=keep_final,
        threads=threads,
        dtype=dtype,
        progress=progress,
        rng=rng,
    )
    if not isinstance(process, OrnsteinUhlenbeck | NonlinearSDE | Diffusion):
        raise InputError(f"simulate takes a process, such as sde(problem, optimizer), not a {type(process).__name__}.")
    start, options = options.with_start(x0, np.zeros(process.dim) if isinstance(process, Diffusion) else process.start)
    check.choice("backend", backend, (*BACKENDS, "auto"))
    if isinstance(process, Diffusion):
        return execute(_plan_diffusion(process, start, options, method, backend, device))
    check.choice("method", method, ("euler", "exact"))
    if isinstance(process, OrnsteinUhlenbeck):
        return execute(_plan_linear(unwrap_process(process), start, options, method, backend, device))
    if backend not in ("numba", "auto") or str(device) not in ("None", "cpu"):
        raise InputError('The "nonlinear" model runs on the CPU only, with backend="numba".')
    if method != "euler":
        raise InputError('The "nonlinear" model has no exact transition. Use method="euler".')
    return execute(plan_nonlinear_sde(process, start, options))


def _plan_linear(
    process: LinearProcess, start: Array, options: RunOptions, method: str, backend_name: str, device: Device
) -> RunPlan:
    """Plan a linear SDE. Either method makes it a chain of affine steps, which the fused kernels repeat."""
    # "auto" chooses by the run's length. A device that was named is checked first, and helps to decompose a matrix.
    backend = None
    if backend_name != "auto":
        backend = open_backend(backend_name, device=device, dtype=options.dtype, threads=options.threads)
    elif device not in (None, "cpu"):
        device = torch_device(device, options.dtype)
    with decomposing_on(backend.device if backend else device):
        chain, length = choose_chain(process, start, options, method)
    if backend is None:
        backend_name = fastest_backend(
            device,
            dtype=options.dtype,
            size=chain.size,
            coupled=chain.coupled,
            paths=length.paths,
            steps=length.total_steps,
        )
        backend = open_backend(backend_name, device=device, dtype=options.dtype, threads=options.threads)

    if chain.coupled:
        with decomposing_on(backend.device):
            step = _coupled_step(chain, length.thinning)
        launcher = fused_launcher(backend, step.part, chain.size, coupled=True)
    else:
        # Each block works out the step of its own modes, so that a large problem never holds them all.
        launcher = fused_launcher(
            backend, lambda modes: _diagonal_step(chain, modes, length.thinning), chain.size, coupled=False
        )
    return RunPlan(
        launcher=launcher,
        start=chain.start,
        length=length,
        options=options,
        errors=LinearErrors(chain),
        linear_process=process,
        method=method,
        dt=chain.step_size,
        rates=chain.process.drift if chain.per_mode else None,
        shortcut=chain.shortcut,
        jump=2**chain.squarings,
        axes=chain.axes,
        multiplicities=chain.process.multiplicities,
        provenance=process.provenance,
    )


def _diagonal_step(chain: Chain, modes: slice, thinning: int) -> AffineStep:
    transition = chain.transition(chain.process.part(modes))
    return AffineStep(transition.change, transition.offset, np.sqrt(transition.covariance), thinning)


def _coupled_step(chain: Chain, thinning: int) -> AffineStep:
    """Return the chain's step, with the cheapest square root of its covariance."""
    transition = chain.transition(chain.process)
    covariance = as_operator(transition.covariance)
    diffusion = chain.process.diffusion
    if covariance.is_uncorrelated(1e-10):
        root = np.sqrt(np.abs(covariance.diagonal()))
    elif chain.method == "euler" and not chain.squarings and diffusion.shape[1] <= len(diffusion):
        root = math.sqrt(chain.step_size) * diffusion
    else:
        root = covariance.root().matrix
    return AffineStep(transition.change, transition.offset, root, thinning)


def _plan_diffusion(
    process: Diffusion, start: Array, options: RunOptions, method: str, backend_name: str, device: Device
) -> RunPlan:
    """Plan a user's SDE: a solver, in the torch ensemble, or else in the Numba one if its functions compile."""
    dt = options.dt
    if dt is None or options.steps is None:
        raise InputError("Nothing says how fast a Diffusion moves or relaxes. Give dt and steps.")
    if method == "exact":
        raise InputError('A Diffusion has no exact transition. Use method="euler".')
    make_solver = SOLVERS[check.choice("method", method, SOLVERS)]
    if backend_name == "triton":
        raise InputError('The triton back end takes only linear processes. Use backend="torchsde".')
    if backend_name == "auto":
        backend_name = "numba" if str(device) in ("None", "cpu") else "torchsde"
    backend = open_backend(backend_name, device=device, dtype=options.dtype, threads=options.threads)
    length = RunLength.as_given(options, default_paths(process.dim, coupled=False), _THINNING)

    launcher: Launcher[PathEnsemble]
    if backend_name == "torchsde":
        from .backends.torch_ensemble import tensor_sde, torch_launcher

        torch_backend = cast("TorchBackend", backend)
        solver = make_solver(tensor_sde(process, torch_backend), dt)
        launcher = torch_launcher(solver, process.dim, length.thinning, torch_backend)
    else:
        from .backends.numba.ensemble import numba_launcher

        if options.dtype != "float64":
            raise InputError('On the CPU a Diffusion runs in float64. Leave dtype out, or use backend="torchsde".')
        solver = make_solver(SDE.from_diffusion(process, start), dt)
        threads = options.threads or core_count()
        compiled = numba_launcher(solver, (length.paths, process.dim), threads, thinning=length.thinning)
        launcher = compiled or numpy_launcher(solver)
    return RunPlan(
        launcher=launcher,
        start=start,
        length=length,
        options=options,
        step_bias=lambda final: solver.sde.euler_bias(length.total_steps * dt, final, dt),
        method=method,
        dt=dt,
    )
