"""Lengths for shuffled epochs, whose law repeats with each epoch and is narrower than with replacement."""

import math
from dataclasses import replace

from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.models.prediction.balance import Landscape
from sde_sim.optimizers.batches import Epoch

from .chain import Chain
from .lengths import Lengths, stride_within

_V_MEMORIES = 2  # a young v jitters more than a settled one, for about this many


def in_whole_epochs(lengths: Lengths, epoch: Epoch | None, *, may_lengthen: bool = False) -> Lengths:
    """A stride that shares no factor with the epoch meets each of its steps once in a period of stride epochs."""
    if epoch is None:
        return lengths
    longest = stride_within(lengths.steps // epoch.steps, lengths.stride)
    # Odd as well, since a sign may swing with period two.
    stride = next(each for each in range(longest, 0, -1) if math.gcd(each, 2 * epoch.steps) == 1)
    period = stride * epoch.steps
    steps = lengths.steps
    if may_lengthen:
        steps += -steps % (2 * period)  # so that each half of the run has whole periods too
    return replace(lengths, steps=steps, stride=stride, period=period)


def narrowed(chain: Chain, landscape: Landscape, epoch: Epoch) -> tuple[Chain, int]:
    """The chain with about the least variance that shuffling leaves, and the steps by which that delays it.

    What is left of the start is measured against that variance. The first steps may spread the paths as far as
    independent batches would, and that has to be forgotten too.
    """
    slowest = float(chain.decays().min())
    form = landscape.form
    # A slow mode sees only the bridge that an epoch's noise makes, and momentum smooths a short bridge further.
    share = min(slowest * epoch.steps / 3, 1.0) * min((1 - form.m_keep) * epoch.steps / 4, 1.0)
    shrinkage = -math.log(share) / 2
    delay = shrinkage / slowest
    if landscape.optimizer.adaptive:
        delay += (_V_MEMORIES + shrinkage) / form.v_take
    process = chain.process
    quieter = OrnsteinUhlenbeck(process.drift, math.sqrt(share) * process.diffusion, process.forcing)
    return replace(chain, process=quieter), math.ceil(min(delay, 1e18))
