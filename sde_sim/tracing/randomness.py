"""Noticing that a function draws random numbers of its own, however seldom they change its value.

A draw changes its generator's state. So the generators that a function can reach are compared before and after it runs.
A trace takes every branch, and so also shows a draw that a run would seldom meet.
"""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from .program import Untraceable

# These draw from a generator that is new, or out of sight. To name one counts as a draw.
_UNSEEN_SOURCES = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom", "secrets", "rvs"}
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class DrawsRandomNumbers(Untraceable):
    def __init__(self, source: str) -> None:
        super().__init__(f"it draws random numbers, from {source}")


class Generators:
    """The generators that a function can reach."""

    def __init__(self) -> None:
        self._found: dict[Any, str] = {}  # each with its name for messages
        self._unseen: str | None = None

    def note_names(self, names: Set[str]) -> None:
        """Note the names in a function's code. The global generators are watched only if one hints at them."""
        self._unseen = self._unseen or min(names & _UNSEEN_SOURCES, default=None)
        if any("rand" in name or "sampl" in name for name in names):
            self._found |= {np.random: "numpy.random", random: "random"}
            self._note_torch()
        elif "torch" in names:
            self._note_torch()

    def note_value(self, value: Any) -> None:
        """Note an object that the function can reach: it may be a generator, or a method of one."""
        owner = getattr(value, "__self__", value) if callable(value) else value
        kind = type(owner)
        if isinstance(owner, random.SystemRandom):
            self._unseen = kind.__name__
        elif isinstance(owner, _GENERATORS) or (kind.__module__, kind.__name__) == ("torch._C", "Generator"):
            self._found[owner] = f"a {kind.__name__}"
        elif callable(value):
            module = str(getattr(value, "__module__", None))
            self.note_names({str(getattr(value, "__name__", None)), *module.split(".")})

    def _note_torch(self) -> None:
        if (torch := sys.modules.get("torch")) is not None:
            self._found |= dict.fromkeys([torch.default_generator, *torch.cuda.default_generators], "torch")

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise `DrawsRandomNumbers` if the block draws any, even if it then fails."""
        if self._unseen:
            raise DrawsRandomNumbers(self._unseen)
        before = [(name, generator, _state(generator)) for generator, name in self._found.items()]
        try:
            yield
        finally:
            for name, generator, state in before:
                if _state(generator) != state:
                    raise DrawsRandomNumbers(name)


def _state(generator: Any) -> object:
    if hasattr(generator, "getstate"):  # Python's
        return generator.getstate()
    if hasattr(generator, "manual_seed"):  # torch's
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "get_state"):  # NumPy's older kind
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)
