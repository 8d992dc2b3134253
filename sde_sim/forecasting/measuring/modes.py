"""Measuring the spectrum of Q^½ G Q^½ as each probe sees it, by Lanczos quadrature on a sample of the data.

Q is the optimizer's preconditioner and G the Gauss-Newton matrix. A probe z gets nodes θⱼ and weights wⱼ with

    zᵀ f(Q^½ G Q^½) z ≈ Σ wⱼ f(θⱼ)  for any smooth f.

The quadrature is repeated on a subset of the sample, and the difference between the two shows the bias of sampling.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.memory import memory_limit, slices
from sde_sim.forecasting.statistics import Modes
from sde_sim.linalg.lanczos import Lanczos
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.hvp import CurvatureOperator, GaussNewton
from sde_sim.problems.pytorch.problem import TorchProblem, TrainingSetup
from sde_sim.problems.pytorch.random_state import draw_seed

from .noise import Probes

SUBSET_RATIO = 4  # the subset is this many times smaller than the sample
_PASS_BYTES = 2**22  # of activations in one pass: enough to hide Python's overhead
_GRAPH_RATIO = 4  # the memory of a product's graph over that of a forward pass's
_VECTORS_PER_PROBE = 4
_MEMORY_SHARE = 1 / 8  # of the limit, for graphs and again for vectors


def measure_modes(
    setup: TrainingSetup,
    problem: TorchProblem,
    probes: Probes,
    *,
    batches: int,
    steps: int,
    rng: np.random.Generator,
    report_passes: Callable[[float], None],
) -> Modes:
    """Run `steps` of Lanczos from each probe, on this many batches. Call it while the problem is `frozen`."""
    examples = setup.batching.examples
    batch_size = setup.batching.largest_size
    # Where the model is random, an example that comes again is a new draw.
    sample_size = batches * batch_size if setup.random else min(batches * batch_size, examples)
    rows = np.resize(rng.choice(examples, min(sample_size, examples), replace=False), sample_size)
    one_batch = min(batch_size, sample_size)
    subset_size = max(sample_size // SUBSET_RATIO, one_batch if setup.coupled else 1)
    exact = sample_size == examples and not setup.random
    seed = draw_seed(rng)
    bytes_per_example = _activation_bytes(problem, setup.examples.take(rows[:one_batch])) / one_batch

    def rules_for(size: int) -> Array:
        operator = _gauss_newton_operator(setup, problem, rows[:size], bytes_per_example, seed)
        return _quadrature_rules(operator, probes, steps, partial(report_passes, size / batch_size))

    sample_rules = rules_for(sample_size)
    subset_rules = sample_rules if exact else rules_for(subset_size)
    # The axes become (nodes or weights, sample, rule, probe, node).
    nodes, weights = np.array([sample_rules, subset_rules]).transpose(3, 0, 2, 1, 4)
    return Modes(nodes=np.maximum(nodes, 0), weights=weights, sizes=(sample_size, subset_size), exact=exact)


def _activation_bytes(problem: TorchProblem, minibatch: list[Batch]) -> float:
    """Return how much memory a forward pass keeps for the backward one."""
    model = problem.replica.model
    model_storages = {
        tensor.untyped_storage().data_ptr()
        for tensor in (*model.parameters(), *model.buffers())
        if not tensor.is_sparse
    }
    sizes = {}

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided and (address := tensor.untyped_storage().data_ptr()) not in model_storages:
            sizes[address] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        evaluations = [problem.evaluate(batch, 0) for batch in minibatch]  # held, so that no address is used twice
    return max(sum(sizes.values()), len(evaluations))


def _gauss_newton_operator(
    setup: TrainingSetup, problem: TorchProblem, rows: Array, bytes_per_example: float, seed: int
) -> CurvatureOperator:
    """Return G on these rows.

    Batches are joined where that leaves the loss the same, as each pass has a fixed cost that grows with the weights.
    """
    weight_bytes = sum(weight.nbytes for weight in problem.weights)
    budget = _MEMORY_SHARE * memory_limit()
    rows_per_pass = setup.batching.largest_size
    if not setup.coupled:
        pass_bytes = min(max(_PASS_BYTES, 2 * weight_bytes), budget / _GRAPH_RATIO)
        rows_per_pass = max(rows_per_pass, int(pass_bytes / bytes_per_example))
    passes = max(round(len(rows) / rows_per_pass), 1)
    batches = [batch for pass_rows in np.array_split(rows, passes) for batch in setup.examples.take(pass_rows)]
    graph_bytes = _GRAPH_RATIO * bytes_per_example * len(rows) / len(batches) + weight_bytes
    # Graphs are cached only on the host: training's own batch may already fill a GPU.
    cached_graphs = int(budget / graph_bytes) if setup.device.type == "cpu" else 0
    return problem.hvp(batches, GaussNewton, seed, cached_graphs)


def _quadrature_rules(
    operator: CurvatureOperator, probes: Probes, steps: int, report_product: Callable[[], None]
) -> Array:
    """Return the Gauss and Gauss-Radau rules, with the axes (probe, rule, nodes or weights, node)."""
    sqrt_q = probes.sqrt_q
    probes_at_once = max(int(_MEMORY_SHARE * memory_limit() / (_VECTORS_PER_PROBE * sqrt_q.nbytes)), 1)
    rules = []
    for chunk in slices(len(probes.vectors), probes_at_once):
        vectors = probes.vectors[chunk]
        squared_norms = [float(vector.square().sum()) for vector in vectors]
        runs = [Lanczos(vector / (square or 1) ** 0.5) for vector, square in zip(vectors, squared_norms, strict=True)]
        for _ in range(steps):
            active = [run for run in runs if not run.exhausted]
            for run, product in zip(active, operator.products([sqrt_q * run.current for run in active]), strict=True):
                run.advance(product.mul_(sqrt_q))
            for _ in runs:
                report_product()
        for run, squared_norm in zip(runs, squared_norms, strict=True):
            rule_pair = np.array([run.gauss_rule(steps + 1), run.radau_rule(steps + 1)])
            rule_pair[:, 1] *= squared_norm
            rules.append(rule_pair)
    return np.array(rules)
