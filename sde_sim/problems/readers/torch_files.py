"""Tensors saved by torch.save (.pt, .pth) or as .safetensors.

Both load on the CPU. Objects other than tensors and plain numbers are refused, because unpickling them can run code.
"""

import pickle
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy

from sde_sim._support.checks import Array
from sde_sim._support.devices import require_extra
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import Contents, Entry, as_entry, flatten

if TYPE_CHECKING:
    from torch import Tensor


def read_torch(path: Path) -> Contents:
    torch = require_extra("torch", f"Reading a {path.suffix} file")
    require_memory(path.stat().st_size, "this file", "Save the Hessian alone")
    try:
        with torch.sparse.check_sparse_tensor_invariants():  # compiled code trusts the indices
            tree = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message advises switching the protection off.
        pickled_class = re.search(r"GLOBAL (\S+)", str(error))
        culprit = f"a pickled {pickled_class[1]}" if pickled_class else "more than tensors, or is damaged"
        raise InputError(
            f"it holds {culprit}. Other objects can run code and are never loaded. "
            "Save only tensors and plain numbers, alone or in dicts and lists."
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(str(error).partition("\n")[0]) from error
    return dict(flatten(_to_entries(tree)))


def read_safetensors(path: Path) -> Contents:
    safetensors = require_extra("safetensors", "Reading a .safetensors file")
    require_extra("torch", "Reading a .safetensors file")  # NumPy has no bfloat16
    require_memory(path.stat().st_size, "this file", "Save the Hessian alone")
    try:
        with safetensors.safe_open(path, framework="pt", device="cpu") as file:
            names = file.keys()
            return {name: _tensor_entry(file.get_tensor(name)) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error


def _to_entries(tree: object) -> "Entry | dict[str, object]":
    """Turn the leaves of nested dicts and lists into entries.

    A list of arrays of one shape becomes one array. The items of any other list are named by their positions.
    """
    import torch

    if isinstance(tree, torch.Tensor):
        return _tensor_entry(tree)
    if isinstance(tree, Mapping):
        return {str(name): _to_entries(branch) for name, branch in tree.items()}
    if not isinstance(tree, list | tuple) or all(isinstance(item, int | float | complex | str) for item in tree):
        return as_entry(tree)
    items = [_to_entries(item) for item in tree]
    arrays = [item for item in items if isinstance(item, Entry)]
    shape = arrays[0].shape if len(arrays) == len(items) else None
    if shape is None or any(array.shape != shape for array in arrays):
        return {str(index): item for index, item in enumerate(items)}
    return Entry((len(arrays), *shape), partial(_stack, arrays, shape))


def _stack(arrays: list[Entry], shape: tuple[int, ...]) -> Array:
    require_memory(16 * len(arrays) * np.prod(shape, dtype=float), f"a list of {len(arrays):,} of shape {shape}")
    items = (array.load() for array in arrays)
    return np.array([item.toarray() if scipy.sparse.issparse(item) else item for item in items])


def _tensor_entry(tensor: "Tensor") -> Entry:
    return Entry(None if tensor.is_nested else tuple(tensor.shape), partial(_to_array, tensor.detach()))


def _to_array(tensor: "Tensor") -> "Array | scipy.sparse.coo_array":
    """Convert a tensor to NumPy, with floats in double precision. A sparse matrix stays sparse."""
    import torch

    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise InputError("it holds a meta, nested or quantized tensor. Save an ordinary one, with its values.")
    shape = tuple(tensor.shape)
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        if tensor.ndim == tensor.sparse_dim() == 2:
            return scipy.sparse.coo_array((_to_array(tensor.values()), tuple(tensor.indices().numpy())), shape=shape)
    require_memory(8 * tensor.numel(), f"a tensor of shape {shape}")
    tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = tensor.to(torch.complex128)
    elif tensor.is_floating_point():
        tensor = tensor.double()  # NumPy has no bfloat16
    return tensor.numpy(force=True)
