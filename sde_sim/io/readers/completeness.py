"""Whether a list of eigenvalues is the whole spectrum, by the trace or the dimension stored beside it."""

import math

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.warning import warn
from sde_sim.errors import CurvatureWarning, InputError

from .contents import Contents
from .names import summary_of

_ASSUMED_PROBES = 30  # behind a trace that comes with no error and no samples
_ROUNDING, _NOTABLE = 0.01, 0.05  # gaps, as shares of the sum of |λ|


def require_whole_spectrum(contents: Contents, name: str, values: Array, counts: Array | None, dim: int | None) -> None:
    """Not for Lanczos nodes, whose weights stand for all the directions. The caller's `dim` has the last word."""
    counts = check.vector("multiplicities", 1 if counts is None else counts, values.size)
    size = int(counts.sum())
    if dim is not None:
        if check.count("dim", dim) > size:
            raise InputError(f"dim = {dim:,}, but the spectrum has {size:,} eigenvalues. {_advice(size)}")
        return
    if found := _stored(contents, name, "dim"):
        key, stored = found
        if stored.max() > size:
            raise InputError(f"{key!r} is {stored.max():,.0f}, but {name!r} has {size:,} eigenvalues. {_advice(size)}")
        if stored.max() == size:
            return  # none is missing, however poor the trace's estimate
    if found := _stored(contents, name, "trace"):
        key, samples = found
        total = counts @ values
        scale = counts @ np.abs(values)
        gap = abs(samples.mean() - total)
        message = f"{key!r} is {samples.mean():.4g}, but {name!r} adds up to {total:.4g}. {_advice(size)}"
        if gap > max(3 * _standard_error(contents, name, samples, counts @ values**2), _ROUNDING * scale):
            raise InputError(message)
        if gap > _NOTABLE * scale:
            warn(f"The list was taken as whole, since a noisy trace can be this far off: {message}", CurvatureWarning)


def _advice(size: int) -> str:
    return (
        "If these are only the top eigenvalues, the missing directions count too: save all of them, or Lanczos nodes "
        f"with their weights. If they are the whole spectrum, say so with dim={size} (--dim {size})."
    )


def _standard_error(contents: Contents, name: str, samples: Array, sum_of_squares: float) -> float:
    """As stored, or else from Hutchinson's estimator: one probe has a variance of at most 2 Σλ²."""
    if found := _stored(contents, name, "trace_error"):
        return float(found[1].max())
    probes = samples.size if np.ptp(samples) > 0 else _ASSUMED_PROBES  # a table repeats one value down its column
    return math.sqrt(2 * sum_of_squares / probes)


def _stored(contents: Contents, name: str, summary: str) -> tuple[str, Array] | None:
    for key, entry in contents.items():
        if key != name and entry.shape is not None and len(entry.shape) < 3 and summary_of(key, name) == summary:
            numbers = np.ravel(entry.load()).real.astype(float)
            if numbers.size and np.isfinite(numbers).all():
                return key, numbers
    return None
