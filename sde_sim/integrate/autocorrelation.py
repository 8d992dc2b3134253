"""How long the paths remember where they were."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from sde_sim._support.checks import Array, frozen
from sde_sim._support.text import summary
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck

_LONGEST = 5  # mixing times, that the lags should span
_FORGOTTEN = 0.01


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Autocorrelation:
    """Of each coordinate. Lags and mixing times are in a process's time, or in an optimizer's steps.

    The mixing time is the autocorrelation's integral over the lags, which is 1/a for e^(−at).
    """

    lags: Array
    values: Array  # (lags, d)
    standard_error: Array
    mixing_time: Array
    mixing_time_error: Array
    expected: Array | None = None  # the closed form, for a linear SDE
    expected_mixing_time: Array | None = None

    @classmethod
    def of(cls, lags: Array, sums: Array) -> Self:
        """From each independent group's sums of lagged products, (groups, lags, d)."""
        groups = len(sums)
        total = sums.sum(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):  # NaN for a coordinate that stands still, or for one path
            values = total / total[0]
            deviations = (sums - values * sums[:, :1]) / total[0] * np.sqrt(np.divide(groups, groups - 1))
        return cls(
            lags=frozen(lags),
            values=frozen(values),
            standard_error=frozen(np.linalg.norm(deviations, axis=0)),
            mixing_time=frozen(scipy.integrate.trapezoid(values, lags, axis=0)),
            mixing_time_error=frozen(np.linalg.norm(scipy.integrate.trapezoid(deviations, lags, axis=1), axis=0)),
        )

    def _beside(self, process: OrnsteinUhlenbeck) -> Self:
        """Cov(x(t), x(0)) = exp(−A t) M, whose integral is A⁻¹ M."""
        if process.rates.min() <= 0:
            return self
        if process.is_diagonal:
            expected = np.exp(-np.outer(self.lags, process.drift))
            return replace(self, expected=frozen(expected), expected_mixing_time=frozen(1 / process.drift))
        drift = process._drift.operator.matrix
        covariance = process.stationary().covariance
        step = scipy.linalg.expm(-self.lags[1] * drift)
        lagged = covariance
        rows = []
        for _ in self.lags:
            rows.append(lagged.diagonal().copy())
            lagged = step @ lagged
        with np.errstate(invalid="ignore", divide="ignore"):
            expected = np.array(rows) / rows[0]
            times = np.linalg.solve(drift, covariance).diagonal() / rows[0]
        return replace(self, expected=frozen(expected), expected_mixing_time=frozen(times))

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        late = slice(-max(len(self.lags) // 8, 1), None)
        lasting = np.abs(self.values[late]) - 4 * np.nan_to_num(self.standard_error[late])
        if (lasting.mean(axis=0) > _FORGOTTEN).any() or (self.lags[-1] < _LONGEST * self.mixing_time).any():
            notes.append("The paths still remember at the last lag, so the mixing time is cut short. Raise max_lag.")
        if (self.values[1] < 0.5).any():
            notes.append(
                "Some coordinate forgets within one lag, so its mixing time is not resolved. Lower max_lag, or dt."
            )
        return tuple(notes)

    def __repr__(self) -> str:
        rows = {
            "mixing time": self.mixing_time,
            "standard error": self.mixing_time_error,
            "closed form": self.expected_mixing_time,
            "note": " ".join(self.notes),
        }
        return summary(f"Autocorrelation at {len(self.lags)} lags up to {self.lags[-1]:.6g}", rows)
