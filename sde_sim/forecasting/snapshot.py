"""One measurement of a training run at a checkpoint.

Reading back what `Snapshot.save` wrote.
"""

import json
import math
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from sde_sim._support import checks as check
from sde_sim._support.archive import Format
from sde_sim._support.checks import Array, Seed
from sde_sim._support.devices import require_extra
from sde_sim._support.text import summary, warn
from sde_sim.errors import AssumptionWarning, InputError
from sde_sim.optimizers.rule import MomentCoefficients
from sde_sim.problems.batching import Batching

from . import diagnostics as limits
from .spectral_model import SpectralModel
from .statistics import Estimate, Modes, Noise, Update

if TYPE_CHECKING:
    import torch

FORMAT = Format("snapshot", 1)
_LAYERS_SHOWN = 3


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Snapshot:
    """The gradient noise and the curvature at a checkpoint, as its optimizer sees them. Errors are standard errors."""

    dim: int
    _picture: SpectralModel
    _remarks: tuple[str, ...]  # the notes that only the model could give
    _batch_statistics: bool

    @classmethod
    def from_torch(
        cls,
        model: "torch.nn.Module",
        loss_fn: object,
        data: object,
        optimizer: "torch.optim.Optimizer",
        *,
        batch_size: int | None = None,
        sampling: str | None = None,
        noise_batches: int = 256,
        curvature_batches: int | None = None,
        probes: int | None = None,
        lanczos_steps: int = 14,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> Self:
        """Measure a model in its own mode and on its own device. Nothing that is passed is changed.

        `optimizer` is the AdamW, Adam, RMSprop or SGD that trains it, with its state. `data` is the whole training
        set: a DataLoader, which says how batches are drawn, or a Dataset, (inputs, targets) or a list of batches, with
        `batch_size` and `sampling` ("shuffle" or "replacement"). `loss_fn=None` takes the model's own `.loss`.

        The noise comes from `noise_batches` gradients. The curvature comes from `curvature_batches` batches (24, or 8
        with batch statistics), through `lanczos_steps` products for each of the `probes` (3, or 12 for a tiny
        model). A forecast's notes say which of them to raise.

        >>> import torch
        >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.ones(2, 1), torch.tensor([[-1.0], [1.0]]))
        >>> _ = model.weight.data.zero_()
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> batches = dict(batch_size=8, sampling="replacement")
        >>> found = Snapshot.from_torch(model, torch.nn.MSELoss(), data, sgd, **batches, rng=0)
        >>> round(found.sharpness, 3), found.stability_limit
        (0.2, 2.0)
        """
        require_extra("torch", "Snapshot.from_torch")
        from .measuring.checkpoint import Effort, measure_checkpoint

        effort = Effort(
            noise_batches=check.count("noise_batches", noise_batches, least=3),
            curvature_batches=None
            if curvature_batches is None
            else check.count("curvature_batches", curvature_batches, least=2),
            probes=None if probes is None else check.count("probes", probes, least=2),
            lanczos_steps=check.count("lanczos_steps", lanczos_steps, least=2),
        )
        generator = check.generator(rng)
        found = measure_checkpoint(model, loss_fn, data, optimizer, batch_size, sampling, effort, progress, generator)
        snapshot = cls(
            dim=found.dim, _picture=found.picture, _remarks=found.remarks, _batch_statistics=found.batch_statistics
        )
        for note in snapshot.notes:
            warn(note, AssumptionWarning)
        return snapshot

    @property
    def lr(self) -> float:
        """Of the first parameter group that moves."""
        return next(filter(None, self._picture.update.rates))

    @property
    def batch_size(self) -> int:
        return self._picture.batching.batch_size

    @property
    def sampling(self) -> str:
        return self._picture.batching.sampling

    @property
    def loss(self) -> float:
        """The training loss at the checkpoint."""
        return self._picture.noise.loss.value

    @cached_property
    def _floor(self) -> Estimate:
        return self._picture.floor(self._picture.batching)

    @property
    def noise_floor(self) -> float:
        """The loss that is due to noise once every direction has settled; under shuffling, its mean over an epoch."""
        return self._floor.value

    @property
    def noise_floor_error(self) -> float:
        return self._floor.error

    @property
    def sharpness(self) -> float:
        """The rate times the largest preconditioned Gauss-Newton curvature."""
        return self._picture.sharpness.value

    @property
    def sharpness_error(self) -> float:
        return self._picture.sharpness.error

    @property
    def stability_limit(self) -> float:
        """The sharpness at which a step with this momentum overshoots."""
        return self._picture.stability_limit

    @property
    def noise_scale(self) -> float:
        """The batch size at which a gradient is half noise. Near a minimum it has no upper bound, and may be inf."""
        return self._picture.noise.scale.value

    @property
    def noise_scale_error(self) -> float:
        return self._picture.noise.scale.error

    @property
    def layer_shares(self) -> dict[str, float]:
        """Each layer's share of the noise floor with replacement, by its module's name."""
        return {name: share.value for name, share in self._picture.noise.layers.items()}

    @property
    def layer_share_errors(self) -> dict[str, float]:
        return {name: share.error for name, share in self._picture.noise.layers.items()}

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Reasons not to trust these numbers, or a forecast from them."""
        falling = limits.falling_notes(self._picture, limits.STANDARD_STEPS)
        return *self._lasting_notes, *falling, *limits.last_batch_notes(self._picture.batching)

    @cached_property
    def _lasting_notes(self) -> tuple[str, ...]:
        return *self._remarks, *limits.checkpoint_notes(self._picture)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a small .npz, which `load_snapshot` reads without torch. It holds no weights and no data.

        >>> from sde_sim import load_snapshot
        >>> load_snapshot().save("copy.npz")
        >>> load_snapshot("copy.npz").noise_floor == load_snapshot().noise_floor
        True
        """
        picture = self._picture
        record = {
            "dim": self.dim,
            "remarks": self._remarks,
            "batch_statistics": self._batch_statistics,
            "update": asdict(picture.update)
            | {"form": {_STORED_NAMES.get(name, name): value for name, value in picture.update.form._asdict().items()}},
            "batching": asdict(picture.batching),
            "noise": asdict(picture.noise),
            "sizes": picture.modes.sizes,
            "exact": picture.modes.exact,
        }
        FORMAT.write(
            path, {"record": json.dumps(record), "nodes": picture.modes.nodes, "weights": picture.modes.weights}
        )

    def _rows(self) -> dict[str, str]:
        layers = sorted(self._picture.noise.layers.items(), key=lambda item: -item[1].value)[:_LAYERS_SHOWN]
        scale = self._picture.noise.scale
        return {
            "loss": str(self._picture.noise.loss),
            "noise floor": str(self._floor),
            "sharpness": f"{self._picture.sharpness}, against a limit of {self.stability_limit:.3g}",
            "noise scale": f"{scale} examples; it grows without bound near a minimum"
            if math.isfinite(scale.value)
            else "no upper bound: the mean gradient is lost in the noise",
            "noisiest layers": ", ".join(f"{name} {share.value:.0%}" for name, share in layers),
        }

    def _title(self) -> str:
        return f"{self._picture.update.label} at lr {self.lr:.3g} on {self.dim:,} weights, {self._picture.batching}"

    def __repr__(self) -> str:
        return "\n  Note: ".join([summary(f"Snapshot of {self._title()}", self._rows()), *self.notes])


def require_snapshot(snapshot: object) -> None:
    if not isinstance(snapshot, Snapshot):
        raise InputError(
            f"Expected a Snapshot, from Snapshot.from_torch or load_snapshot, not a {type(snapshot).__name__}."
        )


_STORED_NAMES = {"beta1": "m_keep", "grad_weight": "m_take", "beta2": "v_keep", "square_weight": "v_take"}
EXAMPLE = Path(__file__).parent.parent / "data" / "letter_transformer_snapshot.npz"


def load_snapshot(path: str | os.PathLike[str] | None = None) -> Snapshot:
    """Read a saved snapshot, without torch. With no path, that of a small transformer trained on English text.

    >>> load_snapshot().dim
    4459
    """
    with FORMAT.opened(EXAMPLE if path is None else path) as (_, arrays):
        record = json.loads(str(arrays["record"]))
        update = record["update"]
        stored = {name: update["form"][_STORED_NAMES.get(name, name)] for name in MomentCoefficients._fields}
        form = MomentCoefficients(**{name: check.number(name, value, least=0) for name, value in stored.items()})
        check.number("The momentum", form.beta1, below=1)
        picture = SpectralModel(
            update=Update(**update | {"rates": tuple(check.vector("rates", update["rates"]).tolist()), "form": form}),
            batching=Batching(**record["batching"]),
            noise=_noise(**record["noise"]),
            modes=_modes(arrays, record["sizes"], record["exact"]),
        )
        snapshot = Snapshot(
            dim=check.count("dim", record["dim"]),
            _picture=picture,
            _remarks=tuple(record["remarks"]),
            _batch_statistics=check.flag("batch_statistics", record["batch_statistics"]),
        )
        repr(snapshot)  # it reads every number, so whatever else is wrong shows here
        return snapshot


def _noise(
    total: list[float],
    fresh: list[float],
    layers: dict[str, list[float]],
    scale: list[float],
    loss: list[float],
    **others: float,
) -> Noise:
    check.number("total", total[0], above=0)
    return Noise(
        total=_estimate("total", total),
        fresh=_estimate("fresh", fresh),
        layers={name: _estimate(name, share) for name, share in layers.items()},
        scale=Estimate(*map(float, scale)),
        loss=Estimate(*check.vector("loss", loss, 2).tolist()),
        **{name: check.number(name, value, least=0) for name, value in others.items()},
    )


def _estimate(name: str, pair: object) -> Estimate:
    return Estimate(*(check.number(name, value, least=0) for value in check.vector(name, pair, 2)))


def _modes(arrays: dict[str, Array], sizes: list[int], exact: bool) -> Modes:
    nodes, weights = (check.real_array(name, arrays[name]) for name in ("nodes", "weights"))
    if nodes.shape != weights.shape or nodes.ndim != 4 or nodes.shape[:2] != (2, 2) or nodes.shape[2] < 3:
        raise InputError(f"its nodes and weights have the shapes {nodes.shape} and {weights.shape}, so it is damaged.")
    if min(nodes.min(), weights.min()) < 0 or not weights[0, 0, :-1].any():
        raise InputError("its nodes or weights are negative or missing, so it is damaged.")
    whole, part = (check.count("sizes", size) for size in sizes)
    return Modes(nodes=nodes, weights=weights, sizes=(whole, part), exact=check.flag("exact", exact))
