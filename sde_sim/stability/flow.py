"""The stability paper's ODE for the adaptive method, its Equations 5 to 7."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.result import Result, Summary
from sde_sim.errors import InputError
from sde_sim.problems import Quadratic

Rate = float | Callable[[float], float]


@dataclass(frozen=True, repr=False, eq=False)
class Flow(Result):
    """The result of `adaptive_flow`: `x`, `m` and `v`, with a row for each of the `times`."""

    times: Array
    x: Array  # (times, d), as are m and v
    m: Array
    v: Array

    def _summary(self) -> Summary:
        return f"Adaptive flow at time {self.times[-1]:g}", {"x": self.x[-1], "m": self.m[-1], "v": self.v[-1]}


def adaptive_flow(
    gradient: Quadratic | Callable[[Array], ArrayLike],
    *,
    x0: ArrayLike,
    times: ArrayLike,
    p: Rate,
    q: Rate,
    eps: float = 1e-8,
    m0: ArrayLike | None = None,
    v0: ArrayLike | None = None,
) -> Flow:
    """Solve ẋ = −m / √(v + eps), ṁ = p(t) (∇F − m), v̇ = q(t) (∇F² − v), with SciPy's LSODA.

    This is the limit of Adam without noise as the learning rate falls, with p = (1 − β₁) / lr and q = (1 − β₂) / lr.

    Parameters
    ----------
    gradient : Quadratic or callable
        The loss, or a function from a point to ∇F there.
    x0 : array_like
        The point at ``times[0]``.
    times : array_like
        The increasing times at which the solution is wanted.
    p, q : float or callable
        The rates at which m and v relax: numbers, or functions of the time.
    eps : float, default 1e-8
        Keeps the denominator from zero.
    m0, v0 : array_like, optional
        Where m and v start. By default they are the gradient and its square.

    Returns
    -------
    Flow
        It holds `times`, and `x`, `m` and `v` with a row for each time.

    Examples
    --------
    >>> adaptive_flow(lambda x: [3.0], x0=[0.0], times=[0, 2], p=1.0, q=1.0).x.round(6)
    array([[ 0.],
           [-2.]])
    """
    start = check.vector("x0", x0)
    grid = check.vector("times", times)
    eps = check.number("eps", eps, above=0)
    if grid.size < 2 or np.diff(grid).min() <= 0:
        raise InputError("times must be at least two increasing numbers.")
    if isinstance(gradient, Quadratic):
        gradient.curvature.require_basis("The adaptive flow")
        start = check.vector("x0", x0, gradient.dim)

    def gradient_at(x: Array) -> Array:
        if isinstance(gradient, Quadratic):
            return gradient.gradient(x)
        return check.vector("The gradient", gradient(x), x.size)

    def drift(time: float, state: Array) -> Array:
        x, m, v = state.reshape(3, -1)
        g = gradient_at(x)
        m_rate = check.number("p", p(time) if callable(p) else p, least=0)
        v_rate = check.number("q", q(time) if callable(q) else q, least=0)
        # The solver's error may take a v that is near zero below it.
        return np.concatenate([-m / np.sqrt(np.abs(v) + eps), m_rate * (g - m), v_rate * (g * g - v)])

    m = gradient_at(start) if m0 is None else check.vector("m0", m0, start.size)
    v = gradient_at(start) ** 2 if v0 is None else check.covariance_like("v0", v0, start.size)
    options = {"t_eval": grid, "method": "LSODA", "rtol": 1e-9, "atol": 1e-12}
    solution = scipy.integrate.solve_ivp(drift, grid[[0, -1]], np.concatenate([start, m, v]), **options)
    if not solution.success:
        raise InputError(f"The ODE could not be solved: {solution.message} Raise eps, or shorten times.")
    return Flow(grid, *solution.y.reshape(3, start.size, -1).transpose(0, 2, 1))
