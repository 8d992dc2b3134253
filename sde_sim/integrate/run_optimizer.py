"""Running the real optimizer on an ensemble."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
from sde_sim._support.devices import Precision
from sde_sim._support.memory import require_memory
from sde_sim.errors import DivergenceError, InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.optimizers import Optimizer, Theory, require_optimizer
from sde_sim.optimizers.rule import Values, is_builtin
from sde_sim.optimizers.schedule import Changes, Schedule
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems import Objective, Quadratic, require_problem
from sde_sim.problems.curvature import require_dense
from sde_sim.problems.problem import checked_tail_index, is_heavy
from sde_sim.theory.caveats import checkpoint_notes, emit_warnings
from sde_sim.theory.prediction.fixed_point import RegularisedQuadratic, epoch_of, require_weights
from sde_sim.theory.prediction.inactive import where_dead_weights_rest
from sde_sim.theory.prediction.predict import gradient_at_location

from .array_problems import array_problem
from .control_trial import may_control, shortened
from .control_variates import Response
from .dynamics.arrays import ArrayDynamics
from .dynamics.optimizer import OptimizerDynamics, is_coupled, runaway_distance, update_cost
from .execution import sample
from .options import Options, optional_count, starting_points
from .pilot import Shuffling, blind_stride, piloted_lengths
from .planning.lengths import MAX_THINNING, Request, RunLength, default_paths, thinning_within
from .planning.surrogate import chain_of, in_whole_epochs, narrowed, settling_steps, stand_in
from .run import Run
from .systematic_errors import LinearErrors, NoLaw, SystematicErrors

_ARRAY_PATHS = 64
_NEARLY_SETTLED = 0.2  # what may be left of the start
_NO_VARIANCE = (
    "With tail_index = {:g} the noise has no variance, and nothing is known to bound {}'s steps. "
    "So the run's moments mean nothing: use its quantiles."
)
_UNCONFINED = (
    "Some direction has no curvature and no weight decay to hold it, so there is no stationary law. "
    "Set a floor or a weight_decay."
)


def run_optimizer(
    problem: Quadratic | Objective,
    optimizer: Optimizer,
    *,
    paths: int | None = None,
    steps: int | None = None,
    burn_in: int | None = None,
    x0: ArrayLike | None = None,
    schedule: Changes | None = None,
    preconditioner: str = "elementwise",
    shortcut: str | None = "auto",
    tail_index: float | None = None,
    record_every: int | None = None,
    max_lag: int | None = None,
    keep_final: bool | None = None,
    threads: int | None = None,
    dtype: Precision = "float64",
    progress: bool | None = None,
    rng: Seed = None,
) -> Run:
    """Run the optimizer's own update on independent paths, and stream their moments, as `simulate` does.

    A gradient is H (x − x*) plus Gaussian noise of covariance C / batch_size; for least squares it is a real
    minibatch's, drawn as the optimizer's `sampling` says. An `Objective` gives its own, and needs `x0` and `steps`.
    With shuffling, the moments are averages over whole epochs.
    A run that diverges raises `DivergenceError`.

    - `schedule`: from "lr", "betas", "momentum" or "alpha" to its value at each step, burn-in included:
      a function of the step, from 0, or an array. It needs `steps`, and `burn_in` is then 0 by default.
    - `preconditioner`: "elementwise", as in PyTorch, or "full": v is the running mean of the matrix g gᵀ, and
      m is multiplied by the inverse of its matrix root, as Lemma 4 assumes. That costs O(d³) a step.
    - `shortcut`: "auto" lets control variates shorten a long run on a matrix, if you give no length and no
      `record_every`. They narrow the error bars and leave the expected estimate as it is. None rules them out.
    - `tail_index`: an α below 2 makes the gradient noise symmetric α-stable. It needs `steps`, and gives the run
      `quantiles`. Unless the optimizer bounds its steps, as Adam does, x has no variance and `compare` refuses.
    - The other arguments are `simulate`'s.

    >>> from sde_sim import SGD
    >>> problem = Quadratic.from_diagonal([1.0], noise=[0.0])
    >>> run_optimizer(problem, SGD(lr=0.5, batch_size=1), x0=[8.0], steps=3, burn_in=0, paths=1).final
    array([[1.]])
    """
    options = Options.checked(record_every, keep_final, threads, dtype, progress, rng, max_lag)
    tail_index = checked_tail_index(tail_index)
    require_optimizer(optimizer, settling=False)
    request = Request(
        paths=optional_count("paths", paths),
        steps=optional_count("steps", steps),
        burn_in=optional_count("burn_in", burn_in, least=0),
        shortcuts=check.choice("shortcut", shortcut, ("auto", None)) == "auto" and not options.follows_paths,
    )
    if schedule is not None:
        request = _with_steps(request, "A schedule needs a length. Give steps.")
    settings = Schedule(optimizer, schedule, (request.burn_in or 0) + (request.steps or 0))
    full_matrix = check.choice("preconditioner", preconditioner, ("elementwise", "full")) == "full"
    if isinstance(problem, Objective) or tail_index is not None:
        if full_matrix or options.dtype != "float64":
            raise InputError(
                "An Objective and a tail_index run in float64, elementwise. Leave out dtype and preconditioner."
            )
        return _on_arrays(problem, settings, x0, request, options, tail_index)
    require_problem(problem)
    require_weights(problem, optimizer)
    problem = where_dead_weights_rest(problem, optimizer)
    start, paths = starting_points(x0, problem._location, request.paths)
    if full_matrix:
        _require_full_matrix(problem, optimizer, paths)
    return _OnQuadratic(problem, settings, start, options, full_matrix).run(replace(request, paths=paths))


def _with_steps(request: Request, refusal: str) -> Request:
    """For a run that has no length of its own. It has no burn-in by default either."""
    if request.steps is None:
        raise InputError(refusal)
    return replace(request, burn_in=request.burn_in or 0)


def _as_given(request: Request, paths: int, longest_stride: int = 1) -> RunLength:
    assert request.steps is not None and request.burn_in is not None
    thinning = thinning_within(request.steps, longest_stride)
    return RunLength(paths=request.paths or paths, steps=request.steps, burn_in=request.burn_in, thinning=thinning)


def _on_arrays(
    given: Quadratic | Objective,
    schedule: Schedule,
    x0: ArrayLike | None,
    request: Request,
    options: Options,
    tail_index: float | None,
) -> Run:
    optimizer = schedule.optimizer
    problem, start, paths = array_problem(given, optimizer, x0, request.paths, tail_index)
    what = "an Objective" if isinstance(given, Objective) else "a run with a tail_index"
    request = _with_steps(replace(request, paths=paths), f"Nothing says how fast {what} relaxes. Give steps.")
    lengths = _as_given(request, _ARRAY_PATHS)
    cause = "Lower lr, or check that stochastic_gradient is finite."
    training = OptimizerSpec.of(
        schedule, lengths.burn_in + lengths.steps, cause=cause if isinstance(given, Objective) else "Lower lr."
    )
    dynamics = ArrayDynamics(problem, optimizer, training, start, np.random.default_rng(options.key))
    dynamics.errors = NoLaw(optimizer._never_settles) if optimizer._never_settles else None
    if is_heavy(tail_index) and not (optimizer.adaptive and is_builtin(optimizer.update)):
        reason = _NO_VARIANCE.format(tail_index, optimizer.label)
        if options.max_lag:
            raise InputError(f"{reason} There is then no autocorrelation either. Leave out max_lag.")
        dynamics.errors = NoLaw(reason)
        provenance = replace(dynamics.description.provenance, notes=(reason,))
        dynamics.description = replace(dynamics.description, provenance=provenance)
    return sample(dynamics, lengths, options, delay=schedule.last_change, quantiles=tail_index is not None)


class _Plan(NamedTuple):
    errors: SystematicErrors | None
    lengths: RunLength
    response: Response | None = None  # for control variates


class _OnQuadratic:
    def __init__(
        self, problem: Quadratic, schedule: Schedule, start: Array, options: Options, full_matrix: bool
    ) -> None:
        self._problem = problem
        self._schedule = schedule
        self._start = start
        self._options = options
        self._full_matrix = full_matrix
        self._coupled = full_matrix or is_coupled(problem)
        self._default_paths = default_paths(problem.dim, self._coupled)
        self._epoch = epoch_of(problem, schedule.optimizer)
        batch = self._epoch.full if self._epoch else schedule.optimizer.batch_size
        self._cost = update_cost(problem, batch, full_matrix=full_matrix)
        self._resting_gradient = gradient_at_location(problem, schedule.final)

    def run(self, request: Request) -> Run:
        self._require_room_for_orders(request.paths or self._default_paths)
        errors, lengths, response = self._plan(request)
        lengths = in_whole_epochs(lengths, self._epoch, may_lengthen=request.steps is None)
        if lengths.steps < lengths.period and not isinstance(errors, NoLaw):
            errors = NoLaw(f"The law is an average over an epoch, and steps is less than its {lengths.period:,}.")
        dynamics = self._dynamics(errors, lengths, response=response)
        run = sample(dynamics, lengths, self._options, delay=self._schedule.last_change)
        if self._problem._checkpoint is None:
            return run
        notes = checkpoint_notes(self._problem, self._resting_gradient, _settled_law(run))
        return replace(
            run, estimate=emit_warnings(run.estimate._marked(replace(run.estimate._provenance, notes=notes), ()))
        )

    def _require_room_for_orders(self, paths: int) -> None:
        if self._epoch is not None:
            what = f"An order of {self._epoch.examples:,} examples for each of {paths:,} paths"
            require_memory(4 * paths * self._epoch.examples, what, "Lower paths")

    def _plan(self, request: Request) -> _Plan:
        optimizer = self._schedule.final
        if optimizer._never_settles:
            return self._without_law(optimizer._never_settles, request)
        if self._problem._curvature.is_flat_within(optimizer._decay == 0):
            return self._without_law(_UNCONFINED, request)
        if Theory.PREDICTION in optimizer._theories:
            return self._from_theory(request)
        return _Plan(None, self._from_trials(request))

    def _from_trials(self, request: Request) -> RunLength:
        optimizer = self._schedule.final
        build = partial(self._dynamics, None)
        shuffling = Shuffling(self._epoch, partial(build, with_replacement=True)) if self._epoch else None
        if request.steps is None or request.burn_in is None:
            return piloted_lengths(optimizer, build, request, self._options, self._cost, shuffling)
        lengths = _as_given(request, self._default_paths, blind_stride(optimizer, request.steps))
        if shuffling is None:
            return lengths
        try:
            return replace(lengths, least_memory=shuffling.relaxation_times(lengths, self._options).max())
        except DivergenceError:  # the shuffled run may still be sound, but nothing shows that it has settled
            return replace(lengths, least_memory=lengths.steps)

    def _without_law(self, reason: str, request: Request) -> _Plan:
        request = _with_steps(request, f"{reason} To run it all the same, give steps.")
        return _Plan(NoLaw(reason), _as_given(request, self._default_paths, MAX_THINNING))

    def _from_theory(self, request: Request) -> _Plan:
        landscape = RegularisedQuadratic(self._problem, self._schedule.final)
        balance = landscape.balance()
        response = stand_in(landscape, balance, full_matrix=self._full_matrix)
        if response.process.rates.min() <= 0:
            return self._without_law(_UNCONFINED, request)
        chain = chain_of(landscape, response.process, self._start)
        delay = self._schedule.last_change + settling_steps(landscape, balance, self._start)
        if self._epoch is not None:
            chain, longer = narrowed(chain, landscape, self._epoch)
            delay += longer
        pace = replace(chain.pace(), cost=self._cost)
        if request.steps is None:
            pace.require_affordable("Give steps, raise lr or weight_decay, or for least squares lower batch_size")
        errors = LinearErrors(chain, delay)
        lengths = chain.lengths(pace, request, delay)
        if may_control(self._problem, request, pace):
            trial = self._dynamics(errors, lengths, response=response)
            if fewer := shortened(lengths, trial, self._options):
                return _Plan(errors, fewer, response)
        return _Plan(errors, lengths)

    def _dynamics(
        self,
        errors: SystematicErrors | None,
        lengths: RunLength,
        *,
        with_replacement: bool = False,
        response: Response | None = None,
    ) -> OptimizerDynamics:
        optimizer = self._schedule.optimizer
        if with_replacement:
            optimizer = replace(optimizer, sampling="replacement")
        runaway = runaway_distance(self._problem, optimizer, self._start)
        cause = _cause(self._problem, replace(optimizer, lr=self._schedule.highest_lr), self._options.dtype)
        training = OptimizerSpec.of(self._schedule, lengths.burn_in + lengths.steps, runaway, cause)
        if self._full_matrix:
            training = replace(training, coefficients=self._full_matrix_coefficients)
        return OptimizerDynamics(
            self._problem,
            optimizer,
            training,
            self._options,
            start=self._start,
            thinning=lengths.thinning,
            resting_gradient=self._resting_gradient,
            errors=errors,
            full_matrix=self._full_matrix,
            response=response,
        )

    def _full_matrix_coefficients(self, first: int, steps: int) -> Values:
        optimizer, counts = self._schedule.stretch(first, steps)
        return {
            "lr": optimizer.lr,
            "decoupled": optimizer.decoupled,
            **optimizer._moment_coefficients(counts)._asdict(),
        }


def _settled_law(run: Run) -> Gaussian | None:
    """The best that is known of where the paths settle. A short run's own spread is too narrow to judge by."""
    if isinstance(run._errors, NoLaw):
        return None
    if run._initial_transient(mode_by_mode=False).size < _NEARLY_SETTLED:
        return run.estimate
    return run._settled_laws()[0] if isinstance(run._errors, LinearErrors) else None


def _require_full_matrix(problem: Quadratic, optimizer: Optimizer, paths: int | None) -> None:
    optimizer._require(Theory.FULL_MATRIX)
    if problem.center is not None and optimizer.decoupled and (optimizer._decay * problem.center).any():
        raise InputError('AdamW with preconditioner="full" has no known resting point. Give a minimum, not a center.')
    require_dense(problem.dim)
    paths = paths or default_paths(problem.dim, True)
    require_memory(16 * paths * problem.dim**2, f"A full preconditioner for each of {paths:,} paths", "Lower paths")


def _cause(problem: Quadratic, optimizer: Optimizer, dtype: str) -> str:
    """Of a divergence, should one come."""
    shrink = optimizer.lr * np.max(optimizer._scale * optimizer._decay)
    if optimizer.decoupled and shrink > 2:
        return f"lr x weight_decay = {shrink:g} is over 2, so the decay overshoots. Lower one of them."
    if not is_builtin(optimizer.update):
        return (
            f"Lower lr, or check that {optimizer.label}'s update returns the change in x, and not the new x, "
            "and that its state stays finite."
        )
    if not optimizer.adaptive:
        landscape = RegularisedQuadratic(problem, optimizer)
        if (edge := landscape.edge(np.ones(problem.dim)).max()) >= 1:
            limit = optimizer.lr / edge
            return f"lr = {optimizer.lr:g} is past the stability limit of {limit:.6g} for this curvature. Lower lr."
        if problem._examples is not None:
            return "Minibatch noise grows with the error faster than a step removes it. Lower lr or raise batch_size."
    elif getattr(optimizer, "eps", math.inf) == 0:
        return "eps is 0, so a zero gradient gives 0 / 0. Raise eps."
    return f"Its numbers outgrew {dtype}. Lower lr, or rescale the problem."
