"""The times that the paths took to leave."""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.text import summary


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Escape:
    """Times are a process's own, or an optimizer's steps. If any path is censored, `mean` is only a lower bound."""

    times: Array  # one for each path; a censored path's is `max_time`
    escaped: Array  # for each path, whether it left
    max_time: float  # for how long the paths would have been watched
    dt: float | None  # None for an optimizer
    backend: str  # "numba" for the fused kernel, or "arrays"
    seed: int | None
    optimizer: str | None
    notes: tuple[str, ...]

    @property
    def censored(self) -> int:
        """How many paths were still inside at `max_time`."""
        return int((~self.escaped).sum())

    @property
    def mean(self) -> float:
        return float(self.times.mean())

    @property
    def standard_error(self) -> float:
        paths = len(self.times)
        return float(self.times.std(ddof=1) / math.sqrt(paths)) if paths > 1 else math.inf

    @property
    def interval(self) -> tuple[float, float]:
        """Holds the mean with 95% confidence. It has no upper end if any path is censored."""
        reach = self.standard_error * float(scipy.special.stdtrit(max(len(self.times) - 1, 1), 0.975))
        return max(self.mean - reach, 0.0), math.inf if self.censored else self.mean + reach

    def __repr__(self) -> str:
        median = float(np.median(np.where(self.escaped, self.times, np.inf)))
        unit = " steps" * (self.dt is None)
        error = f" +/- {self.standard_error:.2g}" * bool(self.escaped.any())
        rows = {
            "mean time": f"{'at least ' * bool(self.censored)}{self.mean:.5g}{error}{unit}",
            "median": f"{median:.5g}{unit}" if math.isfinite(median) else f"over {self.max_time:.5g}{unit}",
            "censored": f"{self.censored:,} at {self.max_time:.6g}{unit}" if self.censored else "none",
            "dt": self.dt,
            "back end": self.backend,
            "seed": None if self.seed is None else str(self.seed),
        }
        return "\n  Note: ".join([summary(f"Escape of {len(self.times):,} paths", rows), *self.notes])
