"""Cutting a run over coordinates and paths, to fill the workers and fit the memory."""

import numpy as np

from sde_sim._support.checks import Array

from .backends.protocol import Capacity
from .driver import Block


def cut(size: int, edges: Array, dense: bool, capacity: Capacity) -> list[Block]:
    """Column by column, where a column covers one range of coordinates in all paths."""
    updates = size * int(edges[-1])
    groups = len(edges) - 1
    workers = capacity.workers
    pieces = min(workers, max(updates // capacity.least, 1))
    if updates > pieces * capacity.most:
        pieces = workers * -(-updates // (workers * capacity.most))
    # A few coordinates would divide unevenly, so those runs are cut over paths.
    columns = 1 if dense or (size < 16 * pieces and pieces <= groups) else min(pieces, size)
    rows = min(-(-pieces // columns), groups)
    across = even_edges(size, columns)
    down = even_edges(groups, rows)
    return [
        Block(slice(int(across[i]), int(across[i + 1])), edges[down[j] : down[j + 1] + 1])
        for i in range(columns)
        for j in range(rows)
    ]


def even_edges(total: int, parts: int) -> Array:
    return np.array([total * part // parts for part in range(parts + 1)])
