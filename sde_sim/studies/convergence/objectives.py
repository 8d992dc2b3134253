"""Losses with stochastic gradients: a user's own, a quadratic, and two examples with known constants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.linalg import arrays as linear
from sde_sim.problems import Quadratic, require_problem

from .theorems import Constants


@dataclass(frozen=True, kw_only=True)
class Objective:
    """F(x), ∇F(x), and `stochastic_gradient(x, rng)`: one example's gradient, drawn with that NumPy Generator.

    With `vectorised`, each takes all the paths at once, as the rows of x.

    >>> noisy = lambda x, rng: x + rng.uniform(-1, 1, x.shape)
    >>> Objective(loss=lambda x: x @ x / 2, gradient=lambda x: x, stochastic_gradient=noisy).vectorised
    False
    """

    loss: Callable[[Array], Any]
    gradient: Callable[[Array], Any]
    stochastic_gradient: Callable[[Array, np.random.Generator], Any]
    vectorised: bool = False

    def _on_rows(self, name: str, points: Array, *arguments: Any) -> Array:
        function, shape = getattr(self, name), points.shape[: 1 if name == "loss" else 2]
        values = np.array(
            function(points, *arguments) if self.vectorised else [function(x, *arguments) for x in points], float
        )
        if values.size != np.prod(shape):
            raise InputError(f"{name} gave shape {values.shape} for {len(points)} points in d = {points.shape[1]}.")
        return values.reshape(shape)


class Example(NamedTuple):
    objective: Objective
    x0: Array
    constants: Constants


def as_objective(subject: Objective | Quadratic) -> Objective:
    if isinstance(subject, Objective):
        return subject
    if not isinstance(subject, Quadratic):
        raise InputError(f"Expected a Quadratic or a convergence.Objective, got a {type(subject).__name__}.")
    subject._require_basis("What AdamW does")
    centre, examples, root = (
        subject._location,
        subject._examples,
        linear.root(subject.gradient_covariance(subject._location)),
    )

    def gradient(x: Array) -> Array:
        return linear.apply(subject.hessian, x - centre)

    def drawn(x: Array, rng: np.random.Generator) -> Array:
        if examples is None:
            return gradient(x) + linear.apply(root, rng.standard_normal(x.shape))
        rows = rng.integers(len(examples.targets), size=len(x))
        return ((examples.features[rows] * x).sum(axis=1) - examples.targets[rows])[:, None] * examples.features[rows]

    return Objective(
        loss=lambda x: (gradient(x) * (x - centre)).sum(axis=1) / 2,
        gradient=gradient,
        stochastic_gradient=drawn,
        vectorised=True,
    )


def quadratic_constants(problem: Quadratic, *, x0: ArrayLike, gradient_bound: float) -> Constants:
    """A quadratic's constants. Its gradients have no bound, so give one that holds along the way; a run checks it.

    >>> quadratic_constants(Quadratic.from_diagonal([1, 4]), x0=[2, 0], gradient_bound=10).initial_gap
    2.0
    """
    require_problem(problem)
    problem._require_basis("What AdamW does")
    start, curved = check.vector("x0", x0, problem.dim), problem.curvatures[problem.curvatures > 0]
    noise = max(linear.diagonal_of(problem.gradient_covariance(point)).sum() for point in (start, problem._location))
    return Constants(
        smoothness=problem.curvatures.max(),
        gradient_bound=gradient_bound,
        noise_variance=noise,
        initial_gap=problem._loss_at(start),
        pl_constant=curved.min(initial=np.inf),
    )


def _example(
    loss: Callable[[Array], Array], slope: Callable[[Array], Array], x0: list[float], reach: float, **known: float
) -> Example:
    """A sum over coordinates, with gradient noise uniform within `reach`."""
    objective = Objective(
        loss=lambda x: loss(x).sum(axis=1),
        gradient=slope,
        stochastic_gradient=lambda x, rng: slope(x) + rng.uniform(-reach, reach, x.shape),
        vectorised=True,
    )
    start = np.array(x0)
    known["gradient_bound"] += reach
    return Example(
        objective, start, Constants(noise_variance=start.size * reach**2 / 3, initial_gap=loss(start).sum(), **known)
    )


def nonconvex_example() -> Example:
    """F(x) = Σ xᵢ² / (1 + xᵢ²) in two dimensions, with uniform noise. Its gradient is bounded everywhere.

    >>> objective, x0, constants = nonconvex_example()
    >>> constants.smoothness
    2.0
    """
    steepest = 3**1.5 / 8  # at x = 1 / √3
    return _example(
        lambda x: x**2 / (1 + x**2),
        lambda x: 2 * x / (1 + x**2) ** 2,
        [2.0, -1.0],
        0.5,
        smoothness=2,
        gradient_bound=steepest,
    )


def pl_example() -> Example:
    """F(x) = x² + 3 sin² x, which is not convex but meets the PŁ condition. Its gradient bound holds for |x| ≤ 3.

    >>> pl_example().constants.pl_constant
    0.175
    """
    known = {"smoothness": 8.0, "gradient_bound": 5.2, "pl_constant": 0.175}
    return _example(lambda x: x**2 + 3 * np.sin(x) ** 2, lambda x: 2 * x + 3 * np.sin(2 * x), [2.8], 0.3, **known)
