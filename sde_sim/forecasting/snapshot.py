"""`Snapshot`: one measurement of a training run at a checkpoint, and its file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sde_sim._support import checks as check
from sde_sim._support.archive import Format
from sde_sim._support.checks import Array, Seed
from sde_sim._support.devices import require_extra
from sde_sim._support.notes import warn_of
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.optimizers.rule import MomentCoefficients
from sde_sim.problems.batching import Batching

from . import diagnostics
from .spectral_model import SpectralModel
from .statistics import Estimate, Modes, NoiseStatistics, UpdateRule

if TYPE_CHECKING:
    import torch

FORMAT = Format("snapshot", 2)
EXAMPLE = Path(__file__).parent.parent / "data" / "letter_transformer_snapshot.npz"
_LAYERS_SHOWN = 3
# The fields whose key in a file is not their name.
_STORED_KEYS = {
    "beta1": "m_keep",
    "grad_weight": "m_take",
    "beta2": "v_keep",
    "square_weight": "v_take",
    "coefficients": "form",
    "bias_corrected": "corrected",
    "steps_taken": "count",
    "uncancelled_fraction": "fresh",
    "noise_in_mean": "pull_noise",
    "balanced_by_decay": "resting_pull",
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Snapshot:
    """The gradient noise and the curvature at a checkpoint, as its optimizer sees them.

    Make one with `Snapshot.from_torch` or `load_snapshot`, and pass it to `forecast`. Every attribute whose name ends
    in "error" is one standard error.
    """

    dim: int  # the number of weights that are trained
    _model: SpectralModel

    @classmethod
    def from_torch(
        cls,
        model: torch.nn.Module,
        loss_fn: object,
        data: object,
        optimizer: torch.optim.Optimizer,
        *,
        batch_size: int | None = None,
        sampling: str | None = None,
        accumulation: int = 1,
        max_grad_norm: float | None = None,
        noise_batches: int = 256,
        curvature_batches: int | None = None,
        probes: int | None = None,
        lanczos_steps: int = 14,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> Self:
        """Measure a model in its own mode and on its own device. Nothing that is passed is changed.

        A forecast's notes say which of the four counts to raise, if any is too low.

        Parameters
        ----------
        model : torch.nn.Module
            The model at the checkpoint.
        loss_fn : callable or None
            Called as ``loss_fn(outputs, targets)``. None takes the model's own ``.loss``.
        data : DataLoader, Dataset, (inputs, targets), iterable of batches, or callable
            The training set. A function that returns a batch, or a long iterable, is a stream of independent draws.
        optimizer : torch.optim.Optimizer
            The AdamW, Adam, RMSprop or SGD that trains the model, with its state.
        batch_size : int, optional
            The number of examples in a batch. It is needed unless `data` is a DataLoader.
        sampling : {"shuffle", "replacement"}, optional
            How batches are drawn. It is needed unless `data` is a DataLoader that draws at random.
        accumulation : int, default 1
            The number of batches whose mean gradient makes one step.
        max_grad_norm : float, optional
            The norm to which training clips each step's gradient.
        noise_batches : int, default 256
            The number of minibatch gradients from which the noise is measured.
        curvature_batches : int, optional
            The number of batches on which the curvature is measured: 24, or 8 with batch statistics.
        probes : int, optional
            The number of Lanczos runs: 3, or 12 for a model of up to 1,000 weights.
        lanczos_steps : int, default 14
            The number of curvature-vector products in each run.
        progress : bool, optional
            Whether to show progress. By default it is shown once the work has taken two seconds.
        rng : int or numpy.random.Generator, optional
            The seed of the batches, the probes and dropout's masks.

        Returns
        -------
        Snapshot

        Raises
        ------
        OutOfRangeError
            If a forecast does not cover this optimizer or loss. `continue_training` takes any.

        Examples
        --------
        >>> import torch
        >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.ones(2, 1), torch.tensor([[-1.0], [1.0]]))
        >>> _ = model.weight.data.zero_()
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> batches = dict(batch_size=8, sampling="replacement")
        >>> snapshot = Snapshot.from_torch(model, torch.nn.MSELoss(), data, sgd, **batches, rng=0)
        >>> round(snapshot.sharpness, 3), snapshot.stability_limit
        (0.2, 2.0)
        """
        require_extra("torch", "Snapshot.from_torch")
        from sde_sim.problems.pytorch.hvp import GaussNewton
        from sde_sim.problems.pytorch.problem import TrainingSetup
        from sde_sim.problems.pytorch.random_state import data_generators, draw_seed, seeded

        from .measuring.checkpoint import Effort, measure_checkpoint

        effort = Effort(
            noise_batches=check.count("noise_batches", noise_batches, least=3),
            curvature_batches=_optional_count("curvature_batches", curvature_batches),
            probes=_optional_count("probes", probes),
            lanczos_steps=check.count("lanczos_steps", lanczos_steps, least=2),
        )
        generator = check.generator(rng)
        with seeded(data_generators(data), draw_seed(generator)):
            setup = TrainingSetup(
                model,
                loss_fn,
                data,
                optimizer,
                batch_size=batch_size,
                sampling=sampling,
                accumulation=accumulation,
                max_grad_norm=max_grad_norm,
                curvature=GaussNewton,
            )
            measured = measure_checkpoint(setup, effort, progress, generator)
        snapshot = cls(dim=measured.dim, _model=measured)
        warn_of(snapshot.notes)
        return snapshot

    @property
    def lr(self) -> float:
        """The learning rate of the first parameter group that moves."""
        return next(filter(None, self._model.rule.rates))

    @property
    def batch_size(self) -> int:
        return self._model.batching.batch_size

    @property
    def sampling(self) -> str:
        return self._model.batching.sampling

    @property
    def loss(self) -> float:
        """The training loss at the checkpoint."""
        return self._model.noise.loss.value

    @property
    def noise_floor(self) -> float:
        """The loss that is due to noise once every direction has settled. Under shuffling it is an epoch's mean."""
        return self._floor.value

    @property
    def noise_floor_error(self) -> float:
        return self._floor.error

    @cached_property
    def _floor(self) -> Estimate:
        return self._model.floor(self._model.batching)

    @property
    def sharpness(self) -> float:
        """The rate times the largest preconditioned Gauss-Newton curvature."""
        return self._model.sharpness.value

    @property
    def sharpness_error(self) -> float:
        return self._model.sharpness.error

    @property
    def stability_limit(self) -> float:
        """The sharpness at which a step with this momentum overshoots."""
        return self._model.stability_limit

    @property
    def noise_scale(self) -> float:
        """The batch size at which a gradient is half noise. Near a minimum it has no upper bound, and may be inf."""
        return self._model.noise.scale.value

    @property
    def noise_scale_error(self) -> float:
        return self._model.noise.scale.error

    @property
    def layer_shares(self) -> dict[str, float]:
        """Each layer's share of the noise floor with replacement, by its module's name."""
        return {name: share.value for name, share in self._model.noise.layers.items()}

    @property
    def layer_share_errors(self) -> dict[str, float]:
        return {name: share.error for name, share in self._model.noise.layers.items()}

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What limits these numbers, or a forecast from them. Each has a `code` and a `severity`."""
        return diagnostics.snapshot_notes(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small .npz, which `load_snapshot` reads without torch. It holds no weights and no data.

        Parameters
        ----------
        path : str or path-like
            The file to write.

        Examples
        --------
        >>> from sde_sim import load_snapshot
        >>> load_snapshot().save("copy.npz")
        >>> load_snapshot("copy.npz").noise_floor == load_snapshot().noise_floor
        True
        """
        model = self._model
        coefficients = _with_stored_keys(model.rule.coefficients._asdict())
        record = {
            "dim": model.dim,
            "remarks": model.remarks,
            "batch_statistics": model.batch_statistics,
            "clip_factor": model.clip_factor,
            "update": _with_stored_keys(asdict(model.rule) | {"coefficients": coefficients}),
            "batching": asdict(model.batching),
            "noise": _with_stored_keys(asdict(model.noise)),
            "sizes": model.modes.sizes,
            "exact": model.modes.exact,
        }
        FORMAT.write(path, {"record": json.dumps(record), "nodes": model.modes.nodes, "weights": model.modes.weights})

    def __repr__(self) -> str:
        return "\n  Note: ".join([summary(f"Snapshot of {snapshot_title(self)}", snapshot_rows(self)), *self.notes])


def unwrap_snapshot(snapshot: object) -> SpectralModel:
    if not isinstance(snapshot, Snapshot):
        raise InputError(
            f"Expected a Snapshot, from Snapshot.from_torch or load_snapshot, not a {type(snapshot).__name__}."
        )
    return snapshot._model


def snapshot_title(snapshot: Snapshot) -> str:
    model = unwrap_snapshot(snapshot)
    return f"{model.rule.label} at lr {snapshot.lr:.3g} on {model.dim:,} weights, {model.batching}"


def snapshot_rows(snapshot: Snapshot) -> dict[str, str]:
    """Return the snapshot's main numbers in words, by their labels."""
    model = unwrap_snapshot(snapshot)
    noisiest = sorted(snapshot.layer_shares.items(), key=lambda item: -item[1])[:_LAYERS_SHOWN]
    scale = "no upper bound: the mean gradient is lost in the noise"
    if math.isfinite(snapshot.noise_scale):
        scale = f"{model.noise.scale} examples; it grows without bound near a minimum"
    return {
        "loss": str(model.noise.loss),
        "noise floor": str(Estimate(snapshot.noise_floor, snapshot.noise_floor_error)),
        "sharpness": f"{model.sharpness}, against a limit of {model.stability_limit:.3g}",
        "noise scale": scale,
        "noisiest layers": ", ".join(f"{name} {share:.0%}" for name, share in noisiest),
    }


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else check.count(name, value, least=2)


def load_snapshot(path: str | os.PathLike[str] | None = None) -> Snapshot:
    """Read a saved snapshot. It does not need torch.

    Parameters
    ----------
    path : str or path-like, optional
        A file from `Snapshot.save`. By default it is the shipped snapshot of a small transformer on English text.

    Returns
    -------
    Snapshot

    Raises
    ------
    InputError
        If the file is not a snapshot, is damaged, or comes from a later release.

    Examples
    --------
    >>> load_snapshot().dim
    4459
    """
    with FORMAT.opened(EXAMPLE if path is None else path) as (_, arrays):
        record = json.loads(str(arrays["record"]))
        model = SpectralModel(
            dim=check.count("dim", record["dim"]),
            rule=_read_rule(record["update"]),
            batching=Batching(**record["batching"]),
            noise=_read_noise(record["noise"]),
            modes=_read_modes(arrays, record["sizes"], record["exact"]),
            remarks=tuple(record["remarks"]),
            batch_statistics=check.flag("batch_statistics", record["batch_statistics"]),
            clip_factor=check.number("clip_factor", record.get("clip_factor", 1.0), above=0),  # Version 1 has none.
        )
        model.batching.require_noise()
        snapshot = Snapshot(dim=model.dim, _model=model)
        repr(snapshot)  # it reads every number, so whatever else is wrong shows here
        return snapshot


def _with_stored_keys(fields: Mapping[str, object]) -> dict[str, object]:
    return {_STORED_KEYS.get(name, name): value for name, value in fields.items()}


def _with_field_names(stored: Mapping[str, Any]) -> dict[str, Any]:
    names = {key: name for name, key in _STORED_KEYS.items()}
    return {names.get(key, key): value for key, value in stored.items()}


def _read_rule(stored: Mapping[str, Any]) -> UpdateRule:
    fields = _with_field_names(stored)
    numbers = _with_field_names(fields["coefficients"])
    coefficients = MomentCoefficients(
        *(check.number(name, numbers[name], least=0) for name in MomentCoefficients._fields)
    )
    check.number("The momentum", coefficients.beta1, below=1)
    fields.update(coefficients=coefficients, rates=tuple(check.vector("rates", fields["rates"]).tolist()))
    return UpdateRule(**fields)


def _read_noise(stored: Mapping[str, Any]) -> NoiseStatistics:
    fields = _with_field_names(stored)
    total = _read_estimate("total", fields.pop("total"))
    check.number("total", total.value, above=0)
    return NoiseStatistics(
        total=total,
        uncancelled_fraction=_read_estimate("fresh", fields.pop("uncancelled_fraction")),
        layers={name: _read_estimate(name, share) for name, share in fields.pop("layers").items()},
        scale=Estimate(*map(float, fields.pop("scale"))),
        loss=Estimate(*check.vector("loss", fields.pop("loss"), 2).tolist()),
        **{name: check.number(name, value, least=0) for name, value in fields.items()},
    )


def _read_estimate(name: str, pair: object) -> Estimate:
    return Estimate(*(check.number(name, value, least=0) for value in check.vector(name, pair, 2)))


def _read_modes(arrays: dict[str, Array], sizes: list[int], exact: bool) -> Modes:
    nodes = check.real_array("nodes", arrays["nodes"])
    weights = check.real_array("weights", arrays["weights"])
    if nodes.shape != weights.shape or nodes.ndim != 4 or nodes.shape[:2] != (2, 2) or nodes.shape[2] < 3:
        raise InputError(f"its nodes and weights have the shapes {nodes.shape} and {weights.shape}, so it is damaged.")
    if min(nodes.min(), weights.min()) < 0 or not weights[0, 0, :-1].any():
        raise InputError("its nodes or weights are negative or missing, so it is damaged.")
    whole, subset = (check.count("sizes", size) for size in sizes)
    return Modes(nodes=nodes, weights=weights, sizes=(whole, subset), exact=check.flag("exact", exact))
