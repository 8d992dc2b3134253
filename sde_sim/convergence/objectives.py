"""Losses whose constants are known: a quadratic, and two examples."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.problems import Objective, Quadratic, checked_quadratic

from .theorems import Constants


class Example(NamedTuple):
    objective: Objective
    x0: Array
    constants: Constants


def quadratic_constants(problem: Quadratic, *, x0: ArrayLike, gradient_bound: float) -> Constants:
    """Return the theorems' constants for a quadratic.

    Parameters
    ----------
    problem : Quadratic
        The loss and its gradient noise.
    x0 : array_like
        The starting point.
    gradient_bound : float
        A quadratic's gradients have no bound, so give one that holds along the way. A run checks it.

    Returns
    -------
    Constants

    Examples
    --------
    >>> quadratic_constants(Quadratic.from_diagonal([1, 4]), x0=[2, 0], gradient_bound=10).initial_gap
    2.0
    """
    checked_quadratic(problem).curvature.require_basis("What AdamW does")
    start = check.vector("x0", x0, problem.dim)
    curved = problem.curvatures[problem.curvatures > 0]
    noise = max(problem.noise_at(point).diagonal().sum() for point in (start, problem.location))
    return Constants(
        smoothness=problem.curvatures.max(),
        gradient_bound=gradient_bound,
        noise_variance=noise,
        initial_gap=problem.excess_loss_at(start),
        pl_constant=curved.min(initial=np.inf),
    )


def _example(
    loss: Callable[[Array], Array],
    derivative: Callable[[Array], Array],
    *,
    x0: list[float],
    noise_bound: float,
    derivative_bound: float,
    smoothness: float,
    pl_constant: float | None = None,
) -> Example:
    """Return the sum of `loss` over the coordinates, with gradient noise that is uniform within `noise_bound`."""
    objective = Objective(
        loss=lambda x: loss(x).sum(axis=1),
        gradient=derivative,
        stochastic_gradient=lambda x, rng: derivative(x) + rng.uniform(-noise_bound, noise_bound, x.shape),
        vectorised=True,
    )
    start = np.array(x0)
    constants = Constants(
        smoothness=smoothness,
        gradient_bound=derivative_bound + noise_bound,
        noise_variance=start.size * noise_bound**2 / 3,
        initial_gap=loss(start).sum(),
        pl_constant=pl_constant,
    )
    return Example(objective, start, constants)


def nonconvex_example() -> Example:
    """Return F(x) = Σ xᵢ² / (1 + xᵢ²) in two dimensions, with uniform noise. Its gradient is bounded everywhere.

    Returns
    -------
    Example
        The objective, a starting point, and the constants.

    Examples
    --------
    >>> objective, x0, constants = nonconvex_example()
    >>> constants.smoothness
    2.0
    """
    steepest = 3**1.5 / 8  # at x = 1 / √3
    return _example(
        lambda x: x**2 / (1 + x**2),
        lambda x: 2 * x / (1 + x**2) ** 2,
        x0=[2.0, -1.0],
        noise_bound=0.5,
        smoothness=2,
        derivative_bound=steepest,
    )


def pl_example() -> Example:
    """Return F(x) = x² + 3 sin² x, which is not convex but meets the Polyak-Łojasiewicz condition.

    Its gradient bound holds for |x| ≤ 3.

    Returns
    -------
    Example
        The objective, a starting point, and the constants.

    Examples
    --------
    >>> pl_example().constants.pl_constant
    0.175
    """
    return _example(
        lambda x: x**2 + 3 * np.sin(x) ** 2,
        lambda x: 2 * x + 3 * np.sin(2 * x),
        x0=[2.8],
        noise_bound=0.3,
        derivative_bound=5.2,
        smoothness=8.0,
        pl_constant=0.175,
    )
