"""Running the real optimizer on an ensemble."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.models.prediction.balance import Landscape
from sde_sim.models.prediction.settling import gradient_at_location
from sde_sim.optimizers import Optimizer, require_optimizer
from sde_sim.optimizers.schedule import Timetable
from sde_sim.problems import Quadratic, require_problem
from sde_sim.problems.quadratic import require_dense

from .arguments import Options, optional_count, starting_points
from .backends.training_protocol import Training
from .execution import execute
from .plan import Request, default_paths
from .run import Run
from .training import runaway_distance, training_backend
from .training_plan import gradient_step, plan_training, settling_steps, stand_in


def run_optimizer(
    problem: Quadratic,
    optimizer: Optimizer,
    *,
    paths: int | None = None,
    steps: int | None = None,
    burn_in: int | None = None,
    x0: ArrayLike | None = None,
    schedule: Mapping[str, Any] | None = None,
    preconditioner: str = "elementwise",
    record_every: int | None = None,
    keep_final: bool | None = None,
    threads: int | None = None,
    dtype: Any = "float64",
    progress: bool | None = None,
    rng: Any = None,
) -> Run:
    """Run the optimizer's own update on independent paths, and stream their moments, as `simulate` does.

    A gradient is H (x − x*) plus Gaussian noise of covariance C / batch_size; for least squares it is a real
    minibatch's, drawn with replacement. A run that diverges raises `DivergenceError`.

    - `schedule`: from "lr", "betas", "momentum" or "alpha" to its value at each step, burn-in included:
      a function of the step, from 0, or an array. It needs `steps`, and `burn_in` is then 0 by default.
    - `preconditioner`: "elementwise", as in PyTorch, or "full": v is the running mean of the matrix g gᵀ, and
      m is multiplied by the inverse of its matrix root, as Lemma 4 assumes. That costs O(d³) a step.
    - The other arguments are `simulate`'s.

    >>> from sde_sim import SGD
    >>> problem = Quadratic.from_diagonal([1.0], noise=[0.0])
    >>> run_optimizer(problem, SGD(lr=0.5, batch_size=1), x0=[8.0], steps=3, burn_in=0, paths=1).final
    array([[1.]])
    """
    options = Options.checked(record_every, keep_final, threads, dtype, progress, rng)
    require_problem(problem)
    require_optimizer(optimizer, settling=False)
    problem._require_basis("What the real optimizer does")
    start, paths = starting_points(x0, problem._location, optional_count("paths", paths))
    steps, burn_in = optional_count("steps", steps), optional_count("burn_in", burn_in, least=0)
    if schedule is not None:
        if steps is None:
            raise InputError("A schedule needs a length. Give steps.")
        burn_in = burn_in or 0
    timetable = Timetable(optimizer, schedule, (burn_in or 0) + (steps or 0))
    full_matrix = check.choice("preconditioner", preconditioner, ("elementwise", "full")) == "full"
    if full_matrix:
        _require_full_matrix(problem, optimizer, paths)
    landscape = Landscape(problem, timetable.final, dense=full_matrix)
    process, delay = optimizer._never_settles, 0
    if process is None:
        balance = landscape.balance()
        delay = timetable.last_change + settling_steps(landscape, balance, start)
    plan = plan_training(
        landscape,
        process or stand_in(landscape, balance, full_matrix=full_matrix),
        Request(paths=paths, steps=steps, burn_in=burn_in),
        start=start,
        delay=delay,
        gradient=gradient_step(landscape, gradient_at_location(problem, timetable.final)),
        own_dt=optimizer.lr,
    )
    training = Training(
        coefficients=timetable.coefficients,
        sde_length=None,
        examples=problem._examples,
        batch_size=optimizer.batch_size,
        full_matrix=full_matrix,
        runaway=runaway_distance(landscape, start),
        cause=_cause(Landscape(problem, replace(optimizer, lr=timetable.highest_lr)), options.dtype),
    )
    return execute(plan, training_backend(training, options), options, "optimizer")


def _require_full_matrix(problem: Quadratic, optimizer: Optimizer, paths: int | None) -> None:
    if not optimizer.adaptive:
        raise InputError(f'{optimizer.label} has no preconditioner. Leave out preconditioner="full".')
    if problem.center is not None and problem.center.any() and optimizer.decoupled and optimizer.weight_decay:
        raise InputError('AdamW with preconditioner="full" has no known resting point. Give a minimum, not a center.')
    require_dense(problem.dim)
    paths = paths or default_paths(problem.dim, True)
    require_memory(16 * paths * problem.dim**2, f"A full preconditioner for each of {paths:,} paths", "Lower paths")


def _cause(landscape: Landscape, dtype: str) -> str:
    optimizer, c = landscape.optimizer, landscape.rule
    if c.shrink > 2:
        return f"lr x weight_decay = {c.shrink:g} is over 2, so the decay overshoots. Lower one of them."
    if not optimizer.adaptive:
        limit = 2 * (1 + c.m_keep) / max(landscape.problem.curvatures.max() + c.l2, np.finfo(float).tiny)
        if optimizer.lr >= limit:
            return f"lr = {optimizer.lr:g} is past the stability limit of {limit:.6g} for this curvature. Lower lr."
        if landscape.problem._examples is not None:
            return "Minibatch noise grows with the error faster than a step removes it. Lower lr or raise batch_size."
    elif not (c.eps_inside or c.eps_outside):
        return "eps is 0, so a zero gradient gives 0 / 0. Raise eps."
    return f"Its numbers outgrew {dtype}. Lower lr, or rescale the problem."
