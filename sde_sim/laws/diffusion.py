"""An SDE that the user gives as functions."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError

Function = Callable[[Array], ArrayLike]


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The Itô process dx = drift(x) dt + diffusion(x) dW, with a Brownian motion for each coordinate.

    A function takes one point, of shape (dim,), and returns a value for each coordinate; for dim = 1 it may treat x as
    a number. `diffusion` may also be a number or a vector. Functions that Numba can compile run in a fused kernel.

    >>> Diffusion(drift=lambda x: x - x**3, diffusion=0.5, dim=1).dim
    1
    """

    drift: Function
    diffusion: Function | ArrayLike
    _: KW_ONLY
    dim: int = 1

    def __post_init__(self) -> None:
        vars(self).update(dim=check.count("dim", self.dim))
        if not callable(self.drift):
            raise InputError(f"drift must be a function of x, such as lambda x: -x, got {self.drift!r}.")
        if not callable(self.diffusion):
            vars(self).update(diffusion=check.vector("diffusion", self.diffusion, self.dim))
