"""Reading back what `Quadratic.save` wrote."""

from dataclasses import replace
from typing import Any

from sde_sim._support import checks as check
from sde_sim._support.archive import FORMAT_KEY
from sde_sim._support.checks import real_array
from sde_sim.errors import InputError
from sde_sim.problems.curvature import KINDS
from sde_sim.problems.least_squares import Examples
from sde_sim.problems.measurement import Checkpoint
from sde_sim.problems.quadratic import FORMAT, Quadratic

from .readers.contents import Contents

_PLACES = ("minimum", "center", "center_norm")


def is_stored(contents: Contents) -> bool:
    return FORMAT_KEY in contents


def restored(contents: Contents, **overrides: Any) -> Quadratic:
    FORMAT.version_of(contents[FORMAT_KEY].load())
    parts = {name: entry.load()[()] for name, entry in contents.items() if name != FORMAT_KEY}
    if missing := {"kind", "given", "negative"} - parts.keys():
        raise InputError(f"it is a saved quadratic that lacks {sorted(missing)}.")
    moved = bool(overrides.keys() & set(_PLACES))
    if moved:
        parts = {name: part for name, part in parts.items() if name not in (*_PLACES, "rotated")}
    parts |= overrides
    kind = KINDS[check.choice("its kind", str(parts["kind"]), KINDS)]
    counts = real_array("counts", parts["counts"]) if "counts" in parts else None
    given = real_array("given", parts["given"])
    curvature = kind.of(given, str(parts["negative"]), parts.get("floor"), counts, parts.get("probes"))
    samples = parts.get("samples", len(parts["targets"]) if "targets" in parts else None)
    places = map(parts.get, _PLACES)
    problem = Quadratic._build(curvature, parts.get("noise"), *places, samples=samples, rotated="rotated" in parts)
    if "gradient" in parts and not moved:
        gradient = check.vector("gradient", parts["gradient"], problem.dim)
        problem = replace(problem, _checkpoint=Checkpoint(gradient, bool(parts.get("is_network"))))
    # The examples define the loss, so they no longer describe one that was moved or floored.
    if "features" not in parts or moved or problem.policy.floored_share:
        return problem
    examples = Examples(real_array("features", parts["features"]), real_array("targets", parts["targets"]))
    return replace(problem, _examples=examples)
