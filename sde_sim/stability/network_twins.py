"""Twins of a linear model or a one-layer network, on the Numba kernels."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.optimizer_runs.kernels.rules import move_all, moving_with
from sde_sim.optimizers.schedule import OptimizerSpec

from . import network_kernel as network
from .twins import SECOND_MOMENT, Distances, Losses, Probe

Data = tuple[Array, Array]  # the features and the targets
_LOSSES = {
    "half squared": network.HALF_SQUARED,
    "squared": network.SQUARED,
    "cross entropy": network.CROSS_ENTROPY,
    "cosine": network.COSINE,
}


class NetworkTwins:
    """Twins with this many `hidden` units. With none they are linear, and start at zero.

    A network starts as PyTorch's layers do, uniform within 1 / √fan_in.
    """

    def __init__(
        self,
        train: Data,
        test: Data | None,
        loss: str,
        hidden: int,
        outputs: int,
        spec: OptimizerSpec,
        rng: np.random.Generator,
    ) -> None:
        self._train = _prepared(train)
        self._test = test and _prepared(test)
        self.examples, inputs = self._train[0].shape
        self._shape = network.Shape(inputs, hidden, outputs, _LOSSES[loss])
        layers = {"weights": np.zeros(inputs * outputs)}
        if hidden:
            sizes = {"hidden": (inputs, hidden), "output": (hidden, outputs)}
            layers = {name: rng.uniform(-1, 1, (fan + 1) * out) / np.sqrt(fan) for name, (fan, out) in sizes.items()}
        self._names = list(layers)
        self._layer_ends = np.cumsum([part.size for part in layers.values()])
        size = int(self._layer_ends[-1])
        spec.require_size(size)
        rule = spec.rule
        self._kernel = moving_with(network.train, move_all(rule))
        self._groups = spec.groups(slice(0, size))
        self.weights = np.tile(np.concatenate(list(layers.values())), (2, 1))
        self._states = np.stack([rule.initial_state(size)] * 2)
        named = dict(zip(rule.state, self._states.swapaxes(0, 1), strict=True))
        self._second_moments = named.get(SECOND_MOMENT, np.zeros((2, 1)))

    def advance(self, rows: Array, table: Array) -> None:
        for x, state, batches in zip(self.weights, self._states, rows, strict=True):
            self._kernel(self._shape, x, self._groups, state.ravel(), self._train, batches, table)

    def distances(self) -> Distances:
        layers = np.split(self.weights[0] - self.weights[1], self._layer_ends[:-1])
        v_distance = _norm(self._second_moments[0] - self._second_moments[1])
        return Distances(dict(zip(self._names, map(_norm, layers), strict=True)), v_distance)

    def _evaluate(self, x: Array, data: Data, rows: Array) -> tuple[float, Array]:
        """Return the mean loss on these rows, and its gradient."""
        gradient = np.empty(x.size)
        return network.loss_and_gradient(self._shape, x, *data, rows, gradient), gradient

    def losses(self, members: Array) -> Losses:
        x = self.weights[0]
        test = np.nan if self._test is None else self._evaluate(x, self._test, np.arange(len(self._test[1])))[0]
        return Losses(self._evaluate(x, self._train, members)[0], test)

    def least_second_moment(self) -> float:
        return float(self._second_moments.min())

    def probe(self, row: int, distance: float) -> Probe:
        x = self.weights[0]
        rows = np.array([row])
        loss, gradient = self._evaluate(x, self._train, rows)
        norm = _norm(gradient)
        moved = self._evaluate(x + distance * gradient / (norm or 1), self._train, rows)[1]
        return Probe(loss, norm, _norm(moved - gradient) / distance)


def _norm(vector: Array) -> float:
    return float(np.sqrt(np.square(vector).sum()))  # BLAS would start threads of its own


def _prepared(data: Data) -> Data:
    return np.require(data[0], float, ["C", "W"]), np.require(data[1], float, ["C", "W"])
