"""The spectrum of Q^½ G Q^½ as each probe sees it, by Lanczos quadrature on a sample of the data."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.memory import memory_limit, slices
from sde_sim.forecasting.statistics import Modes
from sde_sim.linalg.lanczos import Lanczos
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.curvature import Network
from sde_sim.problems.pytorch.expansion import GaussNewton
from sde_sim.problems.pytorch.model_loss import ModelLoss
from sde_sim.problems.pytorch.trainee import TorchProblem

from .noise import Probes

PART = 4  # the smaller sample is this many times smaller
_PIECE_BYTES = 2**22  # of activations in one pass: enough to hide Python's overhead
_GRAPH_COPIES = 4  # a product's graph over a forward pass's
_VECTORS = 4  # for each probe in motion
_MEMORY_SHARE = 1 / 8  # of the limit, for graphs and again for vectors


def measure_modes(
    trainee: TorchProblem,
    model: ModelLoss,
    probes: Probes,
    *,
    batches: int,
    steps: int,
    rng: np.random.Generator,
    tick: Callable[[float], None],
) -> Modes:
    """`tick` is told how many products with one batch have been added."""
    examples = trainee.batching.examples
    batch_size = trainee.batching.largest_size
    count = batches * batch_size if trainee.random else min(batches * batch_size, examples)
    rows = np.resize(rng.choice(examples, min(count, examples), replace=False), count)
    exact = count == examples and not trainee.random
    sizes = count, max(count // PART, min(batch_size, count) if trainee.coupled else 1)
    seed = int(rng.integers(2**62))
    activations = _activation_bytes(model, trainee.examples.take(rows[:batch_size])) / min(batch_size, count)
    rules = []
    for size in sizes[: 1 if exact else 2]:
        network = _network(trainee, model, rows[:size], batch_size, activations, seed)
        rules.append(_quadratures(network, probes, steps, partial(tick, size / batch_size)))
    nodes, weights = np.moveaxis(np.array([rules[0], rules[-1]]), (1, 2, 3), (3, 2, 0))
    return Modes(nodes=np.maximum(nodes, 0), weights=weights, sizes=sizes, exact=exact)


def _activation_bytes(model: ModelLoss, parts: list[Batch]) -> float:
    """What a forward pass keeps for the backward one."""
    held = {
        part.untyped_storage().data_ptr()
        for part in (*model.replica.model.parameters(), *model.replica.model.buffers())
        if not part.is_sparse
    }
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided and (address := tensor.untyped_storage().data_ptr()) not in held:
            sizes[address] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        alive = [model.evaluate(part, 0) for part in parts]
    return max(sum(sizes.values()), len(alive))


def _network(
    trainee: TorchProblem, model: ModelLoss, rows: Array, batch_size: int, activations: float, seed: int
) -> Network:
    """Batches are joined where that is the same loss, as each pass has a fixed cost that grows with the weights."""
    weights = sum(part.nbytes for part in model.weights)
    budget = _MEMORY_SHARE * memory_limit()
    joined = int(min(max(_PIECE_BYTES, 2 * weights), budget / _GRAPH_COPIES) / activations)
    piece = batch_size if trainee.coupled else max(batch_size, joined)
    pieces = np.array_split(rows, max(round(len(rows) / piece), 1))
    parts = [part for own in pieces for part in trainee.examples.take(own)]
    graph = _GRAPH_COPIES * activations * len(rows) / len(parts) + weights
    # Graphs are kept only on the host: training's own batch may already fill a GPU.
    kept = int(budget / graph) if trainee.device.type == "cpu" else 0
    return Network(model, trainee.reduction, parts, GaussNewton, seed, kept)


def _quadratures(network: Network, probes: Probes, steps: int, tick: Callable[[], None]) -> list[Array]:
    """For each probe: (rule, nodes or weights, node)."""
    root = probes.root
    together = max(int(_MEMORY_SHARE * memory_limit() / (_VECTORS * root.nbytes)), 1)
    found = []
    for chosen in slices(len(probes.starts), together):
        lengths = [float(start.square().sum()) for start in probes.starts[chosen]]
        runs = [
            Lanczos(start / (length or 1) ** 0.5) for start, length in zip(probes.starts[chosen], lengths, strict=True)
        ]
        for _ in range(steps):
            live = [run for run in runs if not run.exhausted]
            for run, image in zip(live, network.products([root * run.current for run in live]), strict=True):
                run.advance(image.mul_(root))
            for _ in runs:
                tick()
        for run, length in zip(runs, lengths, strict=True):
            found.append(np.array([run.gauss_rule(steps + 1), run.radau_rule(steps + 1)]) * [[1], [length]])
    return found
