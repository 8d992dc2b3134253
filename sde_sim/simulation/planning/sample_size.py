"""How many samples make a default comparison decisive, judged from the rates alone.

These mirror the intervals of `analysis`; validation/calibration.py measures how well.
"""

import math

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim.simulation.moments import POOLED_ABOVE

_ROOM = 0.047  # the default tolerance, less its asymmetry as a ratio and the burn-in's remainder
_POOLED_SAMPLES = 2000


def observations_needed(decays: Array, biases: Array, size: int, dense: bool, groups: int) -> float:
    """Paths × observations, for modes that decay by exp(−decays) between observations."""
    room = _ROOM - np.minimum(biases, 0.02)
    variance_noise = 2 / np.tanh(decays)  # the relative variance of a variance, times the observations
    freedom = max(groups, 4) - 1
    if dense:
        return _for_matrix(decays, variance_noise, room, freedom)
    if size > POOLED_ABOVE:
        # The spread of the errors over the modes must be known to a tenth of the tolerance.
        return float(variance_noise.max() * max(_POOLED_SAMPLES / 2, 13 / (room.min() / 10) ** 2 / math.sqrt(size)))
    reach = -scipy.special.stdtrit(freedom, 0.0025 / size) - 1.15 * scipy.special.ndtri(0.0005 / size)
    return max(float((variance_noise * (reach / room) ** 2).max()), _for_mean(decays, freedom))


def _for_matrix(decays: Array, variance_noise: Array, room: Array, freedom: int) -> float:
    # A random symmetric matrix has a norm of about twice its rows' length. It counts once for
    # the error and once for the interval.
    extremes = [int(decays.argmin()), int(decays.argmax())]
    rows = np.sqrt((1 / np.tanh(np.add.outer(decays[extremes], decays) / 2)).sum(axis=1))
    reach = 4 * rows + (2 - 1.2 * scipy.special.stdtrit(freedom, 0.005)) * np.sqrt(variance_noise[extremes])
    return float(((reach / room[extremes]) ** 2).max())


def _for_mean(decays: Array, freedom: int) -> float:
    noise = 1 / np.tanh(decays / 2)
    noise *= (scipy.special.stdtrit(freedom, 0.0025) / scipy.special.ndtri(0.0025)) ** 2
    largest = noise.max() * (1 + math.sqrt(4 * math.log(noise.size) / freedom))  # as the noisiest estimate has it
    total = float(noise @ noise)
    limit = _ROOM**2
    needed = float(noise.max())
    while True:
        chance = 2 * math.sqrt(4 * total) / needed + 8 * noise.max() / needed
        if chance + 2 * math.sqrt(6 * (total / needed**2 + 2 * limit * largest / needed)) <= limit:
            return needed
        needed *= 1.05
