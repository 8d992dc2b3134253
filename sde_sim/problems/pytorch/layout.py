"""Where the examples lie in a batch's tensors, and how to take some of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from sde_sim.errors import InputError

from .batches import Batch
from .trees import leaves_in, tensors_in, with_tensors


@dataclass(frozen=True)
class Layout:
    axes: tuple[int | None, ...]  # for each tensor; None where all examples share it, as they do a causal mask

    def _paired(self, batch: Batch) -> list[tuple[torch.Tensor, int | None]]:
        tensors = tensors_in(batch)
        if len(tensors) != len(self.axes):
            raise InputError(f"One batch has {len(self.axes)} tensors and another {len(tensors)}. Make them alike.")
        return list(zip(tensors, self.axes, strict=True))

    def count(self, batch: Batch) -> int:
        counts = {part.shape[axis] for part, axis in self._paired(batch) if axis is not None}
        if len(counts) > 1:
            raise InputError(f"A batch's tensors differ in their number of examples: it has {batch.describe()}.")
        return counts.pop()

    def take(self, batch: Batch, rows: ArrayLike) -> Batch:
        index = torch.as_tensor(np.asarray(rows))
        parts = [
            part if axis is None else part.index_select(axis, index.to(part.device))
            for part, axis in self._paired(batch)
        ]
        return with_tensors(batch, parts)

    def cut(self, batch: Batch, size: int) -> list[Batch]:
        """Views of `size` examples each. A last one on its own joins those before it: not all models take one."""
        count = self.count(batch)
        starts = list(range(0, max(count - 1, 1), size))
        pieces = []
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            parts = [
                part if axis is None else part.narrow(axis, start, stop - start) for part, axis in self._paired(batch)
            ]
            pieces.append(with_tensors(batch, parts))
        return pieces

    def can_join(self, first: Batch, second: Batch) -> bool:
        for (one, axis), (other, _) in zip(self._paired(first), self._paired(second), strict=True):
            if axis is None:
                if not torch.equal(one, other):
                    return False
            elif one.select(axis, 0).shape != other.select(axis, 0).shape:
                return False
        return _plain_leaves(first) == _plain_leaves(second)

    def join(self, batches: Sequence[Batch]) -> Batch:
        if len(batches) == 1:
            return batches[0]
        columns = zip(*map(tensors_in, batches), strict=True)
        parts = [
            column[0] if axis is None else torch.cat(column, axis)
            for column, axis in zip(columns, self.axes, strict=True)
        ]
        return with_tensors(batches[0], parts)


def _plain_leaves(batch: Batch) -> list[object]:
    """Numbers and flags. Text, such as the examples' names, is taken not to enter the loss."""
    return [leaf for leaf in leaves_in(batch) if not isinstance(leaf, torch.Tensor | str)]


def possible_layouts(batch: Batch) -> Iterator[Layout]:
    """Examples along axis 0, or along axis 1 as torch's recurrent and attention layers have them by default."""
    tensors = tensors_in(batch)
    inputs = len(tensors_in(batch.inputs))
    seen = set()
    for axis, others in ((0, 0), (1, 1), (1, 0)):
        leading = next((part for part in tensors[:inputs] if part.ndim > axis), None)
        if leading is None:
            continue
        count = leading.shape[axis]
        axes = tuple(axis if part is leading else _axis_of(part, count, others) for part in tensors)
        has_targets = len(tensors) == inputs or any(own is not None for own in axes[inputs:])
        if has_targets and axes not in seen:
            seen.add(axes)
            yield Layout(axes)


def _axis_of(tensor: torch.Tensor, count: int, preferred: int) -> int | None:
    return next((axis for axis in (preferred, 1 - preferred) if tensor.shape[axis : axis + 1] == (count,)), None)


class Pool:
    """All the examples, to draw from by number. Batches padded to different lengths stay in separate groups."""

    def __init__(self, batches: Sequence[Batch], layout: Layout) -> None:
        self._layout = layout
        groups: list[list[Batch]] = []
        for batch in batches:
            group = next((group for group in groups if layout.can_join(group[0], batch)), None)
            if group is None:
                groups.append([batch])
            else:
                group.append(batch)
        self._groups = [layout.join(group) for group in groups]
        self._starts = np.cumsum([0, *map(layout.count, self._groups)])
        self.is_ragged = len(groups) > 1

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: ArrayLike) -> list[Batch]:
        """One batch for each group that holds some of the rows."""
        rows = np.asarray(rows)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        return [
            self._layout.take(self._groups[owner], rows[owners == owner] - self._starts[owner])
            for owner in np.unique(owners)
        ]
