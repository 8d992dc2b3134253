"""`escape`: how long paths take to leave a region. `passage.py` runs them once the arguments are checked."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed, frozen
from sde_sim._support.devices import Device
from sde_sim._support.memory import require_memory
from sde_sim._support.notes import Notes, unreliable, warn_of
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.integrate.events import Ball, Box, Event, LossLevel
from sde_sim.integrate.options import RunOptions
from sde_sim.integrate.sde import SDE, Diffusion, linear_as_diffusion
from sde_sim.integrate.solvers import Solver, choose_solver
from sde_sim.integrate.stepper import Stepper
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.optimizer_runs.stepper import OptimizerStepper, problem_and_start
from sde_sim.optimizers import Optimizer, checked_optimizer
from sde_sim.optimizers.schedule import OptimizerSpec, Schedule
from sde_sim.problems import Objective, Problem, Quadratic
from sde_sim.problems.objective import ObjectiveLoss
from sde_sim.problems.problem import checked_tail_index

from .passage import NO_END, first_passage, step_notes
from .result import Escape

_DEFAULT_PATHS = 1024
_DEFAULT_STEP = 0.01  # of a linear process's fastest relaxation time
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
    loss_below: float | None = None,
    loss: Quadratic | Objective | None = None,
    dt: float | None = None,
    method: str | None = None,
    paths: int | None = None,
    max_time: float | None = None,
    tail_index: float | None = None,
    threads: int | None = None,
    backend: str = "numba",
    device: Device = None,
    progress: bool | None = None,
    rng: Seed = None,
) -> Escape:
    """Measure the times at which a process, or an optimizer on a problem, first leaves a region.

    Give one region: a box by `lower` and `upper`, a ball by `radius`, or a level of the loss by `loss_above` or
    `loss_below`.

    Parameters
    ----------
    subject : Diffusion, OrnsteinUhlenbeck, Quadratic or Objective
        A process, or the problem that `optimizer` runs on.
    optimizer : Optimizer, optional
        Its times are counted in steps.
    x0 : array_like, optional
        One point, or a row for each path.
    lower, upper : array_like, optional
        A limit for every coordinate, or one for each, which may be infinite.
    radius : float, optional
        The radius of a ball about x0.
    loss_above, loss_below : float, optional
        A level that the loss rises to, or falls to. A quadratic's loss is zero at its minimum.
    loss : Quadratic or Objective, optional
        The loss that such a level refers to, for a process.
    dt : float, optional
        A process's step size. Crossings between steps are counted, so the error is of order dt, and not √dt.
    method : str, optional
        A process's solver, as in `simulate`.
    paths : int, default 1024
        The number of paths.
    max_time : float, optional
        Paths that are still inside by then are censored. The default allows about half a minute's work.
    tail_index : float, optional
        As in `run_optimizer`.
    threads, backend, device, progress, rng
        As in `simulate`.

    Returns
    -------
    Escape
        Each path's time and the wall that it met, and the mean time with its standard error.

    Examples
    --------
    >>> well = Diffusion(drift=lambda x: x - x**3, diffusion=0.5, dim=1)
    >>> out = escape(well, x0=-1, upper=0, dt=0.01, paths=4000, rng=0)
    >>> 17 < out.mean < 20, out.censored
    (True, 0)
    """
    region = _Region(lower=lower, upper=upper, radius=radius, loss_above=loss_above, loss_below=loss_below)
    options = RunOptions.checked(
        paths=paths, dt=dt, threads=threads, backend=backend, device=device, progress=progress, rng=rng
    )
    has_end = max_time is not None and not (isinstance(max_time, float) and max_time == math.inf)
    max_time = check.number("max_time", max_time, above=0) if has_end else None
    stepper: Stepper
    solvers: list[Solver] = []
    if isinstance(subject, Diffusion | OrnsteinUhlenbeck):
        if optimizer is not None or tail_index is not None:
            raise InputError("An optimizer and a tail_index go with a problem, and this is a process. Leave them out.")
        default_start = np.zeros(subject.dim) if isinstance(subject, Diffusion) else subject.start
        start, options = options.with_start(x0, default_start)
        dt = _step_size(subject, options.dt)
        event = region.event(start, _checked_loss(loss, start, options))
        solvers = _solvers(subject, method, dt, start, options)
        stepper = solvers[0]
    elif isinstance(subject, Quadratic | Objective):
        optimizer = checked_optimizer(optimizer, settling=False)
        if dt is not None or loss is not None or method is not None:
            raise InputError(
                "An optimizer takes its own steps on the problem's own loss. Leave out dt, method and loss."
            )
        problem, start, options = problem_and_start(subject, optimizer, x0, checked_tail_index(tail_index), options)
        event = region.event(start, problem)
        advice = "Lower lr, or check that the gradients are finite."
        spec = OptimizerSpec.from_schedule(Schedule(optimizer), NO_END, advice=advice)
        stepper = OptimizerStepper(problem, spec, optimizer.batch_size, start.shape[-1])
    else:
        raise InputError(
            f"escape takes a Diffusion or a linear SDE, or a problem and an optimizer, not a {type(subject).__name__}."
        )

    step_time = dt or 1.0
    steps = math.inf if max_time is None else math.ceil(min(max_time / step_time, 1e18) * (1 - 1e-12))
    start = _for_each_path(start, options)
    run = first_passage(stepper, event, start, steps, options)
    passages = run.result()
    was_cut_short = passages.steps < steps and bool(np.isinf(passages.exit_step).any())
    time_watched = passages.steps * step_time if was_cut_short else max_time or math.inf
    # An optimizer is outside at the end of its step. A process's crossing is dated to the middle of the step.
    times = passages.exit_step + 1 if dt is None else (passages.exit_step + 0.5) * dt
    escaped = np.isfinite(times) & (times <= time_watched)

    notes: Notes = ()
    if censored := int((~escaped).sum()):
        text = _censoring_note(censored, was_cut_short, max_time, run.most_steps * step_time)
        notes = (unreliable("censored", text),)
    if solvers:
        notes += step_notes(solvers, event, start, run, options)
    warn_of(notes)
    walls, coordinates = _walls(event)
    return Escape(
        times=frozen(np.minimum(times, time_watched)),
        escaped=frozen(escaped),
        wall=frozen(np.where(escaped, walls[passages.boundary], "")),
        coordinate=frozen(np.where(escaped, coordinates[passages.boundary], -1)),
        max_time=time_watched,
        dt=dt,
        backend=run.launcher.backend,
        why_not_compiled=run.launcher.why_not_compiled,
        seed=options.seed,
        optimizer=optimizer.name if optimizer else None,
        notes=notes,
    )


def _solvers(
    process: Diffusion | OrnsteinUhlenbeck, method: str | None, dt: float, start: Array, options: RunOptions
) -> list[Solver]:
    """Return the solver of a process, and the same at half the step for the pilot."""
    if isinstance(process, OrnsteinUhlenbeck):
        if process.is_diagonal and process.multiplicities is None and method in (None, "exact"):
            return [choose_solver("euler", SDE(_with_exact_steps(process, step), start), step) for step in (dt, dt / 2)]
        process = linear_as_diffusion(process)
    solver = choose_solver(method, SDE(process, start, options.tensor_device), dt)
    return [solver, type(solver)(solver.sde, dt / 2)]


def _with_exact_steps(process: OrnsteinUhlenbeck, dt: float) -> Diffusion:
    """Return the process whose Euler step is this diagonal one's exact transition."""
    exact = process.transition(dt)
    return linear_as_diffusion(OrnsteinUhlenbeck(-exact.change / dt, np.sqrt(exact.covariance / dt), exact.offset / dt))


def _step_size(subject: Diffusion | OrnsteinUhlenbeck, dt: float | None) -> float:
    limit = math.inf if isinstance(subject, Diffusion) else subject.max_stable_dt
    if dt is None:
        if not 0 < limit < math.inf:
            raise InputError("Nothing says how fast this process moves. Give dt.")
        return _DEFAULT_STEP * limit / 2
    if dt >= limit:
        raise InputError(f"dt = {dt:g} is past the stability limit. Any dt below {limit:.6g} is stable.")
    return dt


def _walls(event: Event) -> tuple[Array, Array]:
    """Return, for each boundary, the name of the argument that set it, and its coordinate or −1."""
    if isinstance(event, Box):
        return np.where(event.sides > 0, "lower", "upper"), event.axes
    if isinstance(event, LossLevel):
        return np.array(["loss_below" if event.side > 0 else "loss_above"]), np.array([-1])
    return np.array(["radius"]), np.array([-1])


def _checked_loss(loss: Quadratic | Objective | None, start: Array, options: RunOptions) -> Problem | None:
    size = start.shape[-1]
    if loss is None:
        return None
    if isinstance(loss, Objective):
        return ObjectiveLoss(loss, np.array(np.atleast_2d(start)[0]), options.tensor_device)
    if not isinstance(loss, Quadratic):
        raise InputError(f"loss must be a Quadratic or an Objective, not a {type(loss).__name__}.")
    if loss.dim != size:
        raise InputError(f"The loss has d = {loss.dim:,}, and the process {size:,} coordinates.")
    return loss


def _for_each_path(start: Array, options: RunOptions) -> Array:
    paths = options.paths or _DEFAULT_PATHS
    size = start.shape[-1]
    require_memory(_BYTES_PER_STATE * paths * size, f"{paths:,} paths in d = {size:,}", "Lower paths")
    return np.broadcast_to(start, (paths, size))


@dataclass(frozen=True, kw_only=True)
class _Region:
    """The region to leave, as the caller gave it."""

    lower: ArrayLike | None
    upper: ArrayLike | None
    radius: float | None
    loss_above: float | None
    loss_below: float | None

    def event(self, start: Array, problem: Problem | None) -> Event:
        """Return the event of leaving the region, in which every path must start."""
        is_box = self.lower is not None or self.upper is not None
        if is_box + sum(limit is not None for limit in (self.radius, self.loss_above, self.loss_below)) != 1:
            raise InputError("Give one region to leave: lower and/or upper, or radius, or loss_above, or loss_below.")
        event: Event
        if is_box:
            event = self._box(start.shape[-1])
        elif self.radius is not None:
            if start.ndim == 2:
                raise InputError("The ball is centred on x0, so give one point as x0.")
            event = Ball(np.array(start), check.number("radius", self.radius, above=0))
        elif problem is None:
            raise InputError("A process has no loss of its own. Give loss=, a Quadratic or an Objective.")
        elif self.loss_below is None:
            event = LossLevel(problem.loss, problem.gradient, check.number("loss_above", self.loss_above))
        else:
            level = check.number("loss_below", self.loss_below)
            if isinstance(problem, Quadratic) and level <= 0 and not np.any(problem.gradient_at_location):
                raise InputError(
                    f"loss_below = {level:g} is never reached, as a quadratic's least loss is 0. Raise it."
                )
            event = LossLevel(problem.loss, problem.gradient, level, side=1.0)
        _require_inside(event, np.atleast_2d(start))
        return event

    def _box(self, size: int) -> Box:
        levels = np.r_[_levels("lower", self.lower, -np.inf, size), _levels("upper", self.upper, np.inf, size)]
        finite = np.flatnonzero(np.isfinite(levels))
        if not finite.size:
            raise InputError("lower and upper are infinite, so there is nothing to leave.")
        return Box(axes=finite % size, levels=levels[finite], sides=np.where(finite < size, 1.0, -1.0))


def _levels(name: str, given: ArrayLike | None, no_limit: float, size: int) -> Array:
    """Return one side's limit for each coordinate. The only infinite value that it may have is `no_limit`."""
    if callable(given):
        raise InputError(f"{name} is a function, but walls are fixed. For a moving wall, follow x less the wall.")
    entries = np.array(no_limit if given is None else given, object)
    is_open = entries == no_limit
    return np.where(is_open, no_limit, check.vector(name, np.where(is_open, 0.0, entries).tolist(), size))


def _require_inside(event: Event, points: Array) -> None:
    inside = (event.signed_distance(points) > 0).all(axis=1)
    if inside.all():
        return
    point = points[inside.argmin()]
    where = brief(point)
    if isinstance(event, LossLevel):
        where += f", where the loss is {event.loss(point[None])[0]:.6g},"
    raise InputError(f"The start {where} is not inside the region. Change x0, or the limits.")


def _censoring_note(censored: int, was_cut_short: bool, max_time: float | None, longest_time: float) -> str:
    note = f"{censored:,} of the paths had not left, so the mean is only a lower bound."
    if not was_cut_short:
        return f"{note} Raise max_time."
    if max_time is None:
        cause = "The default work was spent"
    else:
        cause = f"max_time = {max_time:g} was cut short, as it could take hours"
    remedy = f"A max_time up to {0.99 * longest_time:.3g} is run as given, and a longer one with fewer paths."
    return f"{note} {cause}. {remedy}"
