"""How long the paths remember where they were: the autocorrelation, and the observer that measures it."""

from dataclasses import dataclass

import numpy as np
import scipy

from sde_sim._support.checks import Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.notes import unreliable
from sde_sim._support.result import Result, Summary
from sde_sim.errors import InputError
from sde_sim.laws.ornstein_uhlenbeck import OrnsteinUhlenbeck

from .driver import Block, PointObserver
from .planning.lengths import RunLength

_MOST_LAGS = 64
_FEWEST_MIXING_TIMES = 5  # that the lags should span
_NEGLIGIBLE = 0.01  # an autocorrelation that counts as none


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Autocorrelation(Result):
    """The autocorrelation of each coordinate. Lags and times are in a process's time, or in an optimizer's steps.

    Attributes
    ----------
    lags : numpy.ndarray
    values, standard_error : numpy.ndarray
        They have the shape (lags, d).
    mixing_time, mixing_time_error : numpy.ndarray
        The integral of each coordinate's autocorrelation over the lags, which is 1/a for e^(−at).
    expected, expected_mixing_time : numpy.ndarray or None
        The closed forms, for a linear SDE.
    """

    lags: Array
    values: Array
    standard_error: Array
    mixing_time: Array
    mixing_time_error: Array
    expected: Array | None = None
    expected_mixing_time: Array | None = None

    def __post_init__(self) -> None:
        """Note where the lags are too short or too coarse for the mixing time."""
        notes = []
        last_lags = slice(-max(len(self.lags) // 8, 1), None)
        remaining = np.abs(self.values[last_lags]) - 4 * np.nan_to_num(self.standard_error[last_lags])
        if (remaining.mean(axis=0) > _NEGLIGIBLE).any() or (
            self.lags[-1] < _FEWEST_MIXING_TIMES * self.mixing_time
        ).any():
            text = "The paths still remember at the last lag, so the mixing time is cut short. Raise max_lag."
            notes.append(unreliable("lags-too-short", text))
        if (self.values[1] < 0.5).any():
            text = "Some coordinate forgets within one lag, so its mixing time is not resolved. Lower max_lag, or dt."
            notes.append(unreliable("lags-too-coarse", text))
        vars(self).update(notes=tuple(notes))

    def _summary(self) -> Summary:
        rows = {
            "mixing time": self.mixing_time,
            "standard error": self.mixing_time_error,
            "closed form": self.expected_mixing_time,
        }
        return f"Autocorrelation at {len(self.lags)} lags up to {self.lags[-1]:.6g}", rows


class LaggedProducts(PointObserver[Autocorrelation]):
    """Sums the products of each path's position with its earlier ones, in memory that does not grow with the steps.

    The sums begin once every lag has a partner, so that all the lags count the same observations.
    """

    def __init__(
        self,
        max_lag: int,
        length: RunLength,
        size: int,
        edges: Array,
        step_time: float,
        process: OrnsteinUhlenbeck | None,
    ) -> None:
        """`step_time` is the length of a step, in the unit of the lags. A `process` gives the closed forms."""
        if 2 * max_lag > length.steps:
            raise InputError(f"max_lag = {max_lag:,} needs twice as many steps, not {length.steps:,}. Raise steps.")
        spacing = -(-max_lag // _MOST_LAGS)
        self._lag_indices = np.arange(-(-max_lag // spacing) + 1)
        self._lags = self._lag_indices * spacing * step_time
        self.steps = range(length.burn_in, length.total_steps + 1, spacing)
        self._edges = edges
        self._process = process
        shape = len(self._lags), length.paths, size
        require_memory(40 * int(np.prod(shape)), f"The autocorrelation of {size:,} coordinates", "Lower paths")
        self._origins = np.empty(shape[1:])  # Each path's positions are taken relative to its first.
        self._ring_buffer, self._totals, self._products = np.zeros((3, *shape))

    def observe(self, block: Block, indices: slice, points: Array) -> None:
        for index, positions in enumerate(points, indices.start):
            self._add(block, index, positions)

    def _add(self, block: Block, index: int, positions: Array) -> None:
        entries = block.paths, block.coordinates
        if index == 0:
            self._origins[entries] = positions
        recent = self._ring_buffer[:, *entries]
        recent[index % len(recent)] = positions - self._origins[entries]
        if index >= self._lag_indices[-1]:
            lagged = recent[(index - self._lag_indices) % len(recent)]
            self._totals[:, *entries] += lagged
            lagged *= lagged[0].copy()
            self._products[:, *entries] += lagged

    def result(self) -> Autocorrelation:
        count = len(self.steps) - self._lag_indices[-1]
        offsets = self._origins - (self._origins + self._totals[0] / count).mean(axis=0)
        centred = self._products + offsets * (self._totals + self._totals[0] + count * offsets)
        by_group = np.add.reduceat(centred, self._edges[:-1], axis=1).swapaxes(0, 1)  # (groups, lags, d)
        groups = len(by_group)
        total = by_group.sum(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):  # A coordinate that stands still, or one path, gives NaN.
            values = total / total[0]
            deviations = (by_group - values * by_group[:, :1]) / total[0] * np.sqrt(np.divide(groups, groups - 1))
        expected = expected_mixing_time = None
        if self._process is not None and self._process.slowest_rate > 0:
            expected, expected_mixing_time = map(frozen, _closed_forms(self._process, self._lags))
        return Autocorrelation(
            lags=frozen(self._lags),
            values=frozen(values),
            standard_error=frozen(np.linalg.norm(deviations, axis=0)),
            mixing_time=frozen(scipy.integrate.trapezoid(values, self._lags, axis=0)),
            mixing_time_error=frozen(np.linalg.norm(scipy.integrate.trapezoid(deviations, self._lags, axis=1), axis=0)),
            expected=expected,
            expected_mixing_time=expected_mixing_time,
        )


def _closed_forms(process: OrnsteinUhlenbeck, lags: Array) -> tuple[Array, Array]:
    """Return the autocorrelation at evenly spaced lags, and the mixing times.

    For the drift A and the stationary covariance M, Cov(x(t), x(0)) = exp(−A t) M, whose integral is A⁻¹ M.
    """
    if process.is_diagonal:
        return np.exp(-np.outer(lags, process.drift)), 1 / process.drift
    drift = process.drift_operator.matrix
    covariance = process.stationary().covariance_operator.matrix
    one_lag = scipy.linalg.expm(-lags[1] * drift)
    lagged = covariance
    autocovariances = []
    for _ in lags:
        autocovariances.append(lagged.diagonal().copy())
        lagged = one_lag @ lagged
    variances = covariance.diagonal()
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.array(autocovariances) / variances, np.linalg.solve(drift, covariance).diagonal() / variances
