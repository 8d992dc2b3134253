"""One reader for each file format."""

from collections.abc import Callable
from pathlib import Path

from .contents import Contents
from .json_files import read_json
from .matlab import read_mat
from .matrix_market import read_mtx
from .numpy_files import read_npy, read_npz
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
