"""`best_weight_decay`: the weight decay with the lowest bound."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.notes import info
from sde_sim._support.result import Result, Summary
from sde_sim.errors import InputError
from sde_sim.grids import SweepArguments, is_axis
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.settings import PerCoordinate
from sde_sim.problems import Quadratic

from .grid import make_grid
from .sweep import grid_notes, sweep

if TYPE_CHECKING:
    import xarray

_POINTS = 33
_ZOOMS = 4  # each narrows the search 16 times
_FIXED_HESSIAN = info(
    "fixed-hessian", "The Hessian is held fixed. Training with another weight decay would end at another Hessian."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class BestWeightDecay(Result):
    """The result of `best_weight_decay`. ρ is the prior's variance."""

    weight_decay: float
    value: float  # of the objective
    gap_bound: float
    excess_loss: float
    at_end: str | None  # "low" or "high" if the best is that end of the range
    by_prior_variance: dict[float, float]  # the best weight decay at a tenth of ρ, at ρ, and at ten times it

    @property
    def vacuous(self) -> bool:
        return self.gap_bound >= 1

    def _summary(self) -> Summary:
        moves = ", ".join(f"{decay:.3g} at {rho:g}" for rho, decay in self.by_prior_variance.items())
        rows = {"gap bound": self.gap_bound, "excess loss": self.excess_loss, "by prior variance": moves}
        return f"Best weight decay: {self.weight_decay:.4g}", rows


class _Minimum(NamedTuple):
    cell: xarray.Dataset
    decays: Array  # of the last, narrowest sweep
    value: float  # of the objective
    borders_on_failure: bool  # a neighbouring cell has no law


def best_weight_decay(
    problem: Quadratic,
    optimizer: object,
    *,
    objective: str = "bound",
    low: float = 1e-5,
    high: float = 100.0,
    prior_variance: float = 0.1,
    **settings: Any,
) -> BestWeightDecay:
    """Find the weight decay that minimises the gap bound. The Hessian is held fixed as the decay changes.

    Parameters
    ----------
    problem : Quadratic
        The loss.
    optimizer : class, name or instance
        As in `sweep`, but not a list.
    objective : {"bound", "bound+loss"}, default "bound"
        Whether to minimise the gap bound, or that plus the excess loss.
    low, high : float, default 1e-5 and 100
        The range that is searched.
    prior_variance : float, default 0.1
        The variance of the PAC-Bayes prior.
    **settings
        As in `sweep`, with one value for each.

    Returns
    -------
    BestWeightDecay

    Examples
    --------
    >>> from sde_sim import AdamW
    >>> best = best_weight_decay(Quadratic.from_diagonal([1.0], minimum=[3.0]), AdamW(batch_size=64))
    >>> round(best.weight_decay), best.at_end
    (12, None)
    """
    check.choice("objective", objective, ("bound", "bound+loss"))
    rho = check.number("prior_variance", prior_variance, above=0)
    low = check.number("low", low, above=0)
    high = check.number("high", high, above=low)
    if (
        not isinstance(problem, Quadratic)
        or "weight_decay" in settings
        or any(map(is_axis, (optimizer, *settings.values())))
    ):
        raise InputError("best_weight_decay takes one problem and single settings, and its range as low and high.")

    if isinstance(optimizer, Optimizer) and isinstance(optimizer.weight_decay, PerCoordinate):
        raise InputError(
            "best_weight_decay looks for one weight decay for all the coordinates, and this optimizer has one for "
            "each. Sweep a list of such tuples instead."
        )

    def search(prior: float) -> _Minimum:
        ends = low, high
        for _ in range(_ZOOMS):
            decays = np.geomspace(*ends, _POINTS)
            cells = sweep(problem, optimizer, weight_decay=decays, prior_variance=prior, **settings)
            values = cells.gap_bound.values
            if objective == "bound+loss":
                values = values + cells.excess_loss.values
            if not np.isfinite(values).any():
                raise InputError(f"No weight decay has a finite bound. {cells.failure.values[0] or cells.notes}")
            best = int(np.nanargmin(values))
            neighbours = [max(best - 1, 0), min(best + 1, _POINTS - 1)]
            ends = tuple(decays[neighbours])
            if math.isclose(*ends, rel_tol=1e-9):
                break
        borders_on_failure = bool(np.isnan(values[neighbours]).any())
        return _Minimum(cells.isel(weight_decay=best), decays, float(values[best]), borders_on_failure)

    minima = {prior: search(prior) for prior in (rho / 10, rho, rho * 10)}
    cell = minima[rho].cell
    decay = float(cell.weight_decay)
    bound = float(cell.gap_bound)
    at_end = {low: "low", high: "high"}.get(decay)
    notes = []
    if at_end:
        notes.append(info("end-of-range", f"The best is the {at_end} end of the range, so it is no interior optimum."))
    if minima[rho].borders_on_failure:
        notes.append(info("no-law-beyond", "The model gives no law just beyond this weight decay."))
    if bound >= 1:
        notes.append(info("vacuous", "The bound there is vacuous: it is 1 or more."))
    # A Dataset keeps only the text of its notes, so those of the last sweep are made again.
    axes = {name: value for name, value in settings.items() if name not in SweepArguments.__dataclass_fields__}
    grid = make_grid(problem, optimizer, axes | {"weight_decay": minima[rho].decays, "prior_variance": rho})
    return BestWeightDecay(
        weight_decay=decay,
        value=minima[rho].value,
        gap_bound=bound,
        excess_loss=float(cell.excess_loss),
        at_end=at_end,
        by_prior_variance={prior: float(minimum.cell.weight_decay) for prior, minimum in minima.items()},
        notes=(*notes, _FIXED_HESSIAN, *grid_notes(grid, settings.get("simulate", False))),
    )
