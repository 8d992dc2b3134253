"""The result of a simulation, and its stored format."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from sde_sim._support.archive import Format
from sde_sim._support.checks import Array
from sde_sim._support.notes import Note
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, Provenance
from sde_sim.linalg import COORDINATES, RotatedAxes

from .autocorrelation import Autocorrelation
from .moments import Moments
from .observations import Observation
from .observers import QUANTILE_LEVELS
from .systematic_errors import KINDS, LinearErrors, NoLaw, SystematicErrors, Transient

FORMAT = Format("run", 3)
# The fields of a `Run` that are stored as JSON, those that are stored as arrays, and the arrays of its `Moments`.
_SETTINGS = "paths steps burn_in method shortcut jump backend device dtype seed seconds optimizer".split()  # noqa: SIM905
_SETTLED = 0.05  # the largest initial transient of a run that has settled
_STATES = ("final", "times", "trajectories")
_MOMENTS = ("mean", "covariance", "mean_errors", "covariance_errors", "shares")
Json = dict[str, Any]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run:
    """What an ensemble of paths did, and the settings, given or chosen, that it ran with.

    Attributes
    ----------
    estimate : Gaussian
        The mean and covariance over all the paths and all the steps after the burn-in.
    final : numpy.ndarray or None
        The end states, with shape (paths, d), if they were kept.
    times, trajectories : numpy.ndarray or None
        With `record_every`, the recorded times and the states at them, with shape (times, paths, d). An optimizer's
        time is the sum of its learning rates so far. With `observe`, the states are not kept.
    observed : dict
        It maps each name in `observe` to an object with that function's `mean` and `standard_error`.
    average : float, "uniform" or None
        The running average, if any, that stands for the weights in all these results.
    autocorrelation : Autocorrelation or None
        It is measured with `max_lag`.
    quantiles : dict or None
        With a `tail_index`, it maps a level to each coordinate's quantile.
    paths, steps, burn_in : int
    method : str
        The solver's name, "exact", or "optimizer" for the real update.
    shortcut : str or None
        The shortcut that was taken, or None for plain steps.
    jump : int
        The number of Euler steps that each step stands for.
    backend, device, dtype : str
    seed : int or None
        As `rng`, it repeats the run. It is None if a Generator was passed.
    seconds : float
    optimizer : str or None
        The optimizer's name, such as "adamw", or None for a process that was built by hand.
    """

    estimate: Gaussian
    final: Array | None
    times: Array | None
    trajectories: Array | None
    observed: dict[str, Observation] = field(default_factory=dict)
    average: float | str | None = None
    autocorrelation: Autocorrelation | None = None
    quantiles: dict[float, Array] | None = None
    paths: int
    steps: int
    burn_in: int
    method: str
    shortcut: str | None
    jump: int
    backend: str
    device: str
    dtype: str
    seed: int | None
    seconds: float
    optimizer: str | None
    _dt: float
    _rates: Array | None  # With per-mode steps, `_dt` is divided by these.
    _start: Array
    _moments: Moments
    _errors: SystematicErrors

    @property
    def dt(self) -> float | Array:
        """The step size. With per-mode steps there is one for each mode."""
        return self._dt if self._rates is None else self._dt / self._rates

    @property
    def notes(self) -> tuple[str, ...]:
        """What limits the result, if anything does."""
        notes = self.estimate.notes
        return notes if self.autocorrelation is None else notes + self.autocorrelation.notes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to a versioned file, which `load_run` reads back whole.

        Parameters
        ----------
        path : str or path-like
            The file's name, which must end in .npz.

        Examples
        --------
        >>> from sde_sim import OrnsteinUhlenbeck, simulate
        >>> simulate(OrnsteinUhlenbeck([2.0], [1.0]), steps=50, rng=0).save("run.npz")
        """
        provenance = self.estimate.provenance
        error_settings, error_arrays = self._errors.stored()
        settings = {
            "run": {name: getattr(self, name) for name in (*_SETTINGS, "average")},
            "observed": list(self.observed),
            "dt": self._dt,
            "per_mode": self._rates is not None,
            "mean": provenance.mean,
            "samples": provenance.samples,
            "notes": self.estimate.notes,
            "errors": {"kind": self._errors.kind, **error_settings},
        }
        autocorrelation = asdict(self.autocorrelation) if self.autocorrelation else {}
        arrays = {
            **error_arrays,
            **{name: getattr(self, name) for name in _STATES},
            **{name: getattr(self._moments, name) for name in _MOMENTS},
            **{f"autocorrelation.{name}": array for name, array in autocorrelation.items()},
            **{
                f"observed.{index}.{name}": array
                for index, observation in enumerate(self.observed.values())
                for name, array in vars(observation).items()
            },
            "quantiles": self.quantiles and list(self.quantiles.values()),
            "start": self._start,
            "basis": self._moments.axes.basis,
            "multiplicities": self.estimate.multiplicities,
            "settings": json.dumps(settings),
        }
        FORMAT.write(path, {name: array for name, array in arrays.items() if array is not None})

    def _unwrapped(self) -> RunRecord:
        return RunRecord(
            estimate=self.estimate,
            moments=self._moments,
            errors=self._errors,
            start=self._start,
            paths=self.paths,
            steps=self.steps,
            burn_in=self.burn_in,
            shortcut=self.shortcut,
            device=self.device,
            dtype=self.dtype,
        )

    def _has_settled(self) -> bool:
        try:
            transient = self._unwrapped().initial_transient(mode_by_mode=True)
        except InputError:  # There is no stationary law.
            return False
        if transient.size >= _SETTLED or self.final is None:
            return transient.size < _SETTLED
        # The transient leaves out the directions with no noise, in which the mean may still move.
        allowed = 1e-9 * np.abs(self.estimate.mean) + 7 * np.sqrt(self.estimate.variances / self.paths)
        return bool((np.abs(self.final.mean(axis=0) - self.estimate.mean) <= allowed).all())

    def _moment_rows(self) -> dict[str, object]:
        if self._has_settled():
            return {"mean": self.estimate.mean, "variances": self.estimate.variances}
        rows: dict[str, object] = {"settled": "no, so an average over time is not a stationary law"}
        if self.final is not None:
            rows["mean at the end"] = self.final.mean(axis=0)
            rows["variances at the end"] = self.final.var(axis=0, ddof=1) if self.paths > 1 else None
        return rows | {"mean over time": self.estimate.mean, "variances over time": self.estimate.variances}

    def __repr__(self) -> str:
        rows: dict[str, object] = {
            "steps": f"{self.steps:,} after a burn-in of {self.burn_in:,}",
            "method": self.method,
            "dt": self.dt,
            "average": self.average,
            "shortcut": self.shortcut,
            "jump": f"{self.jump:,} Euler steps in each step" if self.jump > 1 else None,
            "back end": f"{self.backend} on {self.device}, {self.dtype}, {self.seconds:.3g} s",
            "seed": None if self.seed is None else str(self.seed),
        }
        if self.quantiles is None or not isinstance(self._errors, NoLaw):
            rows |= self._moment_rows()
        rows |= {f"observed {name}": observation for name, observation in self.observed.items()}
        if self.quantiles is not None:
            rows |= {f"{level:.0%} quantile": self.quantiles[level] for level in (0.05, 0.5, 0.95)}
        if self.autocorrelation is not None:
            rows["mixing time"] = self.autocorrelation.mixing_time
        return "\n  Note: ".join(
            [summary(f"Run of {self.paths:,} paths, d = {self.estimate.dim:,}", rows), *self.notes]
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class RunRecord:
    """What a verdict needs of a run: its moments with their sampling errors, and a model of its other errors."""

    estimate: Gaussian  # in the original coordinates
    moments: Moments  # along the axes that were stepped
    errors: SystematicErrors
    start: Array  # along the same axes
    paths: int
    steps: int
    burn_in: int
    shortcut: str | None
    device: str
    dtype: str

    def stationary_laws(self) -> tuple[Gaussian, Gaussian]:
        """Return where the dynamics settle in continuous time, and where the run's steps do."""
        return self.errors.stationary_laws(self.moments, slice(None))

    def stationary_variances(self, modes: slice) -> tuple[Array, Array]:
        """Return those two laws' variances, for some independent modes."""
        return self.errors.stationary_variances(self.moments, modes)

    def initial_transient(self, *, mode_by_mode: bool) -> Transient:
        return self.errors.initial_transient(self.burn_in, self.steps, mode_by_mode)


def unwrap_run(run: Run) -> RunRecord:
    return run._unwrapped()


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read back what `Run.save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The .npz file.

    Returns
    -------
    Run

    Examples
    --------
    >>> from sde_sim import OrnsteinUhlenbeck, simulate
    >>> simulate(OrnsteinUhlenbeck([2.0], [1.0]), steps=50, rng=0).save("run.npz")
    >>> load_run("run.npz").steps
    50
    """
    with FORMAT.opened(path) as (version, arrays):
        settings = json.loads(str(arrays["settings"]))
        return _restore(_from_version_1(settings) if version == 1 else settings, arrays)


def _from_version_1(settings: Json) -> Json:
    """Migrate the settings of version 1, which stored a linear chain even for a run that has no stationary law."""
    plan = settings["plan"]
    reason = plan["never_settles"]
    return {
        "run": settings["run"],
        "dt": plan["own_dt"] or plan["step_size"],
        "per_mode": plan["per_mode"],
        "mean": plan["mean"],
        "samples": None,
        "notes": [],
        "errors": {"kind": NoLaw.kind, "reason": reason} if reason else {"kind": LinearErrors.kind, **plan},
    }


def _restore(settings: Json, arrays: dict[str, Array]) -> Run:
    axes = RotatedAxes(arrays["basis"]) if "basis" in arrays else COORDINATES
    moments = Moments(**{name: arrays[name] for name in _MOMENTS}, axes=axes)
    errors = settings["errors"]
    provenance = Provenance(mean=settings["mean"], samples=settings["samples"])

    def under(prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    autocorrelation = under("autocorrelation.")
    names = settings.get("observed", [])  # Versions 1 and 2 have none, and no average.
    return Run(
        estimate=moments.law(arrays.get("multiplicities"), provenance, tuple(map(Note, settings["notes"]))),
        **settings["run"] | {name: arrays.get(name) for name in _STATES},
        observed={name: Observation(**under(f"observed.{index}.")) for index, name in enumerate(names)},
        autocorrelation=Autocorrelation(**autocorrelation) if autocorrelation else None,
        quantiles=dict(zip(QUANTILE_LEVELS, arrays["quantiles"], strict=True)) if "quantiles" in arrays else None,
        _dt=settings["dt"],
        _rates=arrays["drift"] if settings["per_mode"] else None,
        _start=arrays["start"],
        _moments=moments,
        _errors=KINDS[errors.pop("kind")].restored(errors, arrays),
    )
