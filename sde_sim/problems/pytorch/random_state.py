"""Seeding the random generators that a user's code draws from, and restoring them afterwards."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
_LOADER_ATTRIBUTES = ("sampler", "batch_sampler", "dataset", "collate_fn", "transform")


def global_generators(device: torch.device) -> list[Generator]:
    """Return the generators that a model on this device draws from, unless it has one of its own."""
    generators: list[Generator] = [torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"]]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    if device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())
    return generators


def data_generators(data: object) -> list[Generator]:
    """Return the generators that shuffling and augmentation may draw from: the global ones, and the data's own."""
    # The GPUs' generators exist once CUDA has been used.
    return [*global_generators(torch.device("cpu")), *torch.cuda.default_generators, *_held_generators(data, depth=3)]


def _held_generators(holder: object, depth: int) -> Iterator[Generator]:
    for name, value in getattr(holder, "__dict__", {}).items():
        if is_generator(value):
            yield value
        elif depth and name in _LOADER_ATTRIBUTES:
            yield from _held_generators(value, depth - 1)


def is_generator(value: object) -> bool:
    """Return whether this is a random generator whose state can be saved."""
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


@contextmanager
def preserved(generators: Iterable[Generator]) -> Iterator[None]:
    """Restore the state of the generators on exit."""
    with ExitStack() as stack:
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            elif isinstance(generator, np.random.RandomState):
                stack.callback(generator.set_state, generator.get_state(legacy=False))
            else:
                stack.callback(generator.set_state, generator.get_state())
        yield


def reseed(generators: Iterable[Generator], first_seed: int) -> None:
    """Give the generators consecutive seeds, so that each has a stream of its own."""
    for seed, generator in enumerate(generators, first_seed):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed % 2**32)


@contextmanager
def seeded(generators: list[Generator], seed: int) -> Iterator[None]:
    """Seed the generators, and restore their state on exit."""
    with preserved(generators):
        reseed(generators, seed)
        yield


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def batch_seed(seed: int, index: int) -> int:
    """Return the seed for one of several batches. The seeds are spaced, as `reseed` uses a run of them."""
    return seed + 16 * index


def next_draws(generators: Iterable[Generator]) -> list[float]:
    """Draw one number from each generator, which is enough to tell two states apart."""
    return [
        torch.rand((), generator=generator, device=generator.device).item()
        if isinstance(generator, torch.Generator)
        else generator.random()
        for generator in generators
    ]
