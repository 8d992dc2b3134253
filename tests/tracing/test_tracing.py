"""A traced function gives what Python gives: as a program on arrays, and as machine code."""

import math
from math import tanh

import numpy as np
import pytest
import scipy

from sde_sim.integrate.terms import PlainTerm, TracedTerm
from sde_sim.tracing.machine_code import Layout, compile_program

A = np.array([[1.0, -2.0, 0.5], [0.0, 3.0, 1.0], [2.0, 1.0, -1.0]])
RATES = np.array([1.0, 2.0, 3.0])
LANES = 16
TAU = 2


def filled(t, x):
    out = np.zeros(3)
    for i in range(3):
        out[i] = math.sin(x[i - 1]) + tanh(t) * math.atan2(x[i], 2.0)
    return out


def in_place(t, x):
    y = x
    y *= -2
    x += 1
    return y


def piecewise(t, x):
    if x[0] > 0 and x[1] < 0.5:
        return np.sqrt(x[0]) * x
    return [max(x[1], x[2], -0.1), 1, t] if t < 1 else -x


ENTRYWISE = {
    "polynomial": lambda t, x: x - x**3 + x**-2 - abs(x) ** 0.5 + 2**x - abs(x) ** 1.7 + x**0 + x**7,
    "integers": lambda t, x: -x * TAU**-1 + 100_000**4 / 1e20,
    "one rate each": lambda t, x: np.cos(t) * RATES - RATES * x,
    "masks": lambda t, x: 1 - 0.8 * ((abs(x) > 0.8) & ~(x == 1) | (x <= -2)) + ((x > 0) + (x > 1)),
    "selections": lambda t, x: np.where(x > 0, np.log(abs(x)), np.clip(x, -0.5, 1)) * np.sign(x),
    "special": lambda t, x: scipy.special.erf(x) + np.tanh(x) + np.floor(x) + x % 0.3 + np.hypot(x, t),
    "extremes": lambda t, x: np.maximum(x, 0) - np.minimum(x, t) + np.ones_like(x),
    "a switch in time": lambda t, x: -x if t < 1 else x,
    "in place": in_place,
}
COUPLED = {
    "a list": lambda t, x: np.array([x[1], x[0] - x[0] ** 3 + np.cos(t), 1]),
    "a list of floats": lambda t, x: np.array([x[1], x[2], 0], dtype=float),
    "products": lambda t, x: A @ x + np.dot(x, A) / (x @ x) + np.cross(x, RATES),
    "reductions": lambda t, x: x.sum() + np.mean(x) - x / np.linalg.norm(x) + np.cumsum(x) + np.max(x),
    "a lattice": lambda t, x: np.roll(x, 1) + np.roll(x, -1) - 2 * np.sin(x[::-1]),
    "pairs": lambda t, x: np.sin(np.subtract.outer(x, x)).mean(axis=1) + np.exp(np.array([x[0], x[2], x[1]])),
    "unpacked": lambda t, x: (lambda u, v, w: (10 * (v - u), u * (28 - w) - v, u * v))(*x),
    "filled": filled,
    "piecewise": piecewise,
}


def machine_values(term, t, points):
    units = 3 if term.entrywise else 1
    code = compile_program(term.program, Layout(LANES, shared=1, states=3 // units, draws=0), units)
    shared, states, outputs = code.shared.copy(), points.T.copy(), np.zeros((3, LANES))
    shared[0] = t
    code.function(*(array.ctypes.data for array in (shared, code.columns, states, states, outputs)), units)
    return outputs.T


@pytest.mark.parametrize("name", ENTRYWISE | COUPLED)
def test_a_program_gives_pythons_values(name):
    points = np.random.default_rng(0).normal(size=(LANES, 3))
    plain = PlainTerm.for_points_like(points[0], "drift", (ENTRYWISE | COUPLED)[name], (3,))
    term = TracedTerm.from_plain(plain, 3)
    assert term.entrywise == (name in ENTRYWISE)
    for t in (0.3, 2.0):
        np.testing.assert_allclose(term(t, points), plain(t, points), rtol=1e-12, atol=1e-13)
        np.testing.assert_allclose(machine_values(term, t, points), plain(t, points), rtol=1e-12, atol=1e-13)


def test_a_nan_is_passed_on_as_numpy_passes_it_on():
    plain = PlainTerm("drift", lambda x: np.maximum(np.sqrt(x), 0) + np.minimum(1, np.log(x + 1)), (3,), False)
    points = np.random.default_rng(0).normal(size=(LANES, 3))
    values = machine_values(TracedTerm.from_plain(plain, 3), 0.0, points)
    assert (np.isnan(values) == (points < 0)).all()


def converges(x):
    while x[0] > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    "function",
    [converges, lambda x: RATES[int(x[0] > 0)] * x, lambda x: np.linalg.solve(A, x), lambda x: (1j * x).real],
)
def test_what_is_no_straight_line_is_not_traced(function):
    assert TracedTerm.from_plain(PlainTerm("drift", function, (3,), takes_time=False), 3) is None


def test_other_constants_share_the_machine_code():
    def code(rate):
        term = TracedTerm.from_plain(PlainTerm("drift", lambda x: rate * x, (3,), takes_time=False), 3)
        return compile_program(term.program, Layout(LANES, shared=1, states=1, draws=0), 3)

    assert code(2.0).function is code(3.0).function
    assert (code(2.0).shared[1], code(3.0).shared[1]) == (2, 3)
