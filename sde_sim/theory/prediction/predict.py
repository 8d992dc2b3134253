"""Iterating the balance and the fluctuations about it until they agree."""

from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError, OutOfRangeError
from sde_sim.laws.gaussian import Gaussian, GaussianLaw, Provenance, wrap_gaussian
from sde_sim.laws.linear_process import DENSE_COPIES, LinearProcess
from sde_sim.linalg import Diagonal, as_operator
from sde_sim.optimizers import Optimizer, OptimizerSettings, Theory, unwrap_optimizer
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic
from sde_sim.problems.least_squares import Examples
from sde_sim.theory.assumptions import checkpoint_notes, emit_warnings, require_confinement, with_provenance

from .error_terms import remainders_of, require_in_range, require_small_leak, require_small_remainders
from .fixed_point import FixedPoint, RegularisedQuadratic, frozen_process, require_weights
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
    part = ActiveProblem(problem, optimizer)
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
    part = ActiveProblem(problem, optimizer)
    return part.among_all(solve_stationary_state(part.problem, part.optimizer).balance.gradient)


def settle_in_range(problem: QuadraticLoss, optimizer: OptimizerSettings) -> Settled:
    state = solve_stationary_state(problem, optimizer)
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


def solve_stationary_state(problem: QuadraticLoss, optimizer: OptimizerSettings) -> Settled:
    landscape = RegularisedQuadratic(problem, optimizer)
    require_confinement(problem, optimizer)
    if not landscape.curvature.is_diagonal:
        what = f"A dense prediction with d = {problem.dim:,}"
        require_memory(8 * DENSE_COPIES * (3 * problem.dim) ** 2, what, "Pass the Hessian's diagonal")
    balance = landscape.solve_fixed_point()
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
        slope = balance.fraction_of_v(found.swing) / (2 * (1 - edge)) * optimizer.adaptive
        swing = swing + (found.swing + found.overlap - swing) / (1 + slope)
        before = variances
        balance = landscape.solve_fixed_point(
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


def inactive_weights(problem: QuadraticLoss) -> Array:
    """A floor that was put under their curvature does not bring a center's weights to life."""
    curvature = problem.curvature.given if problem.is_center else problem.hessian.array
    flat = np.abs(curvature).reshape(len(curvature), -1).max(axis=1)
    noise = problem.noise_covariance.diagonal()
    rounding = 0.0 if problem.hessian.is_diagonal else flat.size * EPSILON
    return (flat <= rounding * flat.max()) & (noise <= rounding * noise.max())


def with_inactive_weights_at_rest(problem: QuadraticLoss, optimizer: OptimizerSettings) -> QuadraticLoss:
    """No gradient can balance their decay, so a center has them at zero."""
    decaying = inactive_weights(problem) & (optimizer.weight_decay > 0)
    if not problem.is_center or not decaying.any():
        return problem
    return replace(problem, location=frozen(np.where(decaying, 0.0, problem.location)))


class ActiveProblem:
    """A problem and an optimizer without those weights, which act on no other."""

    def __init__(self, problem: QuadraticLoss, optimizer: OptimizerSettings) -> None:
        dead = inactive_weights(problem)
        if dead.all():
            raise InputError("The problem has no curvature and no noise, so there is nothing to predict.")
        self._live = np.flatnonzero(~dead)
        self._resting = np.where(optimizer.weight_decay > 0, 0.0, problem.location)
        self.problem = problem
        self.optimizer = optimizer
        self.notes: tuple[str, ...] = ()
        if dead.any():
            self.problem = self._restricted(problem)
            self.optimizer = optimizer.with_settings(
                **{name: getattr(optimizer, name)[self._live] for name in optimizer.per_coordinate}
            )
        if optimizer.adaptive and not optimizer.decoupled and (dead & (optimizer.weight_decay > 0)).any():
            self.notes = (
                f"Weights with no curvature and no noise ({dead.sum():,} here) are given no variance. "
                f"{optimizer.label} may keep them rattling within about lr of zero.",
            )

    def _entries(self, array: Array) -> tuple[Array, ...]:
        return np.ix_(*[self._live] * array.ndim)

    def _restricted(self, problem: QuadraticLoss) -> QuadraticLoss:
        hessian = frozen(problem.hessian.array[self._entries(problem.hessian.array)])
        examples = problem.examples
        return replace(
            problem,
            noise=None if problem.noise is None else problem.noise[self._entries(problem.noise)],
            curvature=problem.curvature.from_given(hessian, "abs", None),
            location=problem.location[self._live],
            examples=examples and Examples(examples.features[:, self._live], examples.targets),
        )

    def among_all(self, values: Array, others: Array | float = 0.0) -> Array:
        """A vector or a matrix over the live weights, with `others` for the dead ones."""
        if len(values) == self._resting.size:
            return values
        whole = np.full((self._resting.size,) * values.ndim, others)
        whole[self._entries(values)] = values
        return whole

    def whole_law(self, law: GaussianLaw) -> GaussianLaw:
        """Decay takes a dead weight to zero. Without decay it stays where it is."""
        if law.mean.size == self._resting.size:
            return law
        covariance = as_operator(self.among_all(law.covariance.array))
        return GaussianLaw(self.among_all(law.mean, self._resting), covariance)
