"""One batch of a user's data, as inputs and targets.

Inputs, targets and a model's outputs are *trees*: tensors and plain values (the *leaves*) inside nested tuples, lists,
mappings and dataclasses. The functions that walk a tree are at the end.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import is_dataclass
from numbers import Number
from types import SimpleNamespace
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch

from sde_sim.errors import InputError

Tree = TypeVar("Tree")
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Batch(NamedTuple):
    inputs: object
    targets: object  # None where the model computes its own loss

    def describe(self) -> str:
        inputs, targets = (" and ".join(str(tuple(tensor.shape)) for tensor in tensors_in(tree)) for tree in self)
        return f"inputs of shape {inputs}" + (f", targets of shape {targets}" if targets else "")


def as_batch(item: object, has_targets: bool) -> Batch:
    """Check one batch of the user's, convert its arrays to tensors, and split it into inputs and targets."""
    item = _map_leaves(_checked_leaf, _with_plain_containers(item))
    if not tensors_in(item):
        raise InputError(
            f"data must be (inputs, targets), or batches of them; got a {type(item).__name__} with no tensors. "
            'A tokenizer needs return_tensors="pt".'
        )
    if isinstance(item, dict):  # Without this count, a Hugging Face model takes the mean over the batch's own tokens.
        item.pop("num_items_in_batch", None)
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


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or hasattr(value, "__array__")


def _with_plain_containers(item: object) -> object:
    """Turn mappings such as BatchEncoding into dicts, and plain tuples into lists."""
    if isinstance(item, Mapping):
        return {key: _with_plain_containers(value) for key, value in item.items()}
    if type(item) is tuple or type(item) is list:
        return [_with_plain_containers(value) for value in item]
    return item


def _checked_leaf(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    if leaf is None or isinstance(leaf, Number | str | bytes):
        return leaf
    if is_array(leaf):
        array = np.asarray(leaf)
        if array.dtype.kind in "biufc":
            return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    raise InputError(
        f"data must be (inputs, targets), or batches of them, made of tensors, tuples and dicts; "
        f"it holds a {type(leaf).__name__}."
    )


def _map_leaves(function: Callable[[object], object], tree: object) -> object:
    """Return a new tree of the same types, with `function` applied to each leaf.

    torch's own `tree_map` is private, and takes a plain dataclass, such as a model's outputs, for one leaf.
    """
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, dict | MutableMapping) else dict(tree)
        for key, value in tree.items():
            mapping[key] = _map_leaves(function, value)
        return mapping
    if isinstance(tree, tuple | list):
        items = [_map_leaves(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)  # `_make` is a named tuple's
    if isinstance(tree, SimpleNamespace) or (is_dataclass(tree) and not isinstance(tree, type)):
        record = copy.copy(tree)
        for name in getattr(tree, "__dataclass_fields__", None) or vars(tree):
            object.__setattr__(record, name, _map_leaves(function, getattr(tree, name)))
        return record
    return function(tree)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    return cast(Tree, _map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree))


def leaves_in(tree: object) -> list[object]:
    leaves: list[object] = []

    def collect(leaf: object) -> object:
        leaves.append(leaf)
        return leaf

    _map_leaves(collect, tree)
    return leaves


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_in(tree) if isinstance(leaf, torch.Tensor)]


def with_tensors(tree: Tree, tensors: list[torch.Tensor]) -> Tree:
    """Return the tree with these tensors in place of its own, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)
