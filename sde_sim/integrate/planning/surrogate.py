"""How fast an optimizer that has a linearisation relaxes, judged from a linear chain with about the same rates.

That chain sets the default lengths, bounds what is left of the start, and weighs the control variates. It never moves
a path.

Lengths for shuffled epochs, whose law repeats with each epoch and is narrower than with replacement.
"""

import math
from dataclasses import replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.control_variates import Response
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sde_sim.linalg import Dense, Diagonal, Operator
from sde_sim.problems.batching import Epoch
from sde_sim.theory.prediction.fixed_point import FixedPoint, RegularisedQuadratic, frozen_process, push_of

from .chain import Chain
from .lengths import RunLength, thinning_within


def stand_in(landscape: RegularisedQuadratic, balance: FixedPoint, *, full_matrix: bool = False) -> Response:
    noise = balance.noise
    # Where the mean gradient fills v, moving against it shrinks v as much as m, and little pulls x back.
    free_share = np.maximum(1 - balance.share(balance.gradient**2), 1e-3)
    preconditioner: Operator = Diagonal(balance.preconditioner * free_share)
    if full_matrix:
        rest = np.maximum(balance.second_moment - noise.diagonal(), 0)
        values, axes = Dense((noise + Diagonal(rest)).matrix).eigen()
        preconditioner = axes.operator(1 / landscape.form.denominator(np.maximum(values, 1e-100)))
    if balance.held:  # at the edge of stability the paths move even without noise
        noise = noise + Diagonal(balance.second_moment)
    return response_of(landscape, preconditioner, balance.mean, noise)


def response_of(landscape: RegularisedQuadratic, preconditioner: Operator, mean: Array, noise: Operator) -> Response:
    return Response(frozen_process(landscape, preconditioner, mean, noise), push_of(landscape, preconditioner))


def chain_of(
    landscape: RegularisedQuadratic,
    process: OrnsteinUhlenbeck,
    start: Array,
    length: float = 1.0,
    euler_equivalent: float = 0.0,
) -> Chain:
    """For steps that are `length` optimizer steps long. Nothing relaxes faster than the momentum forgets."""
    step_size = length * min(landscape.optimizer.lr, (1 - landscape.form.beta1) / 2 / process.rates.min())
    return Chain(process=process, start=start, method="exact", step_size=step_size, euler_equivalent=euler_equivalent)


def settling_steps(landscape: RegularisedQuadratic, balance: FixedPoint, start: Array) -> int:
    """How long an adaptive optimizer takes to become the linear process.

    It moves at most about lr a step, and its second moment has to forget the gradients of the way.
    """
    if not landscape.optimizer.adaptive:
        return 0
    offsets = np.atleast_2d(start - balance.mean)
    initial = np.square(landscape.curvature.apply(offsets) + balance.gradient).max(axis=0)
    moving = np.maximum(balance.second_moment - balance.noise.diagonal(), 0)
    # Only a bias correction makes v right from the first steps.
    unbuilt = float(landscape.optimizer._moment_coefficients(1.0).v_scale == 1)
    mismatch = balance.share(initial + moving).max() + unbuilt
    # Under decoupled decay the mean follows v, and the mean gradient that it then meets feeds v in turn.
    pull = balance.share(balance.gradient**2)
    row_sums = np.abs(landscape.curvature.array).reshape(pull.size, -1).sum(axis=1)
    stiffness = row_sums * balance.preconditioner
    hold = stiffness + landscape.decay
    feedback = np.divide(pull * stiffness, hold, out=np.zeros(hold.size), where=hold > 0).max()
    lever = np.sqrt(pull / np.maximum(landscape.rates * stiffness, 1e-12) / np.maximum(1 - pull, 1e-6)).max()
    forgetting = math.log1p(10 * mismatch * (1 + 10 * lever)) / (landscape.form.square_weight * max(1 - feedback, 1e-4))
    return math.ceil(min(2 * np.abs(offsets / landscape.rates).max() + forgetting, 1e18))


_V_MEMORIES = 2  # a young v jitters more than a settled one, for about this many


def in_whole_epochs(lengths: RunLength, epoch: Epoch | None, *, may_lengthen: bool = False) -> RunLength:
    """A stride that shares no factor with the epoch meets each of its steps once in a period of stride epochs."""
    if epoch is None:
        return lengths
    longest = thinning_within(lengths.steps // epoch.steps, lengths.thinning)
    # Odd as well, since a sign may swing with period two.
    thinning = next(each for each in range(longest, 0, -1) if math.gcd(each, 2 * epoch.steps) == 1)
    period = thinning * epoch.steps
    steps = lengths.steps
    if may_lengthen:
        steps += -steps % (2 * period)  # so that each half of the run has whole periods too
    return replace(lengths, steps=steps, thinning=thinning, period=period)


def narrowed(chain: Chain, landscape: RegularisedQuadratic, epoch: Epoch) -> tuple[Chain, int]:
    """The chain with about the least variance that shuffling leaves, and the steps by which that delays it.

    What is left of the start is measured against that variance. The first steps may spread the paths as far as
    independent batches would, and that has to be forgotten too.
    """
    slowest = float(chain.decays().min())
    form = landscape.form
    # A slow mode sees only the bridge that an epoch's noise makes, and momentum smooths a short bridge further.
    share = min(slowest * epoch.steps / 3, 1.0) * min((1 - form.beta1) * epoch.steps / 4, 1.0)
    shrinkage = -math.log(share) / 2
    delay = shrinkage / slowest
    if landscape.optimizer.adaptive:
        delay += (_V_MEMORIES + shrinkage) / form.square_weight
    process = chain.process
    quieter = OrnsteinUhlenbeck(process.drift, math.sqrt(share) * process.diffusion, process.forcing)
    return replace(chain, process=quieter), math.ceil(min(delay, 1e18))
