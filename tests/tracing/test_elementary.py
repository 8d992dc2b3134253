"""The vector forms of exp, log, sin and the like are NumPy's to a few units in the last place, for any argument."""

import ctypes

import numpy as np
import pytest

from sde_sim.tracing.machine_code import FIRST_ARRAY, compile_map
from sde_sim.tracing.symbols import input_symbol
from sde_sim.tracing.trace import trace

SIZE = 50_000
EDGES = np.array([0, 5e-324, 1e-308, 1e-300, 1e-17, 0.5, 1, 2, 20, 40, 700, 709.7, 710, 745, 746, 1e6, 1e300, np.inf])
SPECIAL = np.concatenate([EDGES, -EDGES, np.nextafter(EDGES, 0), np.nextafter(-EDGES, 0), [np.nan]])


def compiled(ufunc, *arguments):
    names = ["first", "second"][: ufunc.nin]
    program = trace(lambda graph: {"value": ufunc(*(input_symbol(graph, name, ()) for name in names)), "sum": 0.0})
    code = compile_map(program, [*names, "value"], "float64")
    arrays = [np.zeros(1), *arguments, np.empty(len(arguments[0]))]
    addresses = code.addresses(len(arrays))
    addresses[FIRST_ARRAY:] = [array.ctypes.data for array in arrays]
    ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_int64)(code.address)(
        addresses.ctypes.data, len(arrays[-1])
    )
    return arrays[-1]


def largest_error(ufunc, *arguments):
    """Return it in units of the last place. Infinities, NaNs and zeros must be NumPy's."""
    with np.errstate(all="ignore"):
        actual, expected = compiled(ufunc, *arguments), ufunc(*arguments)
        is_ordinary = np.isfinite(expected) & (expected != 0)
        np.testing.assert_array_equal(actual[~is_ordinary], expected[~is_ordinary])
        return (np.abs(actual - expected) / np.spacing(np.abs(expected)))[is_ordinary].max()


@pytest.mark.parametrize("ufunc", [np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh])
def test_a_function_is_within_four_units_in_the_last_place(ufunc):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], SIZE)
    spreads = [rng.uniform(-limit, limit, SIZE) for limit in (1, 4, 40, 800, 2e6)]
    scales = [signs * 10 ** rng.uniform(-320, 308, SIZE), 1 + signs * 10 ** rng.uniform(-17, 0, SIZE)]
    near_roots = np.arange(SIZE) * 13 * np.pi / 2
    error = largest_error(ufunc, np.concatenate([SPECIAL, *spreads, *scales, -scales[1], near_roots]))
    print(ufunc.__name__, error)
    assert error <= 4


def test_a_power_is_within_one_part_in_ten_to_the_fourteen():
    rng = np.random.default_rng(0)
    bases = [rng.uniform(-1, 10, SIZE), 10 ** rng.uniform(-300, 300, SIZE), 1 + rng.normal(0, 1e-6, SIZE)]
    exponents = [rng.uniform(-20, 20, SIZE), rng.normal(0, 0.1, SIZE), rng.normal(0, 1e7, SIZE)]
    special = [each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL)]
    bases, exponents = np.concatenate([special[0], *bases]), np.concatenate([special[1], *exponents])
    error = largest_error(np.power, bases, exponents)
    print("power", error)
    assert error * 2**-53 <= 1e-14
