"""A quadratic as a versioned .npz."""

from dataclasses import replace
from typing import Any

from sde_sim._support.archive import FORMAT_KEY, require_format
from sde_sim._support.checks import Array, real_array
from sde_sim.errors import InputError
from sde_sim.problems.examples import Examples
from sde_sim.problems.quadratic import Quadratic

from .readers.contents import Contents

FORMAT = ("quadratic", 1)


def stored_arrays(problem: Quadratic) -> dict[str, Any]:
    """All that defines the problem, from before the curvature policy."""
    examples = problem._examples
    parts = {
        "kind": problem.kind,
        "given": problem._given,
        "counts": problem.multiplicities,
        "probes": problem._probes,
        "noise": problem.noise,
        "minimum": problem.minimum if problem._located else None,
        "center": problem.center if problem.center_norm is None else None,
        "center_norm": problem.center_norm,
        "rotated": problem._rotated or None,
        "negative": problem.policy.negative,
        "floor": problem.policy.floor,
        "features": examples and examples.features,
        "targets": examples and examples.targets,
    }
    return {name: part for name, part in parts.items() if part is not None}


def is_stored(contents: Contents) -> bool:
    return FORMAT_KEY in contents


def restored(contents: Contents, **overrides: Any) -> Quadratic:
    require_format(contents[FORMAT_KEY].load(), *FORMAT)
    parts = {name: entry.load()[()] for name, entry in contents.items() if name != FORMAT_KEY}
    if missing := {"kind", "given", "negative"} - parts.keys():
        raise InputError(f"it is a saved quadratic that lacks {sorted(missing)}.")

    def array(name: str) -> Array | None:
        return real_array(name, parts[name]) if name in parts else None

    moved = overrides.keys() & {"minimum", "center", "center_norm"}
    settings: dict[str, Any] = {
        name: parts.get(name) for name in ("noise", "floor", *(() if moved else ("minimum", "center", "center_norm")))
    }
    settings |= {"negative": str(parts["negative"])} | overrides
    given = real_array("given", parts["given"])
    problem = Quadratic._build(str(parts["kind"]), given, array("counts"), parts.get("probes"), **settings)
    problem = replace(problem, _rotated="rotated" in parts and not moved)
    # The examples define the loss, so they no longer describe one that was moved or floored.
    if "features" not in parts or moved or problem.policy.floored_share:
        return problem
    return replace(problem, _examples=Examples(*(real_array(name, parts[name]) for name in ("features", "targets"))))
