"""From a PyTorch model to its curvature."""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.devices import Device, Precision, has_float64, torch_device
from sde_sim._support.progress import Progress
from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError
from sde_sim.linalg.lanczos import Quadrature
from sde_sim.linalg.operators import MatrixFree
from sde_sim.problems.curvature import require_dense
from sde_sim.problems.measurement import Checkpoint, Measurement, SampledSpectrum, WholeMatrix

from .batches import Data, read_data
from .curvature import Network, as_array, flat
from .expansion import Expansion, GaussNewton, Hessian
from .kernels import twice_differentiable
from .model_loss import LossFunction, ModelError, ModelLoss, checked_loss
from .modes import Behaviour, behaviour, differs_in_training, names_of, training_layers
from .noise import noise_of_batches, noise_of_examples
from .replica import Replica, checked_model, trainable
from .survey import NOT_A_MEAN, Coupling, Survey, on_trial_copy, survey
from .trees import tensors_in
from .verification import changed_in_place, is_linear, verify_derivatives

_KINDS: dict[str, type[Expansion]] = {"hessian": Hessian, "gauss-newton": GaussNewton}


@dataclass(frozen=True, kw_only=True)
class _Request:
    model: torch.nn.Module
    loss_fn: LossFunction | None
    data: Data
    kind: type[Expansion]
    train: bool
    exact: bool
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class _Findings:
    survey: Survey
    behaviour: Behaviour
    is_network: bool  # found only with a whole matrix


def measure_model(
    model: torch.nn.Module,
    loss_fn: object,
    data: object,
    *,
    curvature: str,
    mode: str,
    quadrature: Quadrature,
    device: Device,
    dtype: "Precision | None",
    progress: bool | None,
) -> Measurement:
    kind = _KINDS[check.choice("curvature", curvature, tuple(_KINDS))]
    train = check.choice("mode", mode, ("eval", "train")) == "train"
    weights = trainable(checked_model(model))
    for name, part in weights.items():
        if part.is_complex():
            raise InputError(f"The model's {name} is complex. Store its real and imaginary parts, or freeze it.")
    first = next(iter(weights.values()))
    dim = sum(part.numel() for part in weights.values())
    exact = quadrature.is_exact(dim)
    if exact:
        require_dense(dim)
    target = torch_device(first.device if device is None else device, "float32")
    wide = (exact or first.dtype == torch.float64) and has_float64(target)
    precision = check.precision(dtype or ("float64" if wide else "float32"))
    request = _Request(
        model=model,
        loss_fn=checked_loss(loss_fn),
        data=read_data(data, has_targets=loss_fn is not None),
        kind=kind,
        train=train,
        exact=exact,
        device=torch_device(target, precision),
        dtype=getattr(torch, precision),
    )
    with Progress(progress, "Curvature") as display:
        try:
            return _measure(request, quadrature, display)
        except ModelError as error:
            if precision == "float64" and _runs_in_float32(request):
                raise InputError(f'{error} It runs in float32, so pass dtype="float32".') from error
            raise


def _examine(request: _Request) -> _Findings:
    """Learn how the model takes its batches, and refuse it if its derivatives are wrong."""

    def study(trial: ModelLoss) -> _Findings:
        found = survey(trial, request.data)
        # A small model is cheap to check on a whole batch, which reaches more of its branches.
        samples = [found.sample, *(found.batches(request.data)[:1] if request.exact else [])]
        with trial.frozen(train=request.train):
            for sample in samples:
                verify_derivatives(trial, request.kind, sample)
            acts = behaviour(trial, found)
        _warn_of_mode(request, trial, found)
        with trial.frozen(train=request.train):
            return _Findings(found, acts, request.exact and not is_linear(trial, samples[-1]))

    rewrites = twice_differentiable(trial=True)
    return on_trial_copy(study, request.model, request.loss_fn, request.device, request.dtype, rewrites)


def _network(request: _Request, found: Survey, seed: int) -> Network:
    replica = Replica(request.model, request.loss_fn, request.device, request.dtype)
    model = ModelLoss(replica, request.loss_fn, twice_differentiable(trial=False))
    return Network(model, found.reduction, found.batches(request.data), request.kind, seed)


def _runs_in_float32(request: _Request) -> bool:
    narrow = replace(request, dtype=torch.float32)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            network = _network(narrow, _examine(narrow).survey, 0)
            with network.model.frozen(train=narrow.train):
                network.product(network.vector(np.ones(network.size)))
    except InputError:
        return False
    return True


def _measure(request: _Request, quadrature: Quadrature, display: Progress) -> Measurement:
    findings = _examine(request)
    seed = int(quadrature.rng.integers(2**62)) if findings.behaviour.random else 0
    network = _network(request, findings.survey, seed)
    samples = _samples(network)
    with network.model.frozen(train=request.train):
        _require_still_weights(network, findings.survey)
        operator = network.curvature(display)
        if request.exact:
            hessian = operator.matrix
            gradient = network.gradient()
            whole = WholeMatrix(
                hessian=hessian,
                noise=_noise(network, findings, gradient, quadrature.rng),
                center=as_array(flat(network.model.weights)),
                device=str(request.device),
                samples=samples,
            )
            result = Measurement(whole, Checkpoint(gradient, findings.is_network))
        else:
            nodes, weights = _lanczos(request, quadrature, operator, display)
            norm = math.hypot(*(float(part.detach().cpu().norm(dtype=torch.float64)) for part in network.model.weights))
            result = Measurement(
                SampledSpectrum(values=nodes, weights=weights, dim=network.size, center_norm=norm, samples=samples)
            )
    _warn_of_batches(request, findings, network)
    return result


def _lanczos(request: _Request, quadrature: Quadrature, operator: MatrixFree, display: Progress) -> tuple[Array, Array]:
    try:
        return quadrature.nodes_and_weights(operator, display)
    except InputError as error:
        if request.dtype == torch.float64 or "not symmetric" not in str(error):
            raise
        raise InputError(
            f"{error} In float32 that is most likely rounding, as when a model is so sure of its data that its loss "
            'is near 1e-7. Pass dtype="float64".'
        ) from error


def _require_still_weights(network: Network, found: Survey) -> None:
    model = network.model
    before = [float(part.detach().norm()) for part in model.weights]
    model.evaluate(found.sample, 0)
    for (name, part), norm in zip(model.replica.weights.items(), before, strict=True):
        if math.isfinite(norm) and float(part.detach().norm()) != norm:
            raise InputError(changed_in_place(name))


def _samples(network: Network) -> int | None:
    """With no axis of examples, only a plain list of targets says how many there are."""
    targets = [part for batch in network.batches for part in tensors_in(batch.targets)]
    if network.reduction.layout is None and {part.ndim for part in targets} != {1}:
        return None
    return sum(map(network.reduction.count, network.batches))


def _noise(network: Network, findings: _Findings, gradient: Array, rng: np.random.Generator) -> Array | None:
    layout = network.reduction.layout
    noise = None
    if layout is not None:
        acts = findings.behaviour
        separate = findings.survey.coupling is Coupling.NONE and not acts.batch_statistics
        if separate:
            noise = noise_of_examples(network, layout, None if acts.random else gradient, rng)
        if noise is None:
            noise = noise_of_batches(network, layout, rng)
            if separate and not acts.random:
                warn(NOT_A_MEAN, CurvatureWarning)
    if noise is None:
        warn(
            "The batches cannot be taken apart into examples, so the gradient noise was not measured, and C = H is "
            "assumed. Give every tensor one row for each example, with the same shape in every batch.",
            CurvatureWarning,
        )
    return noise


def _warn_of_mode(request: _Request, trial: ModelLoss, found: Survey) -> None:
    layers = training_layers(request.model)
    if request.train:
        switched = [layer for layer in layers if not layer.training]
        if switched and request.model.training:
            warn(
                f'mode="train" calls model.train(), which also switches on the {names_of(switched)} that you have in '
                "eval mode. To keep a layer as it is, override the model's train().",
                CurvatureWarning,
            )
    elif layers or differs_in_training(trial, found.sample):
        warn(
            f"The model has {names_of(layers) or 'layers'} acting differently in training, and was measured in eval "
            'mode. The curvature and noise that training meets can differ severalfold: for those, pass mode="train".',
            CurvatureWarning,
        )


def _warn_of_batches(request: _Request, findings: _Findings, network: Network) -> None:
    if findings.survey.sensitivity:
        warn(findings.survey.sensitivity, CurvatureWarning)
    coupling = findings.survey.coupling
    several = len(network.batches) > 1
    if coupling is Coupling.MIXED or not network.has_one_denominator():
        warn(NOT_A_MEAN, CurvatureWarning)
    elif coupling is Coupling.UNKNOWN and (several or not request.exact):
        warn(
            "No axis of the batches was found to hold separate examples. Each batch was taken whole, and its loss "
            f"as a {'sum' if network.reduction.summed else 'mean'}.",
            CurvatureWarning,
        )
    if findings.behaviour.batch_statistics and not request.data.batched:
        size = network.reduction.count(network.batches[0])
        warn(
            f"The data were not in batches, so batch statistics were taken over {size} examples. "
            "Pass batches of the size that you train with.",
            CurvatureWarning,
        )
