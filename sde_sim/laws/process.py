"""Linear SDEs and their laws in closed form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim._support.devices import require_extra, torch_device
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.linalg import arrays as linear
from sde_sim.linalg.decomposition import eigh

from .gaussian import Gaussian, dimension, node_counts
from .provenance import Provenance
from .transition import Transition, exact_step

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
    _provenance = Provenance()

    def __init__(
        self,
        drift: ArrayLike,
        diffusion: ArrayLike,
        forcing: ArrayLike | None = None,
        *,
        start: ArrayLike | None = None,
        multiplicities: ArrayLike | None = None,
    ) -> None:
        pull, spread = check.real_array("drift", drift), check.real_array("diffusion", diffusion)
        pull = check.vector("drift", pull) if pull.ndim < 2 else check.square_matrix("drift", pull)
        size = len(pull)
        if spread.ndim < 2:
            spread = check.vector("diffusion", spread, size)
        elif spread.ndim > 2 or len(spread) != size:
            raise InputError(f"diffusion has shape {spread.shape}, but must have {size} rows, as the drift does.")
        if pull.ndim == 2 or spread.ndim == 2:
            require_memory(8 * DENSE_COPIES * size**2, f"A dense process with d = {size:,}", "Pass diagonals")
        vars(self).update(
            drift=pull,
            diffusion=spread,
            forcing=check.vector("forcing", 0.0 if forcing is None else forcing, size),
            start=check.vector("start", 0.0 if start is None else start, size),
            multiplicities=None
            if multiplicities is None
            else node_counts(multiplicities, max(pull, spread, key=np.ndim)),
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
        return self._eigenvalues.real

    @property
    def relaxation_times(self) -> Array:
        """1 / rate for each mode. Divide by the learning rate for optimizer steps."""
        self._require_stationary()
        return 1 / self.rates

    @property
    def max_stable_dt(self) -> float:
        """The step at which Euler–Maruyama starts to diverge: the least 2 Re(a) / |a|²."""
        values = self._eigenvalues
        if not np.iscomplexobj(values):
            return 2 / float(values.max()) if values.max() > 0 else np.inf
        return float(2 * (1 / values[values != 0]).real.min(initial=np.inf))

    def stationary(self) -> Gaussian:
        """N(μ, M) with A μ = forcing and A M + M Aᵀ = B Bᵀ, for drift A and diffusion B.

        >>> OrnsteinUhlenbeck([2.0], [1.0]).stationary().variances
        array([0.25])
        """
        law = self._settled(0.0)
        vars(law)["_provenance"] = self._provenance
        return law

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
            step = exact_step(*self._coefficients(), h)
        if not np.isfinite(step.covariance).all() or not np.isfinite(step.change).all():
            raise InputError(f"The law overflows by time {h:g}; the smallest rate is {self.rates.min():g}.")
        return step

    def at(self, time: float, *, x0: ArrayLike | None = None) -> Gaussian:
        """The law at `time` of a path that began at x0 (by default, `start`).

        >>> OrnsteinUhlenbeck([2.0], [1.0]).at(0.5, x0=[10]).mean.round(3)
        array([3.679])
        """
        origin = self.start if x0 is None else check.vector("x0", x0, len(self.drift))
        step = self.transition(time)
        mean = origin + linear.apply(step.change, origin) + step.offset
        return self._law(
            mean, step.covariance, lambda noise: exact_step(*self._coefficients()[:2], noise, time).covariance
        )

    def to_torchsde(self, *, device: Any = "cpu", dtype: Any = "float64") -> Any:
        """This process as an ordinary Itô SDE, a `torch.nn.Module` with `f` and `g`, for `torchsde.sdeint`.

        >>> OrnsteinUhlenbeck([2.0], [1.0]).to_torchsde().sde_type
        'ito'
        """
        torch, precision = require_extra("torch", "to_torchsde"), check.precision(dtype)
        from .torch_sde import LinearSDE

        options = {"device": torch_device(device, precision), "dtype": getattr(torch, precision)}
        return LinearSDE(*(torch.tensor(part, **options) for part in (self.drift, self.diffusion, self.forcing)))

    def _coefficients(self) -> tuple[Array, Array, Array]:
        """A, the forcing and B Bᵀ: all vectors, or the first and last as matrices."""
        noise = linear.product(self.diffusion, self.diffusion.T)
        if self.is_diagonal:
            return self.drift, self.forcing, noise
        return linear.as_matrix(self.drift), self.forcing, linear.as_matrix(noise)

    def _modes(self, part: slice) -> Self:
        """Some coordinates of a diagonal process, as views. A dense process is not divided."""
        if not self.is_diagonal:
            return self
        piece = type(self).__new__(type(self))
        for name in self.__dataclass_fields__:
            values = getattr(self, name)
            vars(piece)[name] = None if values is None else values[part]
        return piece

    @cached_property
    def _symmetric_axes(self) -> tuple[Array, Array] | None:
        """The drift's eigendecomposition, if it is symmetric up to the rounding of its assembly."""
        drift = linear.as_matrix(self.drift)
        asymmetry = np.abs(drift - drift.T).max()
        if asymmetry > 1e-10 * np.abs(drift).max():
            return None
        values, basis = eigh(linear.symmetrised(drift))
        return (values, basis) if asymmetry <= 1e-7 * np.abs(values).min() else None

    @cached_property
    def _eigenvalues(self) -> Array:
        if self.drift.ndim == 1:
            return self.drift
        values = np.linalg.eigvals(self.drift) if self._symmetric_axes is None else self._symmetric_axes[0]
        noise_floor = len(values) * EPSILON * np.abs(values).max()
        return frozen(np.where(np.abs(values.real) > noise_floor, values, values - values.real))

    def _require_stationary(self) -> None:
        if (slowest := self.rates.min()) <= 0:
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
        self._require_stationary()
        drift, forcing, noise = self._coefficients()
        mean = forcing / drift if self.is_diagonal else np.linalg.solve(drift, forcing)
        return self._law(mean, self._lyapunov(noise, dt), partial(self._lyapunov, dt=dt))

    def _lyapunov(self, noise: Array, dt: float | Array = 0.0) -> Array:
        """Solve A M + M Aᵀ − dt A M Aᵀ = noise, which at dt = 0 is the SDE's own equation."""
        if self.is_diagonal:
            return noise / (self.drift * (2 - dt * self.drift))
        drift = linear.as_matrix(self.drift)
        if self._symmetric_axes is not None:
            rates, basis = self._symmetric_axes
            modal = basis.T @ noise @ basis / (np.add.outer(rates, rates) - dt * np.outer(rates, rates))
            covariance = basis @ modal @ basis.T
        else:
            # The Cayley transform never forms Φ, so small steps lose no digits.
            cayley = np.linalg.inv(np.eye(len(drift)) - dt / 2 * drift)
            covariance = scipy.linalg.solve_continuous_lyapunov(cayley @ drift, cayley @ noise @ cayley.T)
        return linear.symmetrised(covariance)

    def _law(self, mean: Array, covariance: Array, response: Callable[[Array], Array]) -> Gaussian:
        """`response` gives the covariance that some other noise would have left.

        Rounding acts as a faint noise in every direction, and a slow one piles it up. Where no real noise
        arrives, that must not pass for a variance: it would make an infinite KL finite.
        """
        basis = None
        if not self.is_diagonal and self._has_quiet_directions:
            drift, _, noise = self._coefficients()
            size = np.linalg.norm(noise, 1) + np.linalg.norm(drift, 1) * np.linalg.norm(covariance, 1)
            covariance, basis = linear.covariance_eigh(covariance, response(size * np.eye(len(drift))))
        return Gaussian._of(mean, covariance, basis, self.multiplicities, replace(self._provenance, doubts=()))

    @cached_property
    def _has_quiet_directions(self) -> bool:
        return linear.is_singular(self._coefficients()[2])

    def __repr__(self) -> str:
        kind = "diagonal" if self.is_diagonal else "dense"
        rows = {"rates": self.rates, "diffusion": self.diffusion, "forcing": self.forcing, "start": self.start}
        return summary(f"Ornstein-Uhlenbeck process, d = {self.dim:,}, {kind}", rows)
