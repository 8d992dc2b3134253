"""The policy for zero, negative and tiny curvature."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.warning import warn
from sde_sim.errors import CurvatureWarning, InputError
from sde_sim.laws.gaussian import dimension, sum_over_modes


@dataclass(frozen=True)
class CurvaturePolicy:
    """What was done to the eigenvalues, and to which shares of the dimensions."""

    negative: str
    floor: float | None
    negative_share: float  # below zero beyond rounding, as given
    zero_share: float  # zero to rounding, as given
    floored_share: float  # raised to the floor

    def __str__(self) -> str:
        action = "set to zero" if self.negative == "clip" else "replaced by their absolute values"
        parts = (
            (self.negative_share, f"negative and {action}"),
            (self.zero_share, "zero"),
            (self.floored_share, f"raised to the floor {self.floor}"),
        )
        return "; ".join(f"{100 * share:.4g}% {words}" for share, words in parts if share)


def apply_policy(
    values: Array, zero: Array, multiplicities: Array | None, negative: str, floor: float | None
) -> tuple[Array, CurvaturePolicy]:
    """`zero` marks the values that are zero but for rounding."""
    check.choice("negative", negative, ("abs", "clip", "error"))
    floor = None if floor is None else check.number("floor", floor, least=0)
    dim = dimension(values.size, multiplicities)

    def share(mask: Array) -> float:
        return sum_over_modes(mask, multiplicities) / dim

    curvatures = np.abs(values)
    below = (values < 0) & ~zero
    if negative == "error" and below.any():
        raise InputError(
            f"{100 * share(below):.4g}% of the curvatures are negative, down to {values.min():.6g}. "
            'Pass negative="abs" (the paper\'s choice) or negative="clip".'
        )
    curvatures[zero | below if negative == "clip" else zero] = 0.0
    raised = curvatures < (floor or 0.0)
    curvatures[raised] = floor or 0.0
    policy = CurvaturePolicy(negative, floor, share(below), share(zero), share(raised))
    if policy.negative_share:
        message = f'Curvatures: {policy}. The lowest was {values.min():.3g}; negative= takes "abs", "clip" or "error".'
        warn(message, CurvatureWarning)
    return frozen(curvatures), policy
