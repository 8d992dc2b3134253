"""A walk over autograd's graph."""

from collections.abc import Iterator

import torch
from torch.autograd.graph import Node


def nodes_behind(tensor: torch.Tensor) -> Iterator[Node]:
    waiting = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def custom_functions(tensor: torch.Tensor) -> list[str]:
    """The names of the `autograd.Function`s that gave this tensor."""
    nodes = [node for node in nodes_behind(tensor) if isinstance(node, torch.autograd.function.BackwardCFunction)]
    return sorted({type(node).__name__.removesuffix("Backward") for node in nodes})
