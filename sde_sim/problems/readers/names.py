"""The names under which people store each part of a problem.

Whether a list of eigenvalues is the whole spectrum, by the trace or the dimension stored beside it.
"""

import math
import re

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError

from .contents import Contents

_NAMES = {
    "matrix": "hessian hess h a matrix fisher ggn",
    "diagonal": "diagonal diag hessiandiagonal hessiandiag",
    "spectrum": "eigenvalues eigenvalue eigvals eigval eigs eig eigen evals eval ev lambda lambdas λ sigma σ spectrum "
    "nodes node ritz ritzvalues ritzvalue curvatures curvature singularvalues",
    "values": "values value arr0",
    "weights": "weights weight mass masses density",
    "multiplicities": "multiplicities multiplicity counts count",
    "probe": "probe",
    "index": "index idx i k id rank unnamed0",
    "noise": "noise",
    "minimum": "minimum",
    "center": "center centre",
    "center_norm": "centernorm centrenorm",
    "samples": "samples nexamples numexamples ntrain",
    "dim": "dim dimension numparams nparams numparameters",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
CURVATURE_ROLES = ("matrix", "diagonal", "spectrum", "values")  # the earlier wins where a file has several

# These are no part of a problem. They only tell whether a list of eigenvalues is whole.
_SUMMARIES = {
    "dim": re.compile(r"dim|dimension|(n|num|total|numtrainable)param(eter)?s|param(eter)?count"),
    "trace": re.compile(
        r"(mean|estimated|exact)?(hessian|hess|h)?(hutchinson|(hutchinson)?(traces?|tr))(hessian|h)?"
        r"(hutchinson|estimates?|est|mean|samples)?"
    ),
    "trace_error": re.compile(r"(hessian)?trace(estimate)?(se|sem|std|stderr|standarderror|err|error)"),
}


def role_of(name: str) -> str | None:
    """Letter case, spacing, punctuation and any enclosing struct are ignored."""
    whole = _plain(name)
    last = _plain(name.rpartition(".")[2])
    return _ROLES.get(whole) or _ROLES.get(last)


def summary_of(name: str, beside: str) -> str | None:
    """What `name` says of the array `beside`. A trace in another struct is another matrix's."""
    parts = name.split(".")
    for struct in beside.split(".")[:-1]:
        if parts[:1] != [struct]:
            break
        del parts[0]
    return next((kind for kind, pattern in _SUMMARIES.items() if pattern.fullmatch(_plain("".join(parts)))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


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
