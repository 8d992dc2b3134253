"""What limits an evolution: the range of the adaptive rules' recursion, and the stability of SGD's step."""

from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.notes import Note, Notes, info, unreliable
from sde_sim.errors import DivergenceError
from sde_sim.theory.prediction.fixed_point import RegularisedQuadratic, in_coordinates

from .plan import EvolutionPlan

# validation/evolution_range.py finds the loss within 5% of torch.optim's where the two recursions are this close.
_LARGEST_DIFFERENCE = 0.04


@dataclass(frozen=True)
class Doubt:
    """The steps at which an adaptive rule's recursion is outside its range."""

    steps: range

    @property
    def note(self) -> Note:
        first, last = self.steps[0], self.steps[-1]
        where = f"At step {first:,}" if first == last else f"From step {first:,} to {last:,}"
        return unreliable(
            "unsteady-v",
            f"{where} the paths differ so much in their second moment v that the loss may be more than 5% off. "
            "run_optimizer measures it, with observe= and record_every.",
        )


def doubt_about(plan: EvolutionPlan, losses: Array, progress: bool | None = False) -> Doubt | None:
    """Find the steps at which the fluctuations of v matter too much, by running the recursion without them."""
    if not plan.system.structure.adaptive or len(losses) == 1:
        return None
    cruder = replace(plan.with_common_v(), steps=len(losses) - 1)
    try:
        differences = np.abs(cruder.losses(cruder.start(), progress=progress) - losses)
    except DivergenceError:
        return Doubt(range(1, len(losses)))
    steps = np.flatnonzero(differences > _LARGEST_DIFFERENCE * losses)
    if not steps.size:
        return None
    # An error outlasts its cause, and may begin before the difference is large.
    return Doubt(range(max(steps[0] // 2, 1), min(2 * steps[-1] + 10, len(losses))))


def stability_notes(plan: EvolutionPlan) -> Notes:
    """Note a rate at which SGD is unstable, in a run too short to have diverged."""
    schedule = plan.system.schedule
    if schedule.optimizer.adaptive or schedule.names - {"lr"}:
        return ()
    optimizer = replace(schedule.optimizer, lr=schedule.highest_lr)
    problem = in_coordinates(plan.problem, optimizer)
    share_of_limit = RegularisedQuadratic(problem, optimizer).share_of_stability_limit(np.ones(problem.dim)).max()
    if share_of_limit < 1:
        return ()
    limit = optimizer.lr / share_of_limit
    text = f"The rate reaches {optimizer.lr:g}, and the loss grows while it is past the stability limit of {limit:.6g}."
    return (info("past-stability-limit", text),)  # The recursion is exact even so.
