"""What the kernels need to know of an optimizer's run, beyond the gradient's linear part."""

from collections.abc import Callable
from dataclasses import dataclass

from sde_sim.optimizers.rule import Coefficients
from sde_sim.problems.examples import Examples


@dataclass(frozen=True, kw_only=True, eq=False)
class Training:
    coefficients: Callable[[int, int], Coefficients]  # from (steps done, steps to take); one row may serve for all
    sde_length: float | None  # optimizer steps in a step of the nonlinear SDE; None for the optimizer itself
    examples: Examples | None
    batch_size: int
    full_matrix: bool
    runaway: float  # a path that moves this far has diverged
    cause: str  # of a divergence, should one come
