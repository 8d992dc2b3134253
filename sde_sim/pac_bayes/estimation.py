"""The KL of a simulation, with an error bar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import summary
from sde_sim.errors import InputError, TooFewSamplesError
from sde_sim.integrate.moments import FEWEST_GROUPS, POOLED_ABOVE, Moments
from sde_sim.integrate.run import Run, RunRecord, unwrap_run
from sde_sim.laws.gaussian import sum_over_modes
from sde_sim.verdict.intervals import t_quantile
from sde_sim.verdict.totals import Arguments, Index, Terms, totals
from sde_sim.verdict.workspace import Piece, library, workspace_for

from .divergence import PINNED_NOTE, counts_of, kl_statistics, prior_centre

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
        reach = error * t_quantile(1 + max(round(variance**2 / max(freedom, 1e-300)), FEWEST_GROUPS - 1), 0.025)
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
    return kl_curve(unwrap_run(run), prior_mean).at(check.number("prior_variance", prior_variance, above=0))


def kl_curve(run: RunRecord, prior_mean: ArrayLike | None = None) -> KLCurve:
    moments = run.moments
    centre = prior_centre(prior_mean, run.estimate)
    step_bias = _step_bias(run)
    if step_bias is None:
        return KLCurve(dim=run.estimate.dim, value=(math.inf,))
    if moments.groups < FEWEST_GROUPS:
        raise TooFewSamplesError(
            f"Too few samples: an error bar needs independent paths. Raise paths from {run.paths}."
        )
    if (
        initial_transient := run.initial_transient(mode_by_mode=moments.mean.size > POOLED_ABOVE)
    ).size > _LARGEST_TRANSIENT:
        raise TooFewSamplesError(initial_transient.advice(_LARGEST_TRANSIENT / 20, run.burn_in))
    shortage = (
        f"Too few samples for a KL in d = {run.estimate.dim:,}: {run.paths:,} paths of {run.steps:,} steps leave "
        "the covariance too uncertain. Raise steps or paths."
    )
    raw = kl_statistics(run.estimate, prior_mean, workspace_for(run))
    if raw.log_determinant == -math.inf:
        raise TooFewSamplesError(shortage)
    centre = moments.axes.into(centre)
    diagonal = moments.is_diagonal
    noise, sums = _expand_modes(run, centre) if diagonal else _expand_matrix(moments, moments.mean - centre)
    if noise > _LARGEST_NOISE:
        raise TooFewSamplesError(shortage)
    bias, (second_order, remainder), variance, freedom = np.split(sums, [2, 4, 7])
    value = np.array([-raw.log_determinant - raw.dim, raw.trace + raw.squared_distance]) / 2 - bias
    return KLCurve(
        dim=raw.dim,
        value=value.tolist(),
        step_bias=step_bias.tolist(),
        variance=variance.tolist(),
        freedom=(freedom / (moments.groups - 1)).tolist(),
        second_order=float(second_order),
        remainder=float(remainder),
        shortage=shortage,
    )


def _step_bias(run: RunRecord) -> Array | None:
    """The chain's KL less the SDE's, as a polynomial in 1/ρ. None if a mode is pinned."""
    if not run.moments.is_diagonal:
        exact, stepped = map(kl_statistics, run.stationary_laws())
        if math.isinf(exact.log_determinant):
            return None
        return np.array([exact.log_determinant - stepped.log_determinant, stepped.trace - exact.trace]) / 2
    workspace = workspace_for(run)
    bias = np.zeros(2)
    for modes in workspace.pieces(run.estimate.mean.size):
        continuous, chain = map(workspace.put, run.stationary_variances(modes))
        if not continuous.min() > 0:
            return None
        counts = counts_of(run.estimate, modes, workspace)
        logarithms = library(chain).log(continuous / chain)
        bias += sum_over_modes(logarithms, counts), sum_over_modes(chain - continuous, counts)
    return bias / 2


def _expand_modes(run: RunRecord, centre: Array) -> tuple[float, Array]:
    """The covariance's largest squared relative error, and the KL's terms to second order in the run's errors.

    Those are the bias's two coefficients, `second_order`, `remainder`, and then `_first_order`'s.
    """
    workspace = workspace_for(run)
    counts = np.broadcast_to(1.0, centre.size) if run.estimate.multiplicities is None else run.estimate.multiplicities

    def arguments(modes: slice) -> Arguments:
        return (
            *map(workspace.put, run.moments.part(modes).arrays),
            workspace.put(centre[modes]),
            workspace.put(counts[modes]),
        )

    sums, (noise,) = totals(_modal_terms, arguments, centre.size, workspace)
    return noise, sums


def _modal_terms(
    i: Index, mean: Piece, variance: Piece, mean_errors: Piece, variance_errors: Piece, centre: Piece, counts: Piece
) -> tuple[Terms, Terms]:
    """Each group moves a mode's KL by (inverse / ρ − relative) / 2."""
    slope = 2 * (mean[i] - centre[i])
    noise = mean_noise = crossed = inverses = 0 * slope
    for group in range(len(mean_errors)):
        relative = variance_errors[group, i] / variance[i]
        inverse = variance_errors[group, i] + slope * mean_errors[group, i]
        noise = noise + relative * relative
        mean_noise = mean_noise + mean_errors[group, i] * mean_errors[group, i]
        crossed = crossed + relative * inverse
        inverses = inverses + inverse * inverse
    count = counts[i]
    weight = count * count / 4
    second_order = count * noise / 4, count * mean_noise / 2, weight * noise * noise / 2, count * noise * noise / 4
    return second_order + _first_order(weight * noise, -2 * weight * crossed, weight * inverses), (noise,)


def _first_order(a: Piece, b: Piece, c: Piece) -> Terms:
    """An independent part's KL has the variance a + b / ρ + c / ρ². Those, and the coefficients of its square."""
    return a, b, c, a * a, 2 * a * b, b * b + 2 * a * c, 2 * b * c, c * c


def _expand_matrix(moments: Moments, distance: Array) -> tuple[float, Array]:
    """As `_expand_modes`."""
    values, basis = np.linalg.eigh(moments.covariance)
    whiten = basis / np.sqrt(values)
    relative = whiten.T @ moments.covariance_errors @ whiten
    stacked = relative.reshape(-1, values.size)
    diagonals = np.diagonal(relative, axis1=1, axis2=2)
    noise = np.linalg.eigvalsh(stacked.T @ stacked)
    # Each group moves the KL by constant + inverse / ρ.
    constant = -diagonals.sum(axis=1) / 2
    inverse = diagonals @ values / 2 + moments.mean_errors @ distance
    bias = noise.sum() / 4, np.square(moments.mean_errors).sum() / 2
    remainder = noise @ noise / 4
    first_order = _first_order(constant @ constant, 2 * constant @ inverse, inverse @ inverse)
    return float(noise.max()), np.array([*bias, remainder / values.size, remainder, *first_order])
