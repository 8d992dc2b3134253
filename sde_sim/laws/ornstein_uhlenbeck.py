"""Linear SDEs and their laws in closed form."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.devices import require_extra, torch_device
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim._support.workspace import HOST, Workspace, library
from sde_sim.errors import InputError
from sde_sim.linalg import Diagonal, Operator, alike, as_operator

from .gaussian import UNKNOWN, Gaussian, Provenance, Sensitivity, dimension, node_counts
from .transition import CoupledDrift, Drift, IndependentDrift, Transition

DENSE_COPIES = 12  # d x d arrays alive at the peak of a dense computation


@dataclass(frozen=True, init=False, repr=False, eq=False)
class OrnsteinUhlenbeck:
    """The process dx = (forcing − drift x) dt + diffusion dW.

    `drift` and `diffusion` are vectors (diagonals) or matrices, and a diffusion matrix may be
    d × m. Paths begin at `start`, by default zero. `multiplicities` are as in `Gaussian`.

    >>> OrnsteinUhlenbeck([2.0], [1.0], forcing=[6.0]).stationary()
    Gaussian, d = 1, diagonal covariance
      mean       [3]
      variances  [0.25]
    """

    drift: Array
    diffusion: Array
    forcing: Array
    start: Array
    multiplicities: Array | None
    _provenance: Provenance
    _sensitivities: "tuple[Sensitivity[OrnsteinUhlenbeck], ...]"

    def __init__(
        self,
        drift: ArrayLike,
        diffusion: ArrayLike,
        forcing: ArrayLike | None = None,
        *,
        start: ArrayLike | None = None,
        multiplicities: ArrayLike | None = None,
    ) -> None:
        pull = check.real_array("drift", drift)
        spread = check.real_array("diffusion", diffusion)
        pull = check.vector("drift", pull) if pull.ndim < 2 else check.square_matrix("drift", pull)
        size = len(pull)
        if spread.ndim < 2:
            spread = check.vector("diffusion", spread, size)
        elif spread.ndim > 2 or len(spread) != size:
            raise InputError(f"diffusion has shape {spread.shape}, but must have {size} rows, as the drift does.")
        if pull.ndim == 2 or spread.ndim == 2:
            require_memory(8 * DENSE_COPIES * size**2, f"A dense process with d = {size:,}", "Pass diagonals")
        counts = None if multiplicities is None else node_counts(multiplicities, max(pull, spread, key=np.ndim))
        vars(self).update(
            drift=pull,
            diffusion=spread,
            forcing=check.vector("forcing", 0.0 if forcing is None else forcing, size),
            start=check.vector("start", 0.0 if start is None else start, size),
            multiplicities=counts,
            _provenance=UNKNOWN,
            _sensitivities=(),
        )

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return dimension(len(self.drift), self.multiplicities)

    @property
    def is_diagonal(self) -> bool:
        return self.drift.ndim == self.diffusion.ndim == 1

    @property
    def rates(self) -> Array:
        """The real parts of the drift's eigenvalues."""
        return self._drift.eigenvalues.real

    @property
    def relaxation_times(self) -> Array:
        """1 / rate for each mode. Divide by the learning rate for optimizer steps."""
        self._require_stationary()
        return 1 / self.rates

    @property
    def max_stable_dt(self) -> float:
        """The step at which Euler–Maruyama starts to diverge: the least 2 Re(a) / |a|²."""
        values = self._drift.eigenvalues
        if not np.iscomplexobj(values):
            fastest = self._rate_range[1]
            return 2 / fastest if fastest > 0 else np.inf
        return float(2 * (1 / values[values != 0]).real.min(initial=np.inf))

    def stationary(self) -> Gaussian:
        """N(μ, M) with A μ = forcing and A M + M Aᵀ = B Bᵀ, for drift A and diffusion B.

        >>> OrnsteinUhlenbeck([2.0], [1.0]).stationary().variances
        array([0.25])
        """
        sensitivities = tuple(
            Sensitivity(sensitivity.words, _stationary_if_any(sensitivity.other)) for sensitivity in self._sensitivities
        )
        return self._settled(0.0)._marked(self._provenance, sensitivities)

    def euler_stationary(self, dt: float) -> Gaussian:
        """Where Euler–Maruyama with step dt settles: M = Φ M Φᵀ + dt B Bᵀ, with Φ = I − dt A.

        >>> OrnsteinUhlenbeck([2.0], [1.0]).euler_stationary(0.5).variances
        array([0.5])
        """
        self._require_stationary()
        return self._settled(self._stable_step(dt))

    def transition(self, h: float) -> Transition:
        """One exact step of length h.

        >>> OrnsteinUhlenbeck([2.0], [1.0]).transition(0.5).matrix.round(4)
        array([0.3679])
        """
        h = check.number("the time", h, least=0)
        with np.errstate(over="ignore", invalid="ignore"):
            step = self._drift.exact_step(self.forcing, self._noise, h)
        if not all(library(part).isfinite(part).all() for part in (step.covariance, step.change)):
            raise InputError(f"The law overflows by time {h:g}; the smallest rate is {self.rates.min():g}.")
        return step

    def at(self, time: float, *, x0: ArrayLike | None = None) -> Gaussian:
        """The law at `time` of a path that began at x0 (by default, `start`).

        >>> OrnsteinUhlenbeck([2.0], [1.0]).at(0.5, x0=[10]).mean.round(3)
        array([3.679])
        """
        origin = self.start if x0 is None else check.vector("x0", x0, len(self.drift))
        step = self.transition(time)
        mean = origin + as_operator(step.change).apply(origin) + step.offset

        def response(noise: Operator) -> Operator:
            return as_operator(self._drift.exact_step(self.forcing, noise, time).covariance)

        return self._law(mean, as_operator(step.covariance), response)

    def to_torchsde(self, *, device: Any = "cpu", dtype: Any = "float64") -> Any:
        """This process as an ordinary Itô SDE, a `torch.nn.Module` with `f` and `g`, for `torchsde.sdeint`.

        >>> OrnsteinUhlenbeck([2.0], [1.0]).to_torchsde().sde_type
        'ito'
        """
        torch = require_extra("torch", "to_torchsde")
        precision = check.precision(dtype)
        from .torch_sde import LinearSDE

        options = {"device": torch_device(device, precision), "dtype": getattr(torch, precision)}
        return LinearSDE(*(torch.tensor(part, **options) for part in (self.drift, self.diffusion, self.forcing)))

    @cached_property
    def _drift(self) -> Drift:
        return IndependentDrift(Diagonal(self.drift)) if self.is_diagonal else CoupledDrift(as_operator(self.drift))

    @cached_property
    def _rate_range(self) -> tuple[float, float]:
        """The slowest and the fastest. Planning asks often, and there may be very many."""
        return float(self.rates.min()), float(self.rates.max())

    @property
    def _noise(self) -> Operator:
        """B Bᵀ, stored as the drift is."""
        diffusion = as_operator(self.diffusion)
        return alike(diffusion @ diffusion.T, self._drift.operator)[0]

    def _marked(self, provenance: Provenance, sensitivities: "tuple[Sensitivity[OrnsteinUhlenbeck], ...]") -> Self:
        marked = copy.copy(self)
        vars(marked).update(_provenance=provenance, _sensitivities=sensitivities)
        return marked

    def _modes(self, part: slice, workspace: Workspace = HOST) -> Self:
        """Some coordinates of a diagonal process, for work in that workspace. A dense process is not divided."""
        if not self.is_diagonal:
            return self
        piece = type(self).__new__(type(self))
        vars(piece).update(_provenance=UNKNOWN, _sensitivities=())
        for name in ("drift", "diffusion", "forcing"):
            vars(piece)[name] = workspace.put(getattr(self, name)[part])
        counts = None if self.multiplicities is None else self.multiplicities[part]
        vars(piece).update(start=self.start[part], multiplicities=counts)
        return piece

    def _require_stationary(self) -> None:
        if (slowest := self._rate_range[0]) <= 0:
            raise InputError(
                f"The drift is unstable: it has an eigenvalue with real part {slowest:g}, so there is no stationary "
                "law. Every rate must be positive; for a quadratic, raise weight_decay or floor."
            )

    def _stable_step(self, dt: float) -> float:
        dt = check.number("dt", dt, above=0)
        if dt >= (limit := self.max_stable_dt):
            raise InputError(
                f"dt = {dt:g} is past Euler-Maruyama's stability limit of {limit:.6g} for this drift. "
                'Take a smaller dt, or method="exact".'
            )
        return dt

    def _settled(self, dt: float | Array) -> Gaussian:
        """Where Euler steps of that length settle; at zero, where the SDE does."""
        self._require_stationary()
        mean = self._drift.operator.solve(self.forcing)
        response = partial(self._drift.lyapunov, dt=dt)
        return self._law(mean, response(self._noise), response)

    def _law(self, mean: Array, covariance: Operator, response: Callable[[Operator], Operator]) -> Gaussian:
        """`response` gives the covariance that some other noise would have left.

        Rounding acts as a faint noise in every direction, and a slow one piles it up. Where no real noise
        arrives, that must not pass for a variance: it would make an infinite KL finite.
        """
        if self._has_quiet_directions:
            parts = self._noise, self._drift.operator, covariance
            noise_norm, drift_norm, covariance_norm = (np.linalg.norm(part.matrix, 1) for part in parts)
            rounding = Diagonal(np.full(mean.size, noise_norm + drift_norm * covariance_norm))
            values, axes = covariance.eigen(response(rounding))
            covariance = axes.operator(values)
        return Gaussian._of(mean, covariance, self.multiplicities, self._provenance)

    @cached_property
    def _has_quiet_directions(self) -> bool:
        """Whether rounding in one direction can pass for noise in another."""
        return not self.is_diagonal and self._noise.is_singular()

    def __repr__(self) -> str:
        kind = "diagonal" if self.is_diagonal else "dense"
        rows = {"rates": self.rates, "diffusion": self.diffusion, "forcing": self.forcing, "start": self.start}
        note = {"note": " ".join(self._provenance.notes)}
        return summary(f"Ornstein-Uhlenbeck process, d = {self.dim:,}, {kind}", rows | note)


def _stationary_if_any(process: OrnsteinUhlenbeck | None) -> Gaussian | None:
    return process.stationary() if process is not None and process.rates.min() > 0 else None
