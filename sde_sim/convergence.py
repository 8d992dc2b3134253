"""The AdamW paper's convergence theorems: what they prescribe, and runs that measure what they promise.

The guarantees are proven only for weight_decay = 0.
"""

from .problems import Objective
from .studies.convergence.objectives import nonconvex_example, pl_example, quadratic_constants
from .studies.convergence.runs import run, stagewise
from .studies.convergence.theorems import Constants, theorem1, theorem2, theorem3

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
