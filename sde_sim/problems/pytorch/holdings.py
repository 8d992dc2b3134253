"""Everything that a model holds and a forward pass could change: its attributes, and the containers in them."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace

import torch

from .randomness import Source, is_source

Container = dict[object, object] | list[object] | set[object] | deque[object]
Contents = list[dict[object, object] | list[object]]  # one entry for each container
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)
_DEPTH = 2  # of plain objects inside one another; further on lie trainers, loggers and datasets


class Holdings:
    """Containers are refilled in place, so that whatever refers to one, such as a hook or a loss, sees the change."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._containers: list[Container] = []
        self._seen: set[int] = set()
        self.sources: list[Source] = []
        for root in roots:
            self._visit(root, _DEPTH)

    def _visit(self, value: object, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, torch.Tensor | torch.jit.ScriptModule | str | int | float):
            return
        self._seen.add(id(value))
        if is_source(value) and isinstance(value, Source):
            self.sources.append(value)
        elif isinstance(value, torch.nn.Module):
            self._visit(vars(value), _DEPTH)
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item, depth)
        elif type(value) in _CONTAINERS and isinstance(value, dict | list | set | deque):
            self._containers.append(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._visit(item, depth)
        elif depth and _is_record(value):
            self._visit(vars(value), depth - 1)

    def read(self) -> Contents:
        return [dict(each) if isinstance(each, dict) else list(each) for each in self._containers]

    def write(self, contents: Contents) -> None:
        for container, items in zip(self._containers, contents, strict=True):
            if not (container or items):
                continue
            container.clear()
            if isinstance(container, list | deque):
                container.extend(items)
            else:
                container.update(items)  # type: ignore[arg-type]

    def restore(self, contents: Contents) -> None:
        """Ctrl-C waits until all is back."""
        try:
            self.write(contents)
        except KeyboardInterrupt:
            self.restore(contents)
            raise


def _is_record(value: object) -> bool:
    """An object of the user's that holds state, such as running statistics."""
    library = type(value).__module__.partition(".")[0]
    foreign = library == "torch" or library in sys.stdlib_module_names
    if foreign or callable(value) or isinstance(value, torch.utils.data.Dataset | torch.optim.Optimizer):
        return isinstance(value, SimpleNamespace)
    return type(getattr(value, "__dict__", None)) is dict


def replaced(contents: Contents, replace: Callable[[object], object]) -> Contents:
    def within(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(within, value))
        return replace(value)

    return [
        {key: within(value) for key, value in items.items()} if isinstance(items, dict) else [*map(within, items)]
        for items in contents
    ]
