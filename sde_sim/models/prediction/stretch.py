"""Many steps of z ← Φ z + B ξ as one."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support.checks import Array


@dataclass(frozen=True, eq=False)
class Stretch:
    """These are the blocks of a power of Φ, augmented with a constant ξ and a running sum.

    Powers stay accurate for slow modes, where sums through the inverse of I − Φ would cancel to nothing.
    """

    steps: int
    change: Array  # Φ^steps − I
    response: Array  # Σ Φⁱ B: where a constant unit ξ has taken z
    earlier_responses: Array  # the sum of the responses before each of the steps
    covariance: Array  # what independent noise has added

    @classmethod
    def of(cls, change: Array, loads: Array, noise: Array) -> "Stretch":
        """One step. `noise` is the covariance of B ξ."""
        return cls(1, change, loads, np.zeros(loads.shape), noise)

    def then(self, later: "Stretch") -> "Stretch":
        """`later` has the same Φ and B."""
        carried = self.covariance + later.change @ self.covariance
        sums = later.earlier_responses + self.change @ later.earlier_responses
        return Stretch(
            steps=self.steps + later.steps,
            change=self.change + later.change + later.change @ self.change,
            response=self.response + later.change @ self.response + later.response,
            earlier_responses=self.earlier_responses + later.steps * self.response + sums,
            covariance=carried + carried @ later.change.T + later.covariance,
        )

    def repeated(self, times: int) -> "Stretch":
        """At least once."""
        if times == 1:
            return self
        half = self.repeated(times // 2)
        return half.then(half).then(self) if times % 2 else half.then(half)
