"""Quadratics from things that can only be multiplied by: operators and PyTorch models."""

from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.devices import has_float64, require_extra, torch_device
from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError
from sde_sim.linalg.lanczos import Quadrature

from .quadratic import Quadratic, require_dense

_VECTORS = 8  # of length d, alive at the peak of a Lanczos step


def from_operator(operator: Any, quadrature: Quadrature, progress: bool | None, **options: Any) -> Quadratic:
    from scipy.sparse.linalg import aslinearoperator

    shape = getattr(operator, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise InputError(f"from_operator takes a square LinearOperator or sparse matrix; this has shape {shape}.")
    dim, linear = shape[0], aslinearoperator(operator)
    if quadrature.is_exact(dim):
        require_dense(dim)
        return Quadratic.from_matrix(linear @ np.eye(dim), **options)
    require_memory(8 * _VECTORS * dim, f"Lanczos with d = {dim:,}")
    if (center := options.pop("center")) is not None:
        if options["center_norm"] is not None:
            raise InputError("Give center or center_norm, not both.")
        options["center_norm"] = np.linalg.norm(check.vector("center", center, dim))
    with Progress(progress, "Lanczos") as display:
        nodes, weights = quadrature.nodes_and_weights(linear.matvec, dim, lambda signs: signs.astype(float), display)
    return Quadratic.from_spectrum(nodes, weights=weights, dim=dim, **options)


def from_torch(
    parts: tuple[Any, Any, Any],
    curvature: str,
    quadrature: Quadrature,
    device: Any,
    dtype: Any,
    progress: bool | None,
    **options: Any,
) -> Quadratic:
    """`parts` are the model, the loss and the data."""
    torch = require_extra("torch", "from_torch")
    from .pytorch.curvature import Network, trainable, twice_differentiable

    gauss_newton = check.choice("curvature", curvature, ("hessian", "gauss-newton")) == "gauss-newton"
    parameters = list(trainable(parts[0]).values())
    dim = sum(part.numel() for part in parameters)
    exact = quadrature.is_exact(dim)
    if exact:
        require_dense(dim)
    device = torch_device(parameters[0].device if device is None else device, "float32")
    wide = (exact or parameters[0].dtype == torch.float64) and has_float64(device)
    precision = check.precision(dtype or ("float64" if wide else "float32"))
    with twice_differentiable(parts[0]), Progress(progress, "Curvature") as display:
        try:
            network = Network(*parts, gauss_newton, torch_device(device, precision), getattr(torch, precision))
            if exact:
                matrix, noise = network.matrix_and_noise(display)
            else:
                nodes, weights = quadrature.nodes_and_weights(network.product, dim, network.vector, display)
        except RuntimeError as error:
            advice = ' If the model fixes a dtype of its own, pass dtype="float32".' * (precision == "float64")
            raise InputError(f"The model or its loss failed on this data in {precision}: {error}{advice}") from error
    center = network.weights.detach().cpu().double()
    if exact:
        return Quadratic.from_matrix(matrix, noise=noise, center=center, device=device, **options)
    return Quadratic.from_spectrum(nodes, weights=weights, dim=dim, center_norm=float(center.norm()), **options)
