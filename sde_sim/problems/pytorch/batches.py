"""A user's data as a list of batches, each of inputs and targets."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .randomness import Source, global_sources, is_source, preserved
from .trees import map_leaves, map_tensors, tensors_in

BATCH_SIZE = 256  # examples, where the data do not come in batches
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_LOADER_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn", "transform")


class Batch(NamedTuple):
    inputs: object
    targets: object  # None where the model works out its own loss

    def describe(self) -> str:
        inputs, targets = (" and ".join(str(tuple(part.shape)) for part in tensors_in(side)) for side in self)
        return f"inputs of shape {inputs}" + (f", targets of shape {targets}" if targets else "")


@dataclass(frozen=True)
class Data:
    batches: list[Batch]
    batched: bool  # by the user; otherwise the size of a batch is our choice


def read_data(data: object, *, has_targets: bool, own: bool = False) -> Data:
    """Read once, so that shuffling and augmentation cannot change the loss from one pass to the next.

    Tensors that are in memory already are only referred to, unless we are to `own` them.
    """
    whole = _is_one_batch(data, has_targets)
    batched = not whole and not isinstance(data, Dataset)
    # A stream may fill the same tensor again for its next batch.
    copied = own or not (whole or isinstance(data, tuple | list))
    batches = []
    size = 0
    with preserved([*global_sources(torch.device("cpu")), *sources_of(data)]):
        for item in [data] if whole else _stream(data):
            batch = batch_of(item, has_targets)
            tensors = tensors_in(batch)
            size += sum(part.numel() * part.element_size() for part in tensors)
            require_memory(size, "Holding the data", "Pass a subset")
            if any(part.numel() for part in tensors_in(batch.inputs)):
                batches.append(map_tensors(torch.clone, batch) if copied else batch)
    if not batches:
        raise InputError("data holds no examples.")
    return Data(batches, batched)


def batch_of(item: object, has_targets: bool) -> Batch:
    return _as_batch(map_leaves(_checked_leaf, _as_plain(item)), has_targets)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or hasattr(value, "__array__")


def _is_one_batch(data: object, has_targets: bool) -> bool:
    if isinstance(data, tuple) or (isinstance(data, list) and has_targets):
        return any(map(_is_array, data))
    return isinstance(data, Mapping) or _is_array(data)


def _stream(data: object) -> Iterable[object]:
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=BATCH_SIZE)
    if isinstance(data, DataLoader):
        # Persistent workers belong to the loader's iterator, and have random state of their own.
        loader = copy.copy(data)
        loader._iterator = None
        return loader
    return data if isinstance(data, Iterable) and not isinstance(data, str) else [data]


def sources_of(data: object, depth: int = 3) -> Iterator[Source]:
    """The generators of a loader, of its samplers and of its dataset."""
    for name, value in getattr(data, "__dict__", {}).items():
        if is_source(value):
            yield value
        elif depth and name in _LOADER_PARTS:
            yield from sources_of(value, depth - 1)


def _as_plain(item: object) -> object:
    """Mappings such as BatchEncoding, as dicts."""
    if isinstance(item, Mapping):
        return {key: _as_plain(value) for key, value in item.items()}
    if type(item) in (tuple, list) and isinstance(item, Iterable):
        return [_as_plain(part) for part in item]
    return item


def _checked_leaf(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    if leaf is None or isinstance(leaf, Number | str | bytes):
        return leaf
    if _is_array(leaf):
        array = np.asarray(leaf)
        if array.dtype.kind in "biufc":
            return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    raise InputError(
        f"data must be (inputs, targets), or batches of them, made of tensors, tuples and dicts; "
        f"it holds a {type(leaf).__name__}."
    )


def _as_batch(item: object, has_targets: bool) -> Batch:
    if not tensors_in(item):
        raise InputError(
            f"data must be (inputs, targets), or batches of them; got a {type(item).__name__} with no tensors. "
            'A tokenizer needs return_tensors="pt".'
        )
    if not has_targets:
        return Batch(item, None)
    if isinstance(item, dict):
        keys = [key for key in _TARGET_KEYS if key in item]
        if len(keys) != 1:
            raise InputError(
                f"With a loss_fn, a batch needs its targets under one of the keys {', '.join(_TARGET_KEYS)}; this has "
                f"{', '.join(map(str, item))}. Pass (inputs, targets), or loss_fn=None if the model returns its loss."
            )
        return Batch({key: value for key, value in item.items() if key != keys[0]}, item[keys[0]])
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(
            f"data must be (inputs, targets), or batches of them; got a {type(item).__name__} with no targets. "
            "Pass loss_fn=None if the model returns its loss."
        )
    *inputs, targets = item
    return Batch(inputs[0] if len(inputs) == 1 else inputs, targets)
