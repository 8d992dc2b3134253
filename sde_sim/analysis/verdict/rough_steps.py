"""A step's bias that is known only in size, as a user's own SDE has it."""

from .evidence import AGREE, DISAGREE, INCONCLUSIVE, Evidence

_SAFETY = 2  # the size is itself an estimate


def despite_step(found: Evidence, verdicts: tuple[str, str], tolerance: float, bias: float) -> tuple[str, str]:
    """The verdicts on the covariance and the mean that stand whichever way the bias points."""
    if not bias or found.strays:
        return verdicts
    errors = found.max_relative_error, found.mean_error
    low, high = found.ratio_interval or (1 - errors[0], 1 + errors[0])
    reaches = max(1 - low, high - 1), (found.mean_interval or errors)[1]
    covariance, mean = (
        INCONCLUSIVE
        if (verdict == AGREE and reach + bias > tolerance)
        or (verdict == DISAGREE and error < tolerance + _SAFETY * bias)
        else verdict
        for verdict, error, reach in zip(verdicts, errors, reaches, strict=True)
    )
    return covariance, mean
