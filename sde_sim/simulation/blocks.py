"""Cutting a run over coordinates and paths, to fill the workers and fit the memory."""

import numpy as np

from sde_sim._support.checks import Array

from .backends.protocol import Block, Capacity


def cut(size: int, edges: Array, dense: bool, capacity: Capacity) -> list[list[Block]]:
    """Columns of blocks. A column covers one range of coordinates, in all paths."""
    updates, groups, workers = size * int(edges[-1]), len(edges) - 1, capacity.workers
    pieces = min(workers, max(updates // capacity.least, 1))
    if updates > pieces * capacity.most:
        pieces = workers * -(-updates // (workers * capacity.most))
    # A few coordinates would divide unevenly, so those runs are cut over paths.
    columns = 1 if dense or (size < 16 * pieces and pieces <= groups) else min(pieces, size)
    rows = min(-(-pieces // columns), groups)
    across, down = even_edges(size, columns), even_edges(groups, rows)
    return [
        [Block(slice(int(across[i]), int(across[i + 1])), edges[down[j] : down[j + 1] + 1]) for j in range(rows)]
        for i in range(columns)
    ]


def even_edges(total: int, parts: int) -> Array:
    return np.array([total * part // parts for part in range(parts + 1)])
