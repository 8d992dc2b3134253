"""Linear models and ReLU networks with one hidden layer: their losses, gradients and optimizer steps.

The weights are flat: the first layer as (inputs + 1, hidden) with its bias last, then the second as
(outputs, hidden), then its bias. With no hidden units they are (outputs, inputs), without a bias.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import inlined, summing_kernel

HALF_SQUARED, SQUARED, CROSS_ENTROPY, COSINE = range(4)
MOVE_ALL: Any = None  # see moves.py


class Shape(NamedTuple):
    inputs: int
    hidden: int
    outputs: int
    loss: int


@inlined
def _loss_and_slopes(kind: int, outputs: Array, target: float) -> float:
    """Overwrites the outputs with the loss's slopes in them."""
    if kind == CROSS_ENTROPY:
        top = outputs.max()
        chosen = outputs[int(target)]
        total = 0.0
        for k in range(outputs.size):
            outputs[k] = math.exp(outputs[k] - top)
            total += outputs[k]
        for k in range(outputs.size):
            outputs[k] = outputs[k] / total - (k == int(target))
        return float(math.log(total) + top - chosen)
    error = outputs[0] - target
    weight = 1.0 if kind == SQUARED else 0.5
    outputs[0] = -math.sin(error) if kind == COSINE else 2 * weight * error
    return float(math.cos(error) if kind == COSINE else weight * error * error)


@summing_kernel
def loss_and_gradient(shape: Shape, x: Array, features: Array, targets: Array, rows: Array, gradient: Array) -> float:
    """The means over these rows."""
    inputs, hidden, count, kind = shape
    width = hidden or inputs
    begin = (inputs + 1) * hidden
    first = x[:begin].reshape(inputs + 1, hidden)
    second = x[begin : begin + count * width].reshape(count, width)
    to_first = gradient[:begin].reshape(inputs + 1, hidden)
    to_second = gradient[begin : begin + count * width].reshape(count, width)
    units = np.empty(width)
    back = np.empty(width)
    outputs = np.empty(count)
    total = 0.0
    gradient[:] = 0
    for row in rows:
        for j in range(width):
            units[j] = first[inputs, j] if hidden else features[row, j]
        for i in range(inputs if hidden else 0):
            value = features[row, i]
            for j in range(width):
                units[j] += value * first[i, j]
        for j in range(hidden):
            units[j] = units[j] if units[j] > 0 else 0.0
        for k in range(count):
            output = x[x.size - count + k] if hidden else 0.0
            for j in range(width):
                output += second[k, j] * units[j]
            outputs[k] = output
        total += _loss_and_slopes(kind, outputs, targets[row])
        back[:] = 0
        for k in range(count):
            slope = outputs[k] / rows.size
            for j in range(width):
                to_second[k, j] += slope * units[j]
                back[j] += slope * second[k, j] if units[j] > 0 else 0.0
            if hidden:
                gradient[x.size - count + k] += slope
        for i in range(inputs + 1 if hidden else 0):
            value = features[row, i] if i < inputs else 1.0
            for j in range(width):
                to_first[i, j] += value * back[j]
    return float(total / rows.size)


def train(
    shape: Shape, x: Array, groups: Array, state: Array, data: tuple[Array, Array], batches: Array, table: Array
) -> None:
    features, targets = data
    gradient = np.empty(x.size)
    for step in range(len(batches)):
        loss_and_gradient(shape, x, features, targets, batches[step], gradient)
        MOVE_ALL(table, step, groups, None, x, gradient, None, state, np.inf)
