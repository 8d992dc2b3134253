"""One reader for each file format."""

from collections.abc import Callable
from pathlib import Path

from .contents import Contents
from .matrix_market import read_mtx
from .numpy_files import read_npy, read_npz

READERS: dict[str, Callable[[Path], Contents]] = {".npy": read_npy, ".npz": read_npz, ".mtx": read_mtx}
