"""A run's end states as the subject of a verdict, against a law at one time or against another run."""

from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.integrate.moments import Moments, combine_groups, even_edges, group_count
from sde_sim.integrate.run import Run
from sde_sim.integrate.systematic_errors import NoLaw, SystematicErrors, Transient
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import Operator


@dataclass(frozen=True, eq=False)
class EndErrors(SystematicErrors):
    """At one time, the start is part of the question and not an error. Only the step's bias is left."""

    rough_step_bias: float

    def stationary_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        law = moments.part(modes).law()
        return law, law

    def initial_transient(self, burn_in: int, steps: int, mode_by_mode: bool) -> Transient:
        return Transient(shift=0.0, excess=0.0, deficit=0.0, elapsed=0, slowest_rate=1.0)


def at_end(run: Run) -> Run:
    """Return the run with its end states in place of its average over time."""
    coupled = _is_coupled(run)
    return _with_end_moments(run, coupled, group_count(run.paths, run.estimate.mean.size, coupled))


def paired_at_end(first: Run, second: Run) -> tuple[Run, Gaussian]:
    """Return the first run at its end, with the errors of both, and the second's estimate there as the law.

    Their groups of paths are paired, so the error bars are right also if the two runs share their noise.
    """
    size = first.estimate.mean.size
    if second.estimate.mean.size != size:
        raise InputError(f"The first run has {size} coordinates and the second {second.estimate.mean.size}.")
    coupled = _is_coupled(first) or _is_coupled(second)
    groups = group_count(min(first.paths, second.paths), size, coupled)
    one, other = (_with_end_moments(run, coupled, groups) for run in (first, second))
    ours, theirs = one.moments, other.moments
    # A relative error in the second covariance moves the ratios as the opposite one in the first does. So with the
    # covariances M₁ and M₂, a group's deviations D₁ and D₂ count as D₁ − T D₂ Tᵀ, where T = M₁^½ M₂^−½.
    transport = ours.covariance_operator.root() @ _inverse_root(theirs.covariance_operator)
    if coupled:
        transported = transport.matrix @ theirs.covariance_errors @ transport.matrix.T
    else:
        transported = transport.array**2 * theirs.covariance_errors
    moments = replace(
        ours,
        mean_errors=ours.mean_errors - theirs.mean_errors,
        covariance_errors=ours.covariance_errors - transported,
    )
    errors = EndErrors(one.errors.rough_step_bias + other.errors.rough_step_bias)
    return one.with_statistics(moments, errors), other.estimate


def _inverse_root(covariance: Operator) -> Operator:
    values, axes = covariance.eigen()
    return axes.operator(np.divide(1, np.sqrt(values), out=np.zeros(values.size), where=values > 0))


def _is_coupled(run: Run) -> bool:
    """Return whether the end states may be correlated. Starting points of the user's own may make them so."""
    return not run.estimate.is_diagonal or (run.start.ndim == 2 and run.estimate.mean.size <= 128)


def _with_end_moments(run: Run, coupled: bool, groups: int) -> Run:
    if run.final is None:
        raise InputError("The run did not keep its end states. Repeat it with keep_final=True.")
    if isinstance(run.errors, NoLaw) and run.errors.reason in run.notes:  # The moments themselves are unsound.
        raise InputError(run.errors.reason)
    moments = _moments_of(run.final, coupled, groups)
    errors = EndErrors(run.errors.step_bias_at(run.burn_in + run.steps))
    return replace(run, shortcut=None).with_statistics(moments, errors)


def _moments_of(points: Array, coupled: bool, groups: int) -> Moments:
    if coupled:
        require_memory(32 * groups * points.shape[1] ** 2, "The covariance of the end states")
    edges = even_edges(len(points), groups)
    parts = np.split(points, edges[1:-1])
    means = np.array([part.mean(axis=0) for part in parts])
    deviations = (part - mean for part, mean in zip(parts, means, strict=True))
    covariances = [part.T @ part / len(part) if coupled else np.square(part).mean(axis=0) for part in deviations]
    return combine_groups(means, np.array(covariances), np.diff(edges))
