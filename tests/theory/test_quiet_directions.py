"""Collinear features and dead units: directions in which the gradient has no noise."""

import numpy as np
import pytest
import scipy.linalg

import sde_sim as ss
from sde_sim.theory.prediction.linearised import LinearisedStep
from sde_sim.theory.prediction.predict import solve_stationary_state
from sde_sim.theory.prediction.second_order import _Motion

RNG = np.random.default_rng(0)
KINDS = RNG.integers(3, size=300)
ONE_HOT = ss.Quadratic.from_least_squares(np.c_[np.ones(300), np.eye(3)[KINDS]], 0.1 * KINDS + RNG.normal(size=300))
ADAMW = ss.AdamW(lr=5e-3, weight_decay=0.5, batch_size=16)


def test_predict_matches_torch_along_the_quiet_direction_of_one_hot_columns():
    torch = pytest.importorskip("torch")
    generator, noise = torch.Generator().manual_seed(0), ONE_HOT.noise
    problem = ss.Quadratic.from_matrix(ONE_HOT.hessian, noise=noise, minimum=ONE_HOT.minimum)
    values, basis = np.linalg.eigh(noise / 16)
    root = torch.tensor((basis[:, 1:] * np.sqrt(values[1:])).T)
    hessian, minimum = torch.tensor(problem.hessian), torch.tensor(problem.minimum)
    x = minimum.repeat(2048, 1)
    theirs, samples = torch.optim.AdamW([x], lr=0.01, weight_decay=1, betas=(0.9, 0.998)), []
    for step in range(6000):
        x.grad = (x - minimum) @ hessian + torch.randn(2048, 3, generator=generator).double() @ root
        theirs.step()
        samples += [x.numpy().copy()] * (step >= 3000 and step % 20 == 0)
    law = ss.predict(problem, ss.Optimizer.from_torch(theirs, batch_size=16))
    np.testing.assert_allclose(scipy.linalg.eigvalsh(law.covariance, np.cov(np.concatenate(samples).T)), 1, atol=0.05)


def test_so_it_does_with_real_minibatches_where_a_fixed_v_falls_far_short():
    run = ss.run_optimizer(ONE_HOT, ADAMW, paths=256, steps=40_000, rng=0)
    ratios = scipy.linalg.eigvalsh(ss.predict(ONE_HOT, ADAMW).covariance, run.estimate.covariance)
    np.testing.assert_allclose(ratios, 1, atol=0.05)
    with pytest.warns(ss.AssumptionWarning, match="holds v fixed"):
        ss.sde(ONE_HOT, ADAMW, model="self-consistent")


def test_what_the_motion_does_to_v_is_that_of_an_autoregression():
    # With one constant feature and no momentum, x is AR(1): each step takes the share a off it.
    residuals, batch, keep = np.array([-3.0, 0, 0, 0, 0, 0, 0, 3]), 4, 0.99
    problem = ss.Quadratic.from_least_squares(np.ones((8, 1)), residuals)
    state = solve_stationary_state(problem, ss.RMSprop(lr=0.2, alpha=keep, batch_size=batch))
    motion = _Motion(state.system, state.point, LinearisedStep(state.system, state.point).transition())
    a, noise = 0.2 * state.point.preconditioner.item(), residuals.var() / batch
    share = a / (2 - a)  # the motion's variance in the gradient, over the noise's
    lagged = ((1 - a) * share - a) ** 2 * keep / (1 - keep * (1 - a) ** 2)
    cumulant = np.mean(residuals**4) - 3 * residuals.var() ** 2
    assert motion.squares().item() == pytest.approx(noise**2 * (2 * (1 + share) ** 2 - 2 + 4 * lagged))
    assert motion.heavy_tails().item() == pytest.approx(((1 + share) ** 2 - 1) * cumulant / batch**3)
    assert motion.feedback().item() == pytest.approx(-2 * a * noise / (2 - a) ** 2)


def test_second_order_terms_beyond_their_range_are_refused():
    with pytest.raises(ss.OutOfRangeError, match="collinear"):
        ss.predict(ONE_HOT, ss.AdamW(lr=0.02, weight_decay=0.02, betas=(0.9, 0.99), batch_size=16))


@pytest.mark.filterwarnings("ignore:Weights with no curvature")
@pytest.mark.parametrize("floor", [None, 1e-8])
@pytest.mark.parametrize("decay", [0.1, 0.0])
@pytest.mark.parametrize("kind", [ss.AdamW, ss.AdamL2, ss.SGD])
def test_a_dead_weight_changes_nothing_for_the_others(kind, decay, floor, rotate):
    hessian, noise, center = rotate([1, 3]), rotate([2, 1], 1), [0.5, -0.2]

    def padded(matrix):
        return np.insert(np.insert(matrix, 1, 0, axis=0), 1, 0, axis=1)

    alone = ss.predict(
        ss.Quadratic.from_matrix(hessian, noise=noise, center=center), kind(weight_decay=0.1, batch_size=8)
    )
    problem = ss.Quadratic.from_matrix(padded(hessian), noise=padded(noise), center=[0.5, 20, -0.2], floor=floor)
    law = ss.predict(problem, kind(weight_decay=[0.1, decay, 0.1], batch_size=8))
    np.testing.assert_allclose(law.covariance, padded(alone.covariance), rtol=1e-6, atol=1e-18)
    assert law.mean.tolist() == [0.5, 0 if decay else 20, -0.2]


def test_the_real_run_lets_a_dead_weight_decay_too():
    problem = ss.Quadratic.from_diagonal([1.0, 0.0], noise=[1.0, 0.0], center=[0.5, 0.01])
    run = ss.run_optimizer(problem, ADAMW, x0=[0.5, 0.01], burn_in=20_000, rng=0)
    assert ss.compare(run, ss.predict(problem, ADAMW))
    assert abs(run.estimate.mean[1]) < 1e-20
