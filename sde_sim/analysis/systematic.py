"""The two errors of a run that more paths do not shrink: the step's bias, and what is left of the start.

Both are worked out from the simulated process. They only ever widen an interval; no estimate is corrected.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.transition import decay_integral
from sde_sim.simulation.plan import Plan


def settled_laws(plan: Plan, modes: slice = slice(None)) -> tuple[Gaussian, Gaussian]:
    """Where the SDE settles and where the simulated chain does, in the plan's coordinates."""
    if plan.never_settles:
        raise InputError(f"{plan.never_settles} Read this run from its trajectories or its end states.")
    process, dt = plan.process._modes(modes), plan.biasing_dt(modes)
    continuous = process.stationary()
    return continuous, process._settled(dt) if np.any(dt) else continuous


def whitener(law: Gaussian) -> tuple[Array, Array]:
    """W with Wᵀ M W = I on the law's support, and a basis of the pinned directions."""
    values, basis = law._axes
    basis = np.eye(values.size) if basis is None else basis
    return basis[:, values > 0] / np.sqrt(values[values > 0]), basis[:, values == 0]


@dataclass(frozen=True)
class Transient:
    """What the start leaves in a run's averages, in the chain's standard deviations and variances."""

    shift: float  # of the mean
    excess: float  # variance added by the moving mean
    deficit: float  # variance not yet built up

    @property
    def size(self) -> float:
        return max(self.shift, self.excess, self.deficit)

    def burn_in_for(self, target: float, plan: Plan) -> int:
        """About the burn-in that would bring this down to the target."""
        slowest = plan.decays().min()
        return max(plan.burn_in, plan.delay) + math.ceil((1 + math.log(max(self.size / target, 1.0))) / slowest)


def transient(plan: Plan, *, mode_by_mode: bool) -> Transient:
    """The shift is the mean's in its worst direction, or with `mode_by_mode` in its worst independent mode."""
    linear = _linear_transient(replace(plan, burn_in=max(plan.burn_in - plan.delay, 0)), mode_by_mode)
    if plan.burn_in >= plan.delay:
        return linear
    # Until the delay is over, the paths may as well be where they started.
    early = min((plan.delay - plan.burn_in) / plan.steps, 1)
    first = _linear_transient(replace(plan, burn_in=0, steps=1), mode_by_mode)
    return Transient(linear.shift + early * first.shift, linear.excess + early * first.excess, linear.deficit + early)


def _linear_transient(plan: Plan, mode_by_mode: bool) -> Transient:
    if not plan.process.is_diagonal:
        return _dense_transient(plan)
    size = len(plan.process.drift)
    parts = np.array([_modal_transient(plan, modes) for modes in slices(size)])
    shift, _, excess, deficit = parts.max(axis=0)
    return Transient(shift if mode_by_mode else math.sqrt(parts[:, 1].sum()), excess, deficit)


def _modal_transient(plan: Plan, modes: slice) -> tuple[float, float, float, float]:
    chain, change = settled_laws(plan, modes)[1], plan.transition(modes).change
    moving = chain.variances > 0
    offsets = np.atleast_2d(np.abs(plan.start[..., modes] - chain.mean)).max(axis=0)[moving]
    offsets /= np.sqrt(chain.variances[moving])
    decays = -np.log1p(np.maximum(change * (2 + change), -1 + 1e-15))[moving] / 2

    def averaged(rates: Array) -> Array:
        """The mean of exp(−rate k) over the sampled steps."""
        geometric_sum = decay_integral(rates, plan.steps) / decay_integral(rates, 1)
        return np.exp(-rates * (plan.burn_in + 1)) * geometric_sum / plan.steps

    shifts, deficits = offsets * averaged(decays), averaged(2 * decays)
    return shifts.max(initial=0), shifts @ shifts, (offsets**2 * deficits).max(initial=0), deficits.max(initial=0)


def _dense_transient(plan: Plan) -> Transient:
    """Whitened by the chain's law, Φ is a contraction. So each stretch of steps is bounded by its first."""
    chain, change = settled_laws(plan)[1], plan.transition().change
    whiten = whitener(chain)[0]
    if whiten.size == 0:
        return Transient(0.0, 0.0, 0.0)
    offsets = np.atleast_2d(plan.start - chain.mean).T
    memory = np.hstack([chain.covariance @ whiten, offsets])  # Φᵏ times M^½ and the offsets
    power, remaining = change, plan.burn_in + 1
    while remaining:
        if remaining & 1:
            memory = memory + power @ memory
        power, remaining = 2 * power + power @ power, remaining >> 1
    sums, covered, length, power = np.zeros(3), 0, 1, change
    while covered < plan.steps:
        whitened = whiten.T @ memory
        shift = np.linalg.norm(whitened[:, whiten.shape[1] :], axis=0).max()
        terms = np.array([shift, shift**2, np.linalg.norm(whitened[:, : whiten.shape[1]], 2) ** 2])
        if terms.max() < 1e-6:
            break
        sums += min(length, plan.steps - covered) * terms
        memory, power = memory + power @ memory, 2 * power + power @ power
        covered, length = covered + length, 2 * length
    return Transient(*(sums / plan.steps))
