"""Training runs in plain PyTorch, and the noise loss among copies of one. Nothing here uses sde_sim."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from networks import Data
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Recipe:
    data: Callable[[], Data]
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    batch_size: int
    sampling: str
    age: int  # the steps before the checkpoint
    loss: Callable[..., torch.Tensor] = field(default=functional.cross_entropy)
    copies: int = 16
    save_steps: tuple[int, ...] = (50, 200, 1000)
    evaluated: int = 4096  # examples at the most
    seed: int = 0


@dataclass(frozen=True)
class Change:
    """What is done from the checkpoint on."""

    rate: float = 1.0
    cooldown: bool = False
    batch: int = 1

    def factors(self, steps: int) -> np.ndarray:
        return self.rate * (1 - self.cooldown * np.arange(steps) / steps)


CHANGES = {
    "constant": Change(),
    "cooldown": Change(cooldown=True),
    "lr/4": Change(rate=0.25),
    "batch x 4": Change(batch=4),
}
Checkpoint = tuple[nn.Module, torch.optim.Optimizer]


def batches(examples: int, size: int, sampling: str) -> Iterator[torch.Tensor]:
    while True:
        if sampling == "shuffle":
            yield from torch.randperm(examples).split(size)
        else:
            yield torch.randint(examples, (size,))


def train(recipe: Recipe, state: Checkpoint, factors: np.ndarray, batch_size: int) -> Iterator[int]:
    """Yields the number of steps taken, after each."""
    model, optimizer = state
    inputs, targets = recipe.data()
    rates = [group["lr"] for group in optimizer.param_groups]
    for step, rows in enumerate(islice(batches(len(targets), batch_size, recipe.sampling), len(factors))):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * float(factors[step])
        optimizer.zero_grad()
        recipe.loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        yield step + 1


def checkpoint(recipe: Recipe) -> Checkpoint:
    torch.manual_seed(recipe.seed)
    model = copy.deepcopy(recipe.model())
    state = model, recipe.optimizer(model)
    for _ in train(recipe, state, np.ones(recipe.age), recipe.batch_size):
        pass
    return state


@torch.no_grad()
def _outputs(recipe: Recipe, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    """In training's own mode and batches. Every copy gets the same dropout masks."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.cat([model(recipe.data()[0][part]) for part in rows.split(recipe.batch_size)])


def _noise_loss(recipe: Recipe, outputs: list[torch.Tensor], targets: torch.Tensor) -> dict[str, float]:
    """Its standard error is the jackknife's, over the copies."""
    count = len(outputs)
    losses = np.array([recipe.loss(each.double(), targets).item() for each in outputs])
    total = sum(each.double() for each in outputs)
    others = np.array([recipe.loss((total - each) / (count - 1), targets).item() for each in outputs])
    left_out = ((losses.sum() - losses) / (count - 1) - others) * (count - 1) / (count - 2)
    return {
        "noise": (losses.mean() - recipe.loss(total / count, targets).item()) * count / (count - 1),
        "noise_error": left_out.std() * np.sqrt(count - 1),
        "loss": losses.mean(),
        "loss_error": losses.std(ddof=1) / np.sqrt(count),
    }


def measure(recipe: Recipe, start: Checkpoint, change: Change) -> list[dict[str, float]]:
    """At each of the recipe's marks."""
    targets = recipe.data()[1]
    rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))[: recipe.evaluated]
    outputs: dict[int, list[torch.Tensor]] = {mark: [] for mark in recipe.save_steps}
    torch.manual_seed(recipe.seed + 1000 + list(CHANGES.values()).index(change))
    for _ in range(recipe.copies):
        state = copy.deepcopy(start)
        for step in train(recipe, state, change.factors(recipe.save_steps[-1]), change.batch * recipe.batch_size):
            if step in outputs:
                outputs[step].append(_outputs(recipe, state[0], rows))
    wanted = targets[rows].double() if targets.is_floating_point() else targets[rows]
    return [_noise_loss(recipe, each, wanted) for each in outputs.values()]
