"""From a PyTorch model to its curvature."""

import numpy as np
import torch

from sde_sim._support import checks as check
from sde_sim._support.devices import Device, Precision, has_float64, torch_device
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError
from sde_sim.linalg.lanczos import Quadrature
from sde_sim.problems.curvature import require_dense
from sde_sim.problems.measurement import Measurement, SampledSpectrum, WholeMatrix

from .curvature import Network, trainable, twice_differentiable


def measure_model(
    model: torch.nn.Module,
    loss_fn: object,
    data: object,
    *,
    curvature: str,
    quadrature: Quadrature,
    device: Device,
    dtype: "Precision | None",
    progress: bool | None,
) -> Measurement:
    gauss_newton = check.choice("curvature", curvature, ("hessian", "gauss-newton")) == "gauss-newton"
    parameters = list(trainable(model).values())
    dim = sum(part.numel() for part in parameters)
    exact = quadrature.is_exact(dim)
    if exact:
        require_dense(dim)
    target = torch_device(parameters[0].device if device is None else device, "float32")
    wide = (exact or parameters[0].dtype == torch.float64) and has_float64(target)
    precision = check.precision(dtype or ("float64" if wide else "float32"))
    with twice_differentiable(model), Progress(progress, "Curvature") as display:
        try:
            network = Network(
                model, loss_fn, data, gauss_newton, torch_device(target, precision), getattr(torch, precision)
            )
            center = network.weights.detach().cpu().double().numpy()
            operator = network.curvature(display)
            if exact:
                return Measurement(
                    WholeMatrix(hessian=operator.matrix, noise=network.noise(), center=center, device=str(target))
                )
            nodes, weights = quadrature.nodes_and_weights(operator, display)
        except RuntimeError as error:
            advice = ' If the model fixes a dtype of its own, pass dtype="float32".' * (precision == "float64")
            raise InputError(f"The model or its loss failed on this data in {precision}: {error}{advice}") from error
    return Measurement(
        SampledSpectrum(values=nodes, weights=weights, dim=dim, center_norm=float(np.linalg.norm(center)))
    )
