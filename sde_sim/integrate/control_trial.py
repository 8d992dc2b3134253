"""Shortening a long default run by as much as a small trial shows that control variates allow."""

import math
from dataclasses import replace

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.problems import Quadratic

from .control_variates import MOST_GAIN, Control
from .driver import PathEnsemble
from .dynamics.optimizer import is_coupled
from .dynamics.paths import PathDynamics
from .execution import joint_moments
from .moments import Moments
from .options import Options
from .planning.lengths import MixingEstimate, Request, RunLength

_PLAIN_WORK = 2.5e8  # a shorter run does not repay the trial
_FEWEST_STRIDES = 3  # in a relaxation time; what happens within a stride is not controlled
_PATHS = 128  # each pays for a burn-in, and its two ends are not controlled
_TRIAL_PATHS = 64
_TRIAL_SHARE = 1 / 32  # of a plain run's observations
_MARGIN = 1.5  # for the trial's own error
_LEAST_GAIN = 1.5


def may_control(problem: Quadratic, request: Request, pace: MixingEstimate) -> bool:
    """Lengths that the caller chose are run as they are. A real minibatch's noise has no covariance known ahead."""
    free = (request.paths, request.steps, request.burn_in) == (None, None, None)
    slow = _FEWEST_STRIDES * pace.thinning * pace.decays.min() < 1
    gaussian = problem._examples is None and is_coupled(problem)
    return request.shortcuts and free and slow and gaussian and pace.work > _PLAIN_WORK


def shortened(plain: RunLength, trial: PathDynamics[PathEnsemble], options: Options) -> RunLength | None:
    """Lengths whose controlled error bars are no wider than the plain ones, or None if that saves too little."""
    assert trial.control is not None
    trial.activity = "Trying control variates"
    # Noise of its own, so that the lengths owe nothing to the luck of the run itself.
    joint = joint_moments(
        trial, _scaled(plain, _TRIAL_PATHS, _TRIAL_SHARE), options.key ^ (2**64 - 1), options.progress
    )
    gain = min(_gain(trial.control, joint) / _MARGIN, MOST_GAIN)
    return _scaled(plain, _PATHS, 1 / gain) if gain > _LEAST_GAIN else None


def _scaled(plain: RunLength, paths: int, share: float) -> RunLength:
    return replace(plain, paths=paths, steps=math.ceil(share * plain.steps * plain.paths / paths))


def _gain(control: Control, joint: Moments) -> float:
    plain = control.plain(joint)
    whiten = plain.law()._whitener()[0]
    if whiten.size == 0:
        return 0.0
    before = _worst_squared_errors(plain, whiten)
    after = _worst_squared_errors(control.corrected(joint), whiten)
    return float(np.min(before / after))


def _worst_squared_errors(moments: Moments, whiten: Array) -> Array:
    """Of the covariance and of the mean, each in its worst direction, as a verdict sees them."""
    errors = whiten.T @ moments.covariance_errors @ whiten
    covariance = np.linalg.norm((errors @ errors).sum(axis=0), 2)
    return np.array([covariance, np.linalg.norm(moments.mean_errors @ whiten, 2) ** 2])
