"""Each cause of a note, made on purpose, beside a run that has none."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import sde_sim as ss


def taken(regression, kind=Adam, shift=0.0, v_for=16, data=None, **settings):
    model = regression.model()
    model.weight.data += shift
    optimizer = regression.settled(model, kind, v_for, **{"lr": 0.004} | settings)
    run = model, regression.loss, data or regression.data, optimizer
    return ss.Snapshot.from_torch(*run, batch_size=16, sampling="replacement", noise_batches=100, probes=6, rng=0)


def words(result):
    return " ".join(result.notes)


def test_a_settled_run_has_none_but_says_what_it_leaves_out(regression):
    snapshot = taken(regression)
    curve = ss.forecast(snapshot, steps=500, lr_factor=np.linspace(1, 0, 500))
    assert snapshot.notes == curve.notes == ()
    assert "not of the loss's trend" in repr(curve) and "mean loss moves" not in repr(curve)
    assert "mean loss moves" in repr(ss.forecast(snapshot, steps=5, batch_size=64))


def test_a_v_that_belongs_to_other_gradients(regression):
    snapshot = taken(regression, v_for=4)
    assert "optimizer's own running mean" in words(snapshot)
    with pytest.warns(ss.AssumptionWarning, match="running mean"):
        assert ss.forecast(snapshot, steps=5).notes[0] == snapshot.notes[0]


def test_noise_that_depends_on_the_position(regression):
    model = regression.model()
    X = regression.data[0]
    run = (
        model,
        regression.loss,
        (X, X @ model.weight.detach()[0] + 0.01 * regression.data[1]),
        SGD(model.parameters(), 0.1),
    )
    assert "depends on the position" in words(ss.Snapshot.from_torch(*run, batch_size=1, sampling="replacement", rng=0))


def test_settings_that_would_make_it_so(regression):
    snapshot = taken(regression, SGD, lr=0.08)
    assert snapshot.notes == () and "depends on the position" in words(ss.forecast(snapshot, steps=99, batch_size=1))


def test_the_edge_of_stability(regression):
    limit = 2 / np.linalg.eigvalsh(regression.hessian)[-1]
    snapshot = taken(regression, SGD, lr=0.05 * limit)
    assert snapshot.notes == ()
    assert "edge of stability" in words(ss.forecast(snapshot, steps=50, lr_factor=15))
    with pytest.raises(ss.OutOfRangeError, match="past the stability limit of 2"):
        ss.forecast(snapshot, steps=5, lr_factor=21)
    past = taken(regression, SGD, lr=1.1 * limit)
    assert past.noise_floor == np.inf and "edge of stability" in repr(past)


def test_a_loss_that_is_still_falling(regression):
    assert "falling fast" in words(taken(regression, SGD, shift=1.0, lr=0.005))


def test_a_slow_trend_spoils_only_the_gain(regression):
    values, vectors = np.linalg.eigh(regression.hessian)
    floor = taken(regression, SGD, lr=0.05).noise_floor
    left = np.exp(-1000 * 0.05 * values[0])
    distance = np.sqrt(0.25 * floor / (values[0] / 2 * (left - left**2)))  # it falls 0.25 floors in steps 500 to 1,000
    snapshot = taken(regression, SGD, torch.tensor(distance * vectors[:, 0]), lr=0.05)
    assert snapshot.spectral_model.mean_loss_fall(500, 1000).value == pytest.approx(0.25 * floor, rel=0.01)
    assert ss.forecast(snapshot, steps=1000).notes == ()
    assert "gain leaves that out" in words(ss.forecast(snapshot, steps=1000, lr_factor=0.25))


def test_a_horizon_past_the_curvature_sample():
    """With H = I the noise loss is known. 40 examples span only 40 of its 100 directions."""
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(20_000, 100, generator=generator), torch.randn(20_000, 1, generator=generator)
    model = nn.Linear(100, 1, bias=False)
    model.weight.data.zero_()
    run = model, lambda outputs, y: (outputs - y).square().mean() / 2, data, SGD(model.parameters(), 0.002)
    exact = 0.002 * 100 / 8 / 4 * (1 - 0.998**2000)
    small, large = (
        ss.forecast(
            ss.Snapshot.from_torch(*run, batch_size=8, sampling="replacement", curvature_batches=count, rng=0),
            steps=1000,
        )
        for count in (5, 200)
    )
    assert small.noise_loss[-1] < 0.7 * exact and "more curvature_batches" in words(small)
    assert large.noise_loss[-1] == pytest.approx(exact, rel=0.05) and "curvature" not in words(large)


def test_a_young_optimizer_and_a_model_left_in_eval_mode(classifier, snap):
    model, *_ = run = classifier(nn.Dropout(0.1), steps=5)
    assert "only 5 steps" in words(snap(*run)) and "eval mode" not in words(snap(*run))
    model.eval()
    assert "eval mode, so its Dropout" in words(snap(*run))
    assert "eval mode" in words(ss.continue_training(*run, batch_size=8, sampling="shuffle", steps=1, paths=2))
