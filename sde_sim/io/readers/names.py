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
    "dim": "dim dimension numparams nparams numparameters",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
CURVATURE_ROLES = ("matrix", "diagonal", "spectrum", "values")  # the earlier wins where a file has several


def role_of(name: str) -> str | None:
    """Letter case, spacing, punctuation and any enclosing struct are ignored."""
    whole, last = (re.sub(r"[\W_]", "", part.casefold()) for part in (name, name.rpartition(".")[2]))
    return _ROLES.get(whole) or _ROLES.get(last)
