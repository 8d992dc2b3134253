"""The nonlinear Adam SDE, which is a rule of its own on the optimizers' kernels."""

import math
from dataclasses import replace
from functools import partial

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.linalg import Diagonal
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.theory.models import NonlinearSDE
from sde_sim.theory.prediction.fixed_point import FixedPoint, RegularisedQuadratic

from .control_trial import may_control, shortened
from .control_variates import Response
from .dynamics.optimizer import OptimizerDynamics, runaway_distance, update_cost
from .options import Options
from .planning.lengths import Request, RunLength
from .planning.surrogate import chain_of, response_of
from .systematic_errors import LinearErrors

_BIAS = 0.01  # of the fastest mode's variance, at the default step
_MEMORY = 0.25  # the most that a default step takes of the momentum's time constant


def nonlinear_dynamics(
    process: NonlinearSDE, start: Array, request: Request, options: Options
) -> tuple[OptimizerDynamics, RunLength]:
    if request.method != "euler":
        raise InputError('The "nonlinear" model has no exact transition. Use method="euler".')
    problem = process.problem
    optimizer = process.optimizer
    landscape = RegularisedQuadratic(problem, optimizer)
    balance = landscape.balance(noise_only=True)
    length = request.dt / optimizer.lr if request.dt else _default_length(landscape, balance)
    # The heavy-ball chain is stable, and biased, as Euler-Maruyama is with this shorter step.
    equivalent = optimizer.lr * length * math.tanh(landscape.form.grad_weight * length / 2)
    response = response_of(landscape, Diagonal(balance.preconditioner), balance.mean, balance.noise)
    similar = response.process
    similar._require_stationary()
    if equivalent >= similar.max_stable_dt:
        raise InputError(
            f"dt = {optimizer.lr * length:g} is past the stability limit for this process. "
            f"Any dt below {similar.max_stable_dt:.6g} is stable."
        )
    chain = chain_of(landscape, similar, start, length, equivalent)
    pace = replace(chain.pace(), cost=update_cost(problem, optimizer.batch_size, sde=True))
    if request.steps is None:
        pace.require_affordable("Give steps, or raise lr or weight_decay")
    lengths = chain.lengths(pace, request)

    def dynamics_for(lengths: RunLength, response: Response | None) -> OptimizerDynamics:
        training = OptimizerSpec(
            rule=process._rule(),
            coefficients=partial(process._coefficients, length),
            steps=lengths.burn_in + lengths.steps,
            scale=optimizer._scale,
            decay=optimizer._decay,
            runaway=runaway_distance(problem, optimizer, start),
            cause="The step is too long for the noise along the way, or eps is 0. Lower dt, or use run_optimizer.",
        )
        dynamics = OptimizerDynamics(
            problem,
            optimizer,
            training,
            options,
            start=start,
            thinning=lengths.thinning,
            resting_gradient=0.0 if problem.center is None else balance.gradient - landscape.l2 * problem.center,
            errors=LinearErrors(chain),
            sde_length=length,
            response=response,
        )
        dynamics.description = replace(dynamics.description, dt=request.dt or optimizer.lr * length)
        return dynamics

    if may_control(problem, request, pace) and (fewer := shortened(lengths, dynamics_for(lengths, response), options)):
        return dynamics_for(fewer, response), fewer
    return dynamics_for(lengths, None), lengths


def _default_length(landscape: RegularisedQuadratic, balance: FixedPoint) -> float:
    """In optimizer steps. Momentum smooths the noise, so the variance's bias is of second order."""
    grad_weight = landscape.form.grad_weight
    fastest = landscape.stiffness(landscape.rates * balance.preconditioner).max() + landscape.shrink.max()
    accurate = math.sqrt(4 * _BIAS / (max(fastest, 1e-300) * grad_weight))
    return min(accurate, _MEMORY / grad_weight)
