"""Products of each path's position with its earlier ones, in memory that does not grow with the steps."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.simulation.autocorrelation import Autocorrelation
from sde_sim.simulation.planning.lengths import Lengths
from sde_sim.simulation.protocols import Block, Observer, Paths

_MOST_LAGS = 64


class LaggedProducts(Observer[Paths, Autocorrelation]):
    """Sums begin once every lag has a partner, so that all lags count the same observations."""

    def __init__(self, max_lag: int, lengths: Lengths, size: int, edges: Array, unit: float) -> None:
        """`unit` is the length of a step."""
        if 2 * max_lag > lengths.steps:
            raise InputError(f"max_lag = {max_lag:,} needs twice as many steps, not {lengths.steps:,}. Raise steps.")
        spacing = -(-max_lag // _MOST_LAGS)
        self._back = np.arange(-(-max_lag // spacing) + 1)
        self._lags = self._back * spacing * unit
        self._marks = range(lengths.burn_in, lengths.burn_in + lengths.steps + 1, spacing)
        self._edges = edges
        shape = len(self._back), lengths.paths, size
        require_memory(40 * int(np.prod(shape)), f"The autocorrelation of {size:,} coordinates", "Lower paths")
        self._origins = np.empty(shape[1:])
        self._recent, self._totals, self._products = np.zeros((3, *shape))

    def marks(self) -> range:
        return self._marks

    def observe(self, block: Block, ensemble: Paths, step: int) -> None:
        look = self._marks.index(step)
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
        count = len(self._marks) - self._back[-1]
        offsets = self._origins - (self._origins + self._totals[0] / count).mean(axis=0)
        centred = self._products + offsets * (self._totals + self._totals[0] + count * offsets)
        return Autocorrelation.of(self._lags, np.add.reduceat(centred, self._edges[:-1], axis=1).swapaxes(0, 1))
