"""The readers of the file formats in which users keep a Hessian or its eigenvalues.

A reader turns a path into `Contents`, which are the file's arrays by name. `interpretation.interpret` then decides
which array is the Hessian, in the same way for every format.
"""

from collections.abc import Callable
from pathlib import Path

from .array_files import read_json, read_mat, read_npy, read_npz
from .contents import Contents
from .matrix_market import read_mtx
from .text import read_text
from .torch_files import read_safetensors, read_torch

READERS: dict[str, Callable[[Path], Contents]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".csv": read_text,
    ".tsv": read_text,
    ".txt": read_text,
    ".json": read_json,
    ".mtx": read_mtx,
    ".mtx.gz": read_mtx,
    ".mat": read_mat,
    ".pt": read_torch,
    ".pth": read_torch,
    ".safetensors": read_safetensors,
}
