""".npy and .npz files. Headers are read first, so that a huge or pickled array is refused unread."""

import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..._memory import require_memory
from ...errors import InputError
from .contents import UNNAMED, Contents


def read_npy(path: Path) -> Contents:
    def load() -> Any:
        with path.open("rb") as stream:
            return _array(stream, "the array")

    return Contents({UNNAMED: load})


def read_npz(path: Path) -> Contents:
    def loader(member: str) -> Any:
        def load() -> Any:
            with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
                return _array(stream, repr(member.removesuffix(".npy")))

        return load

    with zipfile.ZipFile(path) as archive:
        return Contents({member.removesuffix(".npy"): loader(member) for member in archive.namelist()})


def _array(stream: IO[bytes], name: str) -> Any:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which can run code and are never loaded. "
            "Save it again as a plain array of numbers."
        )
    require_memory(math.prod(shape) * max(dtype.itemsize, 8), f"{name}, of shape {shape},")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
