"""Where a forecast should not be trusted, in words.

The limits were set on the tuning runs of validation/forecast.py, which tests them on others.
"""

import math
from dataclasses import replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.problems.batching import Batching

from .spectral_model import Course, SpectralModel

STANDARD_STEPS = 1000  # the horizon at which a snapshot judges the trend
_FEWEST_STEPS = 100
_BALANCE = 1.25
_FLOOR_SHARE = 0.2  # of the loss
_MOTION_SHARE = 0.25  # of the squared gradient
_EDGE = 0.5  # of the stability limit
_LAST_BATCH = 16  # times smaller than the others
_LATE_FALL = 0.4  # floors, in the second half of the run
_TREND_SHARE = 0.08  # of the gain; real trends were about four times the mean path's
_SAMPLE_BIAS = 0.1  # of the noise loss
_RULE_GAP = 0.15
_ERROR = 0.25
_LITTLE = 0.1  # of the floor with replacement; an error is counted against this where less is left
_MEASURE = "Measure with continue_training."


def floor_with_replacement(picture: SpectralModel) -> float:
    floor = picture.floor(replace(picture.batching, sampling="replacement")).value
    return floor if math.isfinite(floor) else picture.relaxed_floor


def least_scale(picture: SpectralModel) -> float:
    return _LITTLE * floor_with_replacement(picture)


def checkpoint_notes(picture: SpectralModel) -> list[str]:
    """Those that hold whatever is done next."""
    notes = []
    update = picture.update
    if update.adaptive and update.count < _FEWEST_STEPS:
        notes.append(f"The optimizer has taken only {update.count} steps, so its state has not settled. Train longer.")
    if not 1 / _BALANCE <= picture.balance <= _BALANCE:
        notes.append(
            f"The squared gradients here are {picture.balance:.2g} times the optimizer's own running mean of them, v. "
            "So the noise depends on the position and is changing, or training used other data, another batch size, "
            f"another mode or gradient clipping. {_MEASURE}"
        )
    notes += position_notes(picture, floor_with_replacement(picture))
    return notes + edge_notes(picture, 1.0, picture.batching)


def position_notes(picture: SpectralModel, noise_loss: float) -> list[str]:
    if not 0 < _FLOOR_SHARE * picture.noise.loss.value < noise_loss:
        return []
    return [
        f"The noise can make up over {_FLOOR_SHARE:.0%} of the loss, as when the data are nearly fitted. It then "
        f"depends on the position, which is followed only roughly. {_MEASURE}"
    ]


def edge_notes(picture: SpectralModel, largest_factor: float, batching: Batching) -> list[str]:
    """`largest_factor` is of the step, with what v does to it."""
    nearness = largest_factor * picture.sharpness.value / picture.stability_limit
    if nearness > _EDGE:
        return [
            f"The sharpness reaches {nearness:.0%} of its limit. Near the edge of stability the curvature adapts to "
            f"the step, and a forecast holds it fixed. {_MEASURE}"
        ]
    if largest_factor * picture.motion_share(batching) > _MOTION_SHARE:
        return [
            f"The weights' own motion makes up over {_MOTION_SHARE:.0%} of the squared gradient, as it does near the "
            f"edge of stability. The noise alone no longer sets the step. {_MEASURE}"
        ]
    return []


def last_batch_notes(batching: Batching) -> list[str]:
    if batching.largest_size <= _LAST_BATCH * batching.last_size:
        return []
    return [
        f"Each epoch ends on a batch of only {batching.last_size:,}. Its kick is too large to be followed linearly, "
        "and it undoes much of what shuffling gains. Train with drop_last=True, or another batch size."
    ]


def batch_statistics_notes(measured: Batching, batching: Batching) -> list[str]:
    if batching.largest_size == measured.largest_size:
        return []
    return [
        "A batch's examples act on each other, as with batch statistics, and the snapshot is of batches of "
        f"{measured.largest_size:,}. Another size changes the loss itself, not only its noise. {_MEASURE}"
    ]


def falling_notes(picture: SpectralModel, distance: float) -> list[str]:
    """`distance` is in steps at the present rate. The first half lets the checkpoint's own noise die away."""
    distance = max(distance, STANDARD_STEPS)
    fall = picture.fall(distance / 2, distance)
    if fall.value - fall.error <= _LATE_FALL * picture.relaxed_floor:
        return []
    return [
        "The loss is still falling fast beside its noise. That trend is not forecast, and it changes the noise too. "
        "A lower rate may cost more progress than it removes noise."
    ]


def gain_notes(picture: SpectralModel, unchanged: float, distance: float, gain: float) -> list[str]:
    """`unchanged` and `distance` are how far the two runs get, in steps at the present rate."""
    late = picture.fall(unchanged / 2, unchanged)
    lost = (late.value - late.error) * abs(unchanged - distance) / (unchanged / 2)
    if lost <= _TREND_SHARE * max(abs(gain), least_scale(picture)):
        return []
    further = "less far" if distance < unchanged else "further"
    return [
        f"The loss is still falling, and these settings take it {further} than the present ones. gain leaves that out, "
        "so the real difference in loss may be far from it."
    ]


def horizon_notes(picture: SpectralModel, course: Course) -> list[str]:
    scale = np.maximum(course.noise_loss, least_scale(picture))
    whole = picture.modes.sizes[0]
    causes: list[tuple[Array, float, str]] = [
        (
            np.abs(course.sample_bias),
            _SAMPLE_BIAS,
            f"the curvature sample of {whole:,} examples is too small: it takes directions for flat that are not. "
            "Take the snapshot with more curvature_batches",
        ),
        (course.rule_gap, _RULE_GAP, "the slow directions are not resolved. Take the snapshot with more lanczos_steps"),
    ]
    notes = []
    for size, limit, words in causes:
        if (beyond := np.flatnonzero(size > limit * scale)).size:
            notes.append(f"From step {beyond[0]:,} on, {words}.")
    if not notes and np.median(course.error[1:] / scale[1:]) > _ERROR:
        notes.append(f"The standard error is over {_ERROR:.0%}. Take the snapshot with more probes and noise_batches.")
    return notes
