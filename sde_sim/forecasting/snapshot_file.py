"""A snapshot's file: the quadratures as arrays, and all else that was measured as one JSON record."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from sde_sim._support import checks as check
from sde_sim._support.archive import Format
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.optimizers.rule import MomentCoefficients
from sde_sim.problems.batching import Batching

from .spectral_model import SpectralModel
from .statistics import Estimate, Modes, NoiseStatistics, UpdateRule

FORMAT = Format("snapshot", 2)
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


def to_arrays(model: SpectralModel) -> dict[str, Array | str]:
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
    return {"record": json.dumps(record), "nodes": model.modes.nodes, "weights": model.modes.weights}


def from_arrays(arrays: dict[str, Array]) -> SpectralModel:
    record = json.loads(str(arrays["record"]))
    batching = Batching(**record["batching"])
    batching.require_noise()
    return SpectralModel(
        dim=check.count("dim", record["dim"]),
        rule=_read_rule(record["update"]),
        batching=batching,
        noise=_read_noise(record["noise"]),
        modes=_read_modes(arrays, record["sizes"], record["exact"]),
        remarks=tuple(record["remarks"]),
        batch_statistics=check.flag("batch_statistics", record["batch_statistics"]),
        clip_factor=check.number("clip_factor", record.get("clip_factor", 1.0), above=0),  # Version 1 has none.
    )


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
