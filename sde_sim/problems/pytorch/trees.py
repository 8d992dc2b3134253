"""The tensors inside nested tuples, lists, mappings and dataclasses."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import TypeVar, cast

import torch

Tree = TypeVar("Tree")


def map_leaves(change: Callable[[object], object], tree: object) -> object:
    """A new tree of the same types. The given one is not changed."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, dict | MutableMapping) else dict(tree)
        for key, value in tree.items():
            mapping[key] = map_leaves(change, value)
        return mapping
    if isinstance(tree, tuple | list):
        items = [map_leaves(change, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)  # `_make` is a named tuple's
    if isinstance(tree, SimpleNamespace) or (is_dataclass(tree) and not isinstance(tree, type)):
        record = copy.copy(tree)
        for name in getattr(tree, "__dataclass_fields__", None) or vars(tree):
            object.__setattr__(record, name, map_leaves(change, getattr(tree, name)))
        return record
    return change(tree)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    return cast(Tree, map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree))


def leaves_in(tree: object) -> list[object]:
    found: list[object] = []

    def note(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_in(tree) if isinstance(leaf, torch.Tensor)]


def with_tensors(tree: Tree, tensors: list[torch.Tensor]) -> Tree:
    """The tree with these in place of its own, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)
