"""Proving that a function treats each entry of its argument alike, and alone."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np


class _Entries(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that permits only what acts entry by entry. Comparing numbers could miss a rare branch."""

    def _after(self, *operands: object) -> Self:
        if not all(isinstance(each, _Entries) or np.ndim(each) == 0 for each in operands):  # type: ignore[arg-type]
            raise TypeError
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: object, **options: object) -> Self:
        if method != "__call__" or ufunc.signature is not None:
            raise TypeError
        return self._after(*inputs)

    def __array_function__(
        self, function: object, types: object, inputs: tuple[object, ...], options: dict[str, object]
    ) -> Self:
        if function not in (np.where, np.clip, np.ones_like, np.zeros_like):
            raise TypeError
        return self._after(*inputs, *options.values())

    def __array__(self, *arguments: object, **options: object) -> None:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


def is_elementwise(function: Callable[..., object]) -> bool:
    try:
        return isinstance(function(_Entries()), _Entries)
    except Exception:  # whatever it tried, it needs more than single entries
        return False
