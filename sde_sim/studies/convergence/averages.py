"""The running averages that Equation 4 bounds, observed at every step."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError
from sde_sim.optimizers import AdamW
from sde_sim.problems import Problem
from sde_sim.simulation.dynamics.arrays import SteppedPaths
from sde_sim.simulation.protocols import Block, Observer

CAUSE = "Check the gradient and the constants."  # of a divergence
_RECORDS = 200


@dataclass(frozen=True, eq=False)
class Averages:
    steps: Array
    loss: Array
    regularised_loss: Array
    curves: Array  # (3, records): means over the paths
    final: Array  # (3, paths)
    output: Array
    largest_gradient: float


class RunningAverages(Observer[SteppedPaths, Averages]):
    """For a run that is one block."""

    def __init__(self, problem: Problem, optimizer: AdamW, steps: int, rng: np.random.Generator) -> None:
        self._problem = problem
        self._form = optimizer._linearisation()
        self._decay = optimizer._decay
        self._steps = steps
        self._every = -(-steps // _RECORDS)
        self._rng = rng
        self._sums: Array | float = 0.0
        self._weight = 0.0
        self._largest = 0.0
        self._output = np.zeros(0)
        self._records: list[list[float]] = []

    def marks(self) -> range:
        return range(1, self._steps + 1)

    def observe(self, block: Block, ensemble: SteppedPaths, step: int) -> None:
        x = ensemble.before
        exact = self._problem.gradient(x)
        scale = self._form.denominator(ensemble.state("v"))
        errors = np.array([exact + self._decay * scale * x, scale * (x - ensemble.x), ensemble.state("m") - exact])
        self._sums = sums = self._sums + ensemble.lr * np.square(errors).sum(axis=2)
        self._weight += ensemble.lr
        self._largest = max(self._largest, np.abs(ensemble.gradients).max())
        # Replacing with this chance leaves each iterate chosen in proportion to its rate.
        replaced = self._rng.random((len(x), 1)) < ensemble.lr / self._weight
        self._output = np.where(replaced, x, self._output) if step > 1 else x
        if step % self._every == 0 or step in (1, self._steps):
            if not np.isfinite(sums).all():
                raise DivergenceError(f"The run diverged by step {step:,}. {CAUSE}")
            loss = self._problem.loss(x).mean()
            penalty = (self._decay * scale * x * x).sum(axis=1).mean() / 2
            self._records.append([step, loss, loss + penalty, *sums.mean(axis=1) / self._weight])

    def result(self) -> Averages:
        steps, loss, regularised, *curves = np.transpose(self._records)
        final = np.divide(self._sums, self._weight)
        return Averages(steps.astype(int), loss, regularised, np.array(curves), final, self._output, self._largest)
