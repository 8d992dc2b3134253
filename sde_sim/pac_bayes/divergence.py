"""The KL divergence from a Gaussian posterior to the prior N(prior_mean, ρ I)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, sum_over_modes, unwrap_gaussian
from sde_sim.verdict.workspace import HOST, Piece, Workspace, library

PINNED_NOTE = (
    "The KL is infinite because the law has zero variance in some directions, which no gradient noise reaches. "
    "Where the noise is the Hessian's, set a floor (--floor) for the curvature; a problem's own must have full rank."
)


@dataclass(frozen=True)
class KLStatistics:
    """All that the KL needs of a law, so that trying another ρ is free."""

    dim: Any  # each is a float, or in a sweep an array of them
    log_determinant: Any
    trace: Any
    squared_distance: Any  # of the mean from the prior's

    def mean_part(self, prior_variance: float | Array) -> Any:
        return self.squared_distance / (2 * prior_variance)

    def err_term(self, prior_variance: float | Array) -> Any:
        return self.dim * np.log(prior_variance) - self.log_determinant + self.trace / prior_variance

    def covariance_part(self, prior_variance: float | Array) -> Any:
        return np.maximum((self.err_term(prior_variance) - self.dim) / 2, 0.0)

    def kl(self, prior_variance: float | Array) -> Any:
        return self.mean_part(prior_variance) + self.covariance_part(prior_variance)


def kl_statistics(law: GaussianLaw, prior_mean: ArrayLike | None = None, workspace: Workspace = HOST) -> KLStatistics:
    centre = prior_centre(prior_mean, law)
    sums = np.zeros(3)
    for modes in workspace.pieces(law.mean.size):
        values = workspace.put(law.eigenvalues[modes])
        counts = counts_of(law, modes, workspace)
        distance = workspace.put(law.mean[modes]) - workspace.put(centre[modes])
        logarithms = sum_over_modes(library(values).log(values), counts) if values.min() > 0 else -np.inf
        sums += logarithms, sum_over_modes(values, counts), sum_over_modes(distance * distance, counts)
    dim = law.mean.size if law.multiplicities is None else float(law.multiplicities.sum())
    return KLStatistics(dim, *sums.tolist())


def checked_law(law: Gaussian) -> GaussianLaw:
    if not isinstance(law, Gaussian):
        raise InputError(f"Expected a Gaussian, got a {type(law).__name__}. For a run, use kl_estimate.")
    return unwrap_gaussian(law)


def counts_of(law: GaussianLaw, modes: slice, workspace: Workspace) -> Piece | None:
    return None if law.multiplicities is None else workspace.put(law.multiplicities[modes])


def prior_centre(prior_mean: ArrayLike | None, law: GaussianLaw) -> Array:
    centre = check.vector("prior_mean", 0.0 if prior_mean is None else prior_mean, law.mean.size)
    if law.provenance.mean == "norm" and centre.any():
        raise InputError(
            "Only the norm of this law's mean is known, so it has no distance from a prior_mean. "
            "Give that distance as center_norm, and leave prior_mean out."
        )
    return centre


def kl(law: Gaussian, *, prior_variance: float = 0.1, prior_mean: ArrayLike | None = None) -> float:
    """KL(N(μ, M) ‖ N(prior_mean, ρ I)) = ½ [d ln ρ − ln det M + tr M / ρ + ‖μ − prior_mean‖² / ρ − d].

    >>> kl(Gaussian([1.0, 0.0], [0.5, 0.5]), prior_variance=0.5)
    1.0
    """
    return float(
        kl_statistics(checked_law(law), prior_mean).kl(check.number("prior_variance", prior_variance, above=0))
    )


def err_term(law: Gaussian, *, prior_variance: float = 0.1) -> float:
    """The paper's err term, Σ h(ρ / Mᵢ) with h(u) = ln u + 1/u, over the eigenvalues Mᵢ of the covariance.

    >>> err_term(Gaussian([0.0, 0.0], [0.1, 0.1]), prior_variance=0.1)
    2.0
    """
    return float(kl_statistics(checked_law(law)).err_term(check.number("prior_variance", prior_variance, above=0)))
