"""What every optimizer has: settings, an update rule, and the theories that cover it.

Mistakes in a user's optimizer class that would otherwise change its results without a word.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sde_sim._support import checks as check
from sde_sim._support.checks import SAMPLINGS, Array
from sde_sim._support.code import names_read
from sde_sim._support.text import warn
from sde_sim.errors import AssumptionWarning, InputError, OutOfRangeError

from .conversion import settings_of
from .groups import PerCoordinate, Setting, checked_setting, numbers_of, require_size
from .rule import Number, Rule, Values, is_builtin
from .theories import FOR_INDEPENDENT_BATCHES, MomentCoefficients, Theory

if TYPE_CHECKING:
    import torch

OPTIMIZERS: "dict[str, type[Optimizer]]" = {}  # our own, by name

# A sweep's store finds a cell by its optimizer's settings. These are left out where they have these values,
# so that stores from before they existed are still found.
_LATER_SETTINGS = {"lr_scale": 1.0, "amsgrad": False, "nesterov": False, "sampling": "replacement"}


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The base of all optimizers: settings named as in `torch.optim`, and the batch size, which sets the noise.

    `weight_decay`, and `lr_scale`, which multiplies `lr`, may hold one value for each coordinate.
    `sampling` is "replacement", or "shuffle" for a new order each epoch, as `DataLoader(shuffle=True)` draws it.

    An optimizer of your own is a frozen dataclass under this one, with a static method
    `update(c, x, gradient, *state)` for one coordinate. `c` holds the numeric settings, and `c.count` counts the
    steps from 1. Further parameters name the state, which starts at their defaults or at zero. It returns the
    change in x, then the new state.

    >>> @dataclass(frozen=True, kw_only=True)
    ... class HeavyBall(Optimizer):
    ...     momentum: float = 0.9
    ...
    ...     @staticmethod
    ...     def update(c, x, gradient, velocity):
    ...         velocity = c.momentum * velocity - c.lr * (gradient + c.weight_decay * x)
    ...         return velocity, velocity
    >>> HeavyBall(batch_size=8).label
    'HeavyBall'
    """

    name: ClassVar[str]  # on the command line and in JSON
    label: ClassVar[str]  # in tables and figures
    update: ClassVar[Callable[..., Number]]
    adaptive: ClassVar[bool] = True  # its step does not grow with the gradient's scale
    decoupled: ClassVar[bool] = False  # decays the weights directly, not through the gradient
    _torch_name: ClassVar[str | None] = None
    _schedulable: ClassVar[tuple[str, ...]] = ("lr",)
    _never_settles: ClassVar[str | None] = None  # why it has no stationary law

    lr: float = 1e-3
    weight_decay: Setting = 0.0
    lr_scale: Setting = 1.0
    batch_size: int
    sampling: str = "replacement"

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        if is_builtin(cls) and "name" in own:
            OPTIMIZERS[cls.name] = cls
        if hasattr(cls, "update") and not is_builtin(cls.update):
            # What is true of a parent's rule says nothing of a new one.
            for inherited in ("_theories", "_coefficients", "_update", "_steady_after", "_title", "_never_settles"):
                setattr(cls, inherited, vars(Optimizer)[inherited])
            cls.label = own.get("label", cls.__name__)
            cls.name = own.get("name", cls.__name__.lower())

    def __post_init__(self) -> None:
        self._set(
            lr=check.number("lr", self.lr, above=0),
            weight_decay=checked_setting("weight_decay", self.weight_decay, zero_allowed=True),
            lr_scale=checked_setting("lr_scale", self.lr_scale, zero_allowed=False),
            batch_size=check.count("batch_size", self.batch_size),
        )
        check.choice("sampling", self.sampling, SAMPLINGS)
        if len(set(self._lengths.values())) > 1:
            found = " and ".join(f"{name} has {length:,}" for name, length in self._lengths.items())
            raise InputError(f"Each setting needs one value for each coordinate, but {found}.")
        if not is_builtin(type(self)) and type(self) is not Optimizer:
            check_subclass(self)

    @classmethod
    def from_torch(
        cls,
        optimizer: "torch.optim.Optimizer",
        *,
        batch_size: int,
        sampling: str = "replacement",
        group: int | None = None,
        model: "torch.nn.Module | None" = None,
    ) -> Self:
        """The current settings of a `torch.optim` instance. `batch_size` and `sampling` are the data loader's.

        Where its parameter groups differ, give the `model`: `lr_scale` and `weight_decay` then have one value for
        each trainable weight, in the order of `model.parameters()`. Or take one group's settings, by `group`.
        Options that change the update and have no counterpart here, such as `maximize`, are refused.

        >>> import torch
        >>> Optimizer.from_torch(torch.optim.Adam([torch.zeros(1)]), batch_size=8).label
        'Adam+L2'
        """
        kinds = {kind._torch_name: kind for kind in OPTIMIZERS.values() if kind._torch_name}
        known = {name: {field.name for field in fields(kind)} for name, kind in kinds.items()}
        name, settings = settings_of(optimizer, known, group, model)
        result = kinds[name](batch_size=batch_size, sampling=sampling, **settings)
        if not isinstance(result, cls):
            raise InputError(f"This torch optimizer is {result.label}, not {cls.label}. Use Optimizer.from_torch.")
        return result

    def _set(self, **checked: object) -> None:
        vars(self).update(checked)

    # The rule.

    def _update(self) -> Callable[..., Number]:
        return type(self).update

    def _coefficients(self, count: Number) -> Values:
        """What `update` reads, at step number `count`, from 1. Arrays give many steps."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        others = {name: value for name, value in settings.items() if name not in ("lr", "weight_decay", "lr_scale")}
        numeric = {name: _numeric(value) for name, value in others.items()}
        return {
            **self._rates(),
            **{name: value for name, value in numeric.items() if value is not None},
            "count": count,
        }

    def _rates(self) -> dict[str, Number]:
        """With groups, the kernel brings in each coordinate's own scale and decay."""
        if self._grouped:
            return {"lr": self.lr, "weight_decay": 0.0}
        return {"lr": self.lr * self._scale, "weight_decay": self.weight_decay}

    @property
    def _steady_after(self) -> float:
        """From this step on, the coefficients no longer depend on the count."""
        return math.inf

    def _may_schedule(self) -> tuple[str, ...]:
        """In a user's rule, any setting that is a number or a tuple of them."""
        if is_builtin(self.update):
            return self._schedulable
        return tuple(name for name in self._coefficients(1.0) if name not in ("weight_decay", "batch_size", "count"))

    def _rule(self) -> Rule:
        return Rule.of(self._title, self._update(), self._coefficients(1.0), grouped=self._grouped)

    # The theories.

    @property
    def _theories(self) -> frozenset[Theory]:
        return frozenset()

    def _moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        """At step number `count`; by default once it has settled. Any optimizer that names a theory has one."""
        raise NotImplementedError

    def _require(self, theory: Theory) -> None:
        if theory not in self._theories:
            raise OutOfRangeError(theory.refusal(self._title, self._theories))
        if theory in FOR_INDEPENDENT_BATCHES:
            self._require_replacement(FOR_INDEPENDENT_BATCHES[theory])

    # The batches.

    @property
    def _shuffles(self) -> bool:
        return self.sampling != "replacement"

    def _require_replacement(self, reason: str) -> None:
        if self._shuffles:
            raise OutOfRangeError(
                f'{reason}, so sampling="shuffle" is not covered. Use sampling="replacement"; or, on least squares, '
                'predict or run_optimizer, which a sweep offers as model="predict" and simulate="optimizer".'
            )

    # The groups.

    @property
    def _scale(self) -> float | Array:
        return numbers_of(self.lr_scale)

    @property
    def _decay(self) -> float | Array:
        return numbers_of(self.weight_decay)

    @property
    def _lengths(self) -> dict[str, int]:
        settings = {"weight_decay": self.weight_decay, "lr_scale": self.lr_scale}
        return {name: len(value) for name, value in settings.items() if isinstance(value, PerCoordinate)}

    @property
    def _grouped(self) -> bool:
        return bool(self._lengths)

    def _require_size(self, dim: int) -> None:
        require_size(self._scale, self._decay, dim, "problem", "coordinate")

    # What tells it from others.

    @property
    def _title(self) -> str:
        """The label, with any option that changes the rule."""
        return self.label

    def _identity(self) -> dict[str, Any]:
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        settings |= {name: settings[name].digest for name in self._lengths}
        identity = {name: value for name, value in settings.items() if (name, value) not in _LATER_SETTINGS.items()}
        rule = self._rule()
        return identity if is_builtin(rule.update) else identity | {"update": rule.digest}


def _numeric(value: object) -> Number:
    """A number or a tuple of them, each of which a schedule may have made an array over steps; or None."""
    if isinstance(value, tuple | list):
        parts = tuple(map(_numeric, value))
        return parts if parts and all(part is not None and not isinstance(part, tuple) for part in parts) else None
    return value if isinstance(value, numbers.Real) or hasattr(value, "dtype") else None


def require_optimizer(optimizer: object, *, settling: bool = True) -> None:
    if not isinstance(optimizer, Optimizer):
        advice = " Convert it with sde_sim.Optimizer.from_torch." if hasattr(optimizer, "param_groups") else ""
        raise InputError(f"Expected an optimizer such as sde_sim.AdamW(batch_size=64), got {optimizer!r}.{advice}")
    if not hasattr(optimizer, "update"):
        raise InputError(f"{type(optimizer).__name__} has no update. help(sde_sim.Optimizer) shows how to write one.")
    if settling and optimizer._never_settles:
        raise InputError(f"{optimizer._never_settles} Use run_optimizer with steps.")


def checked_betas(betas: Any) -> tuple[float, float]:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise InputError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}.")
    first, second = (check.number(f"betas[{i}]", beta, least=0, below=1) for i, beta in enumerate(betas))
    return first, second


_NOT_FOR_THE_RULE = ("lr", "lr_scale", "batch_size", "sampling")


def check_subclass(optimizer: Any) -> None:
    kind = type(optimizer)
    settings = {field.name: field for field in fields(optimizer)}
    for owner in kind.__mro__:
        declared = vars(owner).get("__annotations__", {}) if "__dataclass_fields__" in vars(owner) else {}
        if lost := [name for name in settings if name in vars(owner) and name not in declared]:
            warn(
                f"{owner.__name__} sets {lost[0]}, but not as a field, so that value is ignored. Give it a type, as "
                f"in `{lost[0]}: float = ...`, and put @dataclass(frozen=True, kw_only=True) on the class.",
                AssumptionWarning,
            )
    if not hasattr(kind, "update") or is_builtin(kind.update):
        return
    if "count" in settings:
        raise InputError(f"{kind.label} has a field named count, but c.count is the number of the step. Rename it.")
    for name in settings:
        if getattr(getattr(optimizer, name), "ndim", 0):
            raise InputError(
                f"{kind.label}'s {name} is an array. Only weight_decay and lr_scale may differ by coordinate; "
                "other settings are numbers, or tuples of them."
            )
    read = names_read(kind.update)
    if "random" in read:
        warn(f"{kind.label}'s update draws random numbers, which `rng` does not seed.", AssumptionWarning)
    parent = next(
        owner for owner in kind.__mro__ if str(owner.__module__).startswith("sde_sim.optimizers.") and owner is not kind
    )
    inactive = {field.name: field.default for field in fields(parent)} | {"weight_decay": 0.0}
    for name, default in inactive.items():
        if name not in (*read, *_NOT_FOR_THE_RULE) and getattr(optimizer, name) != default:
            warn(f"{kind.label}'s update never reads c.{name}, so that setting does nothing.", AssumptionWarning)
