"""What twins are trained on."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.devices import Device, require_extra, torch_device
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.optimizers.schedule import OptimizerSpec
from sde_sim.problems.least_squares import Examples

from .constants import Constants
from .twins import MakeTwins, Twins

_TRAIN, _TEST = 31, 120  # the paper's split; each trial holds one training point back


@dataclass(frozen=True, repr=False)
class Task:
    """A model, a loss and data for `twin_runs`. Build one with a function whose name ends in `_task`."""

    name: str
    _twins: MakeTwins
    constants: Constants | None = None  # where they are known exactly
    _threaded: bool = True

    def __repr__(self) -> str:
        return summary(f"Stability task: {self.name}", {"constants": self.constants})


def _network(*arguments: Any) -> Twins:
    from .network_twins import NetworkTwins

    return NetworkTwins(*arguments)


def _split(features: Array, targets: Array, size: int) -> tuple[tuple[Array, Array], ...]:
    return (features[:size], targets[:size]), (features[size:], targets[size:])


def paper_task(name: str, *, hidden: int | None = None) -> Task:
    """The paper's "reg" or "cls" network: one ReLU layer of 128 or 1,024 units, 30 training and 120 test points.

    "reg" fits x₁² + x₂² + N(0, 0.5²) on [−1, 1]² by mean squared error. "cls" tells three unit Gaussian blobs
    apart, with centres uniform in [−10, 10]², by cross-entropy. Each trial draws new data and weights.

    >>> paper_task("reg")
    Stability task: REG
    """
    regression = check.choice("name", name.lower() if isinstance(name, str) else name, ("reg", "cls")) == "reg"
    width, size = (128 if regression else 1024) if hidden is None else check.count("hidden", hidden), _TRAIN + _TEST
    require_memory(4000 * width, f"A network of {width:,} hidden units")

    def twins(training: OptimizerSpec, rng: np.random.Generator) -> Twins:
        if regression:
            points = rng.uniform(-1, 1, (size, 2))
            data = _split(points, np.square(points).sum(axis=1) + rng.normal(0, 0.5, size), _TRAIN)
            return _network(*data, "squared", width, 1, training, rng)
        labels = rng.permutation(size) % 3
        points = rng.uniform(-10, 10, (3, 2))[labels] + rng.normal(size=(size, 2))
        return _network(*_split(points, labels, _TRAIN), "cross entropy", width, 3, training, rng)

    return Task(name.upper(), twins)


def least_squares_task(X: ArrayLike, y: ArrayLike, *, test: tuple[ArrayLike, ArrayLike] | None = None) -> Task:
    """The loss ½ (row·x − target)² of each row, from x = 0. Without a `test` pair, the test loss and gap are NaN.

    >>> least_squares_task([[1.0], [2.0], [3.0]], [1.0, 2.0, 2.0])
    Stability task: least squares
    """
    train, held = Examples.checked(X, y), test and Examples.checked(*test)
    if held and held.features.shape[1] != train.features.shape[1]:
        raise InputError(f"X has {train.features.shape[1]} columns, and the test set's has {held.features.shape[1]}.")
    data = (train.features, train.targets), held and (held.features, held.targets)
    return Task("least squares", partial(_network, *data, "half squared", 0, 1))


def cosine_task(*, examples: int = 30, dim: int = 2, radius: float = 1.0) -> Task:
    """A small smooth problem whose `constants` are exact: f(x; z, φ) = cos(z·x − φ), with ‖z‖ = radius.

    So |f| ≤ 1, ‖∇f‖ ≤ radius, and ∇f is radius²-Lipschitz.

    >>> cosine_task(radius=0.5).constants.smoothness
    0.25
    """
    examples, dim = check.count("examples", examples), check.count("dim", dim)
    radius, size = check.number("radius", radius, above=0), examples + 1 + _TEST
    require_memory(64 * size * dim, f"{size:,} examples in d = {dim:,}")

    def twins(training: OptimizerSpec, rng: np.random.Generator) -> Twins:
        points = rng.normal(size=(size, dim))
        points *= radius / np.linalg.norm(points, axis=1, keepdims=True)
        return _network(*_split(points, rng.uniform(0, 2 * np.pi, size), examples + 1), "cosine", 0, 1, training, rng)

    return Task("cosine", twins, Constants(examples=examples, lipschitz=radius, smoothness=radius**2, loss_bound=1))


def torch_task(model: object, loss_fn: object, train: object, *, test: object = None, device: Device = "cpu") -> Task:
    """Any PyTorch model. It is left as it was; a function that builds one gives each trial new weights.

    `loss_fn` is as in `Quadratic.from_torch`. So are `train` and `test`, as its `data`; they are held in memory.

    >>> import torch
    >>> torch_task(lambda: torch.nn.Linear(2, 1), torch.nn.MSELoss(), (torch.ones(5, 2), torch.ones(5, 1)))
    Stability task: PyTorch model
    """
    require_extra("torch", "torch_task")
    target = torch_device(device, "float32")
    from sde_sim.problems.pytorch.model_loss import checked_loss

    from .torch_twins import TorchTwins, TwinData

    loss = checked_loss(loss_fn)
    data = TwinData(train, test, has_targets=loss is not None)
    return Task("PyTorch model", partial(TorchTwins, model, loss, data, target), _threaded=False)
