"""Files of named arrays: NumPy's .npy and .npz, MATLAB's .mat up to version 7, and JSON.

Sizes are checked before the data are read, so an array that is too large, or is pickled, is refused unread. A damaged
file raises ValueError or its library's own error, which `load_quadratic` words for the user.
"""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import UNNAMED, Contents, Entry, as_entry, flatten

# NumPy


def read_npy(path: Path) -> Contents:
    return {UNNAMED: _npy_entry(lambda: path.open("rb"), "the array")}


def read_npz(path: Path) -> Contents:
    """Read an archive of arrays, or one sparse matrix as `scipy.sparse.save_npz` writes it."""
    with zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    contents = {name: _npy_entry(partial(_open_member, path, name), repr(name)) for name in names}
    if {"format", "shape", "data"} <= contents.keys():
        require_memory(8 * sum(math.prod(entry.shape or ()) for entry in contents.values()), "this sparse matrix")
        return {UNNAMED: as_entry(_load_sparse_npz(path))}
    return contents


def _npy_entry(open_stream: Callable[[], AbstractContextManager[IO[bytes]]], name: str) -> Entry:
    """Read an array's header now, and its data when they are asked for."""
    npy = np.lib.format
    with open_stream() as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)

    def load() -> Array:
        if dtype.hasobject:
            raise InputError(
                f"{name} holds pickled Python objects, which can run code and are never loaded. "
                "Save it again as a plain array of numbers."
            )
        require_memory(math.prod(shape) * max(dtype.itemsize, 8), f"{name}, of shape {shape},")
        with open_stream() as stream:
            return npy.read_array(stream, allow_pickle=False)

    return Entry(shape if dtype.kind in "iufc" else None, load)


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
        yield stream


def _load_sparse_npz(path: Path) -> "scipy.sparse.sparray | scipy.sparse.spmatrix":
    try:
        matrix = scipy.sparse.load_npz(path)
    except (KeyError, NotImplementedError, AttributeError, TypeError) as error:
        raise ValueError(str(error)) from error
    if hasattr(matrix, "check_format"):
        matrix.check_format()  # SciPy's compiled code trusts the indices
    return matrix


# MATLAB


def read_mat(path: Path) -> Contents:
    """Read the variables of a MATLAB file, sparse matrices and structs included."""
    try:
        with path.open("rb") as stream:
            return _read_variables(stream)
    except NotImplementedError as error:
        raise InputError("it is a MATLAB 7.3 file. Save it again with save(..., '-v7').") from error
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{error}. If it is text, from -ascii or Octave, rename it to .txt") from error


def _read_variables(stream: IO[bytes]) -> Contents:
    if _check_sizes(stream):
        variables = scipy.io.loadmat(stream, simplify_cells=True)
        return dict(flatten({name: value for name, value in variables.items() if not name.startswith("__")}))
    # The file holds an object, so each variable is read alone.
    contents: Contents = {}
    for _, variable in scipy.io.matlab.varmats_from_mat(stream):
        contents |= _read_variables(variable) if _check_sizes(variable) else _object_placeholders(variable)
    return contents


def _check_sizes(stream: IO[bytes]) -> bool:
    """Refuse a variable that is too large. Return False if SciPy cannot list them, because an object has no shape."""
    try:
        variables = scipy.io.whosmat(stream)
    except TypeError:
        return False
    for name, shape, kind in variables:
        require_memory(8 * (max(shape) if kind == "sparse" else math.prod(shape)), f"{name!r}, of shape {shape},")
    return True


def _object_placeholders(stream: IO[bytes]) -> Contents:
    """Return entries that raise when loaded, for MATLAB objects such as tables and strings.

    An object keeps its name so that, if it is the Hessian, no other variable is taken in its place.
    """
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


# JSON


def read_json(path: Path) -> Contents:
    """Read a list, nested objects of lists, or a table as pandas writes one."""
    require_memory(16 * path.stat().st_size, "this much JSON", "Save it as .npy")
    try:
        tree = json.loads(path.read_bytes(), object_pairs_hook=_dict_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: this is not JSON, or it is cut short: {error.msg}.") from error
    return dict(flatten(_tables_to_columns(tree)))


def _dict_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        names = [name for name, _ in pairs]
        raise InputError(f"the key {max(mapping, key=names.count)!r} appears twice. Remove one.")
    return mapping


def _tables_to_columns(tree: object) -> object:
    """Turn each list of records into an object of lists, and each object keyed by row number into a list."""
    if isinstance(tree, list) and tree and all(isinstance(record, dict) for record in tree):
        tree = {name: [record.get(name) for record in tree] for name in tree[0]}
    if not isinstance(tree, dict):
        return tree
    branches = {name: _tables_to_columns(branch) for name, branch in tree.items()}
    if branches and set(branches) == set(map(str, range(len(branches)))):
        return list(branches.values())
    return branches
