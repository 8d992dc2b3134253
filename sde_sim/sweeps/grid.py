"""A sweep's arguments as checked axes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim.errors import InputError
from sde_sim.grids import distinct, is_axis, require_room, unknown_key
from sde_sim.optimizers import OPTIMIZERS, Optimizer, unwrap_optimizer
from sde_sim.optimizers.settings import PerCoordinate, checked_setting
from sde_sim.pac_bayes.bounds import sample_count
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic
from sde_sim.theory.assumptions import require_fit
from sde_sim.theory.models import MODELS

SCALING = ("weight_decay", "lr", "batch_size")  # closed forms are vectorised over these
BOUND = ("prior_variance", "samples", "failure_probability")  # no law depends on these
RUN = ("tolerance", "paths", "steps", "burn_in", "dt", "method", "dtype")
DEFAULTS: dict[str, Any] = {"model": "paper", "prior_variance": 0.1, "samples": None, "failure_probability": 0.05}


def _prior_variance(name: str, value: Any) -> Any:
    return value if isinstance(value, str) and value == "best" else check.number(name, value, above=0)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "model": partial(check.choice, options=(*MODELS, "predict")),
    "noise": partial(check.choice, options=("hessian", "problem")),
    "weight_decay": partial(checked_setting, zero_allowed=True),
    "lr_scale": partial(checked_setting, zero_allowed=False),
    "lr": partial(check.number, above=0),
    "batch_size": check.count,
    "prior_variance": _prior_variance,
    "samples": lambda name, value: value if value is None else check.count(name, value),  # None: each problem's own
    "failure_probability": partial(check.number, above=0, below=1),
    "tolerance": lambda _, value: check.tolerance(value),
    "paths": check.count,
    "steps": check.count,
    "burn_in": partial(check.count, least=0),
    "dt": partial(check.number, above=0),
    "method": partial(check.choice, options=("euler", "exact")),
    "dtype": lambda _, value: check.precision(value),
}
OPTIMIZER_SETTINGS = {field.name for kind in OPTIMIZERS.values() for field in fields(kind)}
SETTINGS = sorted(OPTIMIZER_SETTINGS | _CHECKS.keys())


@dataclass(frozen=True)
class Grid:
    values: dict[str, list[Any]]  # every setting in play; "problem" and "optimizer" hold labels
    axes: list[str]  # those that were given as lists, in order
    problems: dict[str, QuadraticLoss]
    optimizers: dict[tuple[str, str], Optimizer]  # by the two labels

    @property
    def outer(self) -> list[str]:
        return [name for name in self.values if name not in SCALING + BOUND]

    @property
    def samples(self) -> list[list[int]]:
        """For each problem, n along the axis of `samples`."""
        given = self.values["samples"]
        return [[sample_count(problem.samples, value)[0] for value in given] for problem in self.problems.values()]

    def optimizer_at(self, point: dict[str, Any]) -> Optimizer:
        base = self.optimizers[point["problem"], point["optimizer"]]
        # A user's optimizer may have a field such as `steps`, but here that name is the run's.
        own = base.__dataclass_fields__.keys() - {*RUN, *BOUND, "model", "noise", "problem", "optimizer"}
        return replace(base, **{name: value for name, value in point.items() if name in own})


def make_grid(subject: Any, optimizer: Any, settings: dict[str, Any]) -> Grid:
    settings = {name: value for name, value in settings.items() if value is not None}
    labelled = (
        {str(label): entry for label, entry in subject.items()} if isinstance(subject, Mapping) else {"": subject}
    )
    pairs = {label: entry if isinstance(entry, tuple) else (entry, None) for label, entry in labelled.items()}
    if not pairs or not all(len(pair) == 2 and isinstance(pair[0], Quadratic) for pair in pairs.values()):
        raise InputError(
            "sweep takes a Quadratic, or a dict from labels to Quadratics or (Quadratic, optimizer) pairs."
        )
    if any((own is None) == (optimizer is None) for _, own in pairs.values()):
        raise InputError(
            "Give an optimizer, such as sde_sim.AdamW: either with every problem or as the second argument."
        )
    optimizers: dict[tuple[str, str], Optimizer] = {}
    for label, (_, own) in pairs.items():
        choices = [
            _base(each, settings)
            for each in (optimizer if is_axis(optimizer) else [own if optimizer is None else optimizer])
        ]
        names = distinct("optimizer", [each.name if own is None else "" for each in choices])
        optimizers |= {(label, name): each for name, each in zip(names, choices, strict=True)}
    known = {*SETTINGS, *(field.name for each in optimizers.values() for field in fields(each))}
    for key in settings.keys() - known:
        raise unknown_key(key, [*sorted(known), "simulate", "store", "executor", "rng", "progress"])
    require_room(len(pairs), len(names), *(len(given) for given in settings.values() if is_axis(given)))
    values: dict[str, list[Any]] = {"problem": list(pairs), "optimizer": names}
    for name, given in (settings | DEFAULTS | settings).items():
        listed = (given.tolist() if hasattr(given, "tolist") else list(given)) if is_axis(given) else [given]
        values[name] = distinct(name, [_checked(name, value, optimizers.values()) for value in listed])
    axes = ["problem"] * isinstance(subject, Mapping) + ["optimizer"] * is_axis(optimizer)
    axes += [name for name, given in settings.items() if is_axis(given)]
    grid = Grid(values, axes, {label: unwrap_quadratic(pair[0]) for label, pair in pairs.items()}, optimizers)
    _require_fitting_groups(grid)
    return grid


def _require_fitting_groups(grid: Grid) -> None:
    """At once, rather than as a failure in every cell."""
    names = "weight_decay", "lr_scale"
    for (label, key), optimizer in grid.optimizers.items():
        for name in names:
            given = grid.values.get(name, [getattr(optimizer, name)])
            if isinstance(getattr(optimizer, name), PerCoordinate) and not any(
                isinstance(value, PerCoordinate) for value in given
            ):
                raise InputError(
                    f"The optimizer's {name} has a value for each coordinate, and one number in its place would undo "
                    f"its groups. To scale it, sweep a list of tuples: {name}=[tuple(k * np.array(optimizer.{name})) "
                    "for k in factors]."
                )
            for value in given:
                if isinstance(value, PerCoordinate):
                    require_fit(
                        grid.problems[label],
                        unwrap_optimizer(
                            grid.optimizer_at({"problem": label, "optimizer": key, name: value}), settling=False
                        ),
                    )


def _base(optimizer: Any, settings: dict[str, Any]) -> Optimizer:
    if isinstance(optimizer, str):
        optimizer = OPTIMIZERS[check.choice("optimizer", optimizer, OPTIMIZERS)]
    if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        if "batch_size" not in settings:
            raise InputError("Give batch_size: it sets the gradient noise.")
        optimizer = optimizer(batch_size=1)
    unwrap_optimizer(optimizer, settling=False)
    return optimizer  # type: ignore[no-any-return, unused-ignore]


def _checked(name: str, value: Any, optimizers: Iterable[Optimizer]) -> Any:
    if name in _CHECKS:
        return _CHECKS[name](name, value.item() if isinstance(value, np.generic) else value)
    for optimizer in optimizers:
        if name in optimizer.__dataclass_fields__:
            return getattr(replace(optimizer, **{name: value}), name)
    raise InputError(f"None of the optimizers in this sweep has {name}. Leave it out.")
