"""From a file's arrays to the one reading that they allow: a matrix, a diagonal, or a spectrum with any weights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import ROUNDING_ALLOWANCE, Array
from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError

from .contents import UNNAMED, Contents, loaded
from .names import CURVATURE_ROLES, role_of, summary_of

_ASK = "Name the Hessian or its eigenvalues with --values (values=), and any Lanczos weights with --weights (weights=)."
_EXTRAS = ("noise", "minimum", "center", "center_norm", "dim")


@dataclass
class Layout:
    kind: str  # "matrix", "diagonal" or "spectrum"
    values: Any
    extras: dict[str, Any] = field(default_factory=dict)  # by the constructors' keywords
    name: str = UNNAMED  # of a list of eigenvalues


def interpret(contents: Contents, values: str | int | None, weights: str | int | None) -> Layout:
    if list(contents) == [UNNAMED] and (values, weights) != (None, None):
        contents = _columns(contents[UNNAMED].load())
    if values is None and weights is None and UNNAMED in contents:
        return _unnamed(contents[UNNAMED].load())
    contents = {name: entry for name, entry in contents.items() if name != UNNAMED}
    name = _curvature_name(contents) if values is None else _find(contents, str(values))
    if weights is None:
        contents = _without_layers(contents, name)
    role = role_of(name)
    main = contents[name].load()
    extras = {key: contents[found].load() for key in _EXTRAS if (found := _only(contents, key)) not in (None, name)}
    if (count := _only({key: entry for key, entry in contents.items() if entry.shape == ()}, "samples")) is not None:
        extras["samples"] = contents[count].load()
    shape: tuple[int, ...] = getattr(main, "shape", ())
    masses = _find(contents, str(weights)) if weights is not None else _only(contents, "weights")
    masses = None if masses == name else masses
    square = len(shape) == 2 and shape[0] == shape[1] > 1
    paired = masses is not None and contents[masses].shape == shape
    if weights is None and (
        hasattr(main, "toarray") or role == "matrix" or (square and role != "spectrum" and not paired)
    ):
        if values is None and len(name) == len(shape) == 1 and (others := _companions(contents, name)):
            raise InputError(f"{name!r} may be a diagonal, or with {others} the columns of a matrix. {_ASK}")
        _warn_of_ignored(contents, name, shape[:1])
        return Layout("diagonal" if len(shape) < 2 else "matrix", main, extras)
    main = check.real_array(name, main)
    if role == "diagonal" and weights is None:
        _warn_of_ignored(contents, name, (main.size,))
        return Layout("diagonal", np.atleast_1d(main.squeeze()), extras)
    if masses is not None:
        main, extras["weights"] = _with_weights(contents, name, main, masses)
        return Layout("spectrum", main, extras)
    if counts := _only(contents, "multiplicities"):
        extras["multiplicities"] = np.ravel(contents[counts].load())
    elif values is None and (others := _companions(contents, name)):
        raise InputError(f"beside {name!r} it has {others}, which may be weights. {_ASK}")
    return Layout("spectrum", _real_list(name, main), extras, name)


def _find(contents: Contents, wanted: str) -> str:
    for spelling in (str, str.casefold, lambda name: name.casefold().rpartition(".")[2]):
        if len(found := [name for name in contents if spelling(name) == spelling(wanted)]) == 1:
            return found[0]
    raise InputError(f"it has no single key or column {wanted!r}; it has {_listed(contents)}.")


def _only(contents: Contents, role: str) -> Any:
    if len(found := [name for name in contents if role_of(name) == role]) > 1:
        raise InputError(f"{' and '.join(map(repr, found))} could each be meant. {_ASK}")
    return found[0] if found else None


def _curvature_name(contents: Contents) -> str:
    # One number under a short name such as h or lambda is a setting, not a Hessian.
    arrays = {name: entry for name, entry in contents.items() if entry.shape != () or len(name) > 6}
    for role in CURVATURE_ROLES:
        if name := _only(arrays, role):
            return str(name)
    for role in CURVATURE_ROLES:
        if name := _only(contents, role):
            if _is_one_by_one(contents, name):
                return str(name)
            raise InputError(f"{name!r} is one number, which may be a setting; it has {_listed(contents)}. {_ASK}")
    raise InputError(f"none of its keys or columns is known: {_listed(contents)}. {_ASK}")


def _is_one_by_one(contents: Contents, name: str) -> bool:
    """Whether one number is the Hessian: MATLAB has no other way to store a 1 x 1 matrix."""
    unknown = [
        entry.shape
        for other, entry in contents.items()
        if other != name and entry.shape is not None and role_of(other) not in _EXTRAS
    ]
    if name.rpartition(".")[2] in ("H", "hess", "Hess"):
        return not any(unknown)  # other numbers are settings, but an array may be the Hessian
    return not unknown


def _without_layers(contents: Contents, name: str) -> Contents:
    """In a checkpoint, model.fc.weight is a layer's and not a Lanczos weight."""
    struct = name.rpartition(".")[0]
    shape = contents[name].shape

    def is_layer(other: str) -> bool:
        owner, _, last = other.rpartition(".")
        return owner not in ("", struct) and (last == "bias" or (last == "weight" and contents[other].shape != shape))

    return {other: entry for other, entry in contents.items() if not is_layer(other)}


def _listed(contents: Contents) -> str:
    return ", ".join(map(repr, list(contents)[:40])) + ", ..." * (len(contents) > 40) or "none"


def _companions(contents: Contents, name: str) -> list[str]:
    """Arrays of unknown meaning with one number for each eigenvalue."""
    shape = contents[name].shape or ()
    fitting = [other for other, entry in contents.items() if entry.shape in (shape, shape[:1])]
    return [other for other in fitting if not role_of(other) and not summary_of(other, name)]


def _warn_of_ignored(contents: Contents, name: str, length: tuple[int, ...]) -> None:
    """Of arrays that have the shape of a point or of a covariance, and no known name."""
    shapes = (length, (*length, 1), (1, *length), 2 * length)
    fitting = [other for other, entry in contents.items() if length and entry.shape in shapes and other != name]
    if ignored := [other for other in fitting if role_of(other) in (None, "weights", "values")]:
        warn(
            f"{', '.join(map(repr, ignored))} beside {name!r} went unused. The names that are read are 'minimum' "
            "for x*, 'center' for trained weights and 'noise' for the gradient covariance.",
            CurvatureWarning,
        )


def _has_zero_imaginary_parts(array: Array) -> bool:
    if array.ndim < 2 or array.shape[-1] != 2:
        return False
    return bool(np.abs(array[..., 1]).max() <= ROUNDING_ALLOWANCE * np.abs(array[..., 0]).max())


def _real_list(name: str, array: Array) -> Array:
    array = np.atleast_1d(
        (array[..., 0] if len(array.shape) == 2 < len(array) and _has_zero_imaginary_parts(array) else array).squeeze()
    )
    if array.ndim > 1:
        raise InputError(f"{name!r} has shape {array.shape}, but eigenvalues without weights are one list. {_ASK}")
    return array


def _with_weights(contents: Contents, name: str, nodes: Array, weights_name: str) -> tuple[Array, Array]:
    """Both with one row for each probe, or as two lists."""
    weights = check.real_array(weights_name, contents[weights_name].load())
    if nodes.shape == (*weights.shape, 2):
        if not _has_zero_imaginary_parts(nodes):
            raise InputError(f"{name!r} has two numbers for each weight, and the second is not a zero imaginary part.")
        nodes = nodes[..., 0]
    nodes = np.atleast_1d(nodes.squeeze())
    weights = np.atleast_1d(weights.squeeze())
    if nodes.shape != weights.shape:
        return nodes, weights  # the constructor says how they differ
    if nodes.ndim == 2 and _sums_to_one(weights, axis=0) and not _sums_to_one(weights, axis=1):
        return nodes.T, weights.T
    if nodes.ndim == 1 and (column := _only(contents, "probe")) and contents[column].shape == nodes.shape:
        probes = np.unique(contents[column].load(), return_inverse=True)[1]
        order = np.argsort(probes, kind="stable")
        lengths = np.bincount(probes)
        padded = np.zeros((2, lengths.size, lengths.max()))
        padded[:, np.arange(lengths.max()) < lengths[:, None]] = nodes[order], weights[order]
        return padded[0], padded[1]
    return nodes, weights


def _sums_to_one(weights: Array, axis: int = 0) -> bool:
    return bool(weights.min() >= 0 and np.abs(weights.sum(axis=axis) - 1).max() < 1e-3)


def _columns(table: Any) -> Contents:
    array = np.atleast_2d(check.real_array("the array", table))
    array = array.T if array.shape[0] > 2 or array.shape[0] == array.shape[1] else array
    return {str(index): loaded(column) for index, column in enumerate(array[:1000])}


def _unnamed(table: Any) -> Layout:
    if hasattr(table, "toarray") and min(table.shape) > 1:
        return Layout("matrix", table)
    array = check.real_array("the array", table)
    if array.squeeze().ndim < 2 and array.shape != (1, 1):
        return Layout("spectrum", np.atleast_1d(array.squeeze()))
    square = array.ndim == 2 and array.shape[0] == array.shape[1]
    if array.ndim == 2 and 2 in array.shape and not (square and np.allclose(array, array.T, rtol=1e-3, atol=0)):
        first, second = array.T if array.shape[1] == 2 else array
        if not square and _has_zero_imaginary_parts(np.column_stack([first, second])) and not _sums_to_one(second):
            return Layout("spectrum", first)
        counting = first[0] in (0, 1) and (np.diff(first) == 1).all()
        if _sums_to_one(second) and not _sums_to_one(first) and not counting:
            return Layout("spectrum", first, {"weights": second})
    if square or array.ndim > 2:
        return Layout("matrix", array)
    raise InputError(
        f"it holds an array of shape {array.shape}, which is not a square matrix, one list of eigenvalues, or plainly "
        f"nodes beside weights that sum to 1. Its columns are {_listed(_columns(array))}. {_ASK}"
    )
