"""The linear SDE dx = (forcing − drift x) dt + diffusion dW, and its laws in closed form.

This is the record inside the public `OrnsteinUhlenbeck`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.linalg import Diagonal, Operator, alike, as_operator

from .gaussian import UNKNOWN, GaussianLaw, Provenance, Sensitivity, checked_multiplicities
from .transition import CoupledDrift, IndependentDrift, Transition

DENSE_COPIES = 12  # the number of d × d arrays that are alive at the peak of a dense computation


@dataclass(frozen=True, eq=False)
class LinearProcess:
    """`drift` and `diffusion` are matrices, or vectors that stand for diagonal ones."""

    drift: Array
    diffusion: Array
    forcing: Array
    start: Array
    multiplicities: Array | None = None
    provenance: Provenance = UNKNOWN
    sensitivities: tuple[Sensitivity[LinearProcess], ...] = ()

    @classmethod
    def checked(
        cls,
        drift: ArrayLike,
        diffusion: ArrayLike,
        forcing: ArrayLike | None = None,
        *,
        start: ArrayLike | None = None,
        multiplicities: ArrayLike | None = None,
    ) -> Self:
        """Build a process from the arguments of `OrnsteinUhlenbeck`."""
        drift = check.real_array("drift", drift)
        diffusion = check.real_array("diffusion", diffusion)
        drift = check.vector("drift", drift) if drift.ndim < 2 else check.square_matrix("drift", drift)
        size = len(drift)
        if diffusion.ndim < 2:
            diffusion = check.vector("diffusion", diffusion, size)
        elif diffusion.ndim > 2 or len(diffusion) != size:
            raise InputError(f"diffusion has shape {diffusion.shape}, but must have {size} rows, as the drift does.")
        if drift.ndim == 2 or diffusion.ndim == 2:
            require_memory(8 * DENSE_COPIES * size**2, f"A dense process with d = {size:,}", "Pass diagonals")
        if multiplicities is not None:
            multiplicities = checked_multiplicities(multiplicities, max(drift, diffusion, key=np.ndim))
        return cls(
            drift=drift,
            diffusion=diffusion,
            forcing=check.vector("forcing", 0.0 if forcing is None else forcing, size),
            start=check.vector("start", 0.0 if start is None else start, size),
            multiplicities=multiplicities,
        )

    @property
    def is_diagonal(self) -> bool:
        return self.drift.ndim == self.diffusion.ndim == 1

    @cached_property
    def drift_formulas(self) -> IndependentDrift | CoupledDrift:
        """The drift, with the formulas that suit the way that this process is stored."""
        return IndependentDrift(Diagonal(self.drift)) if self.is_diagonal else CoupledDrift(as_operator(self.drift))

    @property
    def drift_operator(self) -> Operator:
        return self.drift_formulas.operator

    @property
    def noise_covariance(self) -> Operator:
        """B Bᵀ for the diffusion B, stored as `drift_operator` is."""
        diffusion = as_operator(self.diffusion)
        return alike(diffusion @ diffusion.T, self.drift_operator)[0]

    @property
    def eigenvalues(self) -> Array:
        """The drift's eigenvalues, which may be complex."""
        return self.drift_formulas.eigenvalues

    @property
    def rates(self) -> Array:
        return self.eigenvalues.real

    @cached_property
    def slowest_rate(self) -> float:
        return float(self.rates.min())

    @cached_property
    def fastest_rate(self) -> float:
        return float(self.rates.max())

    @property
    def relaxation_times(self) -> Array:
        self.require_stationary()
        return 1 / self.rates

    @property
    def max_stable_dt(self) -> float:
        values = self.eigenvalues
        if np.iscomplexobj(values):
            bounded = values[(values != 0) & (values.real >= 0)]  # A mode that grows has no limit to keep to.
            return float(2 * (1 / bounded).real.min(initial=np.inf))
        return 2 / self.fastest_rate if self.fastest_rate > 0 else np.inf

    def require_stationary(self) -> None:
        if self.slowest_rate <= 0:
            raise InputError(
                f"The drift is unstable: it has an eigenvalue with real part {self.slowest_rate:g}, so there is no "
                "stationary law. Every rate must be positive; for a quadratic, raise weight_decay or floor."
            )

    def checked_euler_step(self, dt: float) -> float:
        dt = check.number("dt", dt, above=0)
        if dt >= self.max_stable_dt:
            raise InputError(
                f"dt = {dt:g} is past Euler-Maruyama's stability limit of {self.max_stable_dt:.6g} for this drift. "
                'Take a smaller dt, or method="exact".'
            )
        return dt

    def stationary(self) -> GaussianLaw:
        """Return the SDE's stationary law, with its sensitivities to uncertain curvatures."""
        sensitivities = tuple(
            Sensitivity(sensitivity.message, _stationary_if_any(sensitivity.alternative))
            for sensitivity in self.sensitivities
        )
        return self.euler_stationary(0.0).with_provenance(self.provenance, sensitivities)

    def euler_stationary(self, dt: float | Array) -> GaussianLaw:
        """Return the stationary law of Euler steps of length dt, which at dt = 0 is the SDE's own."""
        self.require_stationary()
        mean = self.drift_operator.solve(self.forcing)
        response = partial(self.drift_formulas.lyapunov, dt=dt)
        return self.law_without_rounding(mean, response(self.noise_covariance), response)

    def transition(self, time: float) -> Transition:
        """Return the exact transition over this time."""
        with np.errstate(over="ignore", invalid="ignore"):
            step = self.drift_formulas.exact_transition(self.forcing, self.noise_covariance, time)
        if not (np.isfinite(step.covariance).all() and np.isfinite(step.change).all()):
            raise InputError(f"The law overflows by time {time:g}; the smallest rate is {self.slowest_rate:g}.")
        return step

    def law_at(self, time: float, start: Array) -> GaussianLaw:
        """Return the law at this time of a path that began at the point `start`."""
        step = self.transition(time)
        mean = start + as_operator(step.change).apply(start) + step.offset

        def response(noise: Operator) -> Operator:
            return as_operator(self.drift_formulas.exact_transition(self.forcing, noise, time).covariance)

        law = self.law_without_rounding(mean, as_operator(step.covariance), response)
        return replace(law, provenance=replace(law.provenance, notes=law.provenance.notes + self.notes_at(time, start)))

    def notes_at(self, time: float, start: Array) -> tuple[str, ...]:
        """Return what limits the process as a model, at this time after this start, beyond its lasting notes."""
        return () if self.provenance.notes_at is None else self.provenance.notes_at(time, start)

    def law_without_rounding(
        self, mean: Array, covariance: Operator, response: Callable[[Operator], Operator]
    ) -> GaussianLaw:
        """Return N(mean, covariance), with zero in place of any variance that rounding could explain.

        Rounding acts as a faint noise in every direction, and a slow direction accumulates it. Where no real noise
        arrives, that must not pass for a variance: it would make an infinite KL divergence finite.
        `response` maps the covariance of any noise to the covariance that it would leave.
        """
        if self._has_singular_noise:
            operators = self.noise_covariance, self.drift_operator, covariance
            noise_norm, drift_norm, covariance_norm = (np.linalg.norm(operator.matrix, 1) for operator in operators)
            rounding = Diagonal(np.full(mean.size, noise_norm + drift_norm * covariance_norm))
            values, axes = covariance.eigen(response(rounding))
            covariance = axes.operator(values)
        return GaussianLaw(mean, covariance, self.multiplicities, self.provenance)

    @cached_property
    def _has_singular_noise(self) -> bool:
        """Whether rounding in one direction can pass for noise in another."""
        return not self.is_diagonal and self.noise_covariance.is_singular()

    def part(self, modes: slice) -> Self:
        """Return the process in some of its independent modes. A coupled process is returned whole."""
        if not self.is_diagonal:
            return self
        return replace(
            self,
            drift=self.drift[modes],
            diffusion=self.diffusion[modes],
            forcing=self.forcing[modes],
            start=self.start[modes],
            multiplicities=None if self.multiplicities is None else self.multiplicities[modes],
            provenance=UNKNOWN,
            sensitivities=(),
        )

    def with_provenance(
        self, provenance: Provenance, sensitivities: tuple[Sensitivity[LinearProcess], ...] = ()
    ) -> Self:
        process = copy.copy(self)  # Unlike `replace`, this keeps the cached decomposition.
        vars(process).update(provenance=provenance, sensitivities=sensitivities)
        return process


def _stationary_if_any(process: LinearProcess | None) -> GaussianLaw | None:
    return process.stationary() if process is not None and process.slowest_rate > 0 else None
