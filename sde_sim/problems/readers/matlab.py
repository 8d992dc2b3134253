"""MATLAB (.mat) files up to version 7, with sparse matrices and structs."""

import math
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

import scipy

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import Contents, Entry, flattened


def read_mat(path: Path) -> Contents:
    try:
        with path.open("rb") as stream:
            return _variables(stream)
    except NotImplementedError as error:
        raise InputError("it is a MATLAB 7.3 file. Save it again with save(..., '-v7').") from error
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{error}. If it is text, from -ascii or Octave, rename it to .txt") from error


def _variables(stream: IO[bytes]) -> Contents:
    if _check_sizes(stream):
        variables = scipy.io.loadmat(stream, simplify_cells=True)
        return dict(flattened({name: value for name, value in variables.items() if not name.startswith("__")}))
    contents: Contents = {}
    for _, single in scipy.io.matlab.varmats_from_mat(stream):
        contents |= _variables(single) if _check_sizes(single) else _object(single)
    return contents


def _check_sizes(stream: IO[bytes]) -> bool:
    """Refuse what is too large. False if SciPy cannot list the variables, because an object has no shape."""
    try:
        listed = scipy.io.whosmat(stream)
    except TypeError:
        return False
    for name, shape, kind in listed:
        require_memory(8 * (max(shape) if kind == "sparse" else math.prod(shape)), f"{name!r}, of shape {shape},")
    return True


def _object(stream: IO[bytes]) -> Contents:
    """A table, string or the like keeps its name, so that nothing else is taken for an H that is one."""
    contents = {}
    for key, value in scipy.io.loadmat(stream).items():
        if isinstance(value, scipy.io.matlab.MatlabOpaque):
            name = value["s0"][0].decode("latin1") if key == "None" else key
            contents[name] = Entry(None, partial(_refuse_object, name))
    return contents


def _refuse_object(name: str) -> NoReturn:
    raise InputError(
        f"{name!r} is a MATLAB object, such as a table or a string, which only MATLAB reads. "
        "Save it as a plain array, with table2array or double."
    )
