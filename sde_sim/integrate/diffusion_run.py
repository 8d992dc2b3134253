"""Simulating a user's own SDE."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from sde_sim._support.checks import Array
from sde_sim._support.devices import Device
from sde_sim.errors import InputError

from .backends import open_backend
from .driver import PathEnsemble
from .dynamics.paths import PathDynamics
from .execution import sample
from .options import Options, core_count
from .planning.lengths import Request, RunLength, default_paths, thinning_within
from .run import Run
from .sde import Diffusion, Fields, Values, step_bias
from .systematic_errors import MeasuredErrors

if TYPE_CHECKING:
    from .backends.torch_common import TorchBackend

_STRIDE = 7  # odd, so that it cannot fall in step with a swing of period two


def simulate_diffusion(
    process: Diffusion, start: Array, request: Request, options: Options, backend: str, device: Device
) -> Run:
    if request.dt is None or request.steps is None:
        raise InputError("Nothing says how fast a Diffusion moves or relaxes. Give dt and steps.")
    if request.method != "euler":
        raise InputError('A Diffusion has no exact transition. Use method="euler".')
    if backend == "triton":
        raise InputError('The triton back end takes only linear processes. Use backend="torchsde".')
    lengths = RunLength(
        paths=request.paths or default_paths(process.dim, False),
        steps=request.steps,
        burn_in=request.burn_in or 0,
        thinning=thinning_within(request.steps, _STRIDE),
    )
    if backend == "auto":
        backend = "numba" if str(device) in ("None", "cpu") else "torchsde"
    engine = open_backend(backend, device=device, dtype=options.dtype, threads=options.threads)
    dynamics: PathDynamics[PathEnsemble]
    values: tuple[Values, Values]
    if backend == "torchsde":
        from .dynamics.torch_diffusion import TorchDiffusion

        dynamics = TorchDiffusion(process, request.dt, start, lengths.thinning, cast("TorchBackend", engine))
        values = dynamics.drift, dynamics.spreads
        coupled = dynamics.coupled
    else:
        fields = Fields.of(process, start)
        dynamics = _on_cpu(fields, request.dt, start, lengths, options)
        values = fields.drift, fields.spreads
        coupled = fields.coupled
    run = sample(dynamics, lengths, replace(options, keep_final=True))
    assert run.final is not None and isinstance(run._errors, MeasuredErrors)
    errors = replace(run._errors, rough_step_bias=step_bias(*values, run.final, request.dt, coupled=coupled))
    return replace(run, final=None if options.keep_final is False else run.final, _errors=errors)


def _on_cpu(
    fields: Fields, dt: float, start: Array, lengths: RunLength, options: Options
) -> PathDynamics[PathEnsemble]:
    from .backends.numba.ensemble import Compiled
    from .dynamics.diffusion import ArrayDiffusion, FusedDiffusion

    if options.dtype != "float64":
        raise InputError('On the CPU a Diffusion runs in float64. Leave dtype out, or use backend="torchsde".')
    if compiled := Compiled.of(fields):
        return FusedDiffusion(compiled, dt, start, lengths, options.threads or core_count())
    return ArrayDiffusion(fields, dt, start)
