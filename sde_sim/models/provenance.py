"""Marking a law or a process with what is uncertain in its problem."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from sde_sim._support.checks import Array, frozen
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.provenance import Doubt, Provenance
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic

Result = TypeVar("Result", Gaussian, OrnsteinUhlenbeck)


def marked(model: Callable[..., Result], problem: Quadratic, optimizer: Optimizer) -> Result:
    """`model` must be picklable, as the result keeps it."""
    build, doubts = partial(model, optimizer=optimizer), []
    if problem.policy.floored_share:
        words = (
            f"The result hangs on floor = {problem.policy.floor:g}: a floor ten times lower moves the KL by {{change}}."
        )
        doubts.append(Doubt(words, partial(_law_with, problem, build, _lower_floor)))
    if problem._probes is not None and (unresolved := _unresolved(problem)).any():
        assert problem.multiplicities is not None
        size, share = np.abs(problem._signed[unresolved]).max(), problem.multiplicities[unresolved].sum() / problem.dim
        words = (
            f"The result hangs on curvature below {size:.2g}, which Lanczos does not resolve ({share:.0%} of the "
            "dimensions): were it ten times lower, the KL would move by {change}. The error bar across probes does "
            "not see this; more Lanczos steps help."
        )
        doubts.append(Doubt(words, partial(_law_with, problem, build, _lower_unresolved)))
    missing = problem.kind == "spectrum" and not problem._located
    result = build(problem)
    mean = "missing" if missing else "norm" if problem._rotated or problem.center_norm is not None else "known"
    vars(result)["_provenance"] = Provenance(problem._probes, mean, tuple(doubts), optimizer.name)
    return result


def _unresolved(problem: Quadratic) -> Array:
    """A Gauss node's weight may lie anywhere between its neighbours; for those next to zero, at zero."""
    assert problem._probes is not None
    found = np.zeros(problem._signed.size, bool)
    for probe in np.unique(problem._probes):
        nodes = np.where(problem._probes == probe, problem._signed, np.nan)
        sides = (nodes[nodes < 0].max(initial=-np.inf), nodes[nodes >= 0].min(initial=np.inf))
        found |= np.isin(nodes, sides)
    return found


def _lower_floor(problem: Quadratic) -> Array:
    floor = problem.policy.floor or 0.0
    own = np.abs(problem._signed) if problem.policy.negative == "abs" else problem._signed
    return np.where(problem.curvatures == floor, np.maximum(own, floor / 10), problem.curvatures)


def _lower_unresolved(problem: Quadratic) -> Array:
    return np.maximum(problem.curvatures / np.where(_unresolved(problem), 10, 1), problem.policy.floor or 0.0)


def _law_with(
    problem: Quadratic, build: Callable[[Quadratic], Result], change: Callable[[Quadratic], Array]
) -> Gaussian:
    result = build(replace(problem, curvatures=frozen(change(problem))))
    return result if isinstance(result, Gaussian) else result.stationary()
