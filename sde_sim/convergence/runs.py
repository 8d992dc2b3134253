"""Running what a theorem prescribes, and measuring the running averages that the paper's Equation 4 bounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import DivergenceError, InputError
from sde_sim.integrate.driver import Block, Observer, drive
from sde_sim.integrate.ensemble import NumpyEnsemble
from sde_sim.optimizer_runs.stepper import OptimizerStepper
from sde_sim.optimizers import Optimizer, checked_optimizer
from sde_sim.optimizers.schedule import OptimizerSpec, Schedule
from sde_sim.problems import Objective, Problem, Quadratic, checked_quadratic
from sde_sim.problems.objective import ObjectiveLoss

from .theorems import Prescription

_ADVICE = "Check the gradient and the constants."  # if a run diverges
_NAMES = ("gradient", "step", "momentum")  # of the three running averages
_RECORDS = 200
_MOST_STEPS = 10**7


@dataclass(frozen=True, eq=False)
class Averages:
    steps: Array
    loss: Array
    regularised_loss: Array
    curves: Array  # (3, records): each running average's mean over the paths
    final: Array  # (3, paths): their last values
    output: Array  # (paths, d): an iterate of each path, drawn in proportion to its learning rate
    largest_gradient: float


class RunningAverages(Observer[NumpyEnsemble, Averages]):
    """Adds to Equation 4's running averages at every step, of a run that is a single block."""

    def __init__(
        self,
        problem: Problem,
        optimizer: Optimizer,
        stepper: OptimizerStepper,
        steps: int,
        rng: np.random.Generator,
    ) -> None:
        self._problem = problem
        self._stepper = stepper
        self._coefficients = optimizer.moment_coefficients()
        self._decay = optimizer.weight_decays
        self._steps = steps
        self._record_every = -(-steps // _RECORDS)
        self._rng = rng
        self._sums = np.zeros((3, 1))
        self._total_lr = 0.0
        self._largest_gradient = 0.0
        self._output = np.zeros(0)
        self._records: list[list[float]] = []

    def save_steps(self) -> range:
        return range(1, self._steps + 1)

    def observe(self, block: Block, ensemble: NumpyEnsemble, step: int) -> None:
        x = ensemble.previous
        lr = self._stepper.lr
        gradient = self._problem.gradient(x)
        denominator = self._coefficients.denominator(self._stepper.state("v"))
        residuals = np.array(
            [
                gradient + self._decay * denominator * x,
                denominator * (x - ensemble.x),
                self._stepper.state("m") - gradient,
            ]
        )
        self._sums = self._sums + lr * np.square(residuals).sum(axis=2)
        self._total_lr += lr
        stochastic_gradient = ensemble.noise
        self._largest_gradient = max(self._largest_gradient, np.abs(stochastic_gradient).max())
        # Reservoir sampling: replacing with this chance leaves each iterate chosen in proportion to its rate.
        replaced = self._rng.random((len(x), 1)) < lr / self._total_lr
        self._output = np.where(replaced, x, self._output) if step > 1 else x
        if step % self._record_every == 0 or step in (1, self._steps):
            if not np.isfinite(self._sums).all():
                raise DivergenceError(f"The run diverged by step {step:,}. {_ADVICE}")
            loss = self._problem.loss(x).mean()
            penalty = (self._decay * denominator * x * x).sum(axis=1).mean() / 2
            self._records.append([step, loss, loss + penalty, *self._sums.mean(axis=1) / self._total_lr])

    def result(self) -> Averages:
        steps, loss, regularised_loss, *curves = np.transpose(self._records)
        return Averages(
            steps=steps.astype(int),
            loss=loss,
            regularised_loss=regularised_loss,
            curves=np.array(curves),
            final=self._sums / self._total_lr,
            output=self._output,
            largest_gradient=self._largest_gradient,
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConvergenceRun:
    """The result of `run`. Its curves are means over the paths, at `steps`.

    With v the denominator of Adam's step, Equation 4 bounds three running averages::

        "gradient"   ‖∇F + λ v x‖²        ≤ ε²
        "step"       ‖v (xₖ − xₖ₊₁)‖²     ≤ 4 η² ε²
        "momentum"   ‖m − ∇F‖²            ≤ 8 ε²
    """

    steps: Array
    loss: Array  # F
    regularised_loss: Array  # Fₖ = F + (λ / 2) Σ v x²
    averages: dict[str, Array]  # over the steps so far, weighted by the learning rate
    standard_errors: dict[str, float]  # of their last values
    limits: dict[str, float]
    output: Array  # (paths, d): the theorem's answer, an iterate drawn with those weights
    output_loss: Array
    notes: tuple[str, ...]

    @property
    def holds(self) -> dict[str, bool]:
        """Whether each running average ends within its limit."""
        return {name: bool(self.averages[name][-1] <= limit) for name, limit in self.limits.items()}

    def __repr__(self) -> str:
        rows = {
            name: f"{self.averages[name][-1] / limit:.3g} +/- {self.standard_errors[name] / limit:.1g} of its limit"
            for name, limit in self.limits.items()
        }
        verdict = "holds" if all(self.holds.values()) else "fails"
        return "\n".join([summary(f"Equation 4 {verdict} after {self.steps[-1]:,} steps", rows), *self.notes])


def run(
    problem: Objective | Quadratic,
    prescription: Prescription,
    *,
    x0: ArrayLike,
    paths: int = 32,
    steps: int | None = None,
    progress: bool | None = None,
    rng: Seed = None,
) -> ConvergenceRun:
    """Run AdamW as a theorem prescribes, and measure what it promises.

    Parameters
    ----------
    problem : Objective or Quadratic
        The loss and its gradient noise.
    prescription : Prescription
        The result of `theorem1` or `theorem2`.
    x0 : array_like
        One starting point, or one for each path.
    paths : int, default 32
        The number of independent runs.
    steps : int, optional
        Takes the place of the prescribed count.
    progress : bool, optional
        Whether to show progress. By default it is shown once the run has taken two seconds.
    rng : int or numpy.random.Generator, optional
        The seed of the gradient noise.

    Returns
    -------
    ConvergenceRun

    Examples
    --------
    >>> from sde_sim import convergence
    >>> objective, x0, constants = convergence.nonconvex_example()
    >>> run(objective, convergence.theorem1(constants, target=0.5, eps=1), x0=x0, rng=0).holds
    {'gradient': True, 'step': True, 'momentum': True}
    """
    if not isinstance(prescription, Prescription):
        raise InputError("run takes what theorem1 or theorem2 returns. For theorem3's stages, use stagewise.")
    if steps is None and prescription.steps > _MOST_STEPS:
        raise InputError(
            f"The theorem asks for {prescription.steps:.2g} steps, over the limit of {_MOST_STEPS:.0e} for a length "
            "that you did not choose. Give steps, or raise target or eps."
        )
    length = check.count("steps", steps or prescription.steps)
    start = _starts(x0, check.count("paths", paths))
    loss = _as_problem(problem, start)
    optimizer = checked_optimizer(prescription.optimizer)
    optimizer.require_replacement("The convergence theorems assume independent batches")
    generator = check.generator(rng)
    spec = OptimizerSpec.from_schedule(Schedule(optimizer, prescription.schedule, length), length, advice=_ADVICE)
    stepper = OptimizerStepper(loss, spec, optimizer.batch_size)
    observer = RunningAverages(loss, optimizer, stepper, length, generator)
    block = Block(slice(0, start.shape[1]), np.array([0, len(start)]))
    drive(
        lambda block: NumpyEnsemble(stepper, start, block, generator),
        [observer],
        [block],
        steps=length,
        activity=f"Running {optimizer.label}",
        progress=progress,
    )

    averages = observer.result()
    errors = averages.final.std(axis=1) / np.sqrt(len(start) - 1) if len(start) > 1 else np.full(3, np.nan)
    limits = np.array([1, 4 * optimizer.lr**2, 8]) * prescription.target**2
    notes = []
    if length < prescription.steps:
        notes.append(f"The run took {length:,} of the {prescription.steps:,} steps prescribed.")
    if averages.largest_gradient > (bound := prescription.constants.gradient_bound):
        notes.append(
            f"A gradient entry reached {averages.largest_gradient:.3g}, above gradient_bound = {bound:.3g}, "
            "which the theorem assumes."
        )
    return ConvergenceRun(
        steps=averages.steps,
        loss=averages.loss,
        regularised_loss=averages.regularised_loss,
        averages=dict(zip(_NAMES, averages.curves, strict=True)),
        standard_errors=dict(zip(_NAMES, errors.tolist(), strict=True)),
        limits=dict(zip(_NAMES, limits.tolist(), strict=True)),
        output=averages.output,
        output_loss=loss.loss(averages.output),
        notes=(*prescription.notes, *notes),
    )


def _starts(x0: ArrayLike, paths: int) -> Array:
    start = np.atleast_1d(check.real_array("x0", x0))
    if start.ndim > 2:
        raise InputError(f"x0 has shape {start.shape}, but must be one point of the problem, or one for each path.")
    require_memory(160 * paths * start.shape[-1], f"A run of {paths:,} paths", "Lower paths")
    return np.array(start) if start.ndim == 2 else np.tile(start, (paths, 1))


def _as_problem(subject: Objective | Quadratic, start: Array) -> Problem:
    if isinstance(subject, Objective):
        objective = ObjectiveLoss(subject)
        objective.require_own_noise(start[0])
        return objective
    if not isinstance(subject, Quadratic):
        raise InputError(f"Expected a Quadratic or an Objective, got a {type(subject).__name__}.")
    loss = checked_quadratic(subject)
    loss.curvature.require_basis("What AdamW does")
    if start.shape[-1] != subject.dim:
        raise InputError(f"x0 has points of length {start.shape[-1]}, but the problem has d = {subject.dim}.")
    return loss


def stagewise(
    problem: Objective | Quadratic,
    stages: Sequence[Prescription],
    *,
    x0: ArrayLike,
    paths: int = 32,
    steps: int | None = None,
    progress: bool | None = None,
    rng: Seed = None,
) -> list[ConvergenceRun]:
    """Run AdamW in stages. Each starts from the last one's `output`, with its moments at zero.

    Theorem 3 promises that stage j's `output_loss` is on average within Δ / 2ʲ of min F.

    Parameters
    ----------
    problem : Objective or Quadratic
        The loss and its gradient noise.
    stages : sequence of Prescription
        The result of `theorem3`.
    x0 : array_like
        One starting point, or one for each path.
    paths : int, default 32
        The number of independent runs.
    steps : int, optional
        The most steps that any stage takes.
    progress : bool, optional
        Whether to show progress. By default it is shown once the run has taken two seconds.
    rng : int or numpy.random.Generator, optional
        The seed of the gradient noise.

    Returns
    -------
    list of ConvergenceRun

    Examples
    --------
    >>> from sde_sim import convergence
    >>> objective, x0, constants = convergence.pl_example()
    >>> runs = stagewise(objective, convergence.theorem3(constants, target=3, eps=30), x0=x0, rng=0)
    >>> [bool(stage.output_loss.mean() < constants.initial_gap / 2**j) for j, stage in enumerate(runs, 1)]
    [True, True]
    """
    if not isinstance(stages, Sequence) or not all(isinstance(stage, Prescription) for stage in stages):
        raise InputError("stagewise takes the stages that theorem3 returns.")
    if steps is None and (longest := max((stage.steps for stage in stages), default=0)) > _MOST_STEPS:
        raise InputError(f"A stage asks for {longest:.2g} steps, over the limit of {_MOST_STEPS:.0e}. Give steps.")
    generator = check.generator(rng)
    runs: list[ConvergenceRun] = []
    for stage in stages:
        start = runs[-1].output if runs else x0
        length = steps and min(steps, stage.steps)
        runs.append(run(problem, stage, x0=start, paths=paths, steps=length, progress=progress, rng=generator))
    return runs
