"""`order_study`: a solver's errors at several step sizes on the same Brownian paths, and the orders that they show."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import EPSILON, Array, Seed, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.integrate.brownian import Brownian, Increment
from sde_sim.integrate.options import RunOptions, whole_steps
from sde_sim.integrate.sde import SDE, Diffusion, linear_as_diffusion
from sde_sim.integrate.solver_runs import WORTH_COMPILING
from sde_sim.integrate.solvers import EulerMaruyama, Heun, Milstein, Solver, StochasticRungeKutta, choose_solver
from sde_sim.integrate.terms import PlainTerm
from sde_sim.integrate.verification import SAMPLED_PATHS, Sample, fastest_verified, sampled_steps, verify_solver
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck

_DEFAULT_PATHS = 4000
_FEWEST_PATHS = 16
_REFINEMENT = 16  # of the reference run's step, over the shortest that is studied
_GROUPS = 32  # of paths, for the jackknife
_RESOLVED = 3  # standard errors
_MOST_STEPS = 10**7


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class OrderStudy:
    """The result of `order_study`. Each array has one entry for each step size, in the order given.

    Attributes
    ----------
    dt : ndarray
        The step sizes.
    strong_errors, strong_standard_errors : ndarray
        The root mean square of the distance from the true end point, and its standard error.
    weak_errors, weak_standard_errors : ndarray
        The length of the error in the mean of the end points, and its standard error.
    strong_order, strong_order_error, weak_order, weak_order_error : float
        The least-squares slopes of the log errors against log dt, and their standard errors. An order is NaN if the
        errors are lost in rounding or in sampling noise, and a note then says so.
    expected_strong_order, expected_weak_order : float
        What the theory gives for this method and this kind of noise, if the functions are smooth.
    method, reference : str
        The solver, and what it was held against.
    paths : int
    seed : int or None
        As `rng`, it repeats the study.
    notes : tuple of str
    """

    dt: Array
    strong_errors: Array
    strong_standard_errors: Array
    weak_errors: Array
    weak_standard_errors: Array
    strong_order: float
    strong_order_error: float
    weak_order: float
    weak_order_error: float
    expected_strong_order: float
    expected_weak_order: float
    method: str
    reference: str
    paths: int
    seed: int | None
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        def order(value: float, error: float, expected: float) -> str:
            measured = "not measured" if math.isnan(value) else f"{value:.2f} +/- {error:.2g}"
            return f"{measured}, in theory {expected:g}"

        rows = {
            "strong order": order(self.strong_order, self.strong_order_error, self.expected_strong_order),
            "weak order": order(self.weak_order, self.weak_order_error, self.expected_weak_order),
        }
        for index, dt in enumerate(self.dt):
            strong = f"{self.strong_errors[index]:.4g} +/- {self.strong_standard_errors[index]:.2g}"
            weak = f"{self.weak_errors[index]:.4g} +/- {self.weak_standard_errors[index]:.2g}"
            rows[f"dt = {dt:.6g}"] = f"strong error {strong}, weak error {weak}"
        title = f'Orders of "{self.method}" on {self.paths:,} paths, against {self.reference}'
        return "\n  Note: ".join([summary(title, rows), *self.notes])


def order_study(
    process: Diffusion | OrnsteinUhlenbeck,
    *,
    x0: ArrayLike | None = None,
    until: float,
    dt: ArrayLike,
    method: str | None = None,
    exact: Callable[[float, Array], ArrayLike] | None = None,
    paths: int | None = None,
    progress: bool | None = None,
    rng: Seed = None,
) -> OrderStudy:
    """Measure a solver's strong and weak errors at several step sizes, and fit their orders.

    Every step size follows the same Brownian paths. The errors are those at the time `until`.

    Parameters
    ----------
    process : Diffusion or OrnsteinUhlenbeck
        The SDE.
    x0 : array_like, optional
        One point, or a row for each path. The default is as in `simulate`.
    until : float
        The end time.
    dt : array_like
        Two or more step sizes. Each must divide `until`, and be a multiple of the shortest.
    method : str, optional
        The solver, as in `simulate`.
    exact : callable, optional
        ``exact(t, w)`` is the solution at time t, given the Brownian motion's value w then, which has one entry for
        each noise. Without it, the reference is the best solver for the SDE, at a sixteenth of the shortest step.
    paths : int, default 4000
        The number of Brownian paths.
    progress, rng
        As in `simulate`.

    Returns
    -------
    OrderStudy

    Examples
    --------
    >>> gbm = Diffusion(drift=lambda t, x: x / 8, diffusion=lambda t, x: x / 2)
    >>> settings = dict(x0=1, until=1, dt=[2**-6, 2**-7, 2**-8], exact=lambda t, w: np.exp(w / 2), rng=0)
    >>> [round(order_study(gbm, method=name, **settings).strong_order, 1) for name in ("euler", "milstein")]
    [0.5, 1.0]
    """
    options = RunOptions.checked(paths=paths, progress=progress, rng=rng)
    if not isinstance(process, Diffusion | OrnsteinUhlenbeck):
        raise InputError(f"order_study takes a Diffusion or a linear SDE, not a {type(process).__name__}.")
    start, options = options.with_start(x0, np.zeros(process.dim) if isinstance(process, Diffusion) else process.start)
    if isinstance(process, OrnsteinUhlenbeck):
        process = linear_as_diffusion(process)
    if exact is not None and not callable(exact):
        raise InputError(f"exact must be a function of (t, w), got {exact!r}.")
    until = check.number("until", until, above=0)
    steps = _step_counts(until, dt)
    paths = check.count("paths", options.paths or _DEFAULT_PATHS, least=_FEWEST_PATHS)
    width = process.dim * (process.noises or 1)
    require_memory(
        100 * paths * width * len(steps), f"A study of {paths:,} paths in d = {process.dim:,}", "Lower paths"
    )
    start = np.broadcast_to(start, (paths, process.dim))

    def study(sde: SDE) -> OrderStudy:
        kind = choose_solver(method, sde)
        solvers = [kind(sde, until / count) for count in steps]
        if exact is None:
            solvers.append(_best_solver(sde)(sde, until / max(steps) / _REFINEMENT))
        else:
            _solution(exact, sde, until, np.zeros((1, sde.noises)))  # A mistake in it shows before the work.
        ends, w = _solve_together(solvers, start, until, options)
        truth = ends.pop() if exact is None else _solution(exact, sde, until, w)
        reference = "the exact solution" if exact else f'"{solvers[-1].name}" at dt = {solvers[-1].dt:.6g}'
        return _summarise(solvers[0], np.array(ends) - truth, truth, until / np.array(steps), reference, options.seed)

    plain = SDE.plain(process, start, until / max(steps))
    return fastest_verified(study, plain.accelerated(may_compile=paths * max(steps) > WORTH_COMPILING / 10), plain)


def _step_counts(until: float, dt: ArrayLike) -> list[int]:
    steps = [whole_steps(until, check.number("dt", value, above=0)) for value in check.vector("dt", dt)]
    if len(steps) < 2 or len(set(steps)) < len(steps):
        raise InputError("An order needs two or more different step sizes, such as dt=[2**-5, 2**-6, 2**-7].")
    if max(steps) > _MOST_STEPS:
        raise InputError(f"The shortest dt needs {max(steps):,} steps, over the limit of {_MOST_STEPS:,}. Raise it.")
    for count in steps:
        if max(steps) % count:
            raise InputError(
                f"dt = {until / count:g} is not a multiple of the shortest step, {until / max(steps):g}, so the two "
                "cannot share a Brownian path. Halve the step from one size to the next."
            )
    return steps


def _best_solver(sde: SDE) -> type[Solver]:
    candidates = (StochasticRungeKutta, Milstein, Heun, EulerMaruyama)
    return next(solver for solver in candidates if solver.suits(sde.noise, sde.calculus))


def _solution(exact: Callable[[float, Array], ArrayLike], sde: SDE, until: float, w: Array) -> Array:
    values = PlainTerm.for_points_like(w[0], "exact", exact, (sde.dim,))(until, w)
    if not np.isfinite(values).all():
        raise InputError("exact gave a value that is not finite.")
    return values


class _Level:
    """One solver's paths. It gathers the shortest steps' increments until they make up one of its own."""

    def __init__(self, solver: Solver, start: Array, until: float, shortest: float) -> None:
        self.solver = solver
        self.x = np.array(start)
        self.samples: list[Sample] = []
        self._sampled_steps = sampled_steps(round(until / solver.dt))
        self._parts = round(solver.dt / shortest)
        self._gathered = 0
        self._increment = Increment(0.0)
        self._steps_done = 0

    def add(self, increment: Increment) -> None:
        share = self._gathered / (self._gathered + 1)
        self._increment = self._increment.then(increment, share) if self._gathered else increment
        self._gathered = (self._gathered + 1) % self._parts
        if self._gathered:
            return
        if self._steps_done in self._sampled_steps:
            self.samples.append(Sample(self._steps_done, self.x[:SAMPLED_PATHS].copy()))
        moved = self.solver.step(self.solver.time_at(self._steps_done), self.x, self._increment)
        self._steps_done += 1
        if not np.isfinite(moved).all():
            raise self.solver.divergence(self._steps_done, self.x[~np.isfinite(moved).all(axis=1)])
        self.x = moved


def _solve_together(
    solvers: list[Solver], start: Array, until: float, options: RunOptions
) -> tuple[list[Array], Array]:
    """Return each solver's end points, and the Brownian motions' values at the end. No path is stored."""
    sde = solvers[0].sde
    verify_solver(solvers[0], [Sample(0, sde.probes)])
    shortest = min(solver.dt for solver in solvers)
    steps = round(until / shortest)
    brownian = Brownian(shortest, has_levy_area=any(solver.uses_levy_area for solver in solvers))
    levels = [_Level(solver, start, until, shortest) for solver in solvers]
    rng = np.random.default_rng(options.key)
    w = np.zeros((len(start), sde.noises))
    with Progress(options.progress, "Solving") as display, np.errstate(over="ignore", invalid="ignore"):
        for step in range(steps):
            increment = brownian.increment(step, list(rng.standard_normal((brownian.draws, *w.shape))))
            w += increment.dw
            for level in levels:
                level.add(increment)
            display.update((step + 1) / steps)
    for level in (levels[0], levels[-1]):
        verify_solver(level.solver, level.samples)
    return [level.x for level in levels], w


class _Fit(NamedTuple):
    errors: Array
    standard_errors: Array
    order: float
    order_error: float


def _fit(values: Array, size: Callable[[Array], Array], dt: Array) -> _Fit:
    """Fit size(mean over the paths of `values`) against dt. `values` is (step sizes, paths, components).

    The step sizes share their paths, so their errors are correlated. The jackknife allows for that.
    """
    groups = np.array_split(values, min(_GROUPS, values.shape[1]), axis=1)
    total = values.sum(axis=1)
    errors = size(total / values.shape[1])
    left_out = np.array([size((total - group.sum(axis=1)) / (values.shape[1] - group.shape[1])) for group in groups])
    centred = np.log(dt) - np.log(dt).mean()
    with np.errstate(divide="ignore", invalid="ignore"):
        order = np.log(errors) @ centred / (centred @ centred)
        orders = np.log(left_out) @ centred / (centred @ centred)
        factor = math.sqrt(len(groups) - 1)
        return _Fit(errors, factor * left_out.std(axis=0), float(order), factor * float(orders.std()))


def _summarise(solver: Solver, errors: Array, truth: Array, dt: Array, reference: str, seed: int | None) -> OrderStudy:
    """`errors` is (step sizes, paths, d)."""
    paths = errors.shape[1]
    strong = _fit(np.square(errors), lambda means: np.sqrt(means.sum(axis=1)), dt)
    weak = _fit(errors, lambda means: np.linalg.norm(means, axis=1), dt)
    # Noise alone gives a mean of this length.
    noise_in_mean = np.sqrt(errors.var(axis=1, ddof=1).sum(axis=1) / paths)
    expected = solver.orders[solver.sde.noise]
    notes = []
    if strong.errors.min() <= 1000 * EPSILON * np.abs(truth).max():
        notes.append("The errors are no larger than rounding, so they show no order. The method may be exact here.")
        strong = strong._replace(order=math.nan, order_error=math.nan)
        weak = weak._replace(order=math.nan, order_error=math.nan)
    elif (unresolved := weak.errors < _RESOLVED * noise_in_mean).any():
        notes.append(
            f"The weak error at dt = {dt[unresolved].max():g} is lost in the sampling noise, so it shows no order. "
            "Raise paths, or use longer steps. If the method gets this SDE's mean exactly, nothing will show one."
        )
        weak = weak._replace(order=math.nan, order_error=math.nan)
    if strong.order + _RESOLVED * strong.order_error < expected.strong - 0.25:
        notes.append(
            "The strong order is well below the theory's. The steps may be too long, the functions may not be smooth, "
            "or the reference may solve another SDE, as Ito's solution does for Stratonovich's."
        )
    elif strong.order - _RESOLVED * strong.order_error > expected.strong + 0.25:
        notes.append(
            "The strong order is well above the theory's. At these steps a term of higher order may still be the "
            "largest, or the leading term may vanish for this SDE. Shorter steps tell which."
        )
    return OrderStudy(
        dt=frozen(dt),
        strong_errors=frozen(strong.errors),
        strong_standard_errors=frozen(strong.standard_errors),
        weak_errors=frozen(weak.errors),
        weak_standard_errors=frozen(weak.standard_errors),
        strong_order=strong.order,
        strong_order_error=strong.order_error,
        weak_order=weak.order,
        weak_order_error=weak.order_error,
        expected_strong_order=expected.strong,
        expected_weak_order=expected.weak,
        method=solver.name,
        reference=reference,
        paths=paths,
        seed=seed,
        notes=tuple(notes),
    )
