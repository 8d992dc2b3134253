"""The KL of a simulation, with an error bar."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim._support.text import summary
from sde_sim.analysis.intervals import student
from sde_sim.errors import InputError, TooFewSamplesError
from sde_sim.simulation import Run
from sde_sim.simulation.moments import FEWEST_GROUPS, POOLED_ABOVE, Moments

from .divergence import PINNED_NOTE, prior_centre, statistics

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


@dataclass(frozen=True, kw_only=True)
class KLCurve:
    """A run's KL as a function of the prior variance ρ. Sequences are polynomials in 1/ρ, lowest power first."""

    dim: float
    value: Sequence[float]  # of the KL less d ln ρ / 2, without its sampling bias; infinite if a mode is pinned
    step_bias: Sequence[float] = (0.0,)
    variance: Sequence[float] = (0.0,)  # to first order in the run's errors
    freedom: Sequence[float] = (0.0,)  # the square of that variance over its degrees of freedom
    second_order: float = 0.0  # the rest of the variance
    remainder: float = 0.0  # about the size of the terms left out
    shortage: str = ""  # what to say if that is too large

    def at(self, rho: float) -> KLEstimate:
        if math.isinf(self.value[0]):
            return KLEstimate(
                value=math.inf, standard_error=0.0, interval=(math.inf,) * 2, step_bias=0.0, note=PINNED_NOTE
            )
        value, step_bias, variance, freedom = (
            float(polyval(1 / rho, terms)) for terms in (self.value, self.step_bias, self.variance, self.freedom)
        )
        value = value + self.dim * math.log(rho) / 2
        error = math.sqrt(max(variance, 0.0) + self.second_order)
        if self.remainder > error / 2:
            raise TooFewSamplesError(self.shortage)
        # Welch: independent modes each bring their own degrees of freedom.
        reach = error * student(1 + max(round(variance**2 / max(freedom, 1e-300)), FEWEST_GROUPS - 1), 0.025)
        return KLEstimate(
            value=value, standard_error=error, interval=(value - reach, value + reach), step_bias=step_bias
        )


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
    return kl_curve(run, prior_mean).at(check.number("prior_variance", prior_variance, above=0))


def kl_curve(run: Run, prior_mean: ArrayLike | None = None) -> KLCurve:
    moments = run._moments
    centre = prior_centre(prior_mean, run.estimate)
    counts = run.estimate.multiplicities
    dense = not moments.spread.is_diagonal
    parts = [slice(None)] if dense else list(slices(moments.mean.size))
    step_bias = np.zeros(2)
    for modes in parts:
        continuous, chain = map(statistics, run._settled_laws(modes))
        if math.isinf(continuous.log_determinant):
            return KLCurve(dim=run.estimate.dim, value=(math.inf,))
        step_bias += (continuous.log_determinant - chain.log_determinant) / 2, (chain.trace - continuous.trace) / 2
    if moments.groups < FEWEST_GROUPS:
        raise TooFewSamplesError(
            f"Too few samples: an error bar needs independent paths. Raise paths from {run.paths}."
        )
    if (leftover := run._leftover(mode_by_mode=moments.mean.size > POOLED_ABOVE)).size > _LARGEST_TRANSIENT:
        raise TooFewSamplesError(leftover.advice(_LARGEST_TRANSIENT / 20, run.burn_in))
    shortage = (
        f"Too few samples for a KL in d = {run.estimate.dim:,}: {run.paths:,} paths of {run.steps:,} steps leave "
        "the covariance too uncertain. Raise steps or paths."
    )
    if run.estimate.eigenvalues.min() <= 0:
        raise TooFewSamplesError(shortage)
    distance = moments.mean - moments.axes.into(centre)
    sums: dict[str, Any] = defaultdict(float)
    for modes in parts:
        weights = 1.0 if counts is None else counts[modes]
        noise, terms = (
            _expand_matrix(moments, distance) if dense else _expand_modes(moments.part(modes), distance[modes], weights)
        )
        if noise > _LARGEST_NOISE:
            raise TooFewSamplesError(shortage)
        for name, term in terms.items():
            sums[name] += term
    raw = statistics(run.estimate, prior_mean)
    value = np.array([-raw.log_determinant - raw.dim, raw.trace + raw.squared_distance]) / 2 - sums.pop("bias")
    sums |= {"value": value, "step_bias": step_bias, "freedom": sums["freedom"] / (moments.groups - 1)}
    return KLCurve(dim=raw.dim, shortage=shortage, **{name: np.asarray(term).tolist() for name, term in sums.items()})


def _first_order(constant: Array, inverse: Array) -> dict[str, Array]:
    """Each group moves each independent part's KL by constant + inverse / ρ."""
    a = (constant**2).sum(axis=0)
    b = 2 * (constant * inverse).sum(axis=0)
    c = (inverse**2).sum(axis=0)
    squared = (a * a, 2 * a * b, b * b + 2 * a * c, 2 * b * c, c * c)
    return {"variance": np.array([term.sum() for term in (a, b, c)]), "freedom": np.array([t.sum() for t in squared])}


def _expand_modes(moments: Moments, distance: Array, counts: Array | float) -> tuple[float, dict[str, Any]]:
    """The covariance's largest squared relative error, and the KL's terms to second order in the run's errors."""
    relative = moments.covariance_errors / moments.covariance
    noise = np.square(relative).sum(axis=0)
    mean_noise = np.square(moments.mean_errors).sum(axis=0)
    inverse = counts * (moments.covariance_errors / 2 + distance * moments.mean_errors)
    return float(noise.max()), {
        "bias": np.array([(counts * noise).sum() / 4, (counts * mean_noise).sum() / 2]),
        "second_order": (counts**2 * noise**2).sum() / 8,
        "remainder": (counts * noise**2).sum() / 4,
        **_first_order(-counts * relative / 2, inverse),
    }


def _expand_matrix(moments: Moments, distance: Array) -> tuple[float, dict[str, Any]]:
    values, basis = np.linalg.eigh(moments.covariance)
    whiten = basis / np.sqrt(values)
    relative = whiten.T @ moments.covariance_errors @ whiten
    stacked = relative.reshape(-1, values.size)
    diagonals = np.diagonal(relative, axis1=1, axis2=2)
    noise = np.linalg.eigvalsh(stacked.T @ stacked)
    return float(noise.max()), {
        "bias": np.array([noise.sum() / 4, np.square(moments.mean_errors).sum() / 2]),
        "second_order": noise @ noise / 4 / values.size,
        "remainder": noise @ noise / 4,
        **_first_order(-diagonals.sum(axis=1) / 2, diagonals @ values / 2 + moments.mean_errors @ distance),
    }
