"""Where a run's examples come from: a dataset that is read by row, or a stream that is read as it goes."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import chain, count, cycle
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from torch.utils import data as torch_data

from sde_sim.errors import InputError
from sde_sim.problems.batching import ENDLESS

from .batches import Batch, Data, as_batch, iterate_batches, map_tensors, tensors_in
from .examples import Layout
from .model_loss import as_model_error

_INSPECTED_EXAMPLES = 32
# An iterable that ends within both of these is a training set. Any other is a stream.
_MOST_BATCHES_HELD = 2048
_MOST_BYTES_HELD = 2**28
_UNIFORM_SAMPLERS = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "SeedableRandomSampler")


class Examples(Protocol):
    def __len__(self) -> int: ...

    def take(self, rows: ArrayLike) -> list[Batch]:
        """Return these examples, as one batch or several."""


class Draws(NamedTuple):
    """How a DataLoader makes its batches, whether it was given a sampler or a batch sampler."""

    sampler: object
    batch_size: int | None
    drop_last: bool

    @classmethod
    def of(cls, loader: torch_data.DataLoader[object]) -> "Draws":
        batches = loader.batch_sampler
        if type(batches) is torch_data.BatchSampler:
            return cls(batches.sampler, batches.batch_size, batches.drop_last)
        return cls(batches, None, False)

    @property
    def is_uniform(self) -> bool:
        return self.batch_size is not None and type(self.sampler).__name__ in _UNIFORM_SAMPLERS

    def sampling(self) -> str:
        sampler = self.sampler
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            return "shuffle"
        if not isinstance(sampler, torch_data.RandomSampler):
            raise InputError(
                "This DataLoader does not shuffle, so all copies of the run would see the same batches. Pass the "
                'loader that you train with, or give sampling="shuffle" or "replacement".'
            )
        if not sampler.replacement and sampler.num_samples % len(sampler.data_source):
            raise InputError(
                f"This DataLoader's epochs hold {sampler.num_samples:,} of its {len(sampler.data_source):,} examples. "
                'Give sampling="replacement" if that is a small part of them, or "shuffle" if it is nearly all.'
            )
        return "replacement" if sampler.replacement else "shuffle"


class DatasetExamples:
    """Examples that are fetched by row, as a DataLoader does it.

    Nothing is read ahead, so the data may be of any size, and padding and augmentation are training's own.
    """

    def __init__(self, loader: torch_data.DataLoader[object], has_targets: bool) -> None:
        self._loader = loader
        self._has_targets = has_targets
        whole = range(len(loader.dataset))  # type: ignore[arg-type]
        self._indices: Sequence[int] = getattr(Draws.of(loader).sampler, "indices", whole)

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, rows: ArrayLike) -> list[Batch]:
        with as_model_error("Reading the data failed"):
            items = [self._loader.dataset[int(self._indices[row])] for row in np.asarray(rows).tolist()]
            return [as_batch(self._loader.collate_fn(items), self._has_targets)]

    def sample(self) -> Data:
        """Return a few evenly spaced examples, on which to inspect the model."""
        if not len(self):
            raise InputError("data holds no examples.")
        rows = np.unique(np.linspace(0, len(self) - 1, _INSPECTED_EXAMPLES).astype(int))
        return Data(self.take(rows), batched_by_user=True)


class Stream:
    """Batches in the order in which the user's own code gives them. `head` holds the first few."""

    def __init__(self, data: object, has_targets: bool, *, may_end: bool) -> None:
        self._has_targets = has_targets
        batches = self._batches(data)
        self.head: list[Batch] = []
        nbytes = 0
        self.has_ended = True
        for batch in batches:
            self.head.append(batch)
            nbytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
            if len(self.head) > (_MOST_BATCHES_HELD if may_end else 1) or nbytes > _MOST_BYTES_HELD:
                self.has_ended = False
                break
        if not self.head:
            raise InputError("data holds no examples.")
        whole = chain(self.head, batches)
        later_epochs = chain.from_iterable(self._batches(data) for _ in count())
        # An iterator cannot begin again, so what it has given is kept, and repeated if it ends.
        self.batches: Iterator[Batch] = cycle(whole) if isinstance(data, Iterator) else chain(whole, later_epochs)

    def _batches(self, data: object) -> Iterator[Batch]:
        with as_model_error("Reading the data failed"):
            is_empty = True
            for item in (data() for _ in count()) if _is_function(data) else iterate_batches(data):  # type: ignore[operator]
                is_empty = False
                batch = as_batch(item, self._has_targets)
                if any(tensor.numel() for tensor in tensors_in(batch.inputs)):
                    yield map_tensors(lambda tensor: tensor.clone(), batch)  # It may fill the same tensors again.
        if is_empty:
            raise InputError("data holds no examples, or no more. To be read again, it must begin again.")


class StreamedExamples:
    """The next examples of a stream, as many as are asked for. Their rows mean nothing."""

    def __init__(self, stream: Stream, layout: Layout) -> None:
        self._batches = stream.batches
        self._layout = layout
        self._rest: Batch | None = None

    def __len__(self) -> int:
        return ENDLESS

    def take(self, rows: ArrayLike) -> list[Batch]:
        wanted = np.size(rows)
        taken = []
        while wanted:
            batch, self._rest = self._rest or next(self._batches), None
            if (size := self._layout.count(batch)) > wanted:
                batch, self._rest = (self._layout.take(batch, part) for part in np.split(np.arange(size), [wanted]))
            taken.append(batch)
            wanted -= min(size, wanted)
        return taken


class MicroBatches:
    """Examples that pass through the model a few at a time, as under gradient accumulation."""

    def __init__(self, examples: Examples, size: int) -> None:
        self._examples = examples
        self._size = size

    def __len__(self) -> int:
        return len(self._examples)

    def take(self, rows: ArrayLike) -> list[Batch]:
        parts = np.split(np.asarray(rows), range(self._size, np.size(rows), self._size))
        return [batch for part in parts for batch in self._examples.take(part)]


def open_source(data: object, has_targets: bool, sampling: str | None) -> DatasetExamples | Stream | None:
    """Return how to read the data, or None if they are all in memory already."""
    if isinstance(data, torch_data.DataLoader | torch_data.Dataset):
        loader = data if isinstance(data, torch_data.DataLoader) else torch_data.DataLoader(data)
        if isinstance(loader.dataset, torch_data.IterableDataset) or not isinstance(loader.dataset, Sized):
            return Stream(data, has_targets, may_end=True)
        draws = Draws.of(loader)
        if draws.is_uniform:
            return DatasetExamples(loader, has_targets)
        if sampling != "replacement":
            name = type(draws.sampler).__name__ if draws.sampler else "batch_size=None"
            raise InputError(
                f"This DataLoader draws its batches with {name}, so its epochs cannot be followed. With "
                'sampling="replacement" its own batches are taken, as independent draws. A Recorder follows any loop.'
            )
        return Stream(data, has_targets, may_end=False)
    if _is_function(data):
        return Stream(data, has_targets, may_end=False)
    if isinstance(data, Iterable) and not isinstance(data, Sized):
        return Stream(data, has_targets, may_end=True)
    return None


def _is_function(data: object) -> bool:
    return isinstance(data, Callable) and not isinstance(data, Iterable)  # type: ignore[arg-type]
