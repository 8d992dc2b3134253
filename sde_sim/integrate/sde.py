"""The SDE dx = drift(t, x) dt + diffusion(t, x) dW: `Diffusion`, as users write it, and `SDE`, as solvers see it.

Which solvers suit an SDE, and their orders, depend on its *kind of noise*. From the narrowest to the widest:

- "additive": the diffusion does not depend on x. Itô's and Stratonovich's senses then agree.
- "diagonal": each coordinate has a Brownian motion of its own, and its diffusion depends on that coordinate alone.
- "commutative": the columns gⱼ of the diffusion satisfy (gⱼ·∇) gₖ = (gₖ·∇) gⱼ, as a single column always does.
- "general": anything else.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.tracing.program import Value

from .terms import CompiledTerm, ConstantTerm, Function, PlainTerm, Term, TracedTerm, fitted, takes_time

_PROBES = 8
_PROBE_STEPS = 3
_DIFFERENCE_STEP = 1e-5  # of a finite difference, relative to the size of the points
_COMMUTES_WITHIN = 1e-4


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The process dx = drift(t, x) dt + diffusion(t, x) dW.

    Write the functions for one point, in plain Python and NumPy. They are compiled to run across the paths, and every
    run checks the compiled code against the functions themselves.

    Parameters
    ----------
    drift : callable
        ``drift(t, x)``, or ``drift(x)`` if it has one required argument. x has the shape (dim,), and so has the result.
        For dim = 1 it may treat x as a number.
    diffusion : callable or array_like
        A function like `drift`, or a constant. Without `noises` it is a number or a vector, and each coordinate has a
        Brownian motion of its own. With `noises` it is a matrix of shape (dim, noises).
    dim : int, default 1
        The number of coordinates.
    noises : int, optional
        The number of Brownian motions, for a diffusion that is a matrix. A constant matrix implies it.
    calculus : {"ito", "stratonovich"}, default "ito"
        The sense of the integral against dW.

    Examples
    --------
    >>> Diffusion(drift=lambda x: x - x**3, diffusion=0.5).dim
    1
    >>> forced = lambda t, x: np.array([x[1], np.cos(t) - x[0] - 0.5 * x[1]])
    >>> Diffusion(drift=forced, diffusion=[[0.0], [0.5]], dim=2).noises
    1
    """

    drift: Function
    diffusion: Function | ArrayLike
    _: KW_ONLY
    dim: int = 1
    noises: int | None = None
    calculus: str = "ito"

    def __post_init__(self) -> None:
        vars(self).update(dim=check.count("dim", self.dim))
        check.choice("calculus", self.calculus, ("ito", "stratonovich"))
        if self.noises is not None:
            vars(self).update(noises=check.count("noises", self.noises))
        if not callable(self.drift):
            raise InputError(f"drift must be a function, such as lambda t, x: -x, got {self.drift!r}.")
        takes_time("drift", self.drift)
        if callable(self.diffusion):
            takes_time("diffusion", self.diffusion)
            return
        constant = check.real_array("diffusion", self.diffusion)
        if self.noises is None and constant.ndim == 2:
            vars(self).update(noises=constant.shape[1])
        if self.noises is None:
            vars(self).update(diffusion=check.vector("diffusion", constant, self.dim))
        else:
            vars(self).update(diffusion=fitted("diffusion", constant, (self.dim, self.noises)))


def diffusion_shape(process: Diffusion) -> tuple[int, ...]:
    return (process.dim,) if process.noises is None else (process.dim, process.noises)


def linear_as_diffusion(process: OrnsteinUhlenbeck) -> Diffusion:
    """Write a linear process with functions, for a run that its own fused kernels cannot do."""
    if process.multiplicities is not None:
        raise InputError("A spectrum's nodes each stand for many coordinates, and only one of them would be followed.")
    matrix = np.array(process.drift)
    forcing = np.array(process.forcing)
    drift = (lambda x: forcing - matrix * x) if matrix.ndim == 1 else (lambda x: forcing - matrix @ x)
    diffusion = process.diffusion
    if diffusion.shape == (len(matrix),) * 2 and not (diffusion - np.diag(np.diagonal(diffusion))).any():
        diffusion = np.diagonal(diffusion)
    return Diffusion(drift, diffusion, dim=len(matrix))


@dataclass(frozen=True, eq=False, kw_only=True)
class SDE:
    """An SDE's two terms, and what a solver and an ensemble need to know about them."""

    drift: Term
    diffusion: Term
    plain_drift: Term  # the same two terms as Python works them out
    plain_diffusion: Term
    dim: int
    noises: int  # the number of Brownian motions
    has_matrix: bool  # If not, the diffusion multiplies dW coordinate by coordinate.
    calculus: str
    probes: Array  # a few points at and near the start, as rows

    @classmethod
    def plain(cls, process: Diffusion, start: Array, dt: float) -> Self:
        """Return the SDE whose terms call Python. They are tried at the start, so that a mistake shows at once."""
        points = np.atleast_2d(start)[:_PROBES]
        drift = PlainTerm.for_points_like(points[0], "drift", process.drift, (process.dim,))
        diffusion: Term = ConstantTerm(process.diffusion)
        if callable(process.diffusion):
            diffusion = PlainTerm.for_points_like(points[0], "diffusion", process.diffusion, diffusion_shape(process))
        sde = cls(
            drift=drift,
            diffusion=diffusion,
            plain_drift=drift,
            plain_diffusion=diffusion,
            dim=process.dim,
            noises=process.noises or process.dim,
            has_matrix=process.noises is not None,
            calculus=process.calculus,
            probes=points,
        )
        if problem := sde.not_finite(0.0, points):
            raise InputError(f"{problem}, at the start. Change x0.")
        return replace(sde, probes=sde.points_near_start(dt))

    def accelerated(self, *, may_compile: bool) -> Self:
        """Return the SDE with traced terms. Numba gets any that cannot be traced, if that is worth its seconds."""

        def fastest(term: Term) -> Term:
            if not isinstance(term, PlainTerm):
                return term
            traced = TracedTerm.from_plain(term, self.dim)
            if traced is None and may_compile:
                return CompiledTerm.from_plain(term, self.probes[0]) or term
            return traced or term

        return replace(self, drift=fastest(self.drift), diffusion=fastest(self.diffusion))

    @property
    def terms(self) -> tuple[Term, Term]:
        return self.drift, self.diffusion

    @property
    def is_traced(self) -> bool:
        return all(isinstance(term, TracedTerm | ConstantTerm) for term in self.terms)

    @property
    def route(self) -> str:
        """The name of the back end, when this SDE runs in the NumPy ensemble."""
        return "arrays+numba" if any(isinstance(term, CompiledTerm) for term in self.terms) else "arrays"

    @property
    def entrywise(self) -> bool:
        """Whether the coordinates are known to be independent, each with the same program."""
        traced = [term for term in self.terms if isinstance(term, TracedTerm)]
        return self.is_traced and not self.has_matrix and all(term.entrywise for term in traced)

    def times(self, diffusion: Value, dw: Value) -> Value:
        """Return the product of a value of the diffusion with Brownian increments, which have a row for each path."""
        if not self.has_matrix:
            return diffusion * dw
        if diffusion.ndim == 2:
            return dw @ diffusion.T
        products = (diffusion[..., noise] * dw[:, noise, None] for noise in range(1, self.noises))
        return sum(products, diffusion[..., 0] * dw[:, :1])

    def not_finite(self, t: float, points: Array) -> str | None:
        """Say which function is not finite at which of these points, if any. One that raises there does so here."""
        for term in (self.plain_drift, self.plain_diffusion):
            if isinstance(term, PlainTerm):
                for point, value in zip(points, term(t, points), strict=True):
                    if not np.isfinite(value).all():
                        return f"{term.name} gives {brief(value.ravel())} at {term.where(t, point)}"
        return None

    def points_near_start(self, dt: float) -> Array:
        """Return the start, and where a few short Euler steps lead from it. At a single point, much looks special."""
        rng = np.random.default_rng(0)
        points = np.resize(self.probes, (_PROBES, self.dim))
        dt /= 2 * _PROBE_STEPS
        for _ in range(_PROBE_STEPS):
            dw = rng.normal(0, math.sqrt(dt), (_PROBES, self.noises))
            moved = points + dt * self.drift(0.0, points) + self.times(self.diffusion(0.0, points), dw)
            try:
                if not np.isfinite(moved).all() or self.not_finite(0.0, moved):
                    break
            except InputError:  # These steps are not the run's, which may never go there.
                break
            points = moved
        return np.vstack([self.probes[:1], points])

    @cached_property
    def noise(self) -> str:
        """The kind of noise near the start."""
        return self.noise_at(0.0, self.probes)

    def noise_at(self, t: float, points: Array) -> str:
        """Return the narrowest kind of noise that the diffusion shows at these points, which must be several."""
        if self._is_additive(t, points):
            return "additive"
        if self.has_matrix:
            return "commutative" if self.noises == 1 or self._commutes(t, points) else "general"
        return "diagonal" if self.dim == 1 or self._is_diagonal(t, points) else "general"

    def _is_additive(self, t: float, points: Array) -> bool:
        if isinstance(self.diffusion, TracedTerm):
            return not self.diffusion.reads_the_point
        if isinstance(self.diffusion, ConstantTerm):
            return True
        values = self.plain_diffusion(t, points)
        return bool((values == values[0]).all() and (points != points[0]).any())

    def _is_diagonal(self, t: float, points: Array) -> bool:
        """Mix the coordinates of pairs of points, and see whether the values mix in the same way."""
        others = np.roll(points, 1, axis=0)
        values = self.plain_diffusion(t, points)
        masks = np.random.default_rng(0).random(points.shape) < 0.5
        return all(
            np.allclose(
                self.plain_diffusion(t, np.where(mask, points, others)),
                np.where(mask, values, np.roll(values, 1, axis=0)),
                rtol=1e-9,
                atol=0,
            )
            for mask in (masks, ~masks)
        )

    def _commutes(self, t: float, points: Array) -> bool:
        """Compare (gu·∇) gv with (gv·∇) gu by central differences, for random combinations u and v of the noises."""
        u, v = np.random.default_rng(0).normal(size=(2, len(points), self.noises))
        diffusion = self.plain_diffusion(t, points)
        size = np.abs(points).max(axis=1, keepdims=True) + np.ptp(points, axis=0).max()

        def derivative(along: Array, of: Array) -> Array:
            direction = self.times(diffusion, along)
            step = _DIFFERENCE_STEP * size / (np.abs(direction).max(axis=1, keepdims=True) + 1e-100) + 1e-100
            ahead = self.plain_diffusion(t, points + step * direction)
            behind = self.plain_diffusion(t, points - step * direction)
            return np.asarray(self.times(ahead - behind, of) / (2 * step))

        first, second = derivative(u, v), derivative(v, u)
        # Where the derivatives are all but zero, their rounding is judged against g² / x.
        scale = np.nanmax(np.abs([first, second])) + 1e-4 * np.square(diffusion).max() / (size.min() + 1e-100)
        return not (np.abs(first - second) > _COMMUTES_WITHIN * scale).any()
