"""Iterating the balance and the fluctuations about it until they agree."""

from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError, OutOfRangeError
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, Provenance, wrap_gaussian
from sde_sim.laws.linear_process import DENSE_COPIES, LinearProcess
from sde_sim.linalg import Diagonal
from sde_sim.optimizers import Optimizer, OptimizerSettings, Theory, unwrap_optimizer
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic
from sde_sim.theory.assembly import require_confinement
from sde_sim.theory.caveats import checkpoint_notes, emit_warnings, with_provenance

from .error_terms import remainders_of, require_in_range, require_small_leak, require_small_remainders
from .fixed_point import FixedPoint, RegularisedQuadratic, frozen_process, require_weights
from .inactive import LivePart
from .linearised import Fluctuations, fluctuations
from .second_order import Leak, leak_of
from .shuffled import ShuffledStep

_TOLERANCE = 1e-6
_MOST_ROUNDS = 100


@dataclass(frozen=True, eq=False)
class Settled:
    landscape: RegularisedQuadratic
    balance: FixedPoint
    fluctuations: Fluctuations
    leak: Leak | None = None

    @property
    def resting_gradient(self) -> Array:
        """The loss's own, without any ℓ2 term."""
        return self.balance.gradient - self.landscape.l2 * self.balance.mean

    def law(self) -> GaussianLaw:
        mean = self.balance.mean
        covariance = (self.leak or self.fluctuations).covariance
        if covariance.is_diagonal or not self.balance.noise.is_singular():
            return GaussianLaw(mean, covariance)
        # This process has the same slow directions, so it knows how much of a variance is rounding.
        similar = self.frozen_process()
        return similar.law_without_rounding(mean, covariance, similar.drift_formulas.lyapunov)

    def frozen_process(self) -> LinearProcess:
        balance = self.balance
        return frozen_process(self.landscape, Diagonal(balance.preconditioner), balance.mean, balance.noise)


def predict(problem: Quadratic, optimizer: Optimizer) -> Gaussian:
    """The law that the real optimizer settles at, with its momentum and finite step size.

    With G = H (plus λI for an ℓ2 term), S = C/b and mean gradient ḡ, the second moment settles at
    v = diag S + ḡ² + diag(G M G). The covariance M solves the Lyapunov equation of one step, linearised
    in (x, m, v). The two are iterated until they agree. With collinear features, the noise that the jitter of v
    leaks into quiet directions is then added. Where that picture fails, it raises `OutOfRangeError`.
    With `sampling="shuffle"`, the law is the average over an epoch's steps.

    >>> from sde_sim import AdamW, lemma4
    >>> problem, optimizer = Quadratic.from_diagonal([1.0]), AdamW(weight_decay=0.1, batch_size=64)
    >>> (predict(problem, optimizer).variances / lemma4(problem, optimizer).variances).round(1)
    array([8.7])
    """
    return wrap_gaussian(emit_warnings(predicted_law(unwrap_quadratic(problem), unwrap_optimizer(optimizer))))


def predicted_law(problem: QuadraticLoss, optimizer: OptimizerSettings) -> GaussianLaw:
    """`predict`, with its notes left unspoken."""
    optimizer.require(Theory.PREDICTION)
    require_weights(problem, optimizer)
    return with_provenance(_predicted_law, problem, optimizer)


def _predicted_law(problem: QuadraticLoss, optimizer: OptimizerSettings) -> GaussianLaw:
    part = LivePart(problem, optimizer)
    state = settle_in_range(part.problem, part.optimizer)
    law = part.whole_law(state.law())
    notes = checkpoint_notes(problem, part.among_all(state.resting_gradient), law)
    return law.with_provenance(Provenance(notes=part.notes + notes), ())


def gradient_at_location(problem: QuadraticLoss, optimizer: OptimizerSettings) -> Array | float:
    """Zero at a minimum. At a center, the gradient that balances the weight decay there."""
    if problem.center is None or not (optimizer.weight_decay * problem.center).any():
        return 0.0
    if not optimizer.theories:
        raise InputError(
            f"A center is where the gradient balances the weight decay, and that gradient is not known for "
            f"{optimizer.title}. Set weight_decay to 0, or give a minimum: for a problem p, "
            "Quadratic.from_matrix(p.hessian, noise=p.noise, minimum=p.center) takes the center for one."
        )
    if not optimizer.decoupled:
        return -optimizer.weight_decay * problem.center
    part = LivePart(problem, optimizer)
    return part.among_all(settle(part.problem, part.optimizer).balance.gradient)


def settle_in_range(problem: QuadraticLoss, optimizer: OptimizerSettings) -> Settled:
    state = settle(problem, optimizer)
    require_in_range(state.landscape, state.balance, state.fluctuations)
    if (step := _shuffled_step(state.landscape, state.balance)) is not None:
        remainders = remainders_of(step)
        require_small_remainders(state.landscape, state.balance, state.fluctuations, remainders)
        return replace(state, leak=remainders.leak)
    leak = leak_of(state.landscape, state.balance, state.fluctuations)
    if leak is not None:
        require_small_leak(state.balance, state.fluctuations, leak)
    return replace(state, leak=leak)


def _shuffled_step(landscape: RegularisedQuadratic, balance: FixedPoint) -> ShuffledStep | None:
    """None where the batches are independent. An epoch of one batch has no noise, so that holds there too."""
    epoch = landscape.epoch
    return ShuffledStep(landscape, balance, epoch) if epoch and epoch.steps_per_epoch > 1 else None


def settle(problem: QuadraticLoss, optimizer: OptimizerSettings) -> Settled:
    landscape = RegularisedQuadratic(problem, optimizer)
    require_confinement(problem, optimizer)
    if not landscape.curvature.is_diagonal:
        what = f"A dense prediction with d = {problem.dim:,}"
        require_memory(8 * DENSE_COPIES * (3 * problem.dim) ** 2, what, "Pass the Hessian's diagonal")
    balance = landscape.balance()
    swing = None
    before = np.zeros(problem.dim)
    for _ in range(_MOST_ROUNDS):
        edge = landscape.edge(balance.preconditioner)
        if edge.max() >= 1 or landscape.shrink.max() >= 2:
            raise OutOfRangeError(
                f"lr = {optimizer.lr:g} is past the edge of stability for {optimizer.title} here, so the paths "
                "diverge. Lower lr."
            )
        step = _shuffled_step(landscape, balance)
        found = fluctuations(landscape, balance) if step is None else step.fluctuations()
        variances = found.covariance.diagonal()
        if not variances.max() < 1e100:
            break
        if balance.converged and (np.abs(variances - before) <= _TOLERANCE * variances + 1e-14 * variances.max()).all():
            return Settled(landscape, balance, found)
        if swing is None:
            swing = np.maximum(balance.second_moment - balance.noise.diagonal() - balance.gradient**2, 0)
        # Newton's step for one coordinate: the swing falls as v rises, the more steeply the nearer the edge.
        slope = balance.share(found.swing) / (2 * (1 - edge)) * optimizer.adaptive
        swing = swing + (found.swing + found.overlap - swing) / (1 + slope)
        before = variances
        balance = landscape.balance(
            swing=swing,
            spread=found.covariance,
            bias=found.bias,
            tilt=found.tilt,
            start=balance.second_moment,
            tolerance=1e-8,
        )
    require_in_range(landscape, balance, found)
    raise OutOfRangeError(
        "The prediction does not converge: the gradient noise and the spread of the paths feed each other. "
        "Lower lr, or measure with run_optimizer."
    )
