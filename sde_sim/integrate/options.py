"""The arguments that every kind of run takes."""

import numbers
import secrets
import time
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
from sde_sim._support.devices import Precision
from sde_sim.errors import InputError


@dataclass(frozen=True)
class Options:
    """How to run and what to keep, whatever is being run."""

    began: float
    record_every: int | None
    keep_final: bool | None
    threads: int | None
    dtype: str
    progress: bool | None
    seed: int | None
    key: int
    max_lag: int | None = None

    @classmethod
    def checked(
        cls,
        record_every: int | None,
        keep_final: bool | None,
        threads: int | None,
        dtype: Precision,
        progress: bool | None,
        rng: Seed,
        max_lag: int | None = None,
    ) -> Self:
        record_every = optional_count("record_every", record_every)
        threads = optional_count("threads", threads)
        dtype = check.precision(dtype)
        max_lag = optional_count("max_lag", max_lag)
        seed, key = seed_and_key(rng)
        return cls(time.perf_counter(), record_every, keep_final, threads, dtype, progress, seed, key, max_lag)

    @property
    def follows_paths(self) -> bool:
        """Whether the paths' course in time is wanted, which no shortcut keeps."""
        return self.record_every is not None or self.max_lag is not None


def optional_count(name: str, value: int | None, least: int = 1) -> int | None:
    return None if value is None else check.count(name, value, least=least)


def seed_and_key(rng: Seed) -> tuple[int | None, int]:
    """The seed to record, and the 64-bit key of all the run's noise."""
    rng = fresh_seed() if rng is None else rng
    key = int(check.generator(rng).integers(2**64, dtype=np.uint64))
    return int(rng) if isinstance(rng, numbers.Integral) else None, key


def core_count() -> int:
    """The cores that this process may use, or NUMBA_NUM_THREADS."""
    import numba

    return int(vars(numba.config)["NUMBA_NUM_THREADS"])


def fresh_seed() -> int:
    return secrets.randbits(48)  # exact in any JSON reader


def starting_points(x0: ArrayLike | None, default: Array, paths: int | None) -> tuple[Array, int | None]:
    """One point or one for each path, and the number of paths that this implies."""
    if x0 is None:
        return default, paths
    start = check.real_array("x0", x0)
    if start.ndim < 2:
        return check.vector("x0", start, default.size), paths
    if start.shape != (paths or len(start), default.size):
        expected = f"({default.size},) or ({paths or 'paths'}, {default.size})"
        raise InputError(f"x0 has shape {start.shape}, but must have shape {expected}.")
    return start, len(start)
