"""The SDE dx = drift(t, x) dt + diffusion(t, x) dW, as the solvers see it, and `Diffusion`, as users write it.

The drift and the diffusion are the SDE's *terms*. A term takes a time and the points of all the paths, with shape
(paths, d), and returns an array of that shape. The diffusion multiplies dW coordinate by coordinate.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.laws.linear_process import LinearProcess

Function = Callable[[Array], ArrayLike]
Term = Callable[[float, Array], Array]
_PROBED_POINTS = 16
_DIFFERENCE_STEP = 1e-4  # of a finite difference, relative to the spread of the points


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The Itô process dx = drift(x) dt + diffusion(x) dW, with a Brownian motion for each coordinate.

    Functions that Numba can compile run in a fused kernel, and others in NumPy.

    Parameters
    ----------
    drift : callable
        It takes one point, of shape (dim,), and returns a value for each coordinate. For dim = 1 it may treat the
        point as a number.
    diffusion : callable or array_like
        A function like `drift`, or a number or a vector for noise of constant size.
    dim : int, default 1
        The number of coordinates.

    Examples
    --------
    >>> Diffusion(drift=lambda x: x - x**3, diffusion=0.5, dim=1).dim
    1
    """

    drift: Function
    diffusion: Function | ArrayLike
    _: KW_ONLY
    dim: int = 1

    def __post_init__(self) -> None:
        vars(self).update(dim=check.count("dim", self.dim))
        if not callable(self.drift):
            raise InputError(f"drift must be a function of x, such as lambda x: -x, got {self.drift!r}.")
        if not callable(self.diffusion):
            vars(self).update(diffusion=check.vector("diffusion", self.diffusion, self.dim))


@dataclass(frozen=True, eq=False, kw_only=True)
class SDE:
    """An SDE's two terms, and what a solver and an ensemble need to know about them."""

    drift: Term
    diffusion: Term
    # "additive" if the diffusion is constant, "diagonal" if each entry depends on its own coordinate, else "general".
    noise: str
    coupled: bool  # whether the coordinates act on each other
    mixing: Array | None = None  # If given, dW is this matrix times independent Brownian increments.

    @classmethod
    def from_diffusion(cls, process: Diffusion, start: Array) -> Self:
        """Adapt a user's functions to NumPy arrays. They are tried at the start, so that a mistake shows at once."""
        diffusion: UserTerm | ConstantTerm
        if callable(process.diffusion):
            diffusion = UserTerm.checked("diffusion", process.diffusion, start)
            noise = "general" if diffusion.is_coupled else "diagonal"
        else:
            diffusion = ConstantTerm(np.asarray(process.diffusion))
            noise = "additive"
        drift = UserTerm.checked("drift", process.drift, start)
        return cls(drift=drift, diffusion=diffusion, noise=noise, coupled=drift.is_coupled or noise == "general")

    @classmethod
    def from_linear(cls, process: LinearProcess, start: Array) -> Self:
        """Write a linear process as terms, for a run that its fused kernels cannot do."""
        drift = UserTerm.checked("drift", _linear_drift(process), start)
        covariance = process.noise_covariance
        if covariance.is_uncorrelated(1e-10):
            diffusion = ConstantTerm(np.sqrt(covariance.diagonal()))
            return cls(drift=drift, diffusion=diffusion, noise="additive", coupled=drift.is_coupled)
        ones = ConstantTerm(np.ones(len(process.drift)))
        return cls(drift=drift, diffusion=ones, noise="additive", coupled=True, mixing=process.diffusion)

    @property
    def user_terms(self) -> list[UserTerm]:
        return [term for term in (self.drift, self.diffusion) if isinstance(term, UserTerm)]

    def euler_bias(self, t: float, points: Array, dt: float) -> float:
        """Estimate the relative error that Euler's step leaves in a variance, from the terms' slopes at these points.

        For a linear process of rate a it is exactly a dt / (2 − a dt). The slopes stand in for that rate.
        """
        points = points[:: -(-len(points) // _PROBED_POINTS)]
        with np.errstate(all="ignore"):
            rates = self._jacobian_norms(self.drift, t, points) + self._jacobian_norms(self.diffusion, t, points) ** 2
            scaled_rate = min(dt * float(np.sqrt(np.mean(np.nan_to_num(rates) ** 2))), 1.0)
        return scaled_rate / (2 - scaled_rate)

    def _jacobian_norms(self, term: Term, t: float, points: Array) -> Array:
        steps = _DIFFERENCE_STEP * (points.std(axis=0) + _DIFFERENCE_STEP * np.abs(points).max(axis=0) + 1e-8)
        values = term(t, points)
        if not self.coupled:
            return np.asarray(np.abs((term(t, points + steps) - values) / steps).max(axis=1))
        columns = [(term(t, points + step) - values) / step.sum() for step in np.diag(steps)]
        return np.asarray(np.linalg.norm(np.nan_to_num(np.stack(columns, axis=-1)), 2, axis=(1, 2)))


def _linear_drift(process: LinearProcess) -> Function:
    """Return forcing − drift x as a function that Numba can compile."""
    drift = np.array(process.drift)
    forcing = np.array(process.forcing)
    if drift.size == 1:
        rate = drift.item()
        constant = forcing.item()
        return lambda x: constant - rate * x
    if drift.ndim == 1:
        return lambda x: forcing - drift * x
    return lambda x: forcing - drift @ x


@dataclass(frozen=True, eq=False)
class ConstantTerm:
    values: Array  # one for each coordinate

    def __call__(self, t: float, points: Array) -> Array:
        return np.broadcast_to(self.values, points.shape)


class CallConvention(Enum):
    """What a user's function can be called with."""

    ELEMENTWISE = auto()  # any array, which it treats entry by entry
    NUMBER = auto()  # the only coordinate of one point
    POINT = auto()  # one point, as a vector


@dataclass(frozen=True)
class UserTerm:
    """A user's function of one point, as a term."""

    name: str  # "drift" or "diffusion"
    function: Function
    convention: CallConvention

    @classmethod
    def checked(cls, name: str, function: Function, start: Array) -> Self:
        """Find the function's calling convention, and require finite values at the start."""
        if is_elementwise(function):
            convention = CallConvention.ELEMENTWISE
        elif start.shape[-1] == 1 and _takes_a_number(function, start.flat[0]):
            convention = CallConvention.NUMBER
        else:
            convention = CallConvention.POINT
        term = cls(name, function, convention)
        points = np.atleast_2d(start)[:_PROBED_POINTS]
        with np.errstate(all="ignore"):
            values = term(0.0, points)
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).all(axis=1).argmin())
            raise InputError(f"{name} gives {brief(values[row])} at the start, {brief(points[row])}. Change x0.")
        return term

    @property
    def is_coupled(self) -> bool:
        return self.convention is CallConvention.POINT

    def __call__(self, t: float, points: Array) -> Array:
        points = np.array(points)  # The function may work in place.
        if self.convention is CallConvention.ELEMENTWISE:
            return self._value(points, points.shape)
        arguments = points[:, 0] if self.convention is CallConvention.NUMBER else points
        return np.array([self._value(argument, points.shape[1:]) for argument in arguments])

    def _value(self, argument: Array, shape: tuple[int, ...]) -> Array:
        try:
            value = np.asarray(self.function(argument), float)
        except Exception as error:
            raise InputError(f"{self.name} failed at x = {brief(argument)}: {error!r}") from error
        if value.shape == shape:
            return value
        if value.ndim == 0 and (self.name == "diffusion" or shape == (1,)):
            return np.full(shape, value)
        raise InputError(f"{self.name} returned shape {value.shape}, but dim = {shape[-1]} needs {shape[-1:]}.")


def _takes_a_number(function: Function, number: Array) -> bool:
    try:
        with np.errstate(all="ignore"):
            return np.ndim(function(number)) == 0
    except Exception:  # It is tried with a point next, and that error is shown.
        return False


def is_elementwise(function: Callable[..., object]) -> bool:
    """Return whether the function provably treats each entry of its argument alike, and without the others."""
    try:
        return isinstance(function(_ElementwiseOnly()), _ElementwiseOnly)
    except Exception:  # Whatever it tried, it needs more than single entries.
        return False


class _ElementwiseOnly(np.lib.mixins.NDArrayOperatorsMixin):
    """A pretend array that allows only elementwise operations. A test on numbers could miss a rare branch."""

    def _result(self, *operands: object) -> Self:
        if not all(isinstance(operand, _ElementwiseOnly) or np.ndim(operand) == 0 for operand in operands):  # type: ignore[arg-type]
            raise TypeError
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: object, *inputs: object, **options: object) -> Self:
        if method != "__call__" or ufunc.signature is not None:
            raise TypeError
        return self._result(*inputs)

    def __array_function__(
        self, function: object, types: object, inputs: tuple[object, ...], options: dict[str, object]
    ) -> Self:
        if function not in (np.where, np.clip, np.ones_like, np.zeros_like):
            raise TypeError
        return self._result(*inputs, *options.values())

    def __array__(self, *arguments: object, **options: object) -> None:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError
