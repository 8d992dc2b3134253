"""Simulating the nonlinear Adam SDE, on the optimizer's kernels."""

import math

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.models import NonlinearSDE
from sde_sim.models.prediction.balance import Landscape
from sde_sim.models.prediction.frozen import frozen_process
from sde_sim.optimizers.rule import Coefficients

from .arguments import Options
from .backends.training_protocol import Training
from .execution import execute
from .plan import Request
from .run import Run
from .training import runaway_distance, training_backend
from .training_plan import default_sde_length, gradient_step, plan_training

_FORGOTTEN = 40  # time constants, after which γ₁ and γ₂ are 1 to rounding


def simulate_nonlinear(process: NonlinearSDE, start: Array, request: Request, options: Options) -> Run:
    if request.method != "euler":
        raise InputError('The "nonlinear" model has no exact transition. Use method="euler".')
    problem, lr = process.problem, process.optimizer.lr
    landscape = Landscape(problem, process.optimizer)
    c, balance = landscape.rule, landscape.balance(noise_only=True)
    length = request.dt / lr if request.dt else default_sde_length(landscape, balance)
    # The heavy-ball chain is stable, and biased, as Euler-Maruyama is with this shorter step.
    equivalent = lr * length * math.tanh(c.m_take * length / 2)
    stand_in = frozen_process(landscape, balance.preconditioner, balance.mean, balance.noise)
    if equivalent >= stand_in.max_stable_dt:
        raise InputError(
            f"dt = {lr * length:g} is past the stability limit for this process. "
            f"Any dt below {stand_in.max_stable_dt:.6g} is stable."
        )
    resting = 0.0 if problem.center is None else balance.gradient - c.l2 * problem.center
    plan = plan_training(
        landscape,
        stand_in,
        request,
        length,
        start=start,
        gradient=gradient_step(landscape, resting, length),
        own_dt=request.dt or lr * length,
        euler_equivalent=equivalent,
    )

    def coefficients(first: int, steps: int) -> Coefficients:
        steady = first * length * min(c.m_take, c.v_take) > _FORGOTTEN
        return process._coefficients(first + np.arange(1.0, 2 if steady else steps + 1), length)

    training = Training(
        coefficients=coefficients,
        sde_length=length,
        examples=problem._examples,
        batch_size=process.optimizer.batch_size,
        full_matrix=False,
        runaway=runaway_distance(landscape, start),
        cause="The step is too long for the noise along the way, or eps is 0. Lower dt, or use run_optimizer.",
    )
    return execute(plan, training_backend(training, options), options, "euler")
