"""From the sums of each cell's law to the labelled variables of a sweep."""

import json
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._version import __version__
from sde_sim.errors import TooFewSamplesError
from sde_sim.grids import FORMAT_VERSION
from sde_sim.pac_bayes.bounds import best_prior, gap
from sde_sim.pac_bayes.divergence import KLStatistics
from sde_sim.pac_bayes.estimation import KLCurve

from .cells import JUDGED, MEASURED
from .grid import BOUND, SCALING, Grid


def variables(grid: Grid, found: dict[str, Array]) -> dict[str, Array]:
    """The arrays in `found` lack the three axes of the bound, which are added here."""
    cells = {name: values[..., None, None, None] for name, values in found.items()}
    parts = KLStatistics(cells["dim"], cells["log_determinant"], cells["trace"], cells["squared_mean"])
    rho, penalty = _priors(grid.values["prior_variance"], found)
    # The problems are the first axis, and the samples the last but one.
    samples = np.array(grid.samples, float).reshape(len(grid.problems), *[1] * found["dim"].ndim, -1, 1)
    confidence = samples, np.array(grid.values["failure_probability"])
    kl = parts.kl(rho)
    result = {
        "kl": kl,
        "gap_bound": gap(kl + penalty, *confidence),
        "err_term": parts.err_term(rho),
        "trace": cells["trace"],
        "excess_loss": cells["spread_loss"] + cells["mean_loss"],
        "relaxation_time": cells["relaxation_time"],
        "kl_mean": parts.mean_part(rho),
    }
    if "best" in grid.values["prior_variance"]:
        result["chosen_prior_variance"] = rho
    if np.isfinite(found["probe_covariance"]).any():
        spread = (
            cells["probe_log_variance"] - 2 * cells["probe_covariance"] / rho + cells["probe_trace_variance"] / rho**2
        )
        result["kl_probe_error"] = np.sqrt(np.maximum(spread, 0)) / 2
    failure = cells["failure"]
    if "kl_curve" in cells:
        (value, error, bias), failure = _estimates(cells["kl_curve"], rho, failure)
        result |= {"kl_simulated": value, "kl_standard_error": error, "kl_step_bias": bias}
        result |= {"gap_bound_simulated": gap(np.maximum(value, 0) + penalty, *confidence)}
        result |= {name: cells[name] for name in (*MEASURED, *JUDGED, "verdict", "seed")}
    return result | {"failure": failure}


def _priors(asked: list[Any], found: dict[str, Array]) -> tuple[Array, Array]:
    """Each cell's prior variance, and what choosing it costs."""
    rho = np.array([np.nan if value == "best" else value for value in asked])[:, None, None]
    if "best" not in asked:
        return rho, np.zeros(1)
    shape = found["trace"].shape
    place = asked.index("best")
    rho = np.tile(rho, (*shape, 1, 1, 1))
    penalty = np.zeros((*shape, len(asked), 1, 1))
    for index in zip(*np.nonzero(~np.isnan(found["trace"])), strict=True):
        parts = KLStatistics(*(found[name][index] for name in ("dim", "log_determinant", "trace", "squared_mean")))
        rho[(*index, place)], penalty[(*index, place)] = best_prior(parts)
    return rho, penalty


def _estimates(curves: Array, rho: Array, failure: Array) -> tuple[Array, Array]:
    curves, rho, failure = (np.array(part) for part in np.broadcast_arrays(curves, rho, failure))
    estimates = np.full((3, *curves.shape), np.nan)
    for index, curve in np.ndenumerate(curves):
        if curve and rho[index] > 0:
            try:
                estimate = KLCurve(**curve).at(float(rho[index]))
                estimates[(slice(None), *index)] = estimate.value, estimate.standard_error, estimate.step_bias
            except TooFewSamplesError as error:
                failure[index] = failure[index] or str(error)
    return estimates, failure


def _coordinate(values: list[Any]) -> Array:
    plain = all(isinstance(value, int | float) for value in values)
    return np.array(values if plain else list(map(str, values)))


def labelled(grid: Grid, arrays: dict[str, Array], attributes: dict[str, Any]) -> Any:
    import xarray

    order = [*grid.outer, *SCALING, *BOUND]
    shape = [len(grid.values.get(name, [None])) for name in order]
    kept = [name for name in order if name in grid.axes]
    chosen = tuple(slice(None) if name in grid.axes else 0 for name in order)
    data = {name: (kept, np.array(np.broadcast_to(values, shape)[(*chosen, ...)])) for name, values in arrays.items()}
    in_play = {name: values for name, values in grid.values.items() if values != [""]}
    own_samples = [row[0] for row in grid.samples]
    if "samples" not in grid.axes:
        in_play["samples"] = own_samples[:1] if len(set(own_samples)) == 1 else [None]
    fixed = {name: values[0] for name, values in in_play.items() if name not in grid.axes}
    coordinates: dict[str, Any] = {name: _coordinate(grid.values[name]) for name in grid.axes}
    coordinates |= {name: _coordinate([value])[0] for name, value in fixed.items()}
    if in_play["samples"] == [None]:
        coordinates["samples"] = ("problem", own_samples)
    # What was not swept may still differ between optimizers, so it lies along their axes.
    shuffled = any(optimizer.sampling == "shuffle" for optimizer in grid.optimizers.values())
    for name in ("optimizer", *SCALING, *["sampling"] * shuffled):
        if name not in coordinates:
            table = [
                [
                    getattr(grid.optimizers[p, o], "name" if name == "optimizer" else name)
                    for o in grid.values["optimizer"]
                ]
                for p in grid.values["problem"]
            ]
            cells = _coordinate([value for row in table for value in row]).reshape(len(table), -1)
            own = xarray.DataArray(cells, dims=("problem", "optimizer"))
            coordinates[name] = own.isel({dim: 0 for dim in own.dims if (own == own.isel({dim: 0})).all()})
    settings = {name: values if name in grid.axes else values[0] for name, values in in_play.items()}
    stamp = {"format_version": FORMAT_VERSION, "sde_sim_version": __version__, "settings": json.dumps(settings)}
    return xarray.Dataset(data, coordinates, stamp | attributes).transpose(*grid.axes)
