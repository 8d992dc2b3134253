"""Kernels for linear models and for ReLU networks with one hidden layer: their loss, its gradient, and training.

The weights are one flat vector: the first layer as (inputs + 1, hidden) with its bias last, then the second layer as
(outputs, hidden), then its bias. With no hidden units they are (outputs, inputs), without a bias.
"""

import math
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import call_machine_code, inlined, kernel, summing_kernel
from sde_sim.optimizer_runs.kernels.rules import ROW

HALF_SQUARED, SQUARED, CROSS_ENTROPY, COSINE = range(4)


class Shape(NamedTuple):
    inputs: int
    hidden: int  # zero for a linear model
    outputs: int
    loss: int  # one of the four kinds above


@inlined
def _loss_and_slopes(kind: int, outputs: Array, target: float) -> float:
    """Return one example's loss, and overwrite the outputs with the loss's derivatives with respect to them."""
    if kind == CROSS_ENTROPY:
        largest = outputs[0]  # outputs.max() takes most of a second to compile
        for k in range(1, outputs.size):
            if outputs[k] > largest:
                largest = outputs[k]
        target_output = outputs[int(target)]
        total = 0.0
        for k in range(outputs.size):
            outputs[k] = math.exp(outputs[k] - largest)
            total += outputs[k]
        for k in range(outputs.size):
            outputs[k] = outputs[k] / total - (k == int(target))
        return float(math.log(total) + largest - target_output)
    error = outputs[0] - target
    if kind == COSINE:
        outputs[0] = -math.sin(error)
        return float(math.cos(error))
    weight = 1.0 if kind == SQUARED else 0.5
    outputs[0] = 2 * weight * error
    return float(weight * error * error)


@summing_kernel
def loss_and_gradient(shape: Shape, x: Array, features: Array, targets: Array, rows: Array, gradient: Array) -> float:
    """Return the mean loss over these rows, and write its gradient into `gradient`."""
    inputs, hidden, output_count, kind = shape
    width = hidden or inputs
    second_start = (inputs + 1) * hidden
    first = x[:second_start].reshape(inputs + 1, hidden)
    second = x[second_start : second_start + output_count * width].reshape(output_count, width)
    first_gradient = gradient[:second_start].reshape(inputs + 1, hidden)
    second_gradient = gradient[second_start : second_start + output_count * width].reshape(output_count, width)
    activations = np.empty(width)
    unit_slopes = np.empty(width)
    outputs = np.empty(output_count)
    total = 0.0
    gradient[:] = 0
    for row in rows:
        # The forward pass. A linear model's activations are its inputs.
        for j in range(width):
            activations[j] = first[inputs, j] if hidden else features[row, j]
        for i in range(inputs if hidden else 0):
            value = features[row, i]
            for j in range(width):
                activations[j] += value * first[i, j]
        for j in range(hidden):
            activations[j] = activations[j] if activations[j] > 0 else 0.0
        for k in range(output_count):
            output = x[x.size - output_count + k] if hidden else 0.0
            for j in range(width):
                output += second[k, j] * activations[j]
            outputs[k] = output
        total += _loss_and_slopes(kind, outputs, targets[row])
        # The backward pass.
        unit_slopes[:] = 0
        for k in range(output_count):
            slope = outputs[k] / rows.size
            for j in range(width):
                second_gradient[k, j] += slope * activations[j]
                unit_slopes[j] += slope * second[k, j] if activations[j] > 0 else 0.0
            if hidden:
                gradient[x.size - output_count + k] += slope
        for i in range(inputs + 1 if hidden else 0):
            value = features[row, i] if i < inputs else 1.0
            for j in range(width):
                first_gradient[i, j] += value * unit_slopes[j]
    return float(total / rows.size)


@kernel
def train(
    shape: Shape,
    x: Array,
    gradient: Array,
    data: tuple[Array, Array],
    batches: Array,
    code: int,
    addresses: Array,
    table: Array,
) -> None:
    """Take one optimizer step in place for each row of `batches`, which holds the indices of its examples.

    `code` is the address of a `RuleCode`, whose `addresses` point at x and the gradient.
    """
    features, targets = data
    for step in range(len(batches)):
        loss_and_gradient(shape, x, features, targets, batches[step], gradient)
        addresses[ROW] = table[min(step, len(table) - 1)].ctypes.data
        call_machine_code(code, addresses.ctypes.data, x.size)
