import warnings

import numpy as np
import pytest

import sde_sim as ss


@pytest.fixture
def simulated():
    """Return a function that gives a run, and the values that it found for f(t, x) at t = 0 and at some points.

    The values are the drift of further coordinates, which start at zero. So one step of length 1 rounds nothing.
    """

    def run(function, points, **options):
        paths, dim = points.shape
        with np.errstate(all="ignore"):
            width = np.size(function(0.0, points[0].copy()))

        def drift(t, x):
            return np.concatenate([np.zeros(dim), np.ravel(np.asarray(function(t, x[:dim]), float))])

        process = ss.Diffusion(drift, 0.0, dim=dim + width)
        start = np.hstack([points, np.zeros((paths, width))])
        with warnings.catch_warnings(action="ignore", category=ss.AssumptionWarning):
            increments = np.zeros((1, paths, dim + width))  # With these there is no pilot.
            result = ss.simulate(process, x0=start, dt=1.0, increments=increments, progress=False, threads=1, **options)
        return result, result.final[:, dim:]

    return run


@pytest.fixture
def in_python():
    def values(function, points, t=0.0):
        with np.errstate(all="ignore"):
            return np.array([np.ravel(function(t, point.copy())) for point in points], float)

    return values
