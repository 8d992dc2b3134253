"""PAC-Bayes bounds for a loss in [0, 1].

How far the KL of a law can be trusted, given where its curvatures came from.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import summary
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, sum_over_modes

from .divergence import PINNED_NOTE, KLStatistics, checked_law, kl_statistics

ASSUMED_SAMPLES = 50_000
_GRID_STEP = 0.01  # in ln ρ
_GRID_REACH = 10_000  # steps to either side of ρ = 1


@dataclass(frozen=True, repr=False, kw_only=True)
class Bound:
    """A bound and the KL behind it. A certificate, which is given its KL, has no parts or prior."""

    name: str
    value: float
    kl: float
    kl_mean: float | None = None
    kl_covariance: float | None = None
    prior_variance: float | None = None
    union_penalty: float = 0.0  # nats paid for choosing the prior variance
    samples: int
    failure_probability: float
    kl_standard_error: float | None = None  # across Lanczos probes, where there are several
    notes: tuple[str, ...] = ()  # what the result hangs on or lacks

    @property
    def vacuous(self) -> bool:
        """Whether it says nothing about a loss in [0, 1]."""
        return self.value >= 1

    @property
    def standard_error(self) -> float | None:
        """Of the value, across Lanczos probes."""
        return None if self.kl_standard_error is None else 8 * self.kl_standard_error / (self.samples * self.value)

    def __repr__(self) -> str:
        return summary(
            f"{self.name}: {self.value:.6g}{' (vacuous)' if self.vacuous else ''}",
            {
                "KL": self.kl,
                "  error across probes": self.kl_standard_error,
                "  from the mean": self.kl_mean,
                "  from the covariance": self.kl_covariance,
                "prior variance": self.prior_variance,
                "union penalty": self.union_penalty or None,
                "samples": self.samples,
                "failure probability": self.failure_probability,
                "note": " ".join(self.notes),
            },
        )


def gap_bound(
    law: Gaussian,
    *,
    prior_variance: float | Literal["best"] = 0.1,
    samples: int | None = None,
    failure_probability: float = 0.05,
    prior_mean: ArrayLike | None = None,
) -> Bound:
    """Test risk − training risk ≤ 4 √((KL + ln(2n/τ)) / n), for n samples and failure probability τ.

    `samples` is by default the problem's. Where that is unknown, 50,000 is assumed and a note says so.

    `prior_variance="best"` searches ρ = exp(j/100) over the integers j, and pays the union bound:
    τ is multiplied by 2 / (3 (|j| + 1)(|j| + 2)), which sums to 1. A `prior_mean` must not depend on the data.

    >>> round(gap_bound(Gaussian([0.0], [0.1]), samples=50_000).value, 4)
    0.0681
    """
    posterior = checked_law(law)
    parts = kl_statistics(posterior, prior_mean)
    samples, assumed = sample_count(posterior.provenance.samples, samples)
    samples, failure = _confidence(samples, failure_probability)
    penalty = 0.0
    if isinstance(prior_variance, str):
        check.choice("prior_variance, if not a number,", prior_variance, ("best",))
        rho, penalty = best_prior(parts)
    else:
        rho = check.number("prior_variance", prior_variance, above=0)
    mean_part = float(parts.mean_part(rho))
    covariance_part = float(parts.covariance_part(rho))
    bound = _gap("Gap bound", mean_part, covariance_part, rho, samples, failure, penalty)
    return replace(
        bound,
        kl_standard_error=probe_error(posterior, rho),
        notes=caveats(posterior, bound.kl, rho, prior_mean) + assumed,
    )


def printed_bound(
    law: Gaussian,
    *,
    minimum: ArrayLike,
    prior_variance: float = 0.1,
    samples: int | None = None,
    failure_probability: float = 0.05,
) -> Bound:
    """Theorems 5 and 6 as printed: √(8/n) √(err term + ‖x*‖² / (2ρ) − d/2 + 2 ln(2n/τ)).

    It is for matching the paper: it centres the law on `minimum`, x*, and halves two terms twice.
    The result's KL is the one that the paper's algebra implies.

    >>> round(printed_bound(Gaussian([0.0], [0.1]), minimum=[0.0]).value, 4)
    0.0687
    """
    posterior = checked_law(law)
    parts = kl_statistics(posterior)
    samples, assumed = sample_count(posterior.provenance.samples, samples)
    samples, failure = _confidence(samples, failure_probability)
    rho = check.number("prior_variance", prior_variance, above=0)
    mean_part = sum_over_modes(check.vector("minimum", minimum, law.mean.size) ** 2, law.multiplicities) / (4 * rho)
    covariance_part = float(parts.err_term(rho) - parts.dim / 2) / 2
    return replace(_gap("Printed bound", mean_part, covariance_part, rho, samples, failure, 0.0), notes=assumed)


def certificate(*, empirical_risk: float, kl: float, samples: int, failure_probability: float = 0.05) -> Bound:
    """The largest test risk p with kl(empirical_risk ‖ p) ≤ (KL + ln(2√n/τ)) / n (Seeger, Maurer).

    >>> round(certificate(empirical_risk=0.028, kl=5144, samples=55_000, failure_probability=0.025).value, 2)
    0.16
    """
    samples, failure = _confidence(samples, failure_probability)
    risk = check.number("empirical_risk", empirical_risk, least=0, most=1)
    divergence = math.inf if kl == math.inf else check.number("kl", kl, least=0)
    value = kl_inverse(risk, (divergence + math.log(2 * math.sqrt(samples) / failure)) / samples)
    return Bound(name="Risk certificate", value=value, kl=divergence, samples=samples, failure_probability=failure)


def kl_inverse(risk: float, budget: float) -> float:
    """max {p: kl(risk ‖ p) ≤ budget} for Bernoulli laws."""

    def overspent(p: float) -> float:
        return float(scipy.special.rel_entr(risk, p) + scipy.special.rel_entr(1 - risk, 1 - p)) - budget

    top = math.nextafter(1.0, 0.0)
    if risk >= top or overspent(top) <= 0:
        return 1.0
    return float(scipy.optimize.brentq(overspent, risk, top, xtol=1e-16))


def sample_count(known: int | None, given: int | None) -> tuple[int, tuple[str, ...]]:
    """n, and a note if it had to be assumed."""
    if given is not None:
        return given, ()
    if known is not None:
        return known, ()
    note = (
        f"The number of training examples is unknown, so n = {ASSUMED_SAMPLES:,} was assumed. Give samples (--samples)."
    )
    return ASSUMED_SAMPLES, (note,)


def _confidence(samples: int, failure_probability: float) -> tuple[int, float]:
    return check.count("samples", samples), check.number("failure_probability", failure_probability, above=0, below=1)


def best_prior(parts: KLStatistics) -> tuple[float, float]:
    index = np.arange(-_GRID_REACH, _GRID_REACH + 1)
    grid = np.exp(_GRID_STEP * index)
    penalties = np.log(1.5 * (np.abs(index) + 1.0) * (np.abs(index) + 2))
    costs = parts.kl(grid) + penalties
    best = int(costs.argmin()) if np.isfinite(costs).any() else _GRID_REACH
    return float(grid[best]), float(penalties[best])


def gap(kl: float | Array, samples: float | Array, failure_probability: float | Array) -> Array:
    return 4 * np.sqrt((kl + np.log(2.0 * np.divide(samples, failure_probability))) / samples)


def _gap(name: str, mean: float, covariance: float, rho: float, samples: int, failure: float, penalty: float) -> Bound:
    return Bound(
        name=name,
        value=float(gap(mean + covariance + penalty, samples, failure)),
        kl=mean + covariance,
        kl_mean=mean,
        kl_covariance=covariance,
        prior_variance=rho,
        union_penalty=penalty,
        samples=samples,
        failure_probability=failure,
    )


_WORTH_SAYING = 0.003  # of the KL


def probe_error(law: GaussianLaw, prior_variance: float) -> float | None:
    """The standard error of the KL across Lanczos probes, each of which is a whole estimate of it."""
    probes = law.provenance.probes
    if probes is None or law.multiplicities is None or probes.max() == 0 or law.eigenvalues.min() == 0:
        return None
    ratios = law.eigenvalues / prior_variance
    shares = np.bincount(probes, (ratios - np.log(ratios) - 1) / 2 * law.multiplicities)
    return float(shares.std(ddof=1) * math.sqrt(shares.size))


def caveats(law: GaussianLaw, value: float, prior_variance: float, prior_mean: ArrayLike | None) -> tuple[str, ...]:
    """`value` is the law's KL."""
    origin = law.provenance
    notes = list(origin.notes)
    if origin.mean == "missing":
        notes.append(
            "The KL has no mean term, because a spectrum does not say where the weights are. "
            "Give the norm of the trained weights as center_norm (--center-norm)."
        )
    if math.isinf(value):
        return (PINNED_NOTE, *notes)
    if origin.probes is not None and origin.probes.max() == 0:
        notes.append("One Lanczos probe gives no error bar.")
    for sensitivity in law.sensitivities:
        other = (
            math.inf
            if sensitivity.alternative is None
            else kl_statistics(sensitivity.alternative, prior_mean).kl(prior_variance)
        )
        change = other - value
        if abs(change) > _WORTH_SAYING * value:
            notes.append(sensitivity.message.format(change=f"{change:+.4g} ({change / max(value, 1e-300):+.1%})"))
    return tuple(notes)
