"""The paths themselves, at some steps.

The mean and covariance of all the paths over a window of steps.

Products of each path's position with its earlier ones, in memory that does not grow with the steps.
"""

import threading

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim._support.workspace import Piece, library, workspace_of
from sde_sim.errors import InputError

from .autocorrelation import Autocorrelation
from .driver import Block, Observer, PathEnsemble
from .moments import POOLED_ABOVE, Moments, summarise
from .planning.lengths import RunLength


class Trajectories(Observer[PathEnsemble, Array]):
    """The result is (marks, paths, coordinates)."""

    def __init__(self, save_steps: range, paths: int, size: int) -> None:
        self._save_steps = save_steps
        self._states = np.empty((len(save_steps), paths, size))

    def save_steps(self) -> range:
        return self._save_steps

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        self._states[self._save_steps.index(step), block.paths, block.coordinates] = ensemble.positions()

    def result(self) -> Array:
        return self._states


def error_type(size: int) -> type[np.floating]:
    return np.float32 if size > POOLED_ABOVE else np.float64


def _joined(parts: tuple[Piece, ...]) -> Piece:
    return parts[0] if len(parts) == 1 else library(parts[0]).concatenate(parts)


class StreamedMoments(Observer[PathEnsemble, Moments]):
    """From step `begin` to step `end`. With no `begin`, it reads the sums that another such observer began.

    A range of coordinates is summarised as soon as all its paths have ended, so that few sums are held at once.
    """

    def __init__(self, begin: int | None, end: int, size: int, edges: Array) -> None:
        self._begin = begin
        self._end = end
        self._size = size
        self._group_sizes = np.diff(edges)
        self._lock = threading.Lock()
        self._waiting: dict[int, dict[int, tuple[Piece, Piece]]] = {}  # by first coordinate, then by first path
        self._whole: Moments | None = None

    def save_steps(self) -> list[int]:
        return [self._end] if self._begin is None else [self._begin, self._end]

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        if step == self._begin:
            ensemble.begin_observing()
            return
        sums = ensemble.moments(last=self._begin is not None)
        with self._lock:
            column = self._waiting.setdefault(block.coordinates.start, {})
            column[block.paths.start] = sums
            if sum(len(means) for means, _ in column.values()) < len(self._group_sizes):
                return
            del self._waiting[block.coordinates.start]
        in_order = [column[first] for first in sorted(column)]
        means, spreads = map(_joined, zip(*in_order, strict=True))
        moments = summarise(means, spreads, self._group_sizes)
        if not library(means).isfinite(moments.covariance).all():
            raise InputError('The paths overflowed. Rescale the problem, or use dtype="float64".')
        self._keep(block.coordinates, moments)

    def _keep(self, modes: slice, part: Moments) -> None:
        size = self._size
        workspace = workspace_of(part.mean)
        if len(part.mean) == size:
            mean, covariance, mean_errors, covariance_errors = map(workspace.fetch, part.arrays)
            self._whole = Moments(mean, covariance, mean_errors, covariance_errors, part.shares)
            return
        with self._lock:
            if self._whole is None:
                errors = np.empty((2, part.groups, size), error_type(size))
                self._whole = Moments(np.empty(size), np.empty(size), errors[0], errors[1], part.shares)
        for piece, whole in zip(part.arrays, self._whole.arrays, strict=True):
            workspace.store(piece, whole[..., modes])

    def result(self) -> Moments:
        assert self._whole is not None
        return self._whole


_MOST_LAGS = 64


class LaggedProducts(Observer[PathEnsemble, Autocorrelation]):
    """Sums begin once every lag has a partner, so that all lags count the same observations."""

    def __init__(self, max_lag: int, lengths: RunLength, size: int, edges: Array, unit: float) -> None:
        """`unit` is the length of a step."""
        if 2 * max_lag > lengths.steps:
            raise InputError(f"max_lag = {max_lag:,} needs twice as many steps, not {lengths.steps:,}. Raise steps.")
        spacing = -(-max_lag // _MOST_LAGS)
        self._back = np.arange(-(-max_lag // spacing) + 1)
        self._lags = self._back * spacing * unit
        self._save_steps = range(lengths.burn_in, lengths.burn_in + lengths.steps + 1, spacing)
        self._edges = edges
        shape = len(self._back), lengths.paths, size
        require_memory(40 * int(np.prod(shape)), f"The autocorrelation of {size:,} coordinates", "Lower paths")
        self._origins = np.empty(shape[1:])
        self._recent, self._totals, self._products = np.zeros((3, *shape))

    def save_steps(self) -> range:
        return self._save_steps

    def observe(self, block: Block, ensemble: PathEnsemble, step: int) -> None:
        look = self._save_steps.index(step)
        own = block.paths, block.coordinates
        if look == 0:
            self._origins[own] = ensemble.positions()
        recent = self._recent[:, *own]
        recent[look % len(recent)] = ensemble.positions() - self._origins[own]
        if look >= self._back[-1]:
            earlier = recent[(look - self._back) % len(recent)]
            self._totals[:, *own] += earlier
            earlier *= earlier[0].copy()
            self._products[:, *own] += earlier

    def result(self) -> Autocorrelation:
        count = len(self._save_steps) - self._back[-1]
        offsets = self._origins - (self._origins + self._totals[0] / count).mean(axis=0)
        centred = self._products + offsets * (self._totals + self._totals[0] + count * offsets)
        return Autocorrelation.of(self._lags, np.add.reduceat(centred, self._edges[:-1], axis=1).swapaxes(0, 1))
