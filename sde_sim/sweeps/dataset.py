"""From the sums of each cell's law to the labelled variables of a sweep."""

from __future__ import annotations

import json
from itertools import product
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    import xarray


def variables(grid: Grid, arrays: dict[str, Array]) -> dict[str, Array]:
    """Return the sweep's variables. The cells' arrays lack the three axes of the bound, which are added here."""
    cells = {name: values[..., None, None, None] for name, values in arrays.items()}
    statistics = KLStatistics(cells["dim"], cells["log_determinant"], cells["trace"], cells["squared_mean"])
    rho, penalty = _priors(grid.values["prior_variance"], arrays)
    # The problems are the first axis, and the samples the last but one.
    samples = np.array(grid.samples, float).reshape(len(grid.problems), *[1] * arrays["dim"].ndim, -1, 1)
    confidence = samples, np.array(grid.values["failure_probability"])
    kl = statistics.kl(rho)
    result = {
        "kl": kl,
        "gap_bound": gap(kl + penalty, *confidence),
        "err_term": statistics.err_term(rho),
        "trace": cells["trace"],
        "excess_loss": cells["spread_loss"] + cells["mean_loss"],
        "relaxation_time": cells["relaxation_time"],
        "kl_mean": statistics.mean_part(rho),
    }
    result |= {name: cells[name] for name in ("steps_to_target", "note") if name in cells}
    if "x0" in grid.values:
        del result["relaxation_time"]
    if "best" in grid.values["prior_variance"]:
        result["chosen_prior_variance"] = rho
    if np.isfinite(arrays["probe_covariance"]).any():
        # The probes' error enters the KL as (tr M / ρ − ln det M) / 2.
        variance = (
            cells["probe_log_variance"] - 2 * cells["probe_covariance"] / rho + cells["probe_trace_variance"] / rho**2
        )
        result["kl_probe_error"] = np.sqrt(np.maximum(variance, 0)) / 2
    failure = cells["failure"]
    if "kl_curve" in cells:
        (value, error, bias), failure = _estimates(cells["kl_curve"], rho, failure)
        result |= {"kl_simulated": value, "kl_standard_error": error, "kl_step_bias": bias}
        result |= {"gap_bound_simulated": gap(np.maximum(value, 0) + penalty, *confidence)}
        result |= {name: cells[name] for name in (*MEASURED, *JUDGED, "verdict", "seed", "shortcut")}
    return result | {"failure": failure}


def _priors(asked: list[Any], arrays: dict[str, Array]) -> tuple[Array, Array]:
    """Return each cell's prior variance, and what choosing it adds to the KL."""
    rho = np.array([np.nan if value == "best" else value for value in asked])[:, None, None]
    if "best" not in asked:
        return rho, np.zeros(1)
    shape = arrays["trace"].shape
    position = asked.index("best")
    rho = np.tile(rho, (*shape, 1, 1, 1))
    penalty = np.zeros((*shape, len(asked), 1, 1))
    for index in zip(*np.nonzero(~np.isnan(arrays["trace"])), strict=True):
        statistics = KLStatistics(
            *(arrays[name][index] for name in ("dim", "log_determinant", "trace", "squared_mean"))
        )
        rho[(*index, position)], penalty[(*index, position)] = best_prior(statistics)
    return rho, penalty


def _estimates(curves: Array, rho: Array, failure: Array) -> tuple[Array, Array]:
    """Return the measured KLs, their errors and their step biases as one array, and `failure` with any refusals."""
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
    """Return an axis as numbers if it holds nothing else, and otherwise as text."""
    plain = all(isinstance(value, int | float) for value in values)
    return np.array(values if plain else list(map(str, values)))


def labelled(grid: Grid, arrays: dict[str, Array], attributes: dict[str, str]) -> xarray.Dataset:
    """Return the variables as a Dataset with one dimension for each axis, and every setting as a coordinate."""
    import xarray

    order = [*grid.outer, *SCALING, *BOUND]
    shape = [len(grid.values.get(name, [None])) for name in order]
    dims = [name for name in order if name in grid.axes]
    index = tuple(slice(None) if name in grid.axes else 0 for name in order)
    data = {name: (dims, np.array(np.broadcast_to(values, shape)[(*index, ...)])) for name, values in arrays.items()}

    given = {name: values for name, values in grid.values.items() if values != [""]}
    samples_by_problem = [row[0] for row in grid.samples]
    if "samples" not in grid.axes:
        given["samples"] = samples_by_problem[:1] if len(set(samples_by_problem)) == 1 else [None]
    coordinates: dict[str, object] = {name: _coordinate(grid.values[name]) for name in grid.axes}
    coordinates |= {name: _coordinate(values[:1])[0] for name, values in given.items() if name not in grid.axes}
    if given["samples"] == [None]:
        coordinates["samples"] = ("problem", samples_by_problem)
    shown = ["optimizer", *SCALING]
    if any(optimizer.sampling == "shuffle" for optimizer in grid.optimizers.values()):
        shown.append("sampling")
    coordinates |= {name: _optimizers_own(grid, name) for name in shown if name not in coordinates}

    settings = {name: values if name in grid.axes else values[0] for name, values in given.items()}
    stamp = {
        "format_version": FORMAT_VERSION,
        "sde_sim_version": __version__,
        "settings": json.dumps(settings, default=str),
    }
    return xarray.Dataset(data, coordinates, stamp | attributes).transpose(*grid.axes)


def _optimizers_own(grid: Grid, setting: str) -> xarray.DataArray:
    """Return a setting that was not swept, along whichever of the problem and optimizer axes it differs on."""
    import xarray

    attribute = "name" if setting == "optimizer" else setting
    keys = product(grid.values["problem"], grid.values["optimizer"])
    values = _coordinate([getattr(grid.optimizers[key], attribute) for key in keys])
    table = xarray.DataArray(values.reshape(len(grid.problems), -1), dims=("problem", "optimizer"))
    return table.isel({dim: 0 for dim in table.dims if (table == table.isel({dim: 0})).all()})
