"""From what a caller gives to paths that can leave."""

import math
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.integrate.array_paths import ArrayPaths
from sde_sim.integrate.backends.numba.ensemble import Compiled, FusedLeavers, Walls
from sde_sim.integrate.driver import Block
from sde_sim.integrate.events import Ball, Box, Region
from sde_sim.integrate.sde import Diffusion, Fields, Function, Takes, step_bias
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.linalg import as_operator
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.schedule import Schedule
from sde_sim.optimizers.spec import OptimizerSpec
from sde_sim.problems import Objective, Problem, Quadratic
from sde_sim.problems.objective import ObjectiveLoss

from .leavers import OVERHEAD, Leavers, OptimizerLeavers, ProcessLeavers
from .passage import Escaping

# Costs are in diagonal updates, about a nanosecond each.
_FUSED = 2  # for a coordinate
_COMPILED_CALL = 60
_NUMPY = 40  # for a coordinate
_PYTHON_CALL = 4000
_ENDLESS = 2**62


def loss_of(loss: Quadratic | Objective | None, start: Array) -> Problem | None:
    if isinstance(loss, Objective):
        return ObjectiveLoss(loss, start)
    if loss is not None and not isinstance(loss, Quadratic):
        raise InputError(f"loss must be a Quadratic or an Objective, not a {type(loss).__name__}.")
    if loss is not None and loss.dim != start.shape[-1]:
        raise InputError(f"The loss has d = {loss.dim:,}, and the process {start.shape[-1]:,} coordinates.")
    return None if loss is None else loss._loss


@dataclass(frozen=True, eq=False)
class Stepping:
    """A process and its step."""

    fields: Fields
    mixing: Array | None  # for correlated noise, whose sources the fields' spread then counts
    dt: float
    exact: bool = False

    def spreads(self, points: Array) -> Array:
        return self.fields.spreads(points) if self.mixing is None else np.ones((len(points), self.mixing.shape[1]))

    def time_bias(self, points: Array, mean_steps: float) -> float:
        """Roughly, and relative. A step changes the temperature, and a barrier's height multiplies that."""
        bias = step_bias(self.fields.drift, self.spreads, points, self.dt, coupled=self.fields.coupled)
        return bias * (1 + (not self.exact) * math.log1p(2 * bias * mean_steps))


def stepping(process: Diffusion | OrnsteinUhlenbeck, start: Array, dt: float) -> Stepping:
    if isinstance(process, Diffusion):
        return Stepping(Fields.of(process, start), None, dt)
    if process.multiplicities is not None:
        raise InputError("A spectrum's nodes each stand for many coordinates, and only one of them would be watched.")
    if dt >= process.max_stable_dt:
        raise InputError(
            f"dt = {dt:g} is past the stability limit. Any dt below {process.max_stable_dt:.6g} is stable."
        )
    if process.is_diagonal:
        # With these coefficients, an Euler step is the exact one.
        step = process.transition(dt)
        process = OrnsteinUhlenbeck(-step.change / dt, np.sqrt(step.covariance / dt), step.offset / dt)
    noise = as_operator(process.diffusion)
    noise = noise @ noise.T
    mixing = None if noise.is_uncorrelated(1e-10) else process.diffusion
    as_functions = Diffusion(_linear(process), np.sqrt(noise.diagonal()), dim=len(process.drift))
    return Stepping(Fields.of(as_functions, start), mixing, dt, exact=process.is_diagonal)


def _linear(process: OrnsteinUhlenbeck) -> Function:
    drift = np.array(process.drift)
    forcing = np.array(process.forcing)
    if drift.size == 1:
        rate = drift.item()
        push = forcing.item()
        return lambda x: push - rate * x
    return (lambda x: forcing - drift * x) if drift.ndim == 1 else (lambda x: forcing - drift @ x)


def _walls(region: Region, size: int) -> Walls | None:
    if isinstance(region, Box):
        return Walls(region.axes, region.levels, np.zeros(size), 0.0)
    if isinstance(region, Ball):
        return Walls(np.zeros(0, np.int64), np.zeros(0), region.centre, region.radius)
    return None


def process_escaping(
    steps: Stepping, region: Region, starts: Array, rng: np.random.Generator, threads: int
) -> Escaping:
    paths, size = starts.shape
    margins = np.reciprocal(1 - rng.random(paths))
    key = int(rng.integers(2**64, dtype=np.uint64))
    walls = _walls(region, size)
    if walls is not None and steps.mixing is None and (compiled := Compiled.of(steps.fields)):

        def fused(block: Block) -> Leavers:
            return FusedLeavers(compiled, steps.dt, starts[block.paths], block, key, walls, margins[block.paths])

        return Escaping(fused, "numba", _FUSED * size + _COMPILED_CALL * steps.fields.coupled, workers=threads)
    calls = sum(field.takes is not Takes.ENTRIES for field in steps.fields.varying) + _python_calls(region)
    cost = _NUMPY * size + _PYTHON_CALL * calls
    leavers = ProcessLeavers(
        region,
        starts,
        cost,
        drift=steps.fields.drift,
        spreads=steps.spreads,
        mixing=steps.mixing,
        dt=steps.dt,
        margins=margins,
        rng=rng,
    )
    return Escaping(lambda _: leavers, "arrays", cost, OVERHEAD)


def _python_calls(region: Region) -> int:
    problem = getattr(region, "problem", None)
    return 2 * (isinstance(problem, ObjectiveLoss) and not problem.objective.vectorised)


def optimizer_escaping(
    given: Quadratic | Objective,
    problem: Problem,
    optimizer: Optimizer,
    region: Region,
    starts: Array,
    rng: np.random.Generator,
) -> Escaping:
    paths, size = starts.shape
    training = OptimizerSpec.of(
        Schedule(optimizer), _ENDLESS, cause="Lower lr, or check that the gradients are finite."
    )
    block = Block(slice(0, size), np.array([0, paths]))
    draws = 1 if isinstance(given, Quadratic) and given._examples is None else optimizer.batch_size
    cost = (draws + 1) * (_NUMPY * size + _PYTHON_CALL * (isinstance(given, Objective) and not given.vectorised))
    leavers = OptimizerLeavers(region, ArrayPaths(problem, optimizer.batch_size, training, starts, block, rng), cost)
    return Escaping(lambda _: leavers, "arrays", cost, OVERHEAD)
