"""MATLAB (.mat) files up to version 7, with sparse matrices and structs."""

import math
from pathlib import Path

import scipy

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import Contents, flattened


def read_mat(path: Path) -> Contents:
    try:
        for name, shape, kind in scipy.io.whosmat(path):
            require_memory(8 * (max(shape) if kind == "sparse" else math.prod(shape)), f"{name!r}, of shape {shape},")
        variables = scipy.io.loadmat(path, simplify_cells=True)
    except NotImplementedError as error:
        raise InputError("it is a MATLAB 7.3 file. Save it again with save(..., '-v7').") from error
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{error}. If it is text, from -ascii or Octave, rename it to .txt") from error
    return dict(flattened({name: value for name, value in variables.items() if not name.startswith("__")}))
