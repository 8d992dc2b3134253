"""From a file to a quadratic.

Reading back what `Quadratic.save` wrote.
"""

import csv
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.archive import FORMAT_KEY
from sde_sim._support.checks import real_array
from sde_sim._support.devices import torch_device
from sde_sim.errors import InputError

from .curvature import KINDS
from .least_squares import Examples
from .quadratic import FORMAT, Quadratic, wrap_quadratic
from .quadratic_loss import Checkpoint, QuadraticLoss
from .readers import READERS
from .readers.contents import Contents
from .readers.interpretation import interpret, require_whole_spectrum

EXAMPLE = Path(__file__).parent.parent / "data" / "diabetes_least_squares.npz"
EXAMPLE_WITH_ROWS = EXAMPLE.with_name("diabetes_examples.npz")  # the same quadratic, for shuffling
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    OverflowError,
    RecursionError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    csv.Error,
)
_LOCATIONS = ("minimum", "center", "center_norm")


def load_quadratic(
    path: str | os.PathLike[str],
    *,
    values: str | int | None = None,
    weights: str | int | None = None,
    dim: int | None = None,
    diagonal: bool = False,
    minimum: ArrayLike | None = None,
    center: ArrayLike | None = None,
    center_norm: float | None = None,
    negative: str | None = None,
    floor: float | None = None,
    device: Any = None,
) -> Quadratic:
    """Read a Hessian, eigenvalues, or nodes and weights from a file.

    The types are .npy, .npz, .csv, .tsv, .txt, .json, .mtx, .mtx.gz, .mat, .pt, .pth and .safetensors.
    A square array is a matrix, and a list is a spectrum unless `diagonal` says that it is the Hessian's diagonal.
    `values` and `weights` name keys or columns that are not known; unnamed columns count from 0. Weights need `dim`.
    The other arguments are `Quadratic`'s, and take the place of what the file holds.

    >>> load_quadratic(EXAMPLE, center_norm=2.0).dim
    10
    """
    file = Path(path)
    if not file.is_file():
        raise InputError(f"{file}: {'this is a folder, not a file' if file.is_dir() else 'no such file'}.")
    suffix = next((known for known in READERS if file.name.lower().endswith(known)), None)
    if suffix is None:
        raise InputError(f"{file}: unknown file type {file.suffix!r}; the types read are {', '.join(READERS)}.")
    if device not in (None, "cpu"):
        torch_device(device, "float32")  # before a long read, and so that the file is not blamed
    asked = dict(zip(_LOCATIONS, (minimum, center, center_norm), strict=True), dim=dim, negative=negative, floor=floor)
    asked = {key: value for key, value in asked.items() if value is not None}
    with _reading(file, suffix):
        contents = READERS[suffix](file)
        if is_stored(contents):
            problem = restored(contents, **{key: value for key, value in asked.items() if key != "dim"})
            return _of_dim(wrap_quadratic(problem), dim)
        layout = interpret(contents, values, weights)
        replaced = _LOCATIONS if asked.keys() & set(_LOCATIONS) else ()
        options = {
            key: np.squeeze(part) if key in ("minimum", "center") else part for key, part in layout.extras.items()
        }
        options = {key: part for key, part in options.items() if key not in replaced} | asked
        if layout.kind == "spectrum" and not diagonal:
            if "weights" not in options:
                require_whole_spectrum(contents, layout.name, layout.values, options.get("multiplicities"), dim)
            return Quadratic.from_spectrum(layout.values, **options)
        if options.keys() & {"weights", "multiplicities"}:
            raise InputError("it has weights or multiplicities, so it is a spectrum. Leave diagonal (--diagonal) out.")
        dim = options.pop("dim", None)
        if layout.kind == "matrix":
            return _of_dim(Quadratic.from_matrix(layout.values, device=device, **options), dim)
        return _of_dim(Quadratic.from_diagonal(layout.values, **options), dim)


def _of_dim(problem: Quadratic, dim: Any) -> Quadratic:
    if dim is not None and dim != problem.dim:
        raise InputError(
            f"dim = {dim}, but it holds a {problem.kind} with d = {problem.dim}. Leave dim out, of the file too."
        )
    return problem


def example_quadratic() -> Quadratic:
    """Least squares on the standardised diabetes data of Efron, Hastie, Johnstone and Tibshirani (2004).

    >>> example_quadratic().dim
    10
    """
    return load_quadratic(EXAMPLE)


@contextmanager
def _reading(file: Path, suffix: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except _DAMAGE as error:
        raise InputError(f"{file}: cannot be read as {suffix}; is it damaged or cut short? ({error})") from error


def is_stored(contents: Contents) -> bool:
    return FORMAT_KEY in contents


def restored(contents: Contents, **overrides: Any) -> QuadraticLoss:
    FORMAT.version_of(contents[FORMAT_KEY].load())
    parts = {name: entry.load()[()] for name, entry in contents.items() if name != FORMAT_KEY}
    if missing := {"kind", "given", "negative"} - parts.keys():
        raise InputError(f"it is a saved quadratic that lacks {sorted(missing)}.")
    moved = bool(overrides.keys() & set(_LOCATIONS))
    if moved:
        parts = {name: part for name, part in parts.items() if name not in (*_LOCATIONS, "rotated")}
    parts |= overrides
    kind = KINDS[check.choice("its kind", str(parts["kind"]), KINDS)]
    counts = real_array("counts", parts["counts"]) if "counts" in parts else None
    given = real_array("given", parts["given"])
    curvature = kind.from_given(given, str(parts["negative"]), parts.get("floor"), counts, parts.get("probes"))
    samples = parts.get("samples", len(parts["targets"]) if "targets" in parts else None)
    problem = QuadraticLoss.checked(
        curvature,
        noise=parts.get("noise"),
        minimum=parts.get("minimum"),
        center=parts.get("center"),
        center_norm=parts.get("center_norm"),
        samples=samples,
        rotated="rotated" in parts,
    )
    if "gradient" in parts and not moved:
        gradient = check.vector("gradient", parts["gradient"], problem.dim)
        problem = replace(problem, checkpoint=Checkpoint(gradient, bool(parts.get("is_network"))))
    # The examples define the loss, so they no longer describe one that was moved or floored.
    if "features" not in parts or moved or curvature.policy.floored_share:
        return problem
    examples = Examples(real_array("features", parts["features"]), real_array("targets", parts["targets"]))
    return replace(problem, examples=examples)
