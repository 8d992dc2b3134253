"""A summary of a Hessian's eigenvalues, as they were given."""

import math
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.gaussian import sum_over_modes
from sde_sim.problems import Quadratic


@dataclass(frozen=True)
class SpectrumSummary:
    lowest: float
    highest: float
    probes: int | None
    shares: dict[str, float]  # of the dimensions
    standard_errors: dict[str, float] | None  # across probes


def summarise_spectrum(problem: Quadratic) -> SpectrumSummary:
    curvature = problem._curvature
    values = curvature.signed
    counts = curvature.multiplicities
    zero = curvature.zeros_among(values)
    masks: dict[str, Array] = {"below_one": np.abs(values) < 1, "negative": (values < 0) & ~zero, "zero": zero}
    shares = {name: sum_over_modes(mask, counts) / problem.dim for name, mask in masks.items()}
    errors = None
    if curvature.probes is not None and curvature.probes.max() > 0:
        by_probe = {name: np.bincount(curvature.probes, mask * counts) / problem.dim for name, mask in masks.items()}
        errors = {name: float(parts.std(ddof=1) * math.sqrt(parts.size)) for name, parts in by_probe.items()}
    return SpectrumSummary(float(values.min()), float(values.max()), curvature.probe_count, shares, errors)
