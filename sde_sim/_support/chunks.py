"""Working through very long vectors a chunk at a time."""

from collections.abc import Iterator

from .memory import slices

_CHUNK = 2**15  # entries; an operation then outlasts its call, and the temporaries stay in cache


def chunks(size: int) -> Iterator[slice]:
    """Yield slices that cover range(size). BLAS is kept to one thread while there are several."""
    if size <= _CHUNK:
        yield slice(0, size)
        return
    from .blas import single_threaded_blas  # It is slow to import.

    # BLAS would wake its threads for each short dot product, which on a busy machine takes milliseconds.
    with single_threaded_blas():
        yield from slices(size, _CHUNK)
