""".npy and .npz files. Headers are read first, so that a huge or pickled array is refused unread."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import UNNAMED, Contents, Entry, loaded


def read_npy(path: Path) -> Contents:
    return {UNNAMED: _entry(lambda: path.open("rb"), "the array")}


def read_npz(path: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    contents = {name: _entry(partial(_member, path, name), repr(name)) for name in names}
    if {"format", "shape", "data"} <= contents.keys():  # as scipy.sparse.save_npz writes
        require_memory(8 * sum(math.prod(entry.shape or ()) for entry in contents.values()), "this sparse matrix")
        return {UNNAMED: loaded(_sparse(path))}
    return contents


def _sparse(path: Path) -> Any:
    try:
        matrix = scipy.sparse.load_npz(path)
    except (KeyError, NotImplementedError, AttributeError, TypeError) as error:
        raise ValueError(str(error)) from error
    if hasattr(matrix, "check_format"):
        matrix.check_format()  # SciPy's compiled code trusts the indices
    return matrix


@contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
        yield stream


def _entry(opened: Callable[[], AbstractContextManager[IO[bytes]]], name: str) -> Entry:
    npy = np.lib.format
    with opened() as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)

    def load() -> Any:
        if dtype.hasobject:
            raise InputError(
                f"{name} holds pickled Python objects, which can run code and are never loaded. "
                "Save it again as a plain array of numbers."
            )
        require_memory(math.prod(shape) * max(dtype.itemsize, 8), f"{name}, of shape {shape},")
        with opened() as stream:
            return npy.read_array(stream, allow_pickle=False)

    return Entry(shape if dtype.kind in "iufc" else None, load)
