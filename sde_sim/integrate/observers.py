"""The observers that most runs have: moments, recorded paths and quantiles."""

import threading

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError

from .driver import Block, Observer, PathEnsemble
from .moments import POOLED_ABOVE, Moments, combine_groups
from .planning.lengths import RunLength

QUANTILE_LEVELS = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
_MOST_QUANTILE_VALUES = 2**22


class Trajectories(Observer[PathEnsemble, Array]):
    """Records the points at some steps. The result has the shape (steps, paths, coordinates)."""

    def __init__(self, steps: range, paths: int, size: int) -> None:
        self._steps = steps
        self._points = np.empty((len(steps), paths, size))

    def save_steps(self) -> range:
        return self._steps

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        self._points[self._steps.index(step), block.paths, block.coordinates] = ensemble.positions()

    def result(self) -> Array:
        return self._points


class Quantiles(Observer[PathEnsemble, dict[float, Array]]):
    """Finds each coordinate's quantiles, over as many evenly spaced steps as a fixed memory holds."""

    def __init__(self, length: RunLength, size: int) -> None:
        records = min(max(_MOST_QUANTILE_VALUES // (length.paths * size), 1), length.steps)
        steps = range(length.total_steps, length.burn_in, -length.steps // records)[::-1]
        self._trajectories = Trajectories(steps, length.paths, size)

    def save_steps(self) -> range:
        return self._trajectories.save_steps()

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        self._trajectories.observe(block, ensemble, step)

    def result(self) -> dict[float, Array]:
        quantiles = np.quantile(self._trajectories.result(), QUANTILE_LEVELS, axis=(0, 1))
        return dict(zip(QUANTILE_LEVELS, quantiles, strict=True))


class StreamedMoments(Observer[PathEnsemble, Moments]):
    """Finds the mean and covariance of all the paths from step `begin` to step `end`.

    The ensembles keep the sums, and this observer starts and collects them. With no `begin`, it reads the sums that
    another such observer started. A range of coordinates is combined as soon as all its paths have ended, so that few
    sums are held at once.
    """

    def __init__(self, begin: int | None, end: int, size: int, edges: Array) -> None:
        self._begin = begin
        self._end = end
        self._size = size
        self._group_sizes = np.diff(edges)
        self._lock = threading.Lock()
        # The moments of the blocks that have ended, by their first coordinate and then by their first path.
        self._waiting: dict[int, dict[int, tuple[Array, Array]]] = {}
        self._moments: Moments | None = None

    def save_steps(self) -> list[int]:
        return [self._end] if self._begin is None else [self._begin, self._end]

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        if step == self._begin:
            ensemble.begin_observing()
            return
        block_moments = ensemble.moments(last=self._begin is not None)
        with self._lock:
            ended = self._waiting.setdefault(block.coordinates.start, {})
            ended[block.paths.start] = block_moments
            if sum(len(means) for means, _ in ended.values()) < len(self._group_sizes):
                return
            del self._waiting[block.coordinates.start]
        means, covariances = zip(*(ended[first_path] for first_path in sorted(ended)), strict=True)
        moments = combine_groups(_joined(means), _joined(covariances), self._group_sizes)
        if not np.isfinite(moments.covariance).all():
            raise InputError('The paths overflowed. Rescale the problem, or use dtype="float64".')
        self._store(block.coordinates, moments)

    def _store(self, modes: slice, moments: Moments) -> None:
        size = self._size
        if len(moments.mean) == size:
            self._moments = moments
            return
        with self._lock:
            if self._moments is None:
                errors = np.empty((2, moments.groups, size), error_dtype(size))
                self._moments = Moments(np.empty(size), np.empty(size), errors[0], errors[1], moments.shares)
        for source, target in zip(moments.arrays, self._moments.arrays, strict=True):
            target[..., modes] = source

    def result(self) -> Moments:
        assert self._moments is not None
        return self._moments


def error_dtype(size: int) -> type[np.floating]:
    """Return the type in which the groups' deviations are kept. For very many modes, float32 halves the memory."""
    return np.float32 if size > POOLED_ABOVE else np.float64


def _joined(arrays: tuple[Array, ...]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
