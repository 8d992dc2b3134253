"""Copies of a real training run, each with its own batches and the user's own optimizer."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from sde_sim.errors import DivergenceError
from sde_sim.problems.pytorch.batches import Batch
from sde_sim.problems.pytorch.model_loss import blaming
from sde_sim.problems.pytorch.optimizer_copies import Groups, copy_of
from sde_sim.problems.pytorch.trainee import Trainee
from sde_sim.simulation.protocols import Block, Dynamics


@dataclass(frozen=True)
class Course:
    settings: Callable[[int], Groups]  # of all the optimizers' groups, at a step
    max_grad_norm: float | None


class Copy:
    def __init__(self, trainee: Trainee, course: Course, rng: np.random.Generator) -> None:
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


class CopyDynamics(Dynamics[Copies]):
    """All the copies are one block: they share the model's code, and are compared at every record."""

    activity = "Training copies"

    def __init__(self, trainee: Trainee, course: Course) -> None:
        self._trainee = trainee
        self._course = course

    def launch(self, block: Block, key: int) -> Copies:
        paths = range(block.paths.start, block.paths.stop)
        return Copies([Copy(self._trainee, self._course, np.random.default_rng([key, path])) for path in paths])
