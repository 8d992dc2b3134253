"""One result, ready for a terminal, LaTeX or HTML. Our own words are ASCII, so that any console shows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic


@dataclass(frozen=True)
class Panel:
    draw: Callable[[Any], Any]  # on the axes that it is given
    title: str = ""


@dataclass(frozen=True, kw_only=True)
class Page:
    answer: str
    lines: Sequence[str]  # what was studied
    header: Sequence[str]
    rows: Sequence[Sequence[str]]  # the first cell of each is a label
    notes: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    caption: str = ""


def describe(source: str, problem: Quadratic) -> list[str]:
    policy = str(problem.policy)
    return [f"Hessian: {source}, d = {problem.dim:,}", *([f"Curvatures: {policy}"] if policy else [])]


def describe_settings(optimizer: Optimizer, seed: int | None) -> str:
    settings = f"lr {optimizer.lr:g}, weight decay {optimizer.weight_decay:g}, batch size {optimizer.batch_size}"
    if optimizer.sampling == "shuffle":
        settings += ", shuffled epochs"
    return f"Settings: {settings}" + ("" if seed is None else f", seed {seed}")
