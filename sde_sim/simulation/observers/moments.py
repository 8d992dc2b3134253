"""The mean and covariance of all the paths over a window of steps."""

import threading

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece, library, workspace_of
from sde_sim.errors import InputError
from sde_sim.simulation.moments import POOLED_ABOVE, Moments, summarise
from sde_sim.simulation.protocols import Block, Observer, Paths


def error_type(size: int) -> type[np.floating]:
    return np.float32 if size > POOLED_ABOVE else np.float64


def _joined(parts: tuple[Piece, ...]) -> Piece:
    return parts[0] if len(parts) == 1 else library(parts[0]).concatenate(parts)


class StreamedMoments(Observer[Paths, Moments]):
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

    def marks(self) -> list[int]:
        return [self._end] if self._begin is None else [self._begin, self._end]

    def observe(self, block: Block, ensemble: Paths, step: int) -> None:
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
