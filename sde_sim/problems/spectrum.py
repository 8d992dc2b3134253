"""Eigenvalues with counts or Lanczos weights, reduced to nodes and multiplicities."""

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim.errors import InputError


def nodes_and_counts(
    values: ArrayLike, multiplicities: ArrayLike | None, weights: ArrayLike | None, dim: int | None
) -> tuple[Array, Array | None, Array, Array | None]:
    """The nodes, how many dimensions each stands for, which of the given values were kept, and each one's probe."""
    if multiplicities is not None and weights is not None:
        raise InputError("Give multiplicities (counts) or weights (Lanczos masses, with dim), not both.")
    dim = None if dim is None else check.count("dim", dim)
    if weights is not None:
        return _from_weights(check.real_array("values", values), check.real_array("weights", weights), dim)
    nodes = check.vector("values", values)
    counts = None
    if multiplicities is not None:
        counts = check.vector("multiplicities", multiplicities, nodes.size)
        if (wrong := counts[(counts < 1) | (counts % 1 != 0)]).size:
            raise InputError(
                f"multiplicities must be whole numbers of at least 1, got {wrong[0]:g}. "
                "For Lanczos masses, pass weights and dim."
            )
    size = nodes.size if counts is None else int(counts.sum())
    if dim not in (None, size):
        raise InputError(
            f"dim = {dim:,}, but the spectrum has {size:,} eigenvalues. "
            "Leave dim out, of a file too, or give weights with it."
        )
    return nodes, counts, np.ones(nodes.size, bool), None


def _from_weights(nodes: Array, weights: Array, dim: int | None) -> tuple[Array, Array, Array, Array]:
    if nodes.shape != weights.shape or nodes.ndim not in (1, 2):
        raise InputError(
            f"values has shape {nodes.shape} and weights {weights.shape}. "
            "They must match: two vectors, or one row for each probe."
        )
    if dim is None:
        raise InputError(
            "Lanczos weights do not say how many parameters there are. Give dim (--dim), the dimension of the Hessian."
        )
    masses = np.atleast_2d(weights)
    if masses.min() < 0 or masses.sum(axis=1).min() <= 0:
        raise InputError(f"weights must be non-negative and not all zero, but the lowest is {masses.min():g}.")
    counts = (masses / masses.sum(axis=1, keepdims=True) * (dim / len(masses))).ravel()
    kept = counts > 0
    return frozen(nodes.ravel()[kept]), frozen(counts[kept]), kept, np.flatnonzero(kept) // masses.shape[1]


def per_node(name: str, point: ArrayLike | None, whole_counts: Array | None, kept: Array) -> tuple[Array | None, bool]:
    """A point with one entry for each node, and whether it had to be rotated for that."""
    if point is None:
        return None, False
    array = check.real_array(name, point)
    if whole_counts is None or array.shape != (whole_counts.sum(),) or array.size == kept.size:
        return check.vector(name, array, kept.size)[kept], False
    # Within an eigenspace only the length matters, so rotate it onto equal entries.
    starts = (np.cumsum(whole_counts) - whole_counts).astype(int)
    return np.sqrt(np.add.reduceat(array**2, starts) / whole_counts), True
