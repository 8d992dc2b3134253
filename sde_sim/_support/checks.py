"""Checks on what callers pass in.

A check takes the argument's name, for the message, and its value. It returns the value in the form that the package
works with, or raises an InputError that gives the offending value and what to do.
"""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from sde_sim.errors import InputError

from .memory import require_memory

Array = NDArray[Any]
Seed = int | Sequence[int] | np.random.Generator | np.random.SeedSequence | np.random.BitGenerator | None
EPSILON = float(np.finfo(np.float64).eps)
# Relative to the largest entry: about a hundred float32 roundings, as a float32 Hessian has.
ROUNDING_ALLOWANCE = 1e-5
SAMPLINGS = ("replacement", "shuffle")  # the ways to draw minibatches


def frozen(array: Array) -> Array:
    """Make an array read-only, in place, and return it."""
    array.flags.writeable = False
    return array


def real_array(name: str, value: Any) -> Array:
    """Return a finite, read-only float64 array that the caller's later edits cannot reach."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if hasattr(value, "toarray"):
        require_memory(8 * math.prod(value.shape), f"{name}, of shape {value.shape},")
        value = value.toarray()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array of numbers; its rows differ in length.") from error
    if array.dtype.kind not in "iufc":
        raise InputError(f"{name} must hold numbers, not values of type {array.dtype}.")
    if array.size == 0:
        raise InputError(f"{name} is empty (shape {array.shape}); it needs at least one entry.")
    require_memory(8 * array.size, f"{name}, of shape {array.shape},")
    if not np.isfinite(array).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise InputError(f"{name} must be finite, but holds {array[index]} at index {list(index)}.")
    if array.dtype.kind == "c":
        if (imaginary := np.abs(array.imag).max()) > ROUNDING_ALLOWANCE * np.abs(array.real).max():
            raise InputError(f"{name} must be real, but has imaginary parts up to {imaginary:.3g}.")
        array = array.real
    if array.dtype == np.float64 and array.flags.owndata and array.flags.c_contiguous and not array.flags.writeable:
        return array
    return frozen(np.array(array, dtype=np.float64, order="C"))


def vector(name: str, value: Any, size: int | None = None) -> Array:
    """Return a 1-D array. Where the size is known, one number stands for every entry."""
    array = real_array(name, value)
    if array.ndim == 0:
        return np.broadcast_to(array, (size or 1,))
    if array.ndim != 1 or size not in (None, array.size):
        expected = "a vector" if size is None else f"a vector of length {size}"
        raise InputError(f"{name} has shape {array.shape}, but must be {expected}.")
    return array


def square_matrix(name: str, value: Any) -> Array:
    array = real_array(name, value)
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise InputError(f"{name} must be a square matrix, but has shape {array.shape}.")
    return array


def symmetric_matrix(name: str, value: Any) -> Array:
    """Return the symmetric part of a matrix that is symmetric up to rounding."""
    array = square_matrix(name, value)
    gap = np.abs(array - array.T)
    if gap.max() > ROUNDING_ALLOWANCE * np.abs(array).max():
        i, j = np.unravel_index(gap.argmax(), gap.shape)
        raise InputError(
            f"{name} is not symmetric: entry [{i}, {j}] is {array[i, j]:.6g} and [{j}, {i}] is {array[j, i]:.6g}. "
            "If the difference is estimation noise, pass (M + M.T) / 2."
        )
    return frozen(array / 2 + array.T / 2)


def covariance_like(name: str, value: Any, size: int | None = None) -> Array:
    """Return a vector of variances or a positive semidefinite matrix."""
    array = real_array(name, value)
    if array.ndim < 2:
        array = spectrum = vector(name, array, size)
        allowance = 0.0
    else:
        array = symmetric_matrix(name, array)
        if size not in (None, len(array)):
            raise InputError(f"{name} has shape {array.shape}, but must be {size} x {size}.")
        spectrum = np.linalg.eigvalsh(array)
        allowance = ROUNDING_ALLOWANCE * max(spectrum[-1], 0.0)
    if spectrum.min() < -allowance:
        raise InputError(f"{name} must be positive semidefinite, but has the negative variance {spectrum.min():.6g}.")
    return array


def _fits_a_float(value: SupportsFloat) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> float:
    """Return a finite float within the given limits. `above` and `below` are strict; `least` and `most` are not."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    # Naming float first spares a sweep's many values the slow abstract check.
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)) or not _fits_a_float(value):
        shown = "a huge integer" if type(value) is int else repr(value)
        raise InputError(f"{name} must be a finite number, got {shown}.")
    result = float(value)
    for limit, words, holds in (
        (above, "greater than", operator.gt),
        (least, "at least", operator.ge),
        (below, "less than", operator.lt),
        (most, "at most", operator.le),
    ):
        if limit is not None and not holds(result, limit):
            raise InputError(f"{name} must be {words} {limit:g}, got {result:g}.")
    return result


def count(name: str, value: Any, *, least: int = 1) -> int:
    """Return a whole number. 1e6 counts as one, and so does the 7.999999999999999 of a geometric range."""
    as_float = number(name, value, least=least, most=2.0**62)
    if not math.isclose(as_float, round(as_float), rel_tol=1e-14):
        raise InputError(f"{name} must be a whole number, got {value!r}.")
    return int(value) if as_float.is_integer() else round(as_float)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if not any(isinstance(value, type(option)) and value == option for option in options):
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")
    return value


def tolerance(value: object, name: str = "tolerance") -> float:
    """Return a tolerance in [1e-12, 1). A tighter one would ask for digits that float64 does not have."""
    return number(name, value, least=1e-12, below=1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def precision(dtype: Any) -> str:
    """Return the name of a float type given as a string, or as NumPy's or torch's type."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return str(choice("dtype", name, ("float64", "float32")))


def generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InputError(f"rng must be a non-negative integer seed, a Generator or None, got {rng!r}.") from error


def agree(values: Array, expected: Array, rounding: float = 0.0) -> bool:
    """Return whether two arrays, with a row for each point, agree to nine digits of each column's largest value."""
    size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(axis=0)
    return bool(np.isclose(values, expected, rtol=0, atol=1e-9 * size + rounding, equal_nan=True).all())
