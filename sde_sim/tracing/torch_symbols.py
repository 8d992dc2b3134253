"""A symbol for a torch tensor, so that a module or a function written with torch can be traced.

The usual layers and arithmetic are recorded as their NumPy equals, and so compile. Any other of torch's functions is
kept as it is, and `torch.vmap` maps it over all the paths in one call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy
import torch

from .array_functions import call
from .program import Function, Graph, Value
from .symbols import BOOL, FLOAT, INT, ArraySymbol, StandIn, Symbol, example_of, hold, holds_symbols, lifted


@dataclass(eq=False)
class TensorSymbol(StandIn):
    symbol: Value
    dtype: torch.dtype
    device: torch.device
    __array_ufunc__ = None  # NumPy's arrays then leave the arithmetic to this class.

    def __post_init__(self) -> None:
        # torch has no immutable numbers: even x[0] is a view.
        self.symbol = ArraySymbol(self.symbol.graph, self.symbol.ids_to_view, self.symbol.dtype)
        self.symbol.graph.uses_float32 |= self.dtype in (torch.float32, torch.float16, torch.bfloat16)

    def as_symbol(self) -> Symbol:
        return self.symbol

    numpy = as_symbol

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.symbol.shape)

    @classmethod
    def __torch_function__(cls, function: Function, types: object, arguments: Any = (), options: Any = None) -> Value:
        return _apply(function, *arguments, **options or {})

    def __getattr__(self, name: str) -> Value:
        if name in ("ndim", "item"):
            return getattr(self.symbol, name)
        if name in ("size", "dim", "numel", "new_tensor", "new_ones", "new_full"):
            return getattr(self.example(), name)
        if name in ("detach", "cpu", "contiguous"):
            return lambda: self
        if name in ("T", "mT"):
            return TensorSymbol(getattr(self.symbol, name), self.dtype, self.device)
        if name in ("double", "float"):
            return partial(self.to, torch.float64 if name == "double" else torch.float32)
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(method := getattr(torch.Tensor, name)):
            raise self.symbol.graph.refuse(f"it uses a tensor's .{name}")
        return partial(_apply, method, self)

    def to(self, *arguments: Any, **options: Any) -> TensorSymbol:
        moved = self.example().to(*(example_of(each) for each in arguments), **options)
        symbol = self.symbol.astype(_kind(moved.dtype), copy=moved.dtype != self.dtype or bool(options.get("copy")))
        return TensorSymbol(symbol, moved.dtype, moved.device)

    def example(self) -> torch.Tensor:
        """Return a real tensor like the one that this stands for."""
        return torch.ones(self.symbol.shape, dtype=self.dtype, device=self.device)

    def __len__(self) -> int:
        return len(self.symbol)

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.symbol)

    def __float__(self) -> float:
        return float(self.symbol)

    def __getitem__(self, key: Value) -> TensorSymbol:
        keys = _in_numpy(key if type(key) is tuple else (key,))
        keys += () if any(each is ... for each in keys) else (...,)  # NumPy then gives a view of a single entry too.
        return TensorSymbol(lifted(self.symbol.graph, self.symbol[keys]), self.dtype, self.device)

    def __setitem__(self, key: Value, value: Value) -> None:
        self.symbol[_in_numpy(key)] = _in_numpy(value)


def as_tensor(function: Function, data: Value, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    """Do as torch.as_tensor, torch.from_numpy or torch.tensor, of which the last copies."""
    if not holds_symbols(data):
        options = {name: value for name, value in {"dtype": dtype, "device": device}.items() if value is not None}
        return function(data, **options)
    graph = next(_symbols_in(data)).graph
    if not isinstance(data, TensorSymbol):
        trial = function(_mapped(example_of, data))  # Python's floats become float32, and NumPy's do not.
        data = TensorSymbol(
            lifted(graph, data), dtype if dtype and trial.is_floating_point() else trial.dtype, trial.device
        )
    result = data.to(dtype=dtype or data.dtype, device=device or data.device)
    return result.clone() if function is torch.tensor else result


def is_tensor(value: Value) -> bool:
    return isinstance(value, TensorSymbol | torch.Tensor)


def _kind(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype.is_complex:
        return np.dtype(complex)
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


def _mapped(function: Function, value: Value) -> Value:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return {name: _mapped(function, item) for name, item in value.items()} if type(value) is dict else function(value)


def _leaves(value: Value) -> list[Value]:
    leaves: list[Value] = []
    _mapped(leaves.append, value)
    return leaves


def _symbols_in(value: Value) -> Iterator[Value]:
    return (leaf.symbol if isinstance(leaf, TensorSymbol) else leaf for leaf in _leaves(value) if holds_symbols(leaf))


def _as_tensor_symbol(value: Value) -> Value:
    """A tensor without axes is promoted as a number is, so it may stand for one."""
    return as_tensor(torch.as_tensor, value, getattr(torch, value.dtype.name)) if isinstance(value, Symbol) else value


def _in_numpy(value: Value) -> Value:
    def convert(leaf: Value) -> Value:
        if isinstance(leaf, torch.Tensor):
            return (leaf.detach().cpu().double() if leaf.is_floating_point() else leaf.detach().cpu()).numpy()
        return leaf.symbol if isinstance(leaf, TensorSymbol) else leaf

    return _mapped(convert, value)


def _apply(function: Function, *arguments: Value, **options: Value) -> Value:
    """Record one of torch's functions. A trial on real tensors gives its errors, and its result's dtype and device."""
    graph = next(_symbols_in([arguments, options])).graph
    name = function.__name__
    arguments, options = _mapped(_as_tensor_symbol, [arguments, options])
    is_operator = name.startswith("__")
    changes_in_place = name.startswith(("__i", "__set")) and name != "__invert__" if is_operator else name.endswith("_")
    if changes_in_place or "out" in options:
        raise graph.refuse(f"it changes a tensor in place, by {name}")
    if options.get("inplace"):
        arguments[0][...] = _apply(function, *arguments, **options | {"inplace": False})
        return arguments[0]
    if "dropout" in name and not options.get("training", True):
        return arguments[0]

    def on_tensors(*tensors: torch.Tensor) -> Value:
        remaining = iter(tensors)
        real = _mapped(lambda leaf: next(remaining) if isinstance(leaf, TensorSymbol) else leaf, [arguments, options])
        return function(*real[0], **real[1])

    operands = [leaf for leaf in _leaves([arguments, options]) if isinstance(leaf, TensorSymbol)]
    if name in _AS_NUMPY and all(operand.dtype.is_floating_point or name == "where" for operand in operands):
        with torch.no_grad():
            trial = on_tensors(*map(example_of, operands))
        with suppress(TypeError):  # It has options that the equal lacks.
            result = lifted(graph, _AS_NUMPY[name](*_in_numpy(arguments), **_in_numpy(options)))
            if result.shape == trial.shape:
                return TensorSymbol(result, trial.dtype, trial.device)
    return _vmapped(graph, name, on_tensors, operands)


def _vmapped(graph: Graph, name: str, function: Function, operands: list[TensorSymbol]) -> Value:
    @torch.no_grad()
    def on_rows(index: int | None, *rows: torch.Tensor) -> Value:
        tensors = (
            row.reshape(-1, *each.shape).to(each.device, each.dtype) for row, each in zip(rows, operands, strict=True)
        )
        results = torch.vmap(function)(*tensors)  # It refuses random numbers, and shapes that depend on the values.
        return results if index is None else results[index]

    def recorded(index: int | None, trial: torch.Tensor) -> TensorSymbol:
        mapped = partial(on_rows, index)
        mapped.__name__ = f"torch's {name}"  # type: ignore[attr-defined]
        symbol = call(mapped, [each.symbol[None] for each in operands], trial.shape[1:], takes_tensors=True)
        if trial.untyped_storage().data_ptr() in {each.untyped_storage().data_ptr() for each in examples}:
            for each in (symbol, *(operand.symbol for operand in operands)):
                hold(each)  # Each would have to follow the other's changes.
        symbol.dtype = _kind(trial.dtype)
        return TensorSymbol(lifted(graph, symbol), trial.dtype, trial.device)

    examples = [operand.example() for operand in operands]
    trial = on_rows(None, *examples)
    if isinstance(trial, torch.Tensor):
        return recorded(None, trial)
    return type(trial)([recorded(index, each) for index, each in enumerate(trial)])


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x * (1 + scipy.special.erf(x / math.sqrt(2))) / 2
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _reshaped(x: Value, *shape: Any) -> Value:
    return x.reshape(*shape)


_SAME_NAMES = ("sin", "cos", "tan", "tanh", "sinh", "cosh", "exp", "expm1", "log", "log1p", "sqrt", "square", "abs")
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul", "neg", "lt", "le", "gt", "ge", "eq", "ne")
_AS_NUMPY: dict[str, Function] = {
    **{name: partial(lambda ufunc, x: ufunc(x), getattr(np, name)) for name in _SAME_NAMES},
    **{key: getattr(operator, name) for name in _OPERATORS for key in (name, f"__{name}__")},
    **{f"__r{name}__": partial(lambda apply, x, y: apply(y, x), getattr(operator, name)) for name in _OPERATORS[:6]},
    "div": operator.truediv,
    "__rdiv__": lambda x, y: y / x,
    "dot": operator.matmul,
    "linear": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "relu": lambda x, inplace=False: np.maximum(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: np.where(x > 0, x, negative_slope * x),
    "elu": lambda x, alpha=1.0, inplace=False: np.where(x > 0, x, alpha * np.expm1(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x, inplace=False: x / (1 + np.exp(-x)),
    "softplus": lambda x, beta=1.0, threshold=20.0: np.where(
        beta * x > threshold, x, np.log1p(np.exp(beta * x)) / beta
    ),
    "gelu": _gelu,
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "where": lambda condition, x, y: np.where(condition, x, y),
    "sum": lambda x, dim=None, keepdim=False: np.sum(x, dim, keepdims=keepdim),
    "mean": lambda x, dim=None, keepdim=False: np.mean(x, dim, keepdims=keepdim),
    "cat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "roll": lambda x, shifts, dims=None: np.roll(x, shifts, dims),
    "reshape": _reshaped,
    "view": _reshaped,
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "clone": lambda x: x.copy(),
    "zeros_like": lambda x: np.zeros_like(x),
    "ones_like": lambda x: np.ones_like(x),
    "full_like": lambda x, fill_value: np.full_like(x, fill_value),
}


def _define_operators() -> None:
    def method(name: str) -> Function:
        return lambda *operands: _apply(getattr(torch.Tensor, name), *operands)

    def in_place(name: str) -> Function:
        def change(self: TensorSymbol, other: Value) -> TensorSymbol:
            self[...] = getattr(operator, name)(self, other)
            return self

        return change

    for name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS[:6]), "abs", "and", "or", "invert", "mod"):
        setattr(TensorSymbol, f"__{name}__", method(f"__{name}__"))
    for name in _OPERATORS[:5]:
        setattr(TensorSymbol, f"__i{name}__", in_place(name))


_define_operators()
