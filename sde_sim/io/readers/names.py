"""The names under which people store each part of a problem."""

import re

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
