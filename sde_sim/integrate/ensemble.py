"""The NumPy ensemble, which runs any stepper with any event, one step at a time.

It serves whatever has no compiled kernel. Runs report it as the back end "arrays", or as "arrays+numba" if Numba has
compiled a function that it calls.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError

from .backends.protocol import Capacity, Launcher
from .driver import Block
from .events import Event, Exits, Stopping, bridge_survival
from .moments import VarianceSums, covariance_fits
from .solvers import Stepper

if TYPE_CHECKING:
    from .backends.numba.cross_moments import RowSums

_ANY_SIZE = 2**62


class NumpyEnsemble:
    """`x` has a row for each path that has not stopped. `previous` and `noise` are the latest step's two inputs."""

    def __init__(
        self,
        stepper: Stepper,
        start: Array,
        block: Block,
        rng: np.random.Generator,
        stopping: Stopping | None = None,
        coupled: bool = True,
    ) -> None:
        self.x = np.array(start, order="C")
        self.previous = self.x
        self.noise: Any = None
        self.exits = Exits(len(start))
        self._stepper = stepper
        self._block = block
        self._rng = rng
        self._steps_done = 0
        self._coupled = coupled
        self._sums: RowSums | VarianceSums | None = None
        self._event = None
        self._active = np.arange(len(start))  # the index of each row's path
        if stopping is not None:
            self._event = stopping.event
            self._survival_weights = stopping.survival_weights[block.paths]
            self._distances = self._signed_distance(stopping.event)
        stepper.init(self.x)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            if not self._active.size:
                return
            t = self._stepper.time_at(self._steps_done)
            self.previous = self.x
            self.noise = self._stepper.draw_noise(self._steps_done, self.x, self._rng)
            self.x = self._stepper.step(t, self.x, self.noise)
            if not np.isfinite(self.x).all():
                raise self._stepper.divergence(self._steps_done + 1, self.previous[~np.isfinite(self.x).all(axis=1)])
            if self._event is not None:
                self._stop_paths(self._event, t)
            if self._sums is not None:
                self._sums.add(self.x)
            self._steps_done += 1

    def positions(self) -> Array:
        return self.x

    def begin_observing(self) -> None:
        if not self._coupled:
            self._sums = VarianceSums(self._block.edges, self.x[0])
            return
        from .backends.numba.cross_moments import RowSums  # Numba is slow to import.

        self._sums = RowSums(self._block, self.x[0])

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return self._sums.moments(last)

    def count_active(self) -> int:
        return self._active.size

    def _stop_paths(self, event: Event, t: float) -> None:
        """Record and drop the paths that reached a boundary in the latest step."""
        self.exits.path_steps += self._active.size
        distances = self._signed_distance(event)
        increment = self._stepper.noise_increment(t, self.previous)
        if increment is None:
            reached = distances <= 0
        else:
            variances = event.distance_variance((self.previous + self.x) / 2, increment)
            survival = bridge_survival(self._distances * distances, variances).cumprod(axis=1)
            weights = self._survival_weights[:, None] * survival  # after each boundary in turn
            self._survival_weights = weights[:, -1]
            reached = weights < 1
        inside = ~reached.any(axis=1)
        self._distances = distances
        if inside.all():
            return
        stopped = self._active[~inside]
        self.exits.exit_step[stopped] = self._steps_done
        self.exits.boundary[stopped] = reached[~inside].argmax(axis=1)
        self.x = self.x[inside]
        self._active = self._active[inside]
        self._distances = self._distances[inside]
        self._survival_weights = self._survival_weights[inside]
        self._stepper.keep_paths(np.asarray(inside))

    def _signed_distance(self, event: Event) -> Array:
        distances = event.signed_distance(self.x)
        if np.isnan(distances).any():
            raise InputError(
                f"The loss was NaN in step {self._steps_done + 1:,}. Check the function, or shorten the step."
            )
        return distances


def numpy_launcher(
    stepper: Stepper, size: int, backend: str, *, independent: bool = False, stopping: Stopping | None = None
) -> Launcher[NumpyEnsemble]:
    """Run all the paths as one block in one thread, since the stepper calls Python and draws from one Generator.

    Only variances are summed if the `size` coordinates are `independent`, or too many for a covariance matrix.
    """
    coupled = not independent and covariance_fits(size)

    def launch(block: Block, start: Array, key: int) -> NumpyEnsemble:
        return NumpyEnsemble(stepper, start, block, np.random.default_rng(key), stopping, coupled)

    return Launcher(
        launch=launch,
        backend=backend,
        coupled=coupled,
        whole_points=True,
        drops_correlations=not independent and not coupled,
        capacity=Capacity(workers=1, smallest_block=_ANY_SIZE, largest_block=_ANY_SIZE),
    )
