"""Taking batches apart into examples, and putting examples together into new batches.

A `Layout` says along which axis each tensor of a batch holds the examples. A *row* is the number of one example.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from sde_sim.errors import InputError

from .batches import Batch, leaves_in, tensors_in, with_tensors


@dataclass(frozen=True)
class Layout:
    axes: tuple[int | None, ...]  # one for each tensor; None where all examples share it, as they do a causal mask

    def _tensors_and_axes(self, batch: Batch) -> list[tuple[torch.Tensor, int | None]]:
        tensors = tensors_in(batch)
        if len(tensors) != len(self.axes):
            raise InputError(f"One batch has {len(self.axes)} tensors and another {len(tensors)}. Make them alike.")
        return list(zip(tensors, self.axes, strict=True))

    def count(self, batch: Batch) -> int:
        """Return the number of examples in the batch."""
        counts = {tensor.shape[axis] for tensor, axis in self._tensors_and_axes(batch) if axis is not None}
        if len(counts) > 1:
            raise InputError(f"A batch's tensors differ in their number of examples: it has {batch.describe()}.")
        return counts.pop()

    def take(self, batch: Batch, rows: ArrayLike) -> Batch:
        index = torch.as_tensor(np.asarray(rows))
        tensors = [
            tensor if axis is None else tensor.index_select(axis, index.to(tensor.device))
            for tensor, axis in self._tensors_and_axes(batch)
        ]
        return with_tensors(batch, tensors)

    def split(self, batch: Batch, size: int) -> list[Batch]:
        """Return views of `size` examples each. A single last example joins the view before, as some models need."""
        count = self.count(batch)
        starts = list(range(0, max(count - 1, 1), size))
        views = []
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            tensors = [
                tensor if axis is None else tensor.narrow(axis, start, stop - start)
                for tensor, axis in self._tensors_and_axes(batch)
            ]
            views.append(with_tensors(batch, tensors))
        return views

    def can_join(self, first: Batch, second: Batch) -> bool:
        """Return whether the examples of two batches have the same shapes, and share the same values."""
        for (one, axis), (other, _) in zip(self._tensors_and_axes(first), self._tensors_and_axes(second), strict=True):
            if axis is None:
                if not torch.equal(one, other):
                    return False
            elif one.select(axis, 0).shape != other.select(axis, 0).shape:
                return False
        return _numbers_and_flags(first) == _numbers_and_flags(second)

    def join(self, batches: Sequence[Batch]) -> Batch:
        if len(batches) == 1:
            return batches[0]
        columns = zip(*map(tensors_in, batches), strict=True)
        tensors = [
            column[0] if axis is None else torch.cat(column, axis)
            for column, axis in zip(columns, self.axes, strict=True)
        ]
        return with_tensors(batches[0], tensors)


def _numbers_and_flags(batch: Batch) -> list[object]:
    # Text, such as the examples' names, is taken not to enter the loss.
    return [leaf for leaf in leaves_in(batch) if not isinstance(leaf, torch.Tensor | str)]


def possible_layouts(batch: Batch) -> Iterator[Layout]:
    """Yield the layouts that fit the batch's shapes, the most likely first.

    Examples lie along axis 0, or along axis 1 as torch's recurrent and attention layers have them by default.
    """
    tensors = tensors_in(batch)
    input_count = len(tensors_in(batch.inputs))
    seen = set()
    for input_axis, other_axis in ((0, 0), (1, 1), (1, 0)):
        first_input = next((tensor for tensor in tensors[:input_count] if tensor.ndim > input_axis), None)
        if first_input is None:
            continue
        count = first_input.shape[input_axis]
        axes = tuple(
            input_axis if tensor is first_input else _axis_with_length(tensor, count, other_axis) for tensor in tensors
        )
        target_axes = axes[input_count:]
        targets_fit = not target_axes or any(axis is not None for axis in target_axes)
        if targets_fit and axes not in seen:
            seen.add(axes)
            yield Layout(axes)


def _axis_with_length(tensor: torch.Tensor, length: int, preferred: int) -> int | None:
    return next((axis for axis in (preferred, 1 - preferred) if tensor.shape[axis : axis + 1] == (length,)), None)
