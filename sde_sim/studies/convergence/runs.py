"""Running a prescription, and measuring what its theorem promises."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory, slices
from sde_sim._support.progress import Progress
from sde_sim._support.text import summary
from sde_sim.errors import DivergenceError, InputError
from sde_sim.optimizers import rule
from sde_sim.optimizers.schedule import Timetable
from sde_sim.problems import Quadratic

from .objectives import Objective, as_objective
from .theorems import Prescription

_NAMES = ("gradient", "step", "momentum")
_MOST_STEPS, _RECORDS = 10**7, 200


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConvergenceRun:
    """Curves are means over the paths, at `steps`. With v = √(n + δ), Equation 4 bounds three running averages:

    "gradient": ‖∇F + λ v x‖² ≤ ε²;  "step": ‖v (xₖ − xₖ₊₁)‖² ≤ 4 η² ε²;  "momentum": ‖m − ∇F‖² ≤ 8 ε².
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
    rng: Any = None,
) -> ConvergenceRun:
    """Run AdamW as prescribed, from one point or one for each path. `steps` takes the place of the prescribed count.

    >>> from sde_sim import convergence
    >>> objective, x0, constants = convergence.nonconvex_example()
    >>> run(objective, convergence.theorem1(constants, target=0.5, eps=1), x0=x0, rng=0).holds
    {'gradient': True, 'step': True, 'momentum': True}
    """
    if not isinstance(prescription, Prescription):
        raise InputError("run takes what theorem1 or theorem2 returns. For theorem3's stages, use stagewise.")
    objective, optimizer, generator = as_objective(problem), prescription.optimizer, check.generator(rng)
    if steps is None and prescription.steps > _MOST_STEPS:
        raise InputError(
            f"The theorem asks for {prescription.steps:.2g} steps, over the limit of {_MOST_STEPS:.0e} for a length "
            "that you did not choose. Give steps, or raise target or eps."
        )
    length, x = check.count("steps", steps or prescription.steps), _starts(problem, x0, check.count("paths", paths))
    timetable, every = Timetable(optimizer, prescription.schedule, length), -(-length // _RECORDS)
    m, v, output = np.zeros((3, *x.shape))
    sums, weight, largest, records = np.zeros((3, len(x))), 0.0, 0.0, []
    with Progress(progress, "Running AdamW") as display, np.errstate(over="ignore", invalid="ignore"):
        for part in slices(length, 256):
            count = part.stop - part.start
            for step, c in enumerate(rule.each_step(timetable.coefficients(part.start, count), count), part.start + 1):
                drawn = sum(
                    objective._on_rows("stochastic_gradient", x, generator) for _ in range(optimizer.batch_size)
                )
                noisy, exact = np.divide(drawn, optimizer.batch_size), objective._on_rows("gradient", x)
                moved, m, v = rule.update(c, x, m, v, noisy)
                scale = rule.denominator(c, v)
                errors = np.array([exact + optimizer.weight_decay * scale * x, scale * (x - moved), m - exact])
                sums += c.step * np.square(errors).sum(axis=2)
                weight, largest = weight + c.step, max(largest, np.abs(noisy).max())
                # Replacing with this chance leaves each iterate chosen in proportion to its rate.
                np.copyto(output, x, where=generator.random((len(x), 1)) < c.step / weight)
                if step % every == 0 or step in (1, length):
                    if not np.isfinite(sums).all():
                        raise DivergenceError(
                            f"The run diverged by step {step:,}. Check the gradient and the constants."
                        )
                    loss, penalty = objective._on_rows("loss", x).mean(), (scale * x * x).sum(axis=1).mean()
                    records.append(
                        [step, loss, loss + optimizer.weight_decay * penalty / 2, *sums.mean(axis=1) / weight]
                    )
                x = moved
            display.update(part.stop / length)
    marks, losses, regularised, *averages = np.transpose(records)
    spreads = (sums / weight).std(axis=1) / np.sqrt(len(x) - 1) if len(x) > 1 else np.full(3, np.nan)
    notes = [f"The run took {length:,} of the {prescription.steps:,} steps prescribed."] * (length < prescription.steps)
    if largest > (bound := prescription.constants.gradient_bound):
        notes.append(
            f"A gradient entry reached {largest:.3g}, above gradient_bound = {bound:.3g}, which the theorem assumes."
        )
    return ConvergenceRun(
        steps=marks.astype(int),
        loss=losses,
        regularised_loss=regularised,
        averages=dict(zip(_NAMES, averages, strict=True)),
        standard_errors=dict(zip(_NAMES, spreads.tolist(), strict=True)),
        limits={
            name: factor * prescription.target**2
            for name, factor in zip(_NAMES, (1, 4 * optimizer.lr**2, 8), strict=True)
        },
        output=output,
        output_loss=objective._on_rows("loss", output),
        notes=(*prescription.notes, *notes),
    )


def _starts(problem: Objective | Quadratic, x0: ArrayLike, paths: int) -> Array:
    start = np.atleast_1d(check.real_array("x0", x0))
    if start.ndim > 2 or (isinstance(problem, Quadratic) and start.shape[-1] != problem.dim):
        raise InputError(f"x0 has shape {start.shape}, but must be one point of the problem, or one for each path.")
    require_memory(160 * paths * start.shape[-1], f"A run of {paths:,} paths", "Lower paths")
    return np.array(start) if start.ndim == 2 else np.tile(start, (paths, 1))


def stagewise(
    problem: Objective | Quadratic,
    stages: Sequence[Prescription],
    *,
    x0: ArrayLike,
    paths: int = 32,
    steps: int | None = None,
    progress: bool | None = None,
    rng: Any = None,
) -> list[ConvergenceRun]:
    """Stagewise AdamW. Each stage starts from the last one's `output`, with fresh moments.

    Theorem 3 promises that stage j's `output_loss` is on average within Δ / 2ʲ of min F. `steps` caps each stage.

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
    generator, runs = check.generator(rng), list[ConvergenceRun]()
    for stage in stages:
        start, length = runs[-1].output if runs else x0, steps and min(steps, stage.steps)
        runs.append(run(problem, stage, x0=start, paths=paths, steps=length, progress=progress, rng=generator))
    return runs
