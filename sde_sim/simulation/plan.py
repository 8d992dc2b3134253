"""Choosing the step, the lengths and any shortcut, from the rates."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.provenance import Provenance
from sde_sim.laws.transition import Transition, euler_step
from sde_sim.linalg import arrays as linear

from .backends.protocol import Step
from .moments import POOLED_ABOVE, Moments, group_count
from .sample_size import observations_needed

_TOLERANCE = 0.05  # the steps below suit this one, and shrink in proportion to a tighter one
_PLAIN_STEP = 0.02  # rate × dt of the fastest mode: a variance bias of 1%
_JUMP = 0.5  # rate × time of the slowest mode in one jump; a longer one would only sample a Lyapunov solution
_STEP_IN_JUMP = 0.002  # Euler steps inside a jump are free, so they are short: a bias of 0.1%
_LONGEST_STRIDE = 32
# Work is counted in diagonal updates, about a nanosecond each, so a plan is the same on every machine.
_PLAIN_WORK = 4e9
_DENSE_WORK = 3e10
_WORK_LIMIT = 1e12


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the caller fixed. None is ours to choose."""

    paths: int | None
    steps: int | None
    burn_in: int | None
    dt: float | None = None
    method: str = "euler"
    shortcuts: bool = False
    tolerance: float = _TOLERANCE


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """A chain, and how long to run it."""

    process: OrnsteinUhlenbeck  # in the simulated coordinates
    start: Array  # one point, or one for each path
    method: str
    step_size: float  # dt; with per_mode, rate × dt
    per_mode: bool = False
    squarings: int = 0  # one solver step is 2^squarings Euler steps
    basis: Array | None = None  # from the simulated coordinates to the original ones
    paths: int = 0
    steps: int = 0
    burn_in: int = 0
    stride: int = 1
    delay: int = 0  # steps that pass before the paths follow `process`
    never_settles: str | None = None  # why they never do
    own_dt: float | None = None  # where `process` only stands in for what is run: the real step,
    euler_equivalent: float = 0.0  # and the stand-in's Euler step that has the same bias
    optimizer: str | None = None  # its name, if known
    mean: str = "known"  # as in Provenance
    strictness: float = 1.0  # the tolerance aimed at over the default one, at most 1

    @property
    def shortcut(self) -> str | None:
        taken = {"eigenbasis": self.basis is not None, "per-mode steps": self.per_mode, "jumps": self.squarings}
        return " + ".join(name for name, used in taken.items() if used) or None

    def estimate(self, moments: Moments) -> Gaussian:
        """The law that a run of this plan measured, in the original coordinates."""
        mean = moments.mean if self.basis is None else self.basis @ moments.mean
        return Gaussian._of(
            mean, moments.covariance, self.basis, self.process.multiplicities, Provenance(mean=self.mean)
        )

    def dt(self, modes: slice = slice(None)) -> float | Array:
        return self.step_size / self.process.drift[modes] if self.per_mode else self.own_dt or self.step_size

    def biasing_dt(self, modes: slice = slice(None)) -> float | Array:
        """The Euler step whose stationary law the paths settle at."""
        return self.euler_equivalent if self.method == "exact" else self.dt(modes)

    def transition(self, modes: slice = slice(None)) -> Transition:
        process = self.process._modes(modes)
        if self.method == "exact":
            return process.transition(self.step_size)
        return euler_step(*process._coefficients(), self.dt(modes))._squared(self.squarings)

    def step(self, modes: slice = slice(None)) -> Step:
        transition, diffusion = self.transition(modes), self.process.diffusion
        if linear.is_diagonal(transition.covariance, 1e-10):
            spread = np.sqrt(np.abs(linear.diagonal_of(transition.covariance)))
        elif self.method == "euler" and not self.squarings and diffusion.shape[1] <= len(diffusion):
            spread = math.sqrt(self.step_size) * diffusion
        else:
            spread = linear.root(transition.covariance)
        return Step(transition.change, transition.offset, spread, self.stride)

    def scaled_rates(self) -> Array:
        """Eigenvalue × dt for each mode; of very many, only the extremes."""
        values = self.process._eigenvalues
        if values.size > POOLED_ABOVE and self.process.is_diagonal:
            values = np.array([values.min(), values.max()])
        return np.full(values.size, self.step_size) if self.per_mode else values * self.step_size

    def decays(self) -> Array:
        """−ln |Φ| for one solver step of each mode."""
        scaled = self.scaled_rates()
        if self.method == "exact":
            return np.minimum(scaled.real, 5.0)
        shrinkage = np.maximum(np.abs(scaled) ** 2 - 2 * scaled.real, -0.9999)
        return np.minimum(np.ldexp(-np.log1p(shrinkage) / 2, self.squarings), 5.0)


def make_plan(process: OrnsteinUhlenbeck, start: Array, request: Request) -> Plan:
    if process.rates.min() < 0 or None in (request.dt, request.steps, request.burn_in):
        process._require_stationary()
    dt, strictness = request.dt, min(request.tolerance / _TOLERANCE, 1.0)
    if request.method == "exact":
        dt = dt or _JUMP / process.rates.min()
    else:
        dt = process._stable_step(dt or strictness * _PLAIN_STEP / 2 * process.max_stable_dt)
    plan = Plan(
        process=process,
        start=start,
        method=request.method,
        step_size=float(dt),
        optimizer=process._provenance.optimizer,
        mean=process._provenance.mean,
        strictness=strictness,
    )
    if request.shortcuts and request.method == "euler" and _work(plan) > _PLAIN_WORK:
        plan = _with_shortcut(plan)
    elif request.steps is None:
        require_affordable(plan, 'Give steps, or allow a shortcut (no dt, no record_every, shortcut="auto")')
    return with_lengths(plan, request)


def require_affordable(plan: Plan, remedy: str) -> None:
    if (work := _work(plan)) > _WORK_LIMIT:
        rates = plan.process.rates
        raise InputError(
            f"With dt = {plan.dt():.3g} and rates from {rates.min():.3g} to {rates.max():.3g}, a decisive run needs "
            f"about {work:.1e} updates, over the limit of {_WORK_LIMIT:.0e} for a length that you did not choose. "
            f"{remedy}."
        )


def _with_shortcut(plan: Plan) -> Plan:
    """The mildest shortcut that brings the work within reach."""
    process, in_jump = plan.process, plan.strictness * _STEP_IN_JUMP
    if process.is_diagonal:
        per_mode = replace(plan, per_mode=True, step_size=plan.strictness * _PLAIN_STEP)
        if _work(per_mode) <= _PLAIN_WORK:
            return per_mode
        return _with_jumps(per_mode, _JUMP, in_jump)
    jumps = _with_jumps(plan, _JUMP / process.rates.min(), in_jump / 2 * process.max_stable_dt)
    if _work(jumps) <= _DENSE_WORK or process._symmetric_axes is None:
        return jumps
    rates, basis = process._symmetric_axes
    noise = basis.T @ process._coefficients()[2] @ basis
    if not linear.is_diagonal(noise, 1e-6):
        return jumps
    variances = np.diagonal(noise)
    spreads = np.sqrt(np.where(variances > 1e-14 * len(rates) * variances.max(), variances, 0.0))
    modes = OrnsteinUhlenbeck(rates, spreads, process.forcing @ basis)
    return _with_shortcut(replace(plan, process=modes, start=plan.start @ basis, basis=basis))


def _with_jumps(plan: Plan, length: float, longest_step: float) -> Plan:
    squarings = math.ceil(math.log2(length / longest_step))
    return replace(plan, squarings=squarings, step_size=math.ldexp(length, -squarings))


def _stride(plan: Plan) -> int:
    """Neighbouring steps are nearly equal, so observing a few in each relaxation time loses little."""
    return int(np.clip(0.25 / max(plan.decays().min(), 1e-9), 1, _LONGEST_STRIDE))


def _path_steps(plan: Plan, paths: int) -> float:
    size, dense, stride = len(plan.process.drift), not plan.process.is_diagonal, _stride(plan)
    scaled = plan.scaled_rates()
    biases = np.abs(scaled) ** 2 / (2 * scaled.real) * (1.0 if plan.per_mode else plan.biasing_dt() / plan.step_size)
    groups = group_count(paths, size, dense)
    needed = observations_needed(stride * plan.decays(), biases / plan.strictness, size, dense, groups)
    return stride * needed / plan.strictness**2


def _work(plan: Plan) -> float:
    size = len(plan.process.drift)
    weight = 1 if plan.process.is_diagonal else 1 + size / (16 if plan.squarings else 40)
    return _path_steps(plan, default_paths(size, not plan.process.is_diagonal)) * size * weight


def default_paths(size: int, dense: bool) -> int:
    return 4 if size > POOLED_ABOVE and not dense else 512 if dense or size < 8 else 256


def with_lengths(plan: Plan, request: Request) -> Plan:
    paths = request.paths or default_paths(len(plan.process.drift), not plan.process.is_diagonal)
    steps = request.steps or math.ceil(_path_steps(plan, paths) / paths)
    burn_in = request.burn_in
    if burn_in is None:
        burn_in = plan.delay + math.ceil(math.log(1e3 * (1 + _distance(plan)) / plan.strictness) / plan.decays().min())
        if (work := float(burn_in) * paths * len(plan.process.drift)) > _WORK_LIMIT:
            raise InputError(
                f"The slowest mode needs a burn-in of {burn_in:.1e} steps, or {work:.1e} updates, over the limit of "
                f"{_WORK_LIMIT:.0e} for a length that you did not choose. Give burn_in, or longer steps."
            )
    return replace(plan, paths=paths, steps=steps, burn_in=burn_in, stride=min(_stride(plan), max(steps // 8, 1)))


def _distance(plan: Plan) -> float:
    """A bound on how many noise scales the paths must travel, from the drift where they start."""
    if plan.process.is_diagonal:
        squared = 0.0
        for modes in slices(len(plan.process.drift)):
            rates, forcing, noise = plan.process._modes(modes)._coefficients()
            pull = np.atleast_2d(np.abs(forcing - rates * plan.start[..., modes])).max(axis=0)
            squared += 2 * np.divide(pull**2, rates * noise, out=np.zeros(rates.size), where=noise > 0).sum()
        return math.sqrt(squared)
    drift, forcing, noise = plan.process._coefficients()
    strengths = linear.covariance_eigh(noise)[0]
    weakest = strengths[strengths > 0].min(initial=np.inf) / (2 * np.abs(plan.process._eigenvalues).max())
    pull = np.linalg.norm(forcing - plan.start @ drift.T, axis=-1).max()
    return float(pull / plan.process.rates.min() / math.sqrt(weakest))
