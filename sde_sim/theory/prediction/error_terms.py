"""What remains of the floor under shuffling beyond the linear step: the terms that are added, and the sizes of others.

A slow mode gets so little noise that a term which is nothing beside independent batches' can be most of its variance.

The range in which the linearised optimizer holds.

The limits were set on some thousands of random hostile cases. validation/prediction_range.py tests them on others.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import OutOfRangeError
from sde_sim.laws.gaussian import GaussianLaw
from sde_sim.linalg import Dense
from sde_sim.linalg.lyapunov import lyapunov_by_doubling

from .fixed_point import FixedPoint, RegularisedQuadratic
from .linearised import Fluctuations
from .second_order import Leak
from .shuffled import ShuffledStep, with_motion

_MOST_PAIRED = 2048  # examples; their pairs are enough to size a term


@dataclass(frozen=True, eq=False)
class Remainders:
    """Shares are of a variance, in the direction where they are largest."""

    leak: Leak
    pairing: float  # the share that the correlation of the examples' curvature with their gradients could move
    bite: float  # the share of its own variance that a batch loses by raising v
    influence: float  # the share of its own gradient that an example undoes, weighted by the noise that it makes
    dominance: float  # kurtosis over n: the share of a coordinate's noise that a typical noisy example makes


def remainders_of(step: ShuffledStep) -> Remainders:
    if step.landscape.optimizer.adaptive:
        step = with_motion(step)
    size = step.size
    leaked = _leaked(step)
    covariance = step.settled[:size, :size] + leaked
    lr = step.landscape.optimizer.lr
    law = GaussianLaw(step.balance.mean, Dense(lr**2 * covariance))
    whiten = lr * law.whitening().matrix

    def share(part: Array) -> float:
        return float(np.abs(Dense(part).seen_from(whiten).eigenvalues()).max(initial=0.0))

    without_w = step.steady + _settled_by_gradient_noise(step, _uncancelled(step))
    return Remainders(
        leak=Leak(law.covariance, share=share(leaked), jitter_share=share(covariance - without_w)),
        pairing=sum(share(_settled_by_gradient_noise(step, noise)) for noise in _paired_noises(step)),
        bite=_bite(step),
        influence=_influence(step),
        dominance=float(_kurtosis(step).max()) / step.epoch.examples,
    )


def _leaked(step: ShuffledStep) -> Array:
    """What w times m adds to the covariance of x.

    w weighs an epoch's steps unequally, so they no longer cancel. Summed by parts, that is each fresh change of w
    times the motion that v still remembers, which is white noise, and w times that motion, which does not build up.
    """
    size = step.size
    if not step.landscape.optimizer.adaptive:
        return np.zeros((size, size))
    last = slice(2 * size, None)
    motion = _remembered_motion(step)
    noise = np.zeros(step.change.shape)
    noise[:size, :size] = step.own_noise[last, last] * motion
    return lyapunov_by_doubling(step.change, noise)[:size, :size] + step.settled[last, last] * motion


def _remembered_motion(step: ShuffledStep) -> Array:
    """The covariance of a running sum of x's steps, decay aside, that forgets as fast as v does."""
    size = step.size
    moves = step.steady_change[:size] + np.eye(size, 2 * size) * step.landscape.shrink[:, None]
    forgetting = (step.landscape.coefficients.beta2 - 1) * np.eye(size)
    change = np.block([[step.steady_change, np.zeros((2 * size, size))], [moves, forgetting]])
    loads = np.vstack([step.steady_loads, step.steady_loads[:size]])
    return step.driven_by_gradients(change, loads)[2 * size :, 2 * size :]


def _settled_by_gradient_noise(step: ShuffledStep, noise: Array) -> Array:
    """The covariance that this white noise in the gradient gives x, with v fixed."""
    loads = step.steady_loads
    return lyapunov_by_doubling(step.steady_change, loads @ noise @ loads.T)[: step.size, : step.size]


def _uncancelled(step: ShuffledStep) -> Array:
    """The white noise that has the curvature noise's sum over an epoch."""
    return (
        -step.epoch.covariance_between_batches * (step.epoch.steps_per_epoch - 1) * step.curvature_noise(step.scatter)
    )


def _paired_noises(step: ShuffledStep) -> list[Array]:
    """One example's curvature acts on the motion that another's gradient made, or the other way about.

    The prediction takes the two for uncorrelated, and pairs each example with itself too. These are the sizes of
    those two errors, on the scale of `_uncancelled`.
    """
    chosen = slice(None, None, -(-step.epoch.examples // _MOST_PAIRED))
    features = step.examples.features[chosen]
    moves = step.examples.deviations(step.balance.mean)[chosen] @ step.response.T
    pushes = features @ moves.T
    if not pushes.any():
        return []
    scale = ((features @ step.scatter) * features).sum(axis=1).mean() / np.square(pushes).mean()
    scale *= -step.epoch.covariance_between_batches * (step.epoch.steps_per_epoch - 1) * step.landscape.optimizer.lr**2
    with_itself = features.T * np.diagonal(pushes) ** 2 @ features / (len(features) * step.epoch.examples)
    np.fill_diagonal(pushes, 0)
    with_another = features.T @ (pushes * pushes.T) @ features / len(features) ** 2
    return [scale * with_another, scale * with_itself]


def _influence(step: ShuffledStep) -> float:
    """An example's curvature also acts on the motion that its own gradient makes. Outliers do most of that."""
    features = step.examples.features
    lr = step.landscape.optimizer.lr
    own = np.abs(lr * step.epoch.covariance_between_batches * (features @ step.response.T * features).sum(axis=1))
    whiten = GaussianLaw(step.balance.mean, Dense(step.example_noise)).whitening().matrix
    deviations = step.examples.deviations(step.balance.mean) @ whiten
    return float(Dense(deviations.T * own @ deviations / len(own)).eigenvalues().max(initial=0.0))


def _kurtosis(step: ShuffledStep) -> Array:
    """Of one example's gradient, in each coordinate."""
    squares = step.examples.deviations(step.balance.mean) ** 2
    scale = squares.mean(axis=0) ** 2
    return np.divide(np.square(squares).mean(axis=0), scale, out=np.zeros(step.size), where=scale > 0)


def _bite(step: ShuffledStep) -> float:
    """A batch is divided by a v that holds its own square. The last batch, being the smallest, feels that most."""
    epoch = step.epoch
    variances = epoch.variance(epoch.last_size) * np.diagonal(step.example_noise)
    raised = variances * (3 + (_kurtosis(step) - 3) / epoch.last_size)
    to_w = np.diagonal(step.loads[2 * step.size :, step.size :])
    return float(2 * (to_w * raised).max())


_EDGE = "The step is at or past the edge of stability: the paths' own motion, not the noise, sets Adam's v"
_PULL = "The noise is too small beside the mean gradient"
_STALL = "AdamW stalls near |x| = 1 / weight_decay. Lower weight_decay or batch_size"
_JITTER = "v is too unsteady to linearise about"
_LEAK = "With collinear features, the jitter of v leaks too much noise into a quiet direction"
_UNTANGLE = "Standardise the columns and drop the redundant ones, lower lr, raise betas[1]"
_STEADY = "Raise betas[1] or alpha; for heavy-tailed minibatches, raise batch_size"
_CURVATURE = "Shuffling does not cancel the noise in the batches' curvature, and here that is too strong to predict"
_OUTLIERS = "A few examples make too much of the noise that shuffling leaves"
_BITE = "An epoch's last batch is so small that its own gradient raises v"
_UNCANCELLED = "The jitter of v keeps an epoch's noise from cancelling"
_GENTLER = "Lower lr, raise batch_size"
_EVEN = "Choose a batch_size that leaves a larger last batch, raise betas[1] or alpha"


def require_in_range(landscape: RegularisedQuadratic, balance: FixedPoint, found: Fluctuations) -> None:
    """SGD's update is linear, so with independent batches its prediction is exact wherever it settles."""
    if not landscape.optimizer.adaptive:
        return
    c = landscape.coefficients
    # Where eps outweighs √v, what v is made of does not matter.
    sensitivity = balance.preconditioner * np.sqrt(balance.second_moment + c.eps_inside)
    pull = (sensitivity * balance.fraction_of_v(balance.gradient**2)).max()
    swing = 1.0 if balance.at_stability_limit else balance.fraction_of_v(found.swing).max()
    jitter = 2 * np.sqrt(np.abs(found.jitter).max())  # v's standard deviation over its mean
    spread_noise = balance.fraction_of_v((balance.noise - landscape.noise_at(balance.mean)).diagonal()).max()
    limits = (
        (_PULL, "the mean gradient's share of v", pull, 0.95, _STALL),
        (_EDGE, "its share", swing, 0.6, "Lower lr or batch_size"),
        (_JITTER, "the share that each step replaces", c.square_weight, 0.0501, _STEADY),
        (_JITTER, "its relative standard deviation", jitter, 0.23, _STEADY),
        (
            _JITTER,
            "the motion's share of it x (1 - beta2) / (1 - beta1)",
            swing * c.square_weight / c.grad_weight,
            0.05,
            _STEADY,
        ),
        (_PULL, "the mean gradient's share of v x v's relative standard deviation", pull * jitter, 0.03, _STEADY),
        ("The noise hangs on where the paths are", "that part's share of v", spread_noise, 0.05, "Lower lr"),
    )
    _require(limits)


def require_small_leak(balance: FixedPoint, found: Fluctuations, leak: Leak) -> None:
    """The leak's own errors are of the order of v's jitter, and of the motion's share of v."""
    swing = balance.fraction_of_v(found.swing).max()
    jitter = 2 * np.sqrt(found.jitter.max())
    motion = "the motion's share of v"
    _require(
        (
            (_LEAK, f"its share of a variance x {motion}", leak.share * swing, 0.025, _UNTANGLE),
            (_LEAK, "its share of a variance x v's relative standard deviation", leak.share * jitter, 0.06, _UNTANGLE),
            (_LEAK, f"the jitter's whole share of a variance x {motion}", leak.jitter_share * swing, 0.08, _UNTANGLE),
        )
    )


def require_small_remainders(
    landscape: RegularisedQuadratic, balance: FixedPoint, found: Fluctuations, left: Remainders
) -> None:
    """For shuffled epochs, where SGD's prediction is not exact either."""
    noise = balance.noise.diagonal()
    added = noise - landscape.noise_at(balance.mean).diagonal()
    spread_noise = np.divide(added, noise, out=np.zeros(noise.size), where=noise > 0).max()
    _require(
        (
            (_CURVATURE, "its share of the noise", spread_noise, 0.05, _GENTLER),
            (
                _CURVATURE,
                "the share of a variance that hangs on single pairs of examples",
                left.pairing,
                0.05,
                _GENTLER,
            ),
            (_OUTLIERS, "the share of its own gradient that a noisy example undoes", left.influence, 0.02, _GENTLER),
        )
    )
    if not landscape.optimizer.adaptive:
        return
    swing = balance.fraction_of_v(found.swing).max()
    share = left.leak.jitter_share
    whole = "the jitter's whole share of a variance"
    _require(
        (
            (_BITE, "the share of that batch's variance that this removes", left.bite, 0.08, _EVEN),
            (_UNCANCELLED, "its share of a variance", left.leak.share, 0.15, _UNTANGLE),
            (_UNCANCELLED, f"{whole} x the motion's share of v", share * swing, 0.08, _UNTANGLE),
            (_OUTLIERS, f"{whole} x the gradients' kurtosis / n", share * left.dominance, 0.03, "Lower weight_decay"),
        )
    )


def _require(limits: Iterable[tuple[str, str, float, float, str]]) -> None:
    for trouble, measure, value, limit, remedy in limits:
        if value > limit:
            raise OutOfRangeError(
                f"{trouble}: {measure} is {value:.3g}, over the limit of {limit:.2g}. {remedy}, or measure with "
                "run_optimizer."
            )
