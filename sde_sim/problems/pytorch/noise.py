"""The covariance C of one example's gradient, so that a minibatch of B has C/B."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from sde_sim._support.checks import Array

from .batches import Batch
from .curvature import Network, as_array, flat
from .layout import Layout, Pool
from .model_loss import ModelError

_DRAWS = 1000  # gradients at the least, where masks or batches are random: a variance is then good to about 4.5%
_HELD = 256  # gradients at a time
Weighted = tuple[Array, float]  # a gradient of the mean loss, and its mass


def _gradient(network: Network, batch: Batch, rng: np.random.Generator) -> Weighted:
    evaluation = network.model.evaluate(batch, int(rng.integers(2**62)))
    factor, mass = network.factor(evaluation, batch)
    if not mass:
        return np.zeros(network.size), 0.0
    return as_array(flat(network.model.gradients(evaluation.loss))) * (factor / mass), mass


def _moments(gradients: Iterator[Weighted]) -> tuple[Array, Array]:
    """The weighted mean, and to first order in its error the covariance n Σ shareᵢ² (gᵢ − mean)(gᵢ − mean)ᵀ."""
    origin, first_mass = next(gradients)  # sums about one of the gradients lose no digits to their mean
    products = np.zeros((origin.size, origin.size))
    total = np.zeros(origin.size)
    cross = np.zeros(origin.size)
    masses = [first_mass]
    while held := list(islice(gradients, _HELD)):
        weights = np.array([mass for _, mass in held])
        terms = weights[:, None] * (np.array([gradient for gradient, _ in held]) - origin)
        products += terms.T @ terms
        total += terms.sum(axis=0)
        cross += weights @ terms
        masses += weights.tolist()
    mean = total / sum(masses)
    centring = np.outer(cross - np.square(masses).sum() / 2 * mean, mean)
    return origin + mean, len(masses) / sum(masses) ** 2 * (products - centring - centring.T)


def noise_of_examples(
    network: Network, layout: Layout, expected: Array | None, rng: np.random.Generator
) -> Array | None:
    """From each example's own gradient. None if the model gives none.

    Their mean must be the `expected` gradient. That is None where masks are random, and each example is then run
    with several.
    """
    examples = sum(map(layout.count, network.batches))
    repeats = -(-_DRAWS // examples) if expected is None else 1
    # A model that fails on one example has the same gradient on two copies of it, unless their masks differ.
    for copies in (1,) if expected is None else (1, 2):
        gradients = (
            _gradient(network, layout.take(batch, [row] * copies), rng)
            for batch in repeats * network.batches
            for row in range(layout.count(batch))
        )
        try:
            mean, covariance = _moments(gradients)
        except ModelError:
            continue
        size = np.sqrt(mean @ mean + abs(covariance.trace()))
        tolerance = 1e-3 if network.model.weights[0].element_size() < 8 else 1e-6
        if expected is None or np.linalg.norm(mean - expected) <= tolerance * size + 1e-12:
            return covariance
    return None


def noise_of_batches(network: Network, layout: Layout, rng: np.random.Generator) -> Array | None:
    """B times the covariance of minibatches drawn with replacement, at the size B of the data's own.

    This is for examples that affect one another, as under batch statistics. None if they cannot be regrouped.
    """
    pool = Pool(network.batches, layout)
    if pool.is_ragged:
        return None
    size = max(map(layout.count, network.batches))
    draws = max(_DRAWS, 2 * network.size)  # fewer than d would leave directions with no noise
    batches = (pool.take(rng.integers(len(pool), size=size))[0] for _ in range(draws))
    gradients = ((_gradient(network, batch, rng)[0], 1.0) for batch in batches)
    return size * draws / (draws - 1) * _moments(gradients)[1]
