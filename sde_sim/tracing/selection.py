"""`x[mask]`, for a mask that differs from path to path."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .program import Function, Value
from .symbols import StandIn, Symbol, lifted


class Selection(StandIn, NDArrayOperatorsMixin):
    """Its length is not known, so it keeps all the entries, and the mask says which of them count.

    It can be worked on entry by entry, summed, and assigned under the same mask, as in `y[x < 0] = -x[x < 0]`.
    """

    def __init__(self, mask: Symbol, entries: Value) -> None:
        self._mask = mask.copy()
        self._entries = lifted(mask.graph, entries).copy()

    @staticmethod
    def spread(value: Value, mask: Symbol) -> Value:
        """Return what a number, or a selection under this mask, is at each of the mask's entries."""
        if isinstance(value, Selection) and np.array_equal(value._mask.ids, mask.ids):
            return value._entries
        if lifted(mask.graph, value).ndim:
            raise mask.graph.refuse("it pairs an array with entries whose number differs from path to path")
        return value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Value:
        (target,) = options.pop("out", [None])
        if method != "__call__" or ufunc.signature or options or not (target is None or target is self):
            self._refuse()
        operands = [self.spread(value, self._mask) for value in inputs]
        if target is None:
            return Selection(self._mask, ufunc(*operands))
        ufunc(*operands, out=self._entries)
        return self

    def __array_function__(self, function: Function, types: object, inputs: Any, options: dict[str, Any]) -> Value:
        if function is not np.sum or inputs[1:] or options:
            self._refuse()
        return self.sum()

    def sum(self) -> Value:
        return np.sum(np.where(self._mask, self._entries, False))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise self._mask.graph.refuse("it picks entries whose number differs from path to path")

    __array__ = __bool__ = __len__ = __getitem__ = _refuse
