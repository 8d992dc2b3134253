"""Choosing a linear process's step, and the mildest shortcut that brings its work within reach."""

import math
from dataclasses import replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.workspace import HOST, Workspace
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import RotatedAxes

from .chain import Chain
from .lengths import Lengths, Request

_PLAIN_STEP = 0.02  # rate × dt of the fastest mode: a variance bias of 1%
_JUMP = 0.5  # rate × time of the slowest mode in one jump; a longer one would only sample a Lyapunov solution
_STEP_IN_JUMP = 0.002  # Euler steps inside a jump are free, so they are short: a bias of 0.1%
_PLAIN_WORK = 4e9
_DENSE_WORK = 3e10


def plan_linear(
    process: OrnsteinUhlenbeck, start: Array, request: Request, workspace: Workspace = HOST
) -> tuple[Chain, Lengths]:
    if process._rate_range[0] < 0 or None in (request.dt, request.steps, request.burn_in):
        process._require_stationary()
    strictness = request.strictness
    if request.method == "exact":
        dt = request.dt or _JUMP / process._rate_range[0]
    else:
        dt = process._stable_step(request.dt or strictness * _PLAIN_STEP / 2 * process.max_stable_dt)
    chain = Chain(process=process, start=start, method=request.method, step_size=float(dt))
    pace = chain.pace(strictness)
    if request.shortcuts and request.method == "euler" and pace.work > _PLAIN_WORK:
        chain = _with_shortcut(chain, strictness)
        pace = chain.pace(strictness)
    if request.steps is None:
        remedies = ["Give steps", *["raise tolerance"] * (strictness < 1)]
        remedies += ['allow a shortcut (no dt, no record_every, shortcut="auto")'] * (not request.shortcuts)
        pace.require_affordable(", or ".join(remedies))
    return chain, chain.lengths(pace, request, workspace=workspace)


def _with_shortcut(chain: Chain, strictness: float) -> Chain:
    process = chain.process
    in_jump = strictness * _STEP_IN_JUMP
    if not chain.coupled:
        per_mode = replace(chain, per_mode=True, step_size=strictness * _PLAIN_STEP)
        return per_mode if per_mode.pace(strictness).work <= _PLAIN_WORK else _with_jumps(per_mode, _JUMP, in_jump)
    jumps = _with_jumps(chain, _JUMP / process.rates.min(), in_jump / 2 * process.max_stable_dt)
    if jumps.pace(strictness).work <= _DENSE_WORK or process._drift.symmetric_axes is None:
        return jumps
    rates, basis = process._drift.symmetric_axes
    noise = process._noise.seen_from(basis)
    if not noise.is_uncorrelated(1e-6):
        return jumps
    variances = noise.diagonal()
    spreads = np.sqrt(np.where(variances > 1e-14 * len(rates) * variances.max(), variances, 0.0))
    axes = RotatedAxes(basis)
    modes = OrnsteinUhlenbeck(rates, spreads, axes.into(process.forcing))
    return _with_shortcut(replace(chain, process=modes, start=axes.into(chain.start), axes=axes), strictness)


def _with_jumps(chain: Chain, length: float, longest_step: float) -> Chain:
    squarings = math.ceil(math.log2(length / longest_step))
    return replace(chain, squarings=squarings, step_size=math.ldexp(length, -squarings))
