"""The one elementwise update that every optimizer is a case of. NumPy and torch run it, and Numba compiles it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np


class Coefficients(NamedTuple):
    """One step's numbers, or arrays of them over steps. With g the gradient plus l2·x:

    m ← m_keep·m + m_take·g
    v ← v_keep·v + v_take·g²
    x ← x − shrink·x − step·m / (√(v_scale·v + eps_inside) + eps_outside)
    """

    step: Any
    shrink: Any = 0.0
    l2: Any = 0.0
    m_keep: Any = 0.0
    m_take: Any = 1.0
    v_keep: Any = 0.0
    v_take: Any = 0.0
    v_scale: Any = 1.0
    eps_inside: Any = 0.0
    eps_outside: Any = 0.0


def decayed_gradient(c: Coefficients, x: Any, gradient: Any) -> Any:
    return gradient + c.l2 * x


def first_moment(c: Coefficients, m: Any, gradient: Any) -> Any:
    return c.m_keep * m + c.m_take * gradient


def second_moment(c: Coefficients, v: Any, left: Any, right: Any) -> Any:
    """`left` and `right` are both the gradient, except off the diagonal of a full matrix."""
    return c.v_keep * v + c.v_take * left * right


def denominator(c: Coefficients, v: Any) -> Any:
    return np.sqrt(c.v_scale * v + c.eps_inside) + c.eps_outside


def displacement(c: Coefficients, x: Any, direction: Any) -> Any:
    """`direction` is m over the denominator."""
    return -(c.shrink * x + c.step * direction)


def update(
    c: Coefficients, x: Any, m: Any, v: Any, gradient: Any, sqrt: Callable[..., Any] = np.sqrt
) -> tuple[Any, Any, Any]:
    """The new x, m and v, for arrays or tensors. The kernels fuse the same pieces into their own loops."""
    gradient = decayed_gradient(c, x, gradient)
    m, v = first_moment(c, m, gradient), second_moment(c, v, gradient, gradient)
    return x + displacement(c, x, m / (sqrt(c.v_scale * v + c.eps_inside) + c.eps_outside)), m, v


def each_step(coefficients: Coefficients, steps: int) -> Iterator[Coefficients]:
    return map(Coefficients, *(np.broadcast_to(column, steps).tolist() for column in coefficients))
