"""The workloads. The unit is one update: one coordinate of one path, one step, with a fresh Gaussian draw."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

DT = 0.01


@dataclass(frozen=True)
class Workload:
    """dx = −A x dt + dW from zero, with rates √σ + 0.1 for σ log-spaced on [0.01, 1]."""

    name: str
    size: int
    paths: int
    dense: bool = False

    @cached_property
    def rates(self) -> np.ndarray:
        return np.sqrt(np.geomspace(0.01, 1, self.size)) + 0.1

    @cached_property
    def basis(self) -> np.ndarray:
        return np.linalg.qr(np.random.default_rng(0).normal(size=(self.size, self.size)))[0]

    @cached_property
    def drift(self) -> np.ndarray:
        return (self.basis * self.rates) @ self.basis.T if self.dense else self.rates

    def check_variance(self, who: str, final: np.ndarray, steps: int) -> None:
        """The end states must have the Euler chain's variance, to five standard errors."""
        modes = np.asarray(final, np.float64) @ self.basis if self.dense else np.asarray(final, np.float64)
        kept = (1 - DT * self.rates) ** 2
        ratio = np.mean(modes**2 / (DT * (1 - kept**steps) / (1 - kept)))
        if not abs(ratio - 1) < 5 * np.sqrt(2 / modes.size):
            raise SystemExit(f"{who} on {self.name}: the variance is {ratio:.4f} times the Euler chain's.")


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("diagonal", 1024, 64),
        Workload("small", 8, 64),
        Workload("dense-64", 64, 1024, dense=True),
        Workload("dense-512", 512, 256, dense=True),
        Workload("large", 2**20, 16),
    )
}
