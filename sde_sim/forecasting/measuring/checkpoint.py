"""The whole measurement, in order."""

from dataclasses import dataclass

import numpy as np
import torch

from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim.errors import OutOfRangeError
from sde_sim.forecasting.spectral_model import SpectralModel
from sde_sim.forecasting.statistics import Modes
from sde_sim.problems.pytorch.kernels import twice_differentiable
from sde_sim.problems.pytorch.survey import NOT_A_MEAN
from sde_sim.problems.pytorch.trainee import TorchProblem, borrowed_randomness

from .gradients import Gradients
from .modes import PART, measure_modes
from .noise import measure_noise
from .preconditioner import Preconditioner

_FEW_WEIGHTS = 1000
_VECTORS = 12  # of the weights' size, beside the probes


@dataclass(frozen=True, kw_only=True)
class Effort:
    """None leaves the choice to the kind of model."""

    noise_batches: int
    curvature_batches: int | None
    probes: int | None
    lanczos_steps: int

    def sample_and_probes(self, trainee: TorchProblem, dim: int) -> tuple[int, int]:
        if trainee.coupled:  # its batches cannot be joined, and each costs far more
            batches, probes = 8, 3
        elif dim <= _FEW_WEIGHTS:  # a few directions hold its noise, so probes differ; and they are cheap
            batches, probes = 24, 12
        else:
            batches, probes = 24, 3
        return self.curvature_batches or batches, min(self.probes or probes, self.noise_batches - 1)


@dataclass(frozen=True)
class Measured:
    dim: int
    picture: SpectralModel
    remarks: tuple[str, ...]
    batch_statistics: bool


def measure_checkpoint(
    model: object,
    loss_fn: object,
    data: object,
    optimizer: object,
    batch_size: int | None,
    sampling: str | None,
    effort: Effort,
    progress: bool | None,
    rng: np.random.Generator,
) -> Measured:
    with borrowed_randomness(data, rng), Progress(progress, "Snapshot") as display:
        trainee = TorchProblem(
            model, loss_fn, data, optimizer, batch_size=batch_size, sampling=sampling, curvature=True
        )
        state = Preconditioner(trainee)
        if trainee.reduction.summed:
            raise OutOfRangeError(
                'The loss is a sum over the batch, and a forecast needs a mean. Train with reduction="mean", or '
                "measure with continue_training."
            )
        dim = sum(state.sizes)
        batches, count = effort.sample_and_probes(trainee, dim)
        dtype = (
            torch.float64 if all(part.dtype == torch.float64 for part in trainee.weights.values()) else torch.float32
        )
        if trainee.device.type == "cpu":
            require_memory(dtype.itemsize * dim * (_VECTORS + count), f"A snapshot of {dim:,} weights", "Lower probes")
        copy = trainee.copy(dtype, twice_differentiable(trial=False))
        # Over one batch each, at the most.
        most_passes = 2.5 * effort.noise_batches + (count + 1) * effort.lanczos_steps * batches * (1 + 1 / PART)
        done = 0.0

        def tick(passes: float = 1) -> None:
            nonlocal done
            done += passes
            display.update(min(done / most_passes, 1.0))

        with copy.running(train=None):
            gradients = Gradients(trainee, copy, rng, tick)
            noise, probes = measure_noise(trainee, gradients, state, effort.noise_batches, count, rng)
        with copy.frozen(train=None):
            modes = measure_modes(
                trainee, copy, probes, batches=batches, steps=effort.lanczos_steps, rng=rng, tick=tick
            )
    _require_curvature(modes)
    picture = SpectralModel(update=state.update, batching=trainee.batching, noise=noise, modes=modes)
    return Measured(dim, picture, _remarks(trainee), trainee.coupled)


def _require_curvature(modes: Modes) -> None:
    if not modes.nodes.any():
        raise OutOfRangeError(
            "The loss has no curvature in the model's outputs, as with an L1 or hinge loss, or a log_softmax that is "
            "not the model's last operation. For the last, return logits and use cross_entropy. "
            "continue_training measures the others."
        )


def _remarks(trainee: TorchProblem) -> tuple[str, ...]:
    remarks = list(trainee.mode_notes())
    if not trainee.is_mean:
        remarks.append(NOT_A_MEAN)
    if narrow := {part.dtype for part in trainee.weights.values() if part.element_size() < 4}:
        remarks.append(f"The weights are held in {narrow.pop()}. Their rounding is noise too, and it is not forecast.")
    return tuple(remarks)
