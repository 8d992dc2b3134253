"""The operations of a program on torch's tensors, on any device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from sde_sim._support.checks import Array
from sde_sim._support.devices import has_float64

from .evaluation import Arrays
from .program import Call, Function, Value

# The ufuncs whose names differ in torch. Its own `equal` compares whole tensors.
_TORCH_NAMES = {"power": "pow", "equal": "eq", "rint": "round", "true_divide": "divide", "degrees": "rad2deg"}
# Those whose namesakes in torch are known to be the same functions.
_IN_TORCH = {
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "floor", "ceil", "trunc", "remainder"),
    *("fmod", "floor_divide", "maximum", "minimum", "fmax", "fmin", "copysign", "hypot"),
    *("less", "less_equal", "greater", "greater_equal", "not_equal", "logical_and", "logical_or", "logical_not"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh", "erf", "erfc", "gammaln", "ndtr"),
    *_TORCH_NAMES,
}
_REDUCTIONS: dict[np.ufunc, Function] = {
    np.add: torch.sum,
    np.multiply: torch.prod,
    np.maximum: torch.amax,
    np.minimum: torch.amin,
}


class TorchArrays(Arrays):
    """What torch lacks, such as a call to Python for each path, takes its values to the CPU and back."""

    def __init__(self, device: torch.device, dtype: str) -> None:
        super().__init__(dtype)
        self.device = device
        self._dtype: torch.dtype = getattr(torch, dtype)

    def array(self, values: Array) -> Value:
        return torch.from_numpy(np.array(values)).to(self._dtype).to(self.device)

    def to_numpy(self, value: Value) -> Array:
        return np.asarray(value.cpu().numpy())

    def in_float64(self, value: Value) -> Value:
        return (value if has_float64(self.device) else value.cpu()).double()

    def zeros(self, shape: tuple[int, ...]) -> Value:
        return torch.zeros(shape, dtype=self._dtype, device=self.device)

    def indices(self, indices: Array) -> Value:
        return torch.tensor(indices, device=self.device)

    def broadcast(self, value: Value, shape: tuple[int, ...]) -> Value:
        return value.expand(shape)

    def joined(self, values: Sequence[Value], axis: int = 1) -> Value:
        return torch.cat(list(values), axis)

    def elementwise(self, function: Function) -> Function:
        if function is np.where:
            return lambda condition, yes, no: torch.where(condition != 0, yes, no)
        name = getattr(function, "__name__", "")
        if name not in _IN_TORCH:
            return lambda *operands: self.array(function(*map(self.to_numpy, operands)))
        name = _TORCH_NAMES.get(name, name)
        in_torch: Function = getattr(torch, name, None) or getattr(torch.special, name)
        if name.startswith(("eq", "less", "greater", "not_equal", "logical")):
            return lambda *operands: in_torch(*operands).to(self._dtype)
        return in_torch

    def reduce(self, ufunc: np.ufunc, value: Value) -> Value:
        return _REDUCTIONS[ufunc](value, -1)

    def lookup(self, table: Value, indices: Value) -> Value:
        return table[indices.long().clamp(0, len(table) - 1)]

    def call(self, node: Call, rows: list[Value], width: int) -> Value:
        if node.takes_tensors:
            return node.function(*rows).to(self.device, self._dtype)
        return self.array(node.function(*map(self.to_numpy, rows)))
