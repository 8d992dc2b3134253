"""The result of a simulation.

Reading back what `Run.save` wrote, in this version of the format or an earlier one.
"""

import json
import os
from dataclasses import asdict, dataclass, fields
from typing import Any

from sde_sim._support.archive import Format
from sde_sim._support.checks import Array
from sde_sim._support.text import summary
from sde_sim._support.workspace import HOST, Piece, Workspace, workspace_on
from sde_sim.laws.gaussian import Gaussian, Provenance
from sde_sim.linalg import COORDINATES, RotatedAxes

from .autocorrelation import Autocorrelation
from .moments import POOLED_ABOVE, Moments
from .systematic_errors import KINDS, LinearErrors, NoLaw, SystematicErrors, Transient

FORMAT = Format("run", 2)
KEPT = ("final", "times", "trajectories")
QUANTILE_LEVELS = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
MOMENTS = ("mean", "covariance", "mean_errors", "covariance_errors", "shares")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run:
    """What an ensemble of paths did, and the settings, given or chosen, that it ran with."""

    estimate: Gaussian  # the mean and covariance over all paths, after the burn-in
    final: Array | None  # the end states, (paths, d), if kept
    times: Array | None  # with record_every: the end of the burn-in, then every record_every-th step
    trajectories: Array | None  # (times, paths, d)
    autocorrelation: Autocorrelation | None = None  # with max_lag
    quantiles: dict[float, Array] | None = None  # with a tail_index: from a level to each coordinate's quantile
    paths: int
    steps: int
    burn_in: int
    method: str  # "euler", "exact", or "optimizer" for the real update
    shortcut: str | None  # None for plain steps
    jump: int  # Euler steps in one solver step
    backend: str
    device: str
    dtype: str
    seed: int | None  # as `rng`, it repeats the run; None if a Generator was passed
    seconds: float
    optimizer: str | None  # its name, such as "adamw"; None for a process that was built by hand
    _dt: float
    _rates: Array | None  # with per-mode steps, `_dt` is divided by these
    _start: Array  # along the simulated axes, as the moments are
    _moments: Moments
    _errors: SystematicErrors

    @property
    def dt(self) -> float | Array:
        """The step size; with per-mode steps, one for each mode."""
        return self._dt if self._rates is None else self._dt / self._rates

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned .npz, which `load_run` reads back whole.

        >>> from sde_sim import OrnsteinUhlenbeck, simulate
        >>> simulate(OrnsteinUhlenbeck([2.0], [1.0]), steps=50, rng=0).save("run.npz")
        """
        errors, arrays = self._errors.stored()
        public = {field.name: getattr(self, field.name) for field in fields(self) if field.name[0] != "_"}
        record = {
            "run": {
                name: value
                for name, value in public.items()
                if name not in ("estimate", "autocorrelation", "quantiles", *KEPT)
            },
            "dt": self._dt,
            "per_mode": self._rates is not None,
            "mean": self.estimate._provenance.mean,
            "samples": self.estimate._provenance.samples,
            "notes": self.estimate._provenance.notes,
            "errors": {"kind": self._errors.kind, **errors},
        }
        parts = {
            **arrays,
            **{name: public[name] for name in KEPT},
            **{name: getattr(self._moments, name) for name in MOMENTS},
            **{
                f"autocorrelation.{name}": part
                for name, part in (asdict(self.autocorrelation) if self.autocorrelation else {}).items()
            },
            "quantiles": self.quantiles and list(self.quantiles.values()),
            "start": self._start,
            "basis": self._moments.axes.basis,
            "multiplicities": self.estimate.multiplicities,
            "settings": json.dumps(record),
        }
        FORMAT.write(path, {name: part for name, part in parts.items() if part is not None})

    @property
    def _workspace(self) -> Workspace:
        """Very many modes are analysed where they were simulated."""
        return workspace_on(self.device) if self._moments.mean.size > POOLED_ABOVE else HOST

    def _settled_laws(self) -> tuple[Gaussian, Gaussian]:
        return self._errors.settled_laws(self._moments, slice(None))

    def _settled_variances(self, modes: slice, workspace: Workspace) -> tuple[Piece, Piece]:
        return self._errors.settled_variances(self._moments, modes, workspace)

    def _initial_transient(self, *, mode_by_mode: bool) -> Transient:
        return self._errors.initial_transient(self.burn_in, self.steps, mode_by_mode, self._workspace)

    def _spread_rows(self) -> dict[str, Array]:
        moments = {"mean": self.estimate.mean, "variances": self.estimate.variances}
        if self.quantiles is None:
            return moments
        quantiles = {f"{level:.0%} quantile": self.quantiles[level] for level in (0.05, 0.5, 0.95)}
        return quantiles if isinstance(self._errors, NoLaw) else moments | quantiles

    def __repr__(self) -> str:
        return summary(
            f"Run of {self.paths:,} paths, d = {self.estimate.dim:,}",
            {
                "steps": f"{self.steps:,} after a burn-in of {self.burn_in:,}",
                "method": self.method,
                "dt": self.dt,
                "shortcut": self.shortcut,
                "jump": f"{self.jump:,} Euler steps in each step" if self.jump > 1 else None,
                "back end": f"{self.backend} on {self.device}, {self.dtype}, {self.seconds:.3g} s",
                "seed": None if self.seed is None else str(self.seed),
                **self._spread_rows(),
                "mixing time": self.autocorrelation and self.autocorrelation.mixing_time,
                "note": " ".join(
                    [*self.estimate._provenance.notes, *(self.autocorrelation.notes if self.autocorrelation else ())]
                ),
            },
        )


Record = dict[str, Any]


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read back what `Run.save` wrote.

    >>> import tempfile
    >>> from sde_sim import OrnsteinUhlenbeck, simulate
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     simulate(OrnsteinUhlenbeck([2.0], [1.0]), steps=50, rng=0).save(f"{folder}/run.npz")
    ...     load_run(f"{folder}/run.npz").steps
    50
    """
    with FORMAT.opened(path) as (version, arrays):
        record = json.loads(str(arrays["settings"]))
        return _restored(_from_version_1(record) if version == 1 else record, arrays)


def _from_version_1(record: Record) -> Record:
    """Every run was stored with a linear chain, even one that has no law."""
    plan = record["plan"]
    reason = plan["never_settles"]
    return {
        "run": record["run"],
        "dt": plan["own_dt"] or plan["step_size"],
        "per_mode": plan["per_mode"],
        "mean": plan["mean"],
        "samples": None,
        "notes": [],
        "errors": {"kind": NoLaw.kind, "reason": reason} if reason else {"kind": LinearErrors.kind, **plan},
    }


def _restored(record: Record, arrays: dict[str, Array]) -> Run:
    axes = RotatedAxes(arrays["basis"]) if "basis" in arrays else COORDINATES
    moments = Moments(**{name: arrays[name] for name in MOMENTS}, axes=axes)
    errors = record["errors"]
    provenance = Provenance(mean=record["mean"], samples=record["samples"], notes=tuple(record["notes"]))
    lagged = {name.partition(".")[2]: part for name, part in arrays.items() if name.startswith("autocorrelation.")}
    return Run(
        estimate=moments.law(arrays.get("multiplicities"), provenance),
        **record["run"] | {name: arrays.get(name) for name in KEPT},
        autocorrelation=Autocorrelation(**lagged) if lagged else None,
        quantiles=dict(zip(QUANTILE_LEVELS, arrays["quantiles"], strict=True)) if "quantiles" in arrays else None,
        _dt=record["dt"],
        _rates=arrays["drift"] if record["per_mode"] else None,
        _start=arrays["start"],
        _moments=moments,
        _errors=KINDS[errors.pop("kind")].restored(errors, arrays),
    )
