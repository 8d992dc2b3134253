"""An operator that can only be multiplied by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sde_sim._support.checks import Array

from .operators import Operator

Vector = Any  # a NumPy array or a torch tensor: both have the arithmetic that Lanczos needs


@dataclass(frozen=True, eq=False)
class MatrixFree(Operator):
    """A symmetric operator that works on vectors of its own kind, which may live on a GPU."""

    size: int
    product: Callable[[Vector], Vector]
    to_vector: Callable[[Array], Vector]
    to_array: Callable[[Vector], Array]
    assemble: Callable[[], Array]  # the whole matrix, for less than `size` products cost one by one

    @property
    def matrix(self) -> Array:
        return self.assemble()

    def apply(self, points: Array) -> Array:
        return np.apply_along_axis(lambda point: self.to_array(self.product(self.to_vector(point))), -1, points)
