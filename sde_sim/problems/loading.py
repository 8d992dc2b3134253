"""From a file to a quadratic."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

from numpy.typing import ArrayLike

from ..errors import InputError
from .quadratic import Quadratic
from .readers import READERS
from .readers.contents import UNNAMED

EXAMPLE = Path(__file__).parent.parent / "data" / "diabetes_least_squares.npz"
_DAMAGE = (OSError, ValueError, EOFError, OverflowError, TokenError, zipfile.BadZipFile, zlib.error)


def load_quadratic(
    path: str | os.PathLike[str],
    *,
    values: str | None = None,
    weights: str | None = None,
    dim: int | None = None,
    minimum: ArrayLike | None = None,
    center: ArrayLike | None = None,
    negative: str = "abs",
    floor: float | None = None,
    device: Any = None,
) -> Quadratic:
    """Read a Hessian or its spectrum from a .npy, .npz or .mtx file.

    A square array is a matrix and a vector is a spectrum. An .npz has the key `hessian` or
    `eigenvalues`, and may have `minimum` or `center`, `noise`, and `multiplicities` or `weights`.
    `values` and `weights` name other keys. The remaining arguments are `Quadratic`'s, and
    take the place of what the file holds.
    """
    file = Path(path)
    if not file.is_file():
        raise InputError(f"{file}: {'this is a folder, not a file' if file.is_dir() else 'no such file'}.")
    if file.suffix.lower() not in READERS:
        raise InputError(f"{file}: unknown file type {file.suffix!r}; the types read are {', '.join(READERS)}.")
    with _reading(file):
        loaders = READERS[file.suffix.lower()](file).loaders
        known = [name for name in (UNNAMED, "hessian", "eigenvalues") if name in loaders]
        for name in (values, weights):
            if name is not None and name not in loaders:
                raise InputError(f"it has no key {name!r}; its keys are {list(loaders)}.")
        if values is None and not known:
            raise InputError(f"none of its keys {list(loaders)} is 'hessian' or 'eigenvalues'. Name one with --values.")
        name = known[0] if values is None else values
        main = loaders[name]()
        masses = loaders[key]() if (key := weights or "weights") in loaders else None
        wanted = ["noise", "multiplicities", *(["minimum", "center"] if minimum is None and center is None else [])]
        options: dict[str, Any] = {"minimum": minimum, "center": center, "negative": negative, "floor": floor}
        options |= {key: loaders[key]() for key in wanted if key in loaders}
    if name == "hessian" or (main.ndim > 1 and masses is None and name != "eigenvalues"):
        options.pop("multiplicities", None)
        problem = Quadratic.from_matrix(main, device=device, **options)
        if dim not in (None, problem.dim):
            raise InputError(f"dim = {dim}, but {file} holds a matrix with d = {problem.dim}. Leave dim out.")
        return problem
    return Quadratic.from_spectrum(main, weights=masses, dim=dim, **options)


def example_quadratic() -> Quadratic:
    """Least squares on the standardised diabetes data of Efron, Hastie, Johnstone and Tibshirani (2004).

    >>> example_quadratic().dim
    10
    """
    return load_quadratic(EXAMPLE)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except _DAMAGE as error:
        raise InputError(f"{file}: cannot be read as {file.suffix}; is it damaged or cut short? ({error})") from error
