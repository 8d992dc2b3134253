"""Marking a law or a process with what is uncertain in its problem."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from sde_sim._support.checks import Array, frozen
from sde_sim._support.warning import warn
from sde_sim.errors import AssumptionWarning, InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.provenance import Doubt, Provenance
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic
from sde_sim.problems.curvature import Curvature

Result = TypeVar("Result", Gaussian, OrnsteinUhlenbeck)


def marked(model: Callable[[Quadratic, Optimizer], Result], problem: Quadratic, optimizer: Optimizer) -> Result:
    """The model's result, and beside it the result for each other curvature that the data allow."""
    result = model(problem, optimizer)
    doubts = []
    for words, values in _alternatives(problem._curvature):
        moved = replace(problem, _curvature=replace(problem._curvature, values=frozen(values)))
        try:
            doubts.append(Doubt(words, model(moved, optimizer)))
        except InputError:
            doubts.append(Doubt(words, None))
    provenance = replace(provenance_of(problem, optimizer), notes=result._provenance.notes)
    return result._marked(provenance, tuple(doubts))


def warned(result: Result) -> Result:
    for note in result._provenance.notes:
        warn(note, AssumptionWarning)
    return result


def provenance_of(problem: Quadratic, optimizer: Optimizer) -> Provenance:
    mean = "norm" if problem._place.only_norm else "known"
    if not problem._curvature.has_basis and not problem._place.given:
        mean = "missing"
    return Provenance(problem._curvature.probes, mean, optimizer.name, problem.samples)


def _alternatives(curvature: Curvature) -> Iterator[tuple[str, Array]]:
    floor = curvature.policy.floor or 0.0
    if curvature.policy.floored_share:
        own = np.abs(curvature.signed) if curvature.policy.negative == "abs" else curvature.signed
        yield (
            f"The result hangs on floor = {floor:g}: a floor ten times lower moves the KL by {{change}}.",
            np.where(curvature.values == floor, np.maximum(own, floor / 10), curvature.values),
        )
    if curvature.probes is not None and curvature.multiplicities is not None:
        unresolved = _unresolved(curvature.signed, curvature.probes)
        size = np.abs(curvature.signed[unresolved]).max()
        share = curvature.multiplicities[unresolved].sum() / curvature.multiplicities.sum()
        yield (
            f"The result hangs on curvature below {size:.2g}, which Lanczos does not resolve ({share:.0%} of the "
            "dimensions): were it ten times lower, the KL would move by {change}. The error bar across probes does "
            "not see this; more Lanczos steps help.",
            np.maximum(curvature.values / np.where(unresolved, 10, 1), floor),
        )


def _unresolved(signed: Array, probes: Array) -> Array:
    """A Gauss node's weight may lie anywhere between its neighbours; for those next to zero, at zero."""
    found = np.zeros(signed.size, bool)
    for probe in np.unique(probes):
        nodes = np.where(probes == probe, signed, np.nan)
        sides = (nodes[nodes < 0].max(initial=-np.inf), nodes[nodes >= 0].min(initial=np.inf))
        found |= np.isin(nodes, sides)
    return found
