"""Strong and weak errors against exact values."""

import math

import numpy as np
import pytest

import sde_sim as ss

GBM = ss.Diffusion(drift=lambda t, x: 2 * x, diffusion=lambda t, x: x)
STEPS = np.array([32, 128, 512])
HIGHAM = {"x0": 1, "until": 1, "dt": 1 / STEPS, "exact": lambda t, w: np.exp(1.5 * t + w), "rng": 0}
RMS_ERRORS = {"euler": [2.101790, 0.862220, 0.394691], "milstein": [1.499996, 0.413032, 0.105931]}


@pytest.mark.parametrize("method", RMS_ERRORS)
def test_the_errors_on_geometric_brownian_motion(method):
    study = ss.order_study(GBM, method=method, paths=40_000, **HIGHAM)
    assert (np.abs(study.strong_errors - RMS_ERRORS[method]) < 4 * study.strong_standard_errors).all()
    assert (study.strong_standard_errors < 0.1 * study.strong_errors).all()
    assert (np.abs(study.weak_errors - (math.e**2 - (1 + 2 / STEPS) ** STEPS)) < 4 * study.weak_standard_errors).all()
    slope = np.polyfit(np.log(1 / STEPS), np.log(RMS_ERRORS[method]), 1)[0]
    assert abs(study.strong_order - slope) < 4 * study.strong_order_error < 0.15
    assert study.notes == () and f"{study.strong_order:.2f} +/- " in repr(study)


@pytest.mark.parametrize(("method", "strong", "weak"), [("euler", 1, 1), ("heun", 1, 2), ("srk", 1.5, 2)])
def test_orders_against_a_finer_run(method, strong, weak):
    process = ss.Diffusion(lambda t, x: np.cos(t) - 2 * np.sin(x), 1.0)
    settings = {"x0": 2, "until": 1, "method": method, "rng": 0}
    study = ss.order_study(process, dt=[1 / 64, 1 / 128, 1 / 256], paths=1000, **settings)
    assert (study.expected_strong_order, study.expected_weak_order) == (strong, weak)
    assert study.strong_order == pytest.approx(strong, abs=0.1)
    study = ss.order_study(process, dt=[1 / 8, 1 / 16], paths=40_000, **settings)
    assert abs(study.weak_order - weak) < 0.1 + 3 * study.weak_order_error


def test_the_error_bars_are_the_scatter_between_seeds():
    process = ss.Diffusion(lambda x: -x, lambda x: 0.5 * x)
    settings = {
        "x0": 1,
        "until": 1,
        "dt": [1 / 4, 1 / 8],
        "exact": lambda t, w: np.exp(-1.125 * t + w / 2),
        "paths": 256,
    }
    studies = [ss.order_study(process, rng=seed, **settings) for seed in range(80)]
    for name in ("strong_order", "weak_order"):
        scatter = np.std([getattr(study, name) for study in studies])
        assert np.mean([getattr(study, f"{name}_error") for study in studies]) == pytest.approx(scatter, rel=0.3)


@pytest.mark.parametrize(
    ("process", "exact", "missing", "words"),
    [
        (ss.Diffusion(lambda x: 1.0, 1.0), lambda t, w: 1 + t + w, "strong_order", "rounding"),
        (ss.Diffusion(lambda x: 0 * x, lambda x: x), lambda t, w: np.exp(w - t / 2), "weak_order", "sampling noise"),
        (GBM, lambda t, w: np.exp(2 * t + w), None, "another SDE"),
    ],
)
def test_an_order_that_means_nothing_is_not_given_bare(process, exact, missing, words):
    study = ss.order_study(process, x0=1, until=1, dt=[1 / 16, 1 / 32], exact=exact, rng=0)
    assert words in study.notes[0] and (missing is None or math.isnan(getattr(study, missing)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dt": 0.1}, "two or more"),
        ({"dt": [0.3, 0.1]}, "does not divide"),
        ({"dt": [1 / 3, 1 / 4]}, "cannot share a Brownian path"),
        ({"dt": [1, 1e-9]}, "over the limit"),
        ({"exact": lambda t, w: [w, w]}, "exact gave shape"),
        ({"exact": 3}, "must be a function"),
        ({"method": "srk"}, "only additive"),
        ({"paths": 2}, "at least 16"),
    ],
)
def test_bad_input(changes, words):
    with pytest.raises(ss.InputError, match=words):
        ss.order_study(GBM, **HIGHAM | changes)


def test_the_plots_show_the_numbers():
    study = ss.order_study(GBM, paths=200, **HIGHAM)
    points, *_, theory = ss.plot.orders(study).lines
    np.testing.assert_allclose(points.get_ydata(), study.strong_errors)
    np.testing.assert_allclose(theory.get_ydata(), study.strong_errors[-1] * np.array([4, 2, 1]))
    run = ss.simulate(GBM, x0=1, until=1, dt=2**-9, record_every=8, paths=30, rng=0)
    first, *_, mean = ss.plot.paths(run).lines
    np.testing.assert_allclose(first.get_xydata().T, [run.times, run.trajectories[:, 0, 0]])
    np.testing.assert_allclose(mean.get_ydata(), run.trajectories.mean(axis=1)[:, 0])


def test_an_order_that_only_long_steps_show_is_noted():
    sde = ss.Diffusion(lambda t, x: -x, lambda t, x: 0.5 * np.sqrt(1 + x * x))
    study = ss.order_study(sde, x0=0, until=1, dt=2.0 ** -np.arange(2, 6), rng=0)
    assert study.strong_order > 0.75 and "well above the theory's" in study.notes[-1]
