"""How far the KL of a law can be trusted, given where its curvatures came from."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sde_sim.laws.gaussian import Gaussian

from .divergence import PINNED_NOTE, kl

_WORTH_SAYING = 0.003  # of the KL


def probe_error(law: Gaussian, prior_variance: float) -> float | None:
    """The standard error of the KL across Lanczos probes, each of which is a whole estimate of it."""
    probes = law._provenance.probes
    if probes is None or law.multiplicities is None or probes.max() == 0 or law.eigenvalues.min() == 0:
        return None
    ratios = law.eigenvalues / prior_variance
    shares = np.bincount(probes, (ratios - np.log(ratios) - 1) / 2 * law.multiplicities)
    return float(shares.std(ddof=1) * math.sqrt(shares.size))


def caveats(law: Gaussian, value: float, prior_variance: float, prior_mean: ArrayLike | None) -> tuple[str, ...]:
    """`value` is the law's KL."""
    origin = law._provenance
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
    for doubt in law._doubts:
        other = (
            math.inf if doubt.other is None else kl(doubt.other, prior_variance=prior_variance, prior_mean=prior_mean)
        )
        change = other - value
        if abs(change) > _WORTH_SAYING * value:
            notes.append(doubt.words.format(change=f"{change:+.4g} ({change / max(value, 1e-300):+.1%})"))
    return tuple(notes)
