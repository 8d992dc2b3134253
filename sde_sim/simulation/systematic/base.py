"""What a verdict asks about a run's systematic errors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NoReturn, Self

from sde_sim._support.checks import Array
from sde_sim._support.workspace import Piece, Workspace
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.simulation.moments import Moments


@dataclass(frozen=True, kw_only=True)
class Transient:
    """What the start leaves in a run's averages, in the chain's standard deviations and variances."""

    shift: float  # of the mean
    excess: float  # variance added by the moving mean
    deficit: float  # variance not yet built up
    elapsed: int  # steps from which on it decays
    slowest: float  # the rate at which it does so, for a step
    lower_bound: bool = False  # the run was too short to show that rate, which may be slower still

    @property
    def size(self) -> float:
        return max(self.shift, self.excess, self.deficit)

    def advice(self, target: float, burn_in: int) -> str:
        """How to bring this down to the target."""
        if self.lower_bound:
            return "The run is too short to show that it has forgotten its start. Raise steps, with 4 paths or more."
        needed = self.elapsed + math.ceil((1 + math.log(max(self.size / target, 1.0))) / self.slowest)
        return f"The paths have not forgotten their start. Raise burn_in from {burn_in:,} to about {needed:,}."


@dataclass(frozen=True, eq=False)
class SystematicErrors(ABC):
    kind: ClassVar[str]  # in a saved run
    rough_step_bias = 0.0  # of a variance, where `settled_laws` cannot give it

    @abstractmethod
    def settled_laws(self, moments: Moments, modes: slice) -> tuple[Gaussian, Gaussian]:
        """Where the dynamics settle in continuous time and where their steps do, along the simulated axes."""

    def settled_variances(self, moments: Moments, modes: slice, workspace: Workspace) -> tuple[Piece, Piece]:
        """Those laws' variances, for independent modes."""
        continuous, chain = self.settled_laws(moments, modes)
        return workspace.put(continuous.variances), workspace.put(chain.variances)

    @abstractmethod
    def leftover(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> Transient:
        """The shift is the mean's in its worst direction, or with `mode_by_mode` in its worst independent mode."""

    def conditioning(self) -> tuple[float, float]:
        """The fastest rate over the slowest, and the longest relaxation time in steps. They amplify rounding."""
        return 1.0, 1.0

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Settings for JSON, and arrays."""
        return asdict(self), {}

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        return cls(**settings)


@dataclass(frozen=True, eq=False)
class NoLaw(SystematicErrors):
    """For paths that never settle."""

    kind = "no law"

    reason: str

    def settled_laws(self, moments: Moments, modes: slice) -> NoReturn:
        self._refuse()

    def leftover(self, burn_in: int, steps: int, mode_by_mode: bool, workspace: Workspace) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise InputError(f"{self.reason} Read this run from its trajectories or its end states.")
