"""What a law cannot promise when its problem was measured at a model's weights."""

import math

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import Diagonal
from sde_sim.problems import Quadratic

_NETWORK = (
    "The variances of single weights are those of the quadratic about this checkpoint, and not those of training: "
    "a network's weights wander along flat valleys, often many times further."
)
_LEVEL = 7  # −ln of the chance that settled weights lie further out
_MODEL_ERROR = 2  # allowed for, as a factor on the squared distance


def checkpoint_notes(problem: Quadratic, resting_gradient: Array | float, law: Gaussian | None) -> tuple[str, ...]:
    """The law takes the weights for its mean, where the gradient would be `resting_gradient`.

    Settled weights are one draw from the law. So the step from them to where the measured gradient would come to
    rest should be about as long as such a draw: a chi-square bound (Laurent and Massart, 2000) says how long.
    """
    if problem._checkpoint is None:
        return ()
    notes = [_NETWORK] * problem._checkpoint.is_network
    if law is None:
        return tuple(notes)
    weights = problem._location
    hold = np.divide(-np.asarray(resting_gradient), weights, out=np.zeros(weights.size), where=weights != 0)
    values, axes = (problem._hessian + Diagonal(np.maximum(hold, 0))).eigen()
    unbalanced = axes.into(problem._checkpoint.gradient - resting_gradient)
    step = axes.out_of(np.divide(unbalanced, values, out=np.zeros(values.size), where=values > 0))
    distances = step @ law._whitener()[0]
    count = distances.size
    if distances @ distances > _MODEL_ERROR * (count + 2 * math.sqrt(count * _LEVEL) + 2 * _LEVEL):
        notes.append(
            f"The weights are taken as the mean, but have not settled for this optimizer: their gradient would move "
            f"them by {np.linalg.norm(step):.3g}, which is {np.linalg.norm(distances):.3g} standard deviations where "
            f"about {math.sqrt(count):.2g} is usual. Train on with these settings, then measure again."
        )
    return tuple(notes)
