"""Results as strict JSON."""

import json
import math
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from sde_sim._version import __version__
from sde_sim.forecasting.forecast import Forecast
from sde_sim.forecasting.snapshot import Snapshot
from sde_sim.problems import Quadratic
from sde_sim.theory.derived import INTEGRATOR_ONLY
from sde_sim.validation.reality import Measured
from sde_sim.validation.study import Finding

from .tables import tidy

SCHEMA = 1


def plain_document(command: str, settings: dict[str, Any], results: list[dict[str, Any]], **subject: Any) -> str:
    head = {"schema": SCHEMA, "command": command, "version": __version__, **subject, "seed": settings.get("seed")}
    return json.dumps(_plain(head | {"settings": settings, "results": results}), indent=2, allow_nan=False)


def _subject(problem: Quadratic) -> dict[str, Any]:
    return {"dim": problem.dim, "curvature": {"kind": problem.kind, **asdict(problem.policy)}}


def document(command: str, problem: Quadratic, settings: dict[str, Any], results: list[dict[str, Any]]) -> str:
    return plain_document(command, settings, results, **_subject(problem))


def sweep_document(problems: dict[str, Quadratic], settings: dict[str, Any], dataset: Any) -> str:
    subjects = {label: _subject(problem) for label, problem in problems.items()}
    return plain_document("sweep", settings, tidy(dataset).to_dict("records"), problems=subjects)


def finding_record(finding: Finding) -> dict[str, Any]:
    bound = finding.bound
    record = {
        "optimizer": finding.optimizer.name,
        "reference": "lemma4" if finding.is_lemma4 else "lyapunov",
        "kl_closed_form": bound.kl,
        "kl_probe_error": bound.kl_standard_error,
        "kl_mean": bound.kl_mean,
        "kl_covariance": bound.kl_covariance,
        "samples": bound.samples,
        "prior_variance": bound.prior_variance,
        "union_penalty": bound.union_penalty,
        "gap_bound": bound.value,
        "vacuous": bound.vacuous,
        "printed_bound": finding.printed.value,
        "certificate": finding.certificate and finding.certificate.value,
        "err_term": finding.err_term,
        "excess_loss": finding.excess_loss,
        "mean_distance": finding.mean_distance,
        "mean_distance_sd": finding.mean_distance_sd,
        "notes": notes(finding),
    }
    if (comparison := finding.comparison) is None:
        return record
    estimate = finding.kl_simulated
    return {
        **record,
        **{field.name: getattr(comparison, field.name) for field in fields(comparison) if field.name[0] != "_"},
        "kl_simulated": estimate and estimate.value,
        "kl_standard_error": estimate and estimate.standard_error,
        "kl_step_bias": estimate and estimate.step_bias,
        "tested": finding.tested,
        "run": finding.run,
    }


def reality_record(result: Measured) -> dict[str, Any]:
    names = "run", "sampling_error", "warning", "note", "excess_loss", "kl"
    numbers = {name: getattr(result, name) for name in names}
    return {"optimizer": result.optimizer.name, **numbers, "models": [*map(asdict, result.accounts)]}


def forecast_document(snapshot: Snapshot, settings: dict[str, Any], curve: Forecast, most: int) -> str:
    """Of a long forecast, `most` evenly spaced steps after the first."""
    names: tuple[str, ...] = (
        "dim",
        "lr",
        "batch_size",
        "sampling",
        "loss",
        "stability_limit",
        "layer_shares",
        "layer_share_errors",
    )
    names += tuple(name + end for name in ("noise_floor", "sharpness", "noise_scale") for end in ("", "_error"))
    shown = curve._spaced_steps(most + 1)
    columns = ("steps", "noise_loss", "standard_error", "gain")
    result = {name: getattr(curve, name)[shown].tolist() for name in columns} | {
        "notes": curve.notes,
        "scope": curve._scope,
    }
    return plain_document("forecast", settings, [result], snapshot={name: getattr(snapshot, name) for name in names})


def notes(finding: Finding) -> list[str]:
    return [
        note
        for note in (*finding.bound.notes, finding.kl_refusal, INTEGRATOR_ONLY * (finding.tested == "integrator"))
        if note
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, bool | int | float | None) else str(value)
