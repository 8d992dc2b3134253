"""Random state is borrowed: seeded for a model's masks, and put back afterwards."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

Source = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def global_sources(device: torch.device) -> list[Source]:
    """What a model on this device draws from, unless it has a generator of its own."""
    sources: list[Source] = [torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"]]
    if device.type == "cuda":
        sources.append(torch.cuda.default_generators[device.index])
    if device.type == "mps":
        sources.append(torch.mps._get_default_mps_generator())
    return sources


def is_source(value: object) -> bool:
    return isinstance(value, Source) and not isinstance(value, random.SystemRandom)


@contextmanager
def preserved(sources: Iterable[Source]) -> Iterator[None]:
    with ExitStack() as stack:
        for source in sources:
            if isinstance(source, np.random.Generator):
                stack.callback(setattr, source.bit_generator, "state", source.bit_generator.state)
            elif isinstance(source, random.Random):
                stack.callback(source.setstate, source.getstate())
            elif isinstance(source, np.random.RandomState):
                stack.callback(source.set_state, source.get_state(legacy=False))
            else:
                stack.callback(source.set_state, source.get_state())
        yield


def reseed(sources: Iterable[Source], seed: int) -> None:
    """Each source gets a stream of its own."""
    for own, source in enumerate(sources, seed):
        if isinstance(source, np.random.Generator):
            source.bit_generator.state = type(source.bit_generator)(own).state
        elif isinstance(source, torch.Generator):
            source.manual_seed(own)
        else:
            source.seed(own % 2**32)


def next_draws(sources: Iterable[Source]) -> list[float]:
    """One number from each source, which tells its state from another."""
    return [
        torch.rand((), generator=source, device=source.device).item()
        if isinstance(source, torch.Generator)
        else source.random()
        for source in sources
    ]
