"""Measuring a Hessian that can only be multiplied by: whole if it is small, and otherwise its spectrum."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError
from sde_sim.linalg.lanczos import Quadrature
from sde_sim.linalg.operators import MatrixFree

from .curvature import require_dense
from .quadratic_loss import Checkpoint

_VECTORS = 8  # of length d, alive at the peak of a Lanczos step


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeMatrix:
    """Arguments for `Quadratic.from_matrix`."""

    hessian: Array
    center: ArrayLike | None
    center_norm: float | None = None
    noise: Array | None = None
    device: str | None = None
    samples: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledSpectrum:
    """Arguments for `Quadratic.from_spectrum`."""

    values: Array
    weights: Array
    dim: int
    center_norm: float | None
    samples: int | None = None


class Measurement(NamedTuple):
    curvature: WholeMatrix | SampledSpectrum
    checkpoint: Checkpoint | None = None  # with a model's whole matrix


def from_scipy(operator: Any) -> MatrixFree:
    from scipy.sparse.linalg import aslinearoperator

    shape = getattr(operator, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise InputError(f"from_operator takes a square LinearOperator or sparse matrix; this has shape {shape}.")
    linear = aslinearoperator(operator)
    return MatrixFree(
        size=shape[0],
        product=linear.matvec,
        to_vector=lambda values: values.astype(float),
        to_array=np.asarray,
        assemble=lambda: linear @ np.eye(shape[0]),
    )


def measure(
    operator: MatrixFree, quadrature: Quadrature, center: ArrayLike | None, norm: float | None, progress: bool | None
) -> Measurement:
    dim = operator.size
    if quadrature.is_exact(dim):
        require_dense(dim)
        return Measurement(WholeMatrix(hessian=operator.matrix, center=center, center_norm=norm))
    require_memory(8 * _VECTORS * dim, f"Lanczos with d = {dim:,}")
    if center is not None:
        if norm is not None:
            raise InputError("Give center or center_norm, not both.")
        norm = float(np.linalg.norm(check.vector("center", center, dim)))
    with Progress(progress, "Lanczos") as display:
        nodes, weights = quadrature.nodes_and_weights(operator, display)
    return Measurement(SampledSpectrum(values=nodes, weights=weights, dim=dim, center_norm=norm))
