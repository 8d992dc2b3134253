"""Examples that are fetched by number, as a DataLoader does it, and the way a DataLoader draws them."""

from collections.abc import Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike
from torch.utils import data as torch_data

from sde_sim.errors import InputError
from sde_sim.problems.batching import Batching

from .batches import Batch, batch_of
from .model_loss import blaming

_PLAIN_SAMPLERS = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.SubsetRandomSampler)


class Fetcher:
    """Nothing is read ahead, so the data may be of any size, and padding and augmentation are training's own."""

    def __init__(self, data: torch_data.DataLoader[object] | torch_data.Dataset[object], has_targets: bool) -> None:
        loader = data if isinstance(data, torch_data.DataLoader) else torch_data.DataLoader(data)
        if type(loader.sampler) not in _PLAIN_SAMPLERS or type(loader.batch_sampler) is not torch_data.BatchSampler:
            own = loader.batch_sampler if loader.batch_size is None else loader.sampler
            raise InputError(
                f"This DataLoader draws its batches with {type(own).__name__ if own else 'batch_size=None'}, and only "
                "uniform draws are covered. If yours are uniform, pass loader.dataset with batch_size and sampling, "
                "or a DataLoader with shuffle=True."
            )
        self._loader = loader
        self._has_targets = has_targets
        self._members: Sequence[int] = getattr(loader.sampler, "indices", range(len(loader.dataset)))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._members)

    def take(self, rows: ArrayLike) -> list[Batch]:
        with blaming("Reading the data failed"):
            items = [self._loader.dataset[int(self._members[row])] for row in np.asarray(rows).tolist()]
            return [batch_of(self._loader.collate_fn(items), self._has_targets)]


def can_fetch(data: object) -> bool:
    dataset = data.dataset if isinstance(data, torch_data.DataLoader) else data
    by_number = isinstance(data, torch_data.DataLoader | torch_data.Dataset) and isinstance(dataset, Sized)
    return by_number and not isinstance(dataset, torch_data.IterableDataset)


def batching_of(data: object, examples: int, batch_size: int | None, sampling: str | None) -> Batching:
    """What is given goes before what a DataLoader says."""
    drop_last = False
    if isinstance(data, torch_data.DataLoader):
        batch_size = data.batch_size if batch_size is None else batch_size
        sampling = _sampling_of(data) if sampling is None else sampling
        drop_last = data.drop_last
    if batch_size is None or sampling is None:
        raise InputError(
            'Only a DataLoader says how its batches are drawn. Give batch_size, and sampling="shuffle" for a new '
            'order each epoch or sampling="replacement" for independent draws.'
        )
    return Batching(examples=examples, batch_size=batch_size, sampling=sampling, drop_last=drop_last)


def _sampling_of(loader: torch_data.DataLoader[object]) -> str:
    sampler = loader.sampler
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return "shuffle"
    if not isinstance(sampler, torch_data.RandomSampler):
        raise InputError(
            "This DataLoader does not shuffle, so all copies of the run would see the same batches. Pass the loader "
            'that you train with, or give sampling="shuffle" or "replacement".'
        )
    if not sampler.replacement and sampler.num_samples % len(sampler.data_source):
        raise InputError(
            f"This DataLoader's epochs hold {sampler.num_samples:,} of its {len(sampler.data_source):,} examples. "
            'Give sampling="replacement" if that is a small part of them, or "shuffle" if it is nearly all.'
        )
    return "replacement" if sampler.replacement else "shuffle"
