"""The AdamW paper's convergence theorems: what they prescribe, and runs that measure what they promise.

The guarantees are proven only for weight_decay = 0.
"""

from sde_sim.problems import Objective

from .objectives import nonconvex_example, pl_example, quadratic_constants
from .runs import run, stagewise
from .theorems import Constants, theorem1, theorem2, theorem3

__all__ = [
    "Constants",
    "Objective",
    "nonconvex_example",
    "pl_example",
    "quadratic_constants",
    "run",
    "stagewise",
    "theorem1",
    "theorem2",
    "theorem3",
]
