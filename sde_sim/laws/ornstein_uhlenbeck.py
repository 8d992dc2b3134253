"""The public class for linear SDEs. Its formulas are in `linear_process`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.devices import Device, Precision, require_extra, torch_device
from sde_sim._support.notes import warn_of
from sde_sim._support.text import summary

from .gaussian import Gaussian, dimension, wrap_gaussian
from .linear_process import LinearProcess
from .transition import Transition

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, init=False, repr=False, eq=False)
class OrnsteinUhlenbeck:
    """The process dx = (forcing − drift x) dt + diffusion dW.

    Parameters
    ----------
    drift : array_like
        A d × d matrix, or a vector that stands for a diagonal one.
    diffusion : array_like
        A d × m matrix for m Brownian motions, or a vector or a number that stands for a diagonal one.
    forcing : array_like, optional
        The constant part of the drift, by default zero.
    start : array_like, optional
        Where paths begin, by default at zero.
    multiplicities : array_like, optional
        For a diagonal process, how many independent coordinates each entry stands for, as in `Gaussian`.

    Examples
    --------
    >>> OrnsteinUhlenbeck([2.0], [1.0], forcing=[6.0]).stationary()
    Gaussian, d = 1, diagonal covariance
      mean       [3]
      variances  [0.25]
    """

    _process: LinearProcess

    def __init__(
        self,
        drift: ArrayLike,
        diffusion: ArrayLike,
        forcing: ArrayLike | None = None,
        *,
        start: ArrayLike | None = None,
        multiplicities: ArrayLike | None = None,
    ) -> None:
        process = LinearProcess.checked(drift, diffusion, forcing, start=start, multiplicities=multiplicities)
        vars(self).update(_process=process)

    @property
    def drift(self) -> Array:
        """The drift matrix, or its diagonal."""
        return self._process.drift

    @property
    def diffusion(self) -> Array:
        """The diffusion matrix, or its diagonal."""
        return self._process.diffusion

    @property
    def forcing(self) -> Array:
        """The constant part of the drift."""
        return self._process.forcing

    @property
    def start(self) -> Array:
        """Where paths begin."""
        return self._process.start

    @property
    def multiplicities(self) -> Array | None:
        """How many coordinates each entry stands for, or None if each stands for one."""
        return self._process.multiplicities

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return dimension(len(self.drift), self.multiplicities)

    @property
    def is_diagonal(self) -> bool:
        """Whether both the drift and the diffusion are stored as diagonals."""
        return self._process.is_diagonal

    @property
    def rates(self) -> Array:
        """The real parts of the drift's eigenvalues."""
        return self._process.rates

    @property
    def relaxation_times(self) -> Array:
        """1 / rate for each mode. Divide by the learning rate for optimizer steps."""
        return self._process.relaxation_times

    @property
    def max_stable_dt(self) -> float:
        """The step at which Euler–Maruyama starts to diverge: the least 2 Re(a) / |a|² over the eigenvalues a."""
        return self._process.max_stable_dt

    def stationary(self) -> Gaussian:
        """Return the distribution at which the process settles.

        Returns
        -------
        Gaussian
            N(μ, M) with A μ = forcing and A M + M Aᵀ = B Bᵀ, for the drift A and the diffusion B.

        Raises
        ------
        InputError
            If some rate is not positive, so that the process never settles.

        Examples
        --------
        >>> OrnsteinUhlenbeck([2.0], [1.0]).stationary().variances
        array([0.25])
        """
        return wrap_gaussian(self._process.stationary())

    def euler_stationary(self, dt: float) -> Gaussian:
        """Return the distribution at which Euler–Maruyama steps settle.

        Parameters
        ----------
        dt : float
            The step size, below `max_stable_dt`.

        Returns
        -------
        Gaussian
            Its covariance solves M = Φ M Φᵀ + dt B Bᵀ, with Φ = I − dt A.

        Examples
        --------
        >>> OrnsteinUhlenbeck([2.0], [1.0]).euler_stationary(0.5).variances
        array([0.5])
        """
        self._process.require_stationary()
        return wrap_gaussian(self._process.euler_stationary(self._process.checked_euler_step(dt)))

    def transition(self, h: float) -> Transition:
        """Return one exact step of the process.

        Parameters
        ----------
        h : float
            The length of the step.

        Returns
        -------
        Transition
            The step x -> `matrix` x + `offset` + N(0, `covariance`).

        Examples
        --------
        >>> OrnsteinUhlenbeck([2.0], [1.0]).transition(0.5).matrix.round(4)
        array([0.3679])
        """
        return self._process.transition(check.number("the time", h, least=0))

    def at(self, time: float, *, x0: ArrayLike | None = None) -> Gaussian:
        """Return the distribution of a path at a given time.

        Parameters
        ----------
        time : float
            The time since the path began.
        x0 : array_like, optional
            The point at which it began, by default `start`.

        Returns
        -------
        Gaussian

        Examples
        --------
        >>> OrnsteinUhlenbeck([2.0], [1.0]).at(0.5, x0=[10]).mean.round(3)
        array([3.679])
        """
        start = self.start if x0 is None else check.vector("x0", x0, len(self.drift))
        law = self._process.law_at(check.number("the time", time, least=0), start)
        warn_of(law.provenance.notes[len(self._process.provenance.notes) :])
        return wrap_gaussian(law)

    def to_torchsde(self, *, device: Device = "cpu", dtype: Precision = "float64") -> torch.nn.Module:
        """Return this process in the form that `torchsde.sdeint` takes.

        Parameters
        ----------
        device : str or torch.device, default "cpu"
            Where the coefficients are kept.
        dtype : {"float64", "float32"}
            Their precision.

        Returns
        -------
        torch.nn.Module
            An Itô SDE with the methods `f` and `g`.

        Examples
        --------
        >>> OrnsteinUhlenbeck([2.0], [1.0]).to_torchsde().sde_type
        'ito'
        """
        torch = require_extra("torch", "to_torchsde")
        from .torch_sde import LinearSDE

        precision = check.precision(dtype)
        options = {"device": torch_device(device, precision), "dtype": getattr(torch, precision)}
        return LinearSDE(*(torch.tensor(array, **options) for array in (self.drift, self.diffusion, self.forcing)))

    def __repr__(self) -> str:
        kind = "diagonal" if self.is_diagonal else "dense"
        rows = {
            "rates": self.rates,
            "diffusion": self.diffusion,
            "forcing": self.forcing,
            "start": self.start,
            "note": " ".join(self._process.provenance.notes),
        }
        return summary(f"Ornstein-Uhlenbeck process, d = {self.dim:,}, {kind}", rows)


def wrap_process(process: LinearProcess) -> OrnsteinUhlenbeck:
    public = OrnsteinUhlenbeck.__new__(OrnsteinUhlenbeck)
    vars(public).update(_process=process)
    return public


def unwrap_process(process: OrnsteinUhlenbeck) -> LinearProcess:
    return process._process
