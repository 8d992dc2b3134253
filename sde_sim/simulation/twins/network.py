"""Twins of a linear model or a one-layer network, on the Numba kernels."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.optimizers.rule import Coefficients
from sde_sim.simulation.backends.numba.training import network
from sde_sim.simulation.backends.numba.training.stepping import as_table

Data = tuple[Array, Array]
_LOSSES = {"half squared": network.HALF_SQUARED, "squared": network.SQUARED}
_LOSSES |= {"cross entropy": network.CROSS_ENTROPY, "cosine": network.COSINE}


class NetworkTwins:
    """A network starts as PyTorch's layers do, uniform within 1 / √fan_in. A linear model starts at zero."""

    def __init__(
        self, train: Data, test: Data | None, loss: str, hidden: int, outputs: int, rng: np.random.Generator
    ) -> None:
        self._train, self._test = _prepared(train), test and _prepared(test)
        self.examples, inputs = self._train[0].shape
        self._shape = network.Shape(inputs, hidden, outputs, _LOSSES[loss])
        layers = {"weights": np.zeros(inputs * outputs)}
        if hidden:
            sizes = {"hidden": (inputs, hidden), "output": (hidden, outputs)}
            layers = {name: rng.uniform(-1, 1, (fan + 1) * out) / np.sqrt(fan) for name, (fan, out) in sizes.items()}
        self._names, self._cuts = list(layers), np.cumsum([part.size for part in layers.values()])
        self._states = np.zeros((2, 3, self._cuts[-1]))  # x, m and v of each twin
        self._states[:, 0] = np.concatenate(list(layers.values()))

    def advance(self, rows: Array, coefficients: Coefficients) -> None:
        table = as_table(coefficients, "float64")
        for state, batches in zip(self._states, rows, strict=True):
            network.train(self._shape, state, *self._train, batches, table)

    def distances(self) -> tuple[dict[str, float], float]:
        x, _, v = self._states[0] - self._states[1]
        layers = {name: _norm(part) for name, part in zip(self._names, np.split(x, self._cuts[:-1]), strict=True)}
        return layers, _norm(v)

    def _evaluate(self, x: Array, data: Data, rows: Array) -> tuple[float, Array]:
        gradient = np.empty(x.size)
        return network.loss_and_gradient(self._shape, x, *data, rows, gradient), gradient

    def losses(self, members: Array) -> tuple[float, float]:
        x = self._states[0, 0]
        test = np.nan if self._test is None else self._evaluate(x, self._test, np.arange(len(self._test[1])))[0]
        return self._evaluate(x, self._train, members)[0], test

    def least_second_moment(self) -> float:
        return float(self._states[:, 2].min())

    def probe(self, row: int, reach: float) -> tuple[float, float, float]:
        x, rows = self._states[0, 0], np.array([row])
        loss, gradient = self._evaluate(x, self._train, rows)
        size = _norm(gradient)
        moved = self._evaluate(x + reach * gradient / (size or 1), self._train, rows)[1]
        return loss, size, _norm(moved - gradient) / reach


def _norm(vector: Array) -> float:
    return float(np.sqrt(np.square(vector).sum()))  # BLAS would start threads of its own


def _prepared(data: Data) -> Data:
    return np.require(data[0], float, ["C", "W"]), np.require(data[1], float, ["C", "W"])
