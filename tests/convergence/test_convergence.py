import numpy as np
import pytest

import sde_sim as ss

theory = ss.convergence
UNIT = theory.Constants(smoothness=1, gradient_bound=1, noise_variance=1, initial_gap=1, pl_constant=0.5)


def test_theorems_1_and_3_give_the_closed_step_counts():
    ratio = (1 + 1e-4) ** 0.5 / 1e-2
    assert theory.theorem1(UNIT, target=0.1, eps=1e-4).steps == pytest.approx(36 * ratio**2.5 / 0.1**4)
    stages = theory.theorem3(UNIT, target=0.2, eps=1e-4, batch_size=2)
    assert [s.steps for s in stages] == pytest.approx([144 * ratio**2.5 / (0.25 * 2 * 0.25**j) for j in (1, 2, 3)])


@pytest.mark.parametrize("theorem", [theory.theorem1, theory.theorem2])
@pytest.mark.parametrize("target", [0.1, 1, 30])
@pytest.mark.parametrize("decay", [0, 3])
def test_the_side_conditions_hold(theorem, target, decay):
    found, low, high = theorem(UNIT, target=target, eps=0.25, weight_decay=decay), 0.5, 1.25**0.5
    rate, share = found.optimizer.lr, 1 - found.optimizer.betas[0]
    assert 0 < share <= 1 and rate * 2 * (1 - share) * high**0.5 <= share * low**1.5
    assert rate <= low**2 / (2 * high * (1 + decay * low)) * (1 + 1e-12)
    assert any("unproven" in note for note in found.notes) == (decay > 0)


def test_theorem_2_takes_the_first_count_that_meets_equation_14():
    found, high = theory.theorem2(UNIT, target=0.4, eps=1), 2**0.5
    steps = range(found.steps)
    rates, shares = np.array([[found.schedule["lr"](k), 1 - found.schedule["betas"](k)[0]] for k in steps]).T
    left = (2 * high + high * (rates[0] / shares[0] + np.cumsum(rates * shares))) / np.cumsum(rates)
    assert found.steps > 1000 and left[-1] <= 0.16 < left[:-1].min()


def test_a_loss_whose_trace_is_not_the_function_is_called_in_python():
    def loss(x):
        return x @ x / (1 if hasattr(x, "graph") else 2)  # Only a symbol has a graph.

    objective = theory.Objective(loss=loss, gradient=lambda x: x, stochastic_gradient=lambda x, rng: x)
    run = theory.run(objective, theory.theorem1(UNIT, target=1, eps=1), x0=[3.0, 4.0], steps=5, rng=0)
    assert run.loss[0] == pytest.approx(12.5)
    np.testing.assert_allclose(run.output_loss, np.square(run.output).sum(axis=1) / 2)


def test_equation_4_and_the_regularised_loss_by_hand():
    objective = theory.Objective(
        loss=lambda x: x @ x / 2, gradient=lambda x: x, stochastic_gradient=lambda x, rng: x + 0.1
    )
    found = theory.theorem1(UNIT, target=1, eps=1, weight_decay=0.5, beta2=0.9)
    lr, share, x, m, n, rows = found.optimizer.lr, 1 - found.optimizer.betas[0], 2.0, 2.1, 2.1**2, []
    for _ in range(3):
        m, n = (1 - share) * m + share * (x + 0.1), 0.9 * n + 0.1 * (x + 0.1) ** 2
        v = (n + 1) ** 0.5
        following = (1 - 0.5 * lr) * x - lr * m / v
        rows.append([(x + 0.5 * v * x) ** 2, (v * (x - following)) ** 2, (m - x) ** 2, x * x / 2 + 0.25 * v * x * x])
        x = following
    run = theory.run(objective, found, x0=[2.0], paths=2, steps=3)
    assert [curve[-1] for curve in run.averages.values()] == pytest.approx(np.mean(rows, axis=0)[:3])
    assert run.regularised_loss == pytest.approx(np.array(rows)[:, 3])
    assert "above gradient_bound" in run.notes[-1] and "took 3 of" in run.notes[-2]


def test_the_output_is_an_iterate_drawn_in_proportion_to_its_rate():
    steady = theory.Objective(
        loss=lambda x: x, gradient=np.ones_like, stochastic_gradient=lambda x, _: np.ones_like(x), vectorised=True
    )
    found = theory.theorem2(UNIT, target=1, eps=1)
    counts = np.unique(-theory.run(steady, found, x0=[0.0], paths=40_000, steps=4, rng=0).output, return_counts=True)[1]
    rates = np.array([found.schedule["lr"](k) for k in range(4)])
    np.testing.assert_allclose(counts / 40_000, rates / rates.sum(), atol=4 * 0.5 / 200)


@pytest.mark.parametrize("example", [theory.nonconvex_example, theory.pl_example])
def test_the_examples_constants_are_true(example):
    (objective, x0, constants), grid = example(), np.linspace(-3, 3, 60_000)[:, None]
    losses, slopes = objective.loss(grid), objective.gradient(grid)[:, 0]
    np.testing.assert_allclose(np.gradient(losses, grid[:, 0])[1:-1], slopes[1:-1], atol=1e-6)
    curvature, noisy = (
        np.gradient(slopes, grid[:, 0]),
        objective.stochastic_gradient(grid, np.random.default_rng(0))[:, 0],
    )
    assert curvature.min() < 0 and np.abs(curvature).max() <= constants.smoothness
    assert np.abs(noisy).max() <= constants.gradient_bound
    assert x0.size * (noisy - slopes).var() == pytest.approx(constants.noise_variance, rel=0.02)
    assert (slopes**2 >= 2 * (constants.pl_constant or 0) * losses).all()


def test_what_cannot_be_run_is_refused():
    with pytest.raises(ValueError, match="Give steps"):
        theory.run(ss.Quadratic.from_diagonal([1.0]), theory.theorem1(UNIT, target=0.1, eps=1e-4), x0=[1.0])
    with pytest.raises(ValueError, match="Raise beta2 or eps"):
        theory.theorem1(UNIT, target=0.1, eps=1e-4, weight_decay=0.1)
    with pytest.raises(ValueError, match="pl_constant"):
        theory.theorem3(theory.nonconvex_example().constants, target=0.1, eps=1)
