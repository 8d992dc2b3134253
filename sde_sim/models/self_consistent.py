"""The SDE whose preconditioner is the one that the real optimizer settles at, Q = 1 / (√v + eps)."""

from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.laws.provenance import Provenance
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic

from .checkpoint import checkpoint_notes
from .prediction.dead import where_dead_weights_rest
from .prediction.settling import settle_in_range

_LEAST_SHARE = 0.9  # of predict's variance
_TOO_NARROW = (
    "In some direction the gradient has little noise, and the jitter of v moves the real optimizer there. This SDE "
    "holds v fixed, so it has only {share:.0%} of that variance. predict includes it."
)


def self_consistent_sde(problem: Quadratic, optimizer: Optimizer) -> OrnsteinUhlenbeck:
    problem = where_dead_weights_rest(problem, optimizer)
    state = settle_in_range(problem, optimizer)
    process = state.frozen_process()
    if state.leak is None and problem._checkpoint is None:
        return process
    law = state.law()
    notes = () if state.leak is None else _narrowness(process, law)
    notes += checkpoint_notes(problem, state.resting_gradient, law)
    return process._marked(Provenance(notes=notes), ())


def _narrowness(process: OrnsteinUhlenbeck, predicted: Gaussian) -> tuple[str, ...]:
    share = process.stationary()._covariance.seen_from(predicted._whitener()[0]).eigenvalues().min(initial=1.0)
    return (_TOO_NARROW.format(share=max(share, 0.0)),) if share < _LEAST_SHARE else ()
