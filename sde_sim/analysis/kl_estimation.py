"""The KL of a simulation, with an error bar."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks as check
from .._checks import Array
from .._memory import slices
from .._text import summary
from ..errors import InputError, TooFewSamplesError
from ..gaussian import Gaussian
from ..simulation import Run
from ..simulation.moments import Moments
from .divergence import PINNED_NOTE, kl, prior_centre
from .intervals import FEWEST_GROUPS, student
from .systematic import settled_laws, transient

_LARGEST_TRANSIENT = 0.01
_LARGEST_NOISE = 0.1  # the squared relative error of the covariance, beyond which its expansion fails


@dataclass(frozen=True, repr=False, kw_only=True)
class KLEstimate:
    """An estimate of the simulated chain's KL. `value − step_bias` estimates the SDE's."""

    value: float
    standard_error: float
    interval: tuple[float, float]  # 95%
    step_bias: float
    note: str | None = None

    def __repr__(self) -> str:
        rows = {"95% interval": np.array(self.interval), "step-size bias": self.step_bias, "note": self.note}
        return summary(f"KL = {self.value:.6g} +/- {self.standard_error:.2g}", rows)


@dataclass(frozen=True)
class _Expansion:
    """Second-order terms of the KL in a run's errors."""

    bias: float
    variance: float
    freedom: float  # degrees of freedom of the variance, times its square
    remainder: float  # about the size of the terms left out
    noise: float


def kl_estimate(run: Run, *, prior_variance: float = 0.1, prior_mean: ArrayLike | None = None) -> KLEstimate:
    """The KL of a run's law to the prior N(prior_mean, ρ I).

    A sample's ln det is too small and its ‖μ‖² too large, each by a term that the spread between
    independent paths measures; both are removed. A run too short for that raises `TooFewSamplesError`.

    >>> from sde_sim import OrnsteinUhlenbeck, simulate
    >>> run = simulate(OrnsteinUhlenbeck([1.0], [1.0], forcing=[1.0]), rng=0)
    >>> round(kl_estimate(run, prior_variance=0.5).value, 1)
    1.0
    """
    if not isinstance(run, Run):
        raise InputError(f"kl_estimate takes a run, got a {type(run).__name__}. For a Gaussian, use kl.")
    rho = check.number("prior_variance", prior_variance, above=0)
    plan, moments, centre = run._plan, run._moments, prior_centre(prior_mean, run.estimate)
    dense, counts = moments.covariance.ndim == 2, run.estimate.multiplicities
    parts = [slice(None)] if dense else list(slices(moments.mean.size))
    step_bias = sum(_step_bias(*settled_laws(plan, modes), rho) for modes in parts)
    if math.isinf(step_bias):
        return KLEstimate(value=math.inf, standard_error=0.0, interval=(math.inf,) * 2, step_bias=0.0, note=PINNED_NOTE)
    if moments.groups < FEWEST_GROUPS:
        raise TooFewSamplesError(
            f"Too few samples: an error bar needs independent paths. Raise paths from {run.paths}."
        )
    if (leftover := transient(plan)).size > _LARGEST_TRANSIENT:
        needed = leftover.burn_in_for(_LARGEST_TRANSIENT / 20, plan)
        raise TooFewSamplesError(f"The paths have not forgotten their start. Raise burn_in to about {needed:,}.")
    if run.estimate.eigenvalues.min() <= 0:
        raise _too_few(run)
    distance = moments.mean - (centre if plan.basis is None else centre @ plan.basis)
    if dense:
        terms = [_expand_matrix(moments, distance, rho)]
    else:
        terms = [_expand_modes(moments.part(m), distance[m], 1.0 if counts is None else counts[m], rho) for m in parts]
    variance = sum(term.variance for term in terms)
    error = math.sqrt(variance)
    if max(term.noise for term in terms) > _LARGEST_NOISE or sum(term.remainder for term in terms) > error / 2:
        raise _too_few(run)
    value = kl(run.estimate, prior_variance=rho, prior_mean=prior_mean) - sum(term.bias for term in terms)
    # Welch: independent modes each bring their own degrees of freedom.
    reach = error * student(1 + round(variance**2 / sum(term.freedom for term in terms)), 0.025)
    return KLEstimate(value=value, standard_error=error, interval=(value - reach, value + reach), step_bias=step_bias)


def _too_few(run: Run) -> TooFewSamplesError:
    return TooFewSamplesError(
        f"Too few samples for a KL in d = {run.estimate.dim:,}: {run.paths:,} paths of {run.steps:,} steps leave "
        "the covariance too uncertain. Raise steps or paths."
    )


def _step_bias(continuous: Gaussian, chain: Gaussian, rho: float) -> float:
    without_step = kl(continuous, prior_variance=rho)
    return without_step if math.isinf(without_step) else kl(chain, prior_variance=rho) - without_step


def _expand_modes(moments: Moments, distance: Array, counts: Array | float, rho: float) -> _Expansion:
    relative = moments.covariance_errors / moments.covariance
    noise, mean_noise = np.square(relative).sum(axis=0), np.square(moments.mean_errors).sum(axis=0)
    slopes = (moments.covariance / rho - 1) / 2 * relative + distance / rho * moments.mean_errors
    variances = counts**2 * np.square(slopes).sum(axis=0)
    return _Expansion(
        bias=float((counts * (noise / 4 + mean_noise / (2 * rho))).sum()),
        variance=float(variances.sum() + (counts**2 * noise**2).sum() / 8),
        freedom=float(variances @ variances + np.finfo(float).tiny) / (moments.groups - 1),
        remainder=float((counts * noise**2).sum() / 4),
        noise=float(noise.max()),
    )


def _expand_matrix(moments: Moments, distance: Array, rho: float) -> _Expansion:
    values, basis = np.linalg.eigh(moments.covariance)
    whiten = basis / np.sqrt(values)
    relative = whiten.T @ moments.covariance_errors @ whiten
    stacked = relative.reshape(-1, values.size)
    noise = np.linalg.eigvalsh(stacked.T @ stacked)
    slopes = np.diagonal(relative, axis1=1, axis2=2) @ (values / rho - 1) / 2 + moments.mean_errors @ distance / rho
    variance = float(slopes @ slopes + noise @ noise / 4 / values.size)
    return _Expansion(
        bias=float(noise.sum() / 4 + np.square(moments.mean_errors).sum() / (2 * rho)),
        variance=variance,
        freedom=variance**2 / (moments.groups - 1),
        remainder=float(noise @ noise / 4),
        noise=float(noise.max()),
    )
