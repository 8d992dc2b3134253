"""The notes that say where a snapshot or a forecast should not be trusted.

The *mean path* is the course that the run would take without noise. The limits below were set on the tuning runs of
validation/forecast.py, which tests them on others.
"""

import math
from dataclasses import replace

import numpy as np

from sde_sim._support.notes import Note, Notes, info, unreliable
from sde_sim.problems.batching import Batching

from .schedules import TrainingPlan
from .spectral_model import NoiseLoss, NoiseLossCurve, SpectralModel

STANDARD_STEPS = 1000  # the horizon at which a snapshot judges the trend
_FEWEST_STEPS = 100
_V_RATIO = 1.25  # between the squared gradient and the optimizer's v, either way
_LARGE_V_RATIO = 1.6  # Half of a smaller one's logarithm is in the error bar.
_CLIPPED = 0.9  # the mean factor on a gradient
_FLOOR_SHARE = 0.2  # of the loss
_MOTION_SHARE = 0.25  # of the squared gradient
_EDGE = 0.5  # of the stability limit
_LAST_BATCH = 16  # times smaller than the others
_LATE_FALL = 0.4  # noise floors, in the second half of the run
_TREND_SHARE = 0.08  # of the gain; real trends were about four times the mean path's
_SAMPLE_BIAS = 0.1  # of the noise loss
_RULE_GAP = 0.15  # of the noise loss
_ERROR = 0.25  # of the noise loss
_LEAST_SCALE = 0.1  # of the floor with replacement
_MEASURE = "Use a Recorder, or measure with continue_training."


def snapshot_notes(model: SpectralModel) -> Notes:
    return *_checkpoint_notes(model), *_falling_notes(model, STANDARD_STEPS), *_last_batch_notes(model.batching)


def forecast_notes(model: SpectralModel, plan: TrainingPlan, curve: NoiseLossCurve, unchanged: NoiseLossCurve) -> Notes:
    """Return the notes on a plan's curve. `unchanged` is the curve of going on as before."""
    # How far each run gets, in steps at the present rate.
    distance = float(plan.factors @ curve.step_scales)
    unchanged_distance = float(unchanged.step_scales.sum())
    largest_factor = float((plan.factors * curve.step_scales).max())
    gain = float(unchanged.noise_loss.value[-1] - curve.noise_loss.value[-1])

    notes = _checkpoint_notes(model)
    notes += _position_notes(model, curve.noise_loss.value.max())
    notes += _edge_notes(model, 1.0, model.batching) or _edge_notes(model, largest_factor, plan.batching)
    notes += _falling_notes(model, distance) or _gain_notes(model, unchanged_distance, distance, gain)
    notes += _last_batch_notes(plan.batching)
    if model.batch_statistics:
        notes += _batch_statistics_notes(model.batching, plan.batching)
    if model.clip_factor < _CLIPPED and plan.batching.largest_size != model.batching.largest_size:
        text = "Training clips its gradients, and another batch size changes by how much, which is not followed."
        grade = info if model.rule.adaptive else unreliable  # An adaptive step does not feel a gradient's scale.
        notes.append(grade("clipping", f"{text} {_MEASURE}"))
    notes += _horizon_notes(model, curve.noise_loss)
    return tuple(dict.fromkeys(notes))


def least_scale(model: SpectralModel) -> float:
    """Return the noise loss against which an error is counted where less than this is left."""
    return _LEAST_SCALE * _floor_with_replacement(model)


def _floor_with_replacement(model: SpectralModel) -> float:
    floor = model.floor(replace(model.batching, sampling="replacement")).value
    return floor if math.isfinite(floor) else model.small_step_floor


def _checkpoint_notes(model: SpectralModel) -> list[Note]:
    """Return the notes that hold whatever is done next."""
    notes = [unreliable("model", remark) for remark in model.remarks]
    steps = model.rule.steps_taken
    if model.rule.adaptive and steps < _FEWEST_STEPS:
        text = f"The optimizer has taken only {steps} steps, so its state has not settled. Train longer."
        notes.append(unreliable("young", text))
    mismatch = max(model.v_ratio, 1 / max(model.v_ratio, 1e-300))
    if mismatch > _V_RATIO:
        text = (
            f"The squared gradients here are {model.v_ratio:.2g} times the optimizer's own running mean of them, v. "
            "So the noise depends on the position and is changing, or training used other data, another batch size, "
            "another mode, clipping or accumulation. Give max_grad_norm and accumulation if you use them."
        )
        if mismatch > _LARGE_V_RATIO:
            notes.append(unreliable("second-moment", f"{text} {_MEASURE}"))
        else:
            notes.append(info("second-moment", f"{text} The error bar allows for that."))
    notes += _position_notes(model, _floor_with_replacement(model))
    return notes + _edge_notes(model, 1.0, model.batching)


def _position_notes(model: SpectralModel, noise_loss: float) -> list[Note]:
    if not 0 < _FLOOR_SHARE * model.noise.loss.value < noise_loss:
        return []
    text = (
        f"The noise can make up over {_FLOOR_SHARE:.0%} of the loss, as when the data are nearly fitted. It then "
        f"depends on the position, which is followed only roughly. {_MEASURE}"
    )
    return [unreliable("position", text)]


def _edge_notes(model: SpectralModel, largest_factor: float, batching: Batching) -> list[Note]:
    """Note a run near the edge of stability. `largest_factor` includes what v does to the step."""
    nearness = largest_factor * model.sharpness.value / model.stability_limit
    if nearness > _EDGE:
        text = (
            f"The sharpness reaches {nearness:.0%} of its limit. Near the edge of stability the curvature adapts to "
            f"the step, and a forecast holds it fixed. {_MEASURE}"
        )
        return [unreliable("edge", text)]
    if largest_factor * model.motion_share(batching) > _MOTION_SHARE:
        text = (
            f"The weights' own motion makes up over {_MOTION_SHARE:.0%} of the squared gradient, as it does near the "
            f"edge of stability. The noise alone no longer sets the step. {_MEASURE}"
        )
        return [unreliable("edge", text)]
    return []


def _last_batch_notes(batching: Batching) -> list[Note]:
    if batching.largest_size <= _LAST_BATCH * batching.last_size:
        return []
    text = (
        f"Each epoch ends on a batch of only {batching.last_size:,}. Its kick is too large to be followed linearly, "
        "and it undoes much of what shuffling gains. Train with drop_last=True, or another batch size."
    )
    return [unreliable("last-batch", text)]


def _batch_statistics_notes(measured: Batching, batching: Batching) -> list[Note]:
    if batching.largest_size == measured.largest_size:
        return []
    text = (
        "A batch's examples act on each other, as with batch statistics, and the snapshot is of batches of "
        f"{measured.largest_size:,}. Another size changes the loss itself, not only its noise. {_MEASURE}"
    )
    return [unreliable("batch-statistics", text)]


def _falling_notes(model: SpectralModel, distance: float) -> list[Note]:
    """Note a mean path that still falls late in a run of `distance` steps at the present rate.

    The first half is left out, because there the checkpoint's own noise dies away.
    """
    distance = max(distance, STANDARD_STEPS)
    fall = model.mean_loss_fall(distance / 2, distance)
    if fall.value - fall.error <= _LATE_FALL * model.small_step_floor:
        return []
    text = (
        "The loss is still falling fast beside its noise. That trend is not forecast, and it changes the noise too. A"
        " lower rate may cost more progress than it removes noise. fit_loss forecasts both."
    )
    return [unreliable("falling", text)]


def _gain_notes(model: SpectralModel, unchanged: float, distance: float, gain: float) -> list[Note]:
    """Note a gain that the trend spoils. The two runs get `unchanged` and `distance` steps far at the present rate."""
    late = model.mean_loss_fall(unchanged / 2, unchanged)
    lost = (late.value - late.error) * abs(unchanged - distance) / (unchanged / 2)
    if lost <= _TREND_SHARE * max(abs(gain), least_scale(model)):
        return []
    further = "less far" if distance < unchanged else "further"
    text = (
        f"The loss is still falling, and these settings take it {further} than the present ones. gain leaves that out,"
        " so the real difference in loss may be far from it. fit_loss forecasts the whole loss."
    )
    return [info("gain", text)]


def _horizon_notes(model: SpectralModel, noise_loss: NoiseLoss) -> list[Note]:
    """Note the step from which the measurement is too coarse, and which of its counts to raise."""
    scale = np.maximum(noise_loss.value, least_scale(model))
    notes = []
    biased = np.flatnonzero(np.abs(noise_loss.sample_bias) > _SAMPLE_BIAS * scale)
    if biased.size:
        text = (
            f"From step {biased[0]:,} on, the curvature sample of {model.modes.sizes[0]:,} examples is too small: it "
            "takes directions for flat that are not. Take the snapshot with more curvature_batches."
        )
        notes.append(unreliable("curvature-sample", text))
    unresolved = np.flatnonzero(noise_loss.rule_gap > _RULE_GAP * scale)
    if unresolved.size:
        text = (
            f"From step {unresolved[0]:,} on, the slow directions are not resolved. Take the snapshot with more "
            "lanczos_steps."
        )
        notes.append(unreliable("lanczos", text))
    if not notes and np.median(noise_loss.error[1:] / scale[1:]) > _ERROR:
        text = f"The standard error is over {_ERROR:.0%}. Take the snapshot with more probes and noise_batches."
        notes.append(info("wide-error", text))
    return notes
