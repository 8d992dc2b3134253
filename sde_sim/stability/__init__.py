"""Algorithmic stability: twin runs on data sets that differ in one example, and the bounds on their distance.

The source is "On the Algorithmic Stability and Generalization of Adaptive Optimization Methods".
"""

from .bounds import adamw_bound, adamw_window, corollary1, corollary2, corollary3, lemma2, recursion, theorem4
from .constants import Constants, paper_schedule
from .experiment import twin_runs
from .flow import adaptive_flow
from .tasks import cosine_task, least_squares_task, paper_task, torch_task

__all__ = [
    "Constants",
    "adamw_bound",
    "adamw_window",
    "adaptive_flow",
    "corollary1",
    "corollary2",
    "corollary3",
    "cosine_task",
    "least_squares_task",
    "lemma2",
    "paper_schedule",
    "paper_task",
    "recursion",
    "theorem4",
    "torch_task",
    "twin_runs",
]
