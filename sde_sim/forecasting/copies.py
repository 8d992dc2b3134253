"""Copies of a real training run, each with its own batches and the user's own optimizer, and their noise loss.

This measures what `forecast` predicts, so that a forecast can be checked. The *noise loss* is the copies' mean loss,
less the loss of their mean output: the part of the loss that is due to the batches drawn. A copy's *gap* is its loss
above the tangent to the loss at that mean output. The tangents average to zero, so the mean gap is the noise loss.

A batch's `loss_weight` is the number of examples or tokens that its loss is a mean over. A problem is `running` while
it may change its buffers, and `frozen` while it may not. `train=None` leaves each module in its own mode.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError
from sde_sim.integrate.driver import Block, Observer
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.examples import ExamplePool
from sde_sim.problems.pytorch.hvp import substitute_output
from sde_sim.problems.pytorch.model_loss import NO_LOSS_WEIGHT, Evaluation, as_model_error
from sde_sim.problems.pytorch.optimizer_copies import Groups, copy_optimizer
from sde_sim.problems.pytorch.problem import TorchProblem, TrainingSetup
from sde_sim.problems.pytorch.random_state import draw_seed, reseed

_MAX_OUTPUT_BYTES = 2**24  # of one copy's outputs, held at a time


class TrainingCopy:
    """One copy of the model and its optimizers. `settings` gives what to change in each parameter group, at a step."""

    def __init__(self, setup: TrainingSetup, settings: Callable[[int], Groups], rng: np.random.Generator) -> None:
        self.problem = setup.new_problem()
        self._examples = setup.examples
        self._data_generators = [] if isinstance(setup.examples, ExamplePool) else setup.generators
        self._settings = settings
        self._max_grad_norm = setup.max_grad_norm
        self._rng = rng
        self._batch_rows = setup.batching.rows(rng)
        self._step = 0
        # With this memo, deepcopy gives the optimizers this copy's weights, and does not copy the model again.
        memo = self.problem.replica.copies | {id(module): module for module in setup.model.modules()}
        self._optimizers = [copy_optimizer(optimizer, memo) for optimizer in setup.optimizers]
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._needs_closure = [_needs_closure(optimizer) for optimizer in self._optimizers]

    def advance(self, steps: int) -> None:
        with self.problem.running(train=None):
            for _ in range(steps):
                for group, settings in zip(self._groups, self._settings(self._step), strict=True):
                    group.update(settings)
                reseed(self._data_generators, draw_seed(self._rng))  # for any augmentation
                self._take_step(self._examples.take(next(self._batch_rows)), draw_seed(self._rng))
                self._step += 1

    def _take_step(self, minibatch: list[Batch], seed: int) -> None:
        self._backward(minibatch, seed)
        for optimizer, needs_closure in zip(self._optimizers, self._needs_closure, strict=True):
            with as_model_error(f"{type(optimizer).__name__}'s step failed"):
                if needs_closure:
                    optimizer.step(lambda: self._backward(minibatch, seed))
                else:
                    optimizer.step()
        self._clear_gradients()  # so that only one copy at a time holds any

    def _backward(self, minibatch: list[Batch], seed: int) -> float:
        """Fill `.grad` as the user's loop would, and return the loss.

        A loss that sums stays a sum, sparse gradients stay sparse, and unused weights get none.
        """
        self._clear_gradients()
        loss, loss_weight = self.problem.minibatch_loss(minibatch, seed)
        if not loss_weight:
            return 0.0
        if self.problem.reduction.summed:
            loss = loss * loss_weight
        value = loss.item()
        if not math.isfinite(value):
            raise DivergenceError(
                f"A copy's loss is {value} at step {self._step:,}. Lower the rate, or give max_grad_norm."
            )
        with as_model_error("The backward pass failed on this data"):
            loss.backward(inputs=self.problem.weights)
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self.problem.weights, self._max_grad_norm)
        return value

    def _clear_gradients(self) -> None:
        for weight in self.problem.weights:
            weight.grad = None


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@dataclass(frozen=True)
class CopyEnsemble:
    copies: list[TrainingCopy]

    def advance(self, steps: int) -> None:
        for copy in self.copies:
            copy.advance(steps)

    def has_moved(self, setup: TrainingSetup) -> bool:
        return any(not all(map(torch.equal, copy.problem.weights, setup.weights.values())) for copy in self.copies)


@dataclass(frozen=True, eq=False)
class Records:
    losses: Array  # (records, copies)
    gaps: Array  # (records, copies), before Bessel's factor n / (n − 1) for n copies
    data_errors: Array  # (records,): the gaps' standard error from the choice of examples


class _ForwardPass(NamedTuple):
    loss: float
    outputs: list[torch.Tensor]


class _BatchGaps(NamedTuple):
    loss_weight: float
    losses: Array  # (copies,)
    gaps: Array  # (copies,)


class NoiseLossObserver(Observer[CopyEnsemble, Records]):
    """Evaluates every copy in training's own mode, on the same batches and with the same dropout masks."""

    def __init__(self, setup: TrainingSetup, save_steps: list[int], batches: int, rng: np.random.Generator) -> None:
        examples = setup.batching.examples
        batch_size = min(setup.batching.batch_size, examples)
        rows = rng.choice(examples, min(batches * batch_size, examples), replace=False)
        rows_by_batch = np.array_split(rows, len(rows) // batch_size)
        self._save_steps = save_steps
        self._batches = [batch for batch_rows in rows_by_batch for batch in setup.examples.take(batch_rows)]
        self._seeds = rng.integers(2**62, size=len(self._batches)).tolist()
        # A model with dropout or augmentation is `random`, and never shows all that its data can give.
        self._unseen_fraction = 1.0 if setup.random else 1 - len(rows) / examples
        self._mean_model = setup.new_problem()
        self._losses: list[Array] = []
        self._gaps: list[Array] = []
        self._data_errors: list[float] = []

    def save_steps(self) -> list[int]:
        return self._save_steps

    def observe(self, block: Block, ensemble: CopyEnsemble, step: int) -> None:
        problems = [copy.problem for copy in ensemble.copies]
        # A penalty inside the loss then sees the mean weights, as the rest of it sees the mean output.
        for index, weight in enumerate(self._mean_model.weights):
            weight.data.copy_(_mean([problem.weights[index].detach() for problem in problems]))
        results: list[_BatchGaps] = []
        while len(results) < len(self._batches):
            # The first copy shows how many batches' outputs fit in memory.
            first_passes = self._forward_passes(problems[0], range(len(results), len(self._batches)))
            chunk = range(len(results), len(results) + len(first_passes))
            passes_by_copy = [first_passes, *(self._forward_passes(problem, chunk) for problem in problems[1:])]
            with self._mean_model.frozen(train=None):
                results += [
                    self._batch_gaps(index, passes) for index, *passes in zip(chunk, *passes_by_copy, strict=True)
                ]
        self._record(results, step)

    def result(self) -> Records:
        return Records(np.array(self._losses), np.array(self._gaps), np.array(self._data_errors))

    def _forward_passes(self, problem: TorchProblem, indices: range) -> list[_ForwardPass]:
        """Run one copy on these batches, and stop early if its outputs fill the memory that is set aside."""
        passes = []
        nbytes = 0
        with problem.frozen(train=None):
            for index in indices:
                evaluation = problem.evaluate(self._batches[index], self._seeds[index])
                outputs = [output.detach() for output in problem.differentiable_outputs(evaluation)]
                passes.append(_ForwardPass(problem.reduction.mean(evaluation).loss.item(), outputs))
                nbytes += sum(output.nbytes for output in outputs)
                if nbytes > _MAX_OUTPUT_BYTES:
                    break
        return passes

    def _batch_gaps(self, index: int, passes: list[_ForwardPass]) -> _BatchGaps:
        """Return each copy's loss and gap on one batch, given each copy's pass over it."""
        with as_model_error("The copies' outputs cannot be averaged"):
            by_output = zip(*(forward.outputs for forward in passes), strict=True)
            means = [_mean(outputs).requires_grad_() for outputs in by_output]
        evaluation = _evaluate_at_outputs(self._mean_model, self._batches[index], self._seeds[index], means)
        loss, loss_weight = self._mean_model.reduction.mean(evaluation)
        if not loss_weight:
            return _BatchGaps(0.0, np.zeros(len(passes)), np.zeros(len(passes)))
        derivatives = torch.autograd.grad(loss, means, allow_unused=True) if means and loss.requires_grad else []
        if all(derivative is None for derivative in derivatives):
            raise InputError("The loss does not depend on the tensors that the model returns. Return its logits.")
        tangents = [
            sum(
                float((derivative * (output - mean.detach())).nansum())
                for derivative, output, mean in zip(derivatives, forward.outputs, means, strict=True)
                if derivative is not None
            )
            for forward in passes
        ]
        losses = np.array([forward.loss for forward in passes])
        return _BatchGaps(loss_weight, losses, losses - loss.item() - tangents)

    def _record(self, results: list[_BatchGaps], step: int) -> None:
        loss_weights = np.array([result.loss_weight for result in results])
        losses = np.array([result.losses for result in results])
        gaps = np.array([result.gaps for result in results])
        if not loss_weights.any():
            raise InputError(NO_LOSS_WEIGHT)
        if not np.isfinite(gaps).all():
            raise DivergenceError(f"The copies diverged by step {step:,}. Lower the rate, or give max_grad_norm.")
        if step == 0:  # the copies are still equal, and anything else is rounding
            gaps = np.zeros(gaps.shape)
        # This is the variance of a weighted mean over the batches, with the finite-population correction.
        shares = loss_weights / loss_weights.sum()
        deviations = shares * (gaps.mean(axis=1) - shares @ gaps.mean(axis=1))
        variance = self._unseen_fraction * deviations @ deviations * len(shares) / max(len(shares) - 1, 1)
        self._losses.append(shares @ losses)
        self._gaps.append(shares @ gaps)
        self._data_errors.append(math.sqrt(variance))


def _mean(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the mean, taken about the first so that it is exact for equal tensors. A masked logit's −inf stays."""
    first = tensors[0]
    shift = sum((tensor - first).nan_to_num_(0.0) for tensor in tensors[1:])
    return first + shift / len(tensors)


def _evaluate_at_outputs(problem: TorchProblem, batch: Batch, seed: int, outputs: list[torch.Tensor]) -> Evaluation:
    """Evaluate the loss with `outputs` in place of the model's `differentiable_outputs`."""
    if problem.loss_fn is not None:
        remaining = iter(outputs)

        def substitute(output: torch.Tensor) -> torch.Tensor:
            return substitute_output(output, next(remaining)) if output.requires_grad else output

        return problem.evaluate(batch, seed, substitute)
    # The model computes its own loss. One pass finds the calls that give its outputs, and a second replaces them.
    with _NumberedCalls({}) as trace:
        evaluation = problem.evaluate(batch, seed)
    calls = [trace.last_call.get(id(output), 0) for output in evaluation.predictions()]
    if not calls or not all(calls):
        raise InputError(
            "The noise loss needs the tensors from which the model works out its loss, and they cannot be traced. "
            "Return the logits beside the loss, or pass a loss_fn."
        )
    del evaluation
    with _NumberedCalls(dict(zip(calls, outputs, strict=True))):
        return problem.evaluate(batch, seed)


class _NumberedCalls(TorchFunctionMode):
    """Numbers, from 1, the torch calls that give a tensor with a gradient, and replaces the results of some."""

    def __init__(self, replacements: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._replacements = replacements
        self._count = 0
        self.last_call: dict[int, int] = {}  # by the id of the tensor that it gave

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if not isinstance(result, torch.Tensor) or result.grad_fn is None:
            return result
        self._count += 1
        self.last_call[id(result)] = self._count
        if self._count in self._replacements:
            return substitute_output(result, self._replacements[self._count])
        return result
