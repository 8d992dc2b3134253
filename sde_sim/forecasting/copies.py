"""Copies of a real training run, each with its own batches and the user's own optimizer.

The noise loss among copies of a run: their mean loss, less the loss of their mean output.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError, InputError
from sde_sim.integrate.driver import Block, Observer
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.model_loss import ModelLoss, blaming
from sde_sim.problems.pytorch.optimizer_copies import Groups, copy_of
from sde_sim.problems.pytorch.substitution import evaluate_at, outputs_of
from sde_sim.problems.pytorch.trainee import TorchProblem


@dataclass(frozen=True)
class Course:
    settings: Callable[[int], Groups]  # of all the optimizers' groups, at a step
    max_grad_norm: float | None


class Copy:
    def __init__(self, trainee: TorchProblem, course: Course, rng: np.random.Generator) -> None:
        self.model = trainee.copy()
        self._trainee = trainee
        self._course = course
        self._rng = rng
        self._rows = trainee.batching.rows(rng)
        self._done = 0
        stand_ins = self.model.replica.stand_ins | {id(module): module for module in trainee.model.modules()}
        self._optimizers = [copy_of(optimizer, stand_ins) for optimizer in trainee.optimizers]
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._closures = [_needs_closure(optimizer) for optimizer in self._optimizers]

    def advance(self, steps: int) -> None:
        with self.model.running(train=None):
            for step in range(self._done, self._done + steps):
                for group, settings in zip(self._groups, self._course.settings(step), strict=True):
                    group.update(settings)
                self._step(self._trainee.examples.take(next(self._rows)), int(self._rng.integers(2**62)))
                self._done += 1

    def _step(self, parts: list[Batch], seed: int) -> None:
        self._backward(parts, seed)
        for optimizer, closure in zip(self._optimizers, self._closures, strict=True):
            with blaming(f"{type(optimizer).__name__}'s step failed"):
                optimizer.step(lambda: self._backward(parts, seed)) if closure else optimizer.step()
        for part in self.model.weights:  # so that only one copy at a time holds gradients
            part.grad = None

    def _backward(self, parts: list[Batch], seed: int) -> float:
        reduction = self._trainee.reduction
        weights = self.model.weights
        for part in weights:
            part.grad = None
        loss, mass = reduction.over(self.model, parts, seed)
        if not mass:
            return 0.0
        loss = loss * mass if reduction.summed else loss
        if not math.isfinite(value := loss.item()):
            raise DivergenceError(
                f"A copy's loss is {value} at step {self._done:,}. Lower the rate, or give max_grad_norm."
            )
        with blaming("The backward pass failed on this data"):
            loss.backward(inputs=weights)
            if self._course.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(weights, self._course.max_grad_norm)
        return value


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@dataclass(frozen=True)
class Copies:
    members: list[Copy]

    def advance(self, steps: int) -> None:
        for member in self.members:
            member.advance(steps)


_HELD_BYTES = 2**24  # of one copy's outputs at a time


@dataclass(frozen=True, eq=False)
class Records:
    """A copy's gap is its loss above the tangent at the mean output. The gaps' mean is the noise loss, uncorrected."""

    losses: Array  # (records, copies)
    gaps: Array  # (records, copies)
    data_errors: Array  # (records,): the gaps' standard error from the choice of examples


@dataclass(frozen=True)
class _Pass:
    loss: float
    outputs: list[torch.Tensor]


class NoiseLoss(Observer[Copies, Records]):
    """Every copy is evaluated in training's own mode, on the same batches and with the same masks."""

    def __init__(self, trainee: TorchProblem, save_steps: list[int], batches: int, rng: np.random.Generator) -> None:
        examples = trainee.batching.examples
        size = min(trainee.batching.batch_size, examples)
        rows = rng.choice(examples, min(batches * size, examples), replace=False)
        self._trainee = trainee
        self._save_steps = save_steps
        self._batches = [part for own in np.array_split(rows, len(rows) // size) for part in trainee.examples.take(own)]
        self._seeds = rng.integers(2**62, size=len(self._batches)).tolist()
        self._unseen = 1.0 if trainee.random else 1 - len(rows) / examples
        self._centre = trainee.copy()
        self._records: list[tuple[Array, Array, float]] = []

    def save_steps(self) -> list[int]:
        return self._save_steps

    def observe(self, block: Block, ensemble: Copies, step: int) -> None:
        models = [member.model for member in ensemble.members]
        # A penalty inside the loss then sees the mean weights, as the rest of it sees the mean output.
        for index, part in enumerate(self._centre.weights):
            part.data.copy_(_mean([model.weights[index].detach() for model in models]))
        found: list[tuple[float, Array, Array]] = []
        while len(found) < len(self._batches):
            first = self._passes(models[0], range(len(found), len(self._batches)))
            held = range(len(found), len(found) + len(first))
            passes = [first, *(self._passes(model, held) for model in models[1:])]
            with self._centre.frozen(train=None):
                found += [self._compared(index, own) for index, *own in zip(held, *passes, strict=True)]
        self._record(*(np.array(column) for column in zip(*found, strict=True)), step=step)

    def _passes(self, model: ModelLoss, indices: range) -> list[_Pass]:
        """Over as many of these batches as can be held."""
        passes = []
        size = 0
        with model.frozen(train=None):
            for index in indices:
                batch = self._batches[index]
                evaluation = model.evaluate(batch, self._seeds[index])
                outputs = [part.detach() for part in outputs_of(model, evaluation)]
                passes.append(_Pass(self._trainee.reduction.mean(evaluation, batch).loss.item(), outputs))
                size += sum(part.nbytes for part in outputs)
                if size > _HELD_BYTES:
                    break
        return passes

    def _compared(self, index: int, passes: list[_Pass]) -> tuple[float, Array, Array]:
        """A batch's mass, and each copy's loss and gap."""
        batch: Batch = self._batches[index]
        with blaming("The copies' outputs cannot be averaged"):
            means = [_mean(list(own)).requires_grad_() for own in zip(*(each.outputs for each in passes), strict=True)]
        loss, mass = self._trainee.reduction.mean(evaluate_at(self._centre, batch, self._seeds[index], means), batch)
        if not mass:
            return 0.0, np.zeros(len(passes)), np.zeros(len(passes))
        slopes = torch.autograd.grad(loss, means, allow_unused=True) if means and loss.requires_grad else []
        if all(slope is None for slope in slopes):
            raise InputError("The loss does not depend on the tensors that the model returns. Return its logits.")
        tangents = [
            sum(
                float((slope * (output - mean.detach())).nansum())
                for slope, output, mean in zip(slopes, each.outputs, means, strict=True)
                if slope is not None
            )
            for each in passes
        ]
        losses = np.array([each.loss for each in passes])
        return mass, losses, losses - loss.item() - tangents

    def _record(self, masses: Array, losses: Array, gaps: Array, *, step: int) -> None:
        if not masses.any():
            raise InputError("The loss ignores every example of this data, or gives it no weight.")
        if not np.isfinite(gaps).all():
            raise DivergenceError(f"The copies diverged by step {step:,}. Lower the rate, or give max_grad_norm.")
        if step == 0:  # the copies are still equal, and anything else is rounding
            gaps = np.zeros(gaps.shape)
        shares = masses / masses.sum()
        deviations = shares * (gaps.mean(axis=1) - shares @ gaps.mean(axis=1))
        error = math.sqrt(self._unseen * deviations @ deviations * len(shares) / max(len(shares) - 1, 1))
        self._records.append((shares @ losses, shares @ gaps, error))

    def result(self) -> Records:
        return Records(*(np.array(column) for column in zip(*self._records, strict=True)))


def _mean(tensors: list[torch.Tensor]) -> torch.Tensor:
    """About the first, so that equal tensors have exactly that mean. A masked logit's −inf stays."""
    first = tensors[0]
    shift = sum((tensor - first).nan_to_num_(0.0) for tensor in tensors[1:])
    return first + shift / len(tensors)
