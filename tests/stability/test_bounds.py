import math

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import sde_sim as ss

stability = ss.stability
PAPER = {"convention": "paper", "batch_size": 1}


@st.composite
def settings(draw):
    task = stability.cosine_task(examples=draw(st.integers(2, 200)), radius=draw(st.floats(0.2, 1.5)))
    optimizer = ss.RMSprop(
        lr=draw(st.floats(0.01, 1)), alpha=draw(st.floats(0.9, 0.999)), eps=draw(st.floats(0.5, 10)), **PAPER
    )
    schedule = stability.paper_schedule(optimizer, alpha=draw(st.none() | st.floats(0.01, 1)))
    return task, optimizer, {"steps": draw(st.integers(2, 300)), "schedule": schedule}


@given(settings())
def test_measured_is_below_the_recursion_and_that_below_theorem_4(case):
    task, optimizer, options = case
    ends = stability.twin_runs(
        task, optimizer, trials=40, record_every=1000, estimate=False, rng=0, **options
    ).distance[:, -1]
    recursion, theorem = (
        bound(task.constants, optimizer, **options) for bound in (stability.recursion, stability.theorem4)
    )
    assert ends.mean() - 3 * ends.std() / math.sqrt(40) <= recursion.value
    assert recursion.log_value <= theorem.log_value


@given(settings())
def test_the_corollaries_lie_above_theorem_4_and_the_third_is_the_least_of_the_second(case):
    (task, optimizer, options), constants = case, case[0].constants
    distance = stability.theorem4(constants, optimizer, start=2, **options)
    through_lemma2 = np.logaddexp(math.log(4 / constants.examples), math.log(constants.lipschitz) + distance.log_value)
    assert stability.lemma2(constants, optimizer, start=2, **options).log_value <= through_lemma2 + 1e-12
    for corollary in [stability.corollary2] + [stability.corollary1] * ("alpha" not in options["schedule"]):
        assert through_lemma2 <= corollary(constants, optimizer, start=2, **options).log_value

    def second(start):
        return stability.corollary2(constants, optimizer, start=start, **options).log_value

    ends = (1, min(task.constants.examples, options["steps"]))
    least = min(scipy.optimize.minimize_scalar(second, bounds=ends, options={"xatol": 1e-9}).fun, *map(second, ends))
    assert stability.corollary3(constants, optimizer, **options).log_value == pytest.approx(least, abs=1e-7)


def test_the_recursion_by_hand():
    # n = 2, μ = 2, L = 3, s = 4, η = 0.1, α = 0.5: U = 1.125, V = 1/32, W = 6, Y = 2, Z = 8.
    constants = stability.Constants(examples=2, lipschitz=2, smoothness=3, loss_bound=1, least_v=1)
    optimizer, state = ss.RMSprop(lr=0.1, alpha=0.5, eps=3, **PAPER), np.zeros(2)
    for _ in range(5):
        state = np.array([[1.1125, 0.1 / 32], [3, 0.5]]) @ state + [0.1, 2]
    assert stability.recursion(constants, optimizer, steps=5).value == pytest.approx(state[0])


def test_theorem_4_and_the_corollaries_by_hand():
    # As above, with c = 0.1 and the largest U and V over β: 1.5 and 1/16. Only the third step counts.
    constants = stability.Constants(examples=2, lipschitz=2, smoothness=3, loss_bound=1, least_v=1)
    optimizer = ss.RMSprop(lr=0.1, alpha=0.5, eps=3, **PAPER)
    options = {"steps": 3, "start": 2, "schedule": stability.paper_schedule(optimizer)}
    d1, d2 = 1.5**2 + 1 / 16**2, math.sqrt(37) + 37 / 2
    p, e = 0.1 * math.sqrt(d1), math.exp(math.pi**2 / 6 * 0.01 * d1 / 2)
    power = p + 1.5 * d2  # 1 − β = 0.5 ≤ 1.5 / t up to t = 3
    expected = {
        stability.theorem4: e / 2 * (0.2 / 3 + 4),
        stability.corollary1: 2 + e * math.exp(1.5 * d2) * 3**p * (2 / math.sqrt(d1) + 4 / 3**p),
        stability.corollary2: 2 + e * (0.2 + 12) / power * 1.5**power,
    }
    for bound, value in expected.items():
        assert bound(constants, optimizer, **options).value == pytest.approx(value)


def test_adamws_bounds_hold_at_every_length_and_the_window_is_where_r_contracts():
    constants = stability.Constants(examples=2, lipschitz=0.5, smoothness=1, loss_bound=1)

    def adamw(decay):
        return ss.AdamW(lr=0.1, weight_decay=decay, betas=(0, 0.5), eps=1, **PAPER)

    low, high = stability.adamw_window(constants, adamw(0))
    # U = 0.5625, V = 0.0625, W = 0.5
    assert np.linalg.norm([[1 - 0.1 * (low - 0.5625), 0.00625], [0.25, 0.5]]) == pytest.approx(1) and high == 10
    sharp, printed = (stability.adamw_bound(constants, adamw(5), sharp=flag) for flag in (True, False))
    assert stability.recursion(constants, adamw(5), steps=500).value == pytest.approx(sharp.value)
    contraction = np.linalg.norm([[1 - 0.1 * (5 - 0.5625), 0.00625], [0.25, 0.5]])
    assert printed.value == pytest.approx(math.hypot(0.1, 0.25) / (2 * (1 - contraction)))  # Y = 1, Z = 0.5
    assert sharp.value < printed.value and not printed.vacuous
    for decay, words in ((0.99 * low, "weight_decay >"), (10.5, "lr x weight_decay <= 1")):
        with pytest.raises(ValueError, match=words):
            stability.adamw_bound(constants, adamw(decay))


def test_a_networks_bound_overflows_gracefully():
    constants = stability.Constants(examples=30, lipschitz=20, smoothness=65, loss_bound=4.3, estimated=True)
    bound = stability.recursion(constants, ss.RMSprop(lr=1e-3, alpha=0.999, **PAPER), steps=10_000)
    assert bound.vacuous and bound.value == math.inf and 1e4 < bound.log_value < 1e6
    assert "10^" in repr(bound) and "estimates" in repr(bound)


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (ss.AdamW(**PAPER), "no momentum"),
        (ss.RMSprop(batch_size=1), "inside the root"),
        (ss.RMSprop(convention="paper", batch_size=3), "batch_size=1"),
        (ss.RMSprop(weight_decay=0.1, **PAPER), "decoupled"),
        (ss.RMSprop(eps=0, **PAPER), r"eps > 0"),
        (ss.Adagrad(**PAPER), "running mean"),
        (ss.AdamW(betas=(0, 0.9), **PAPER), "no weight decay"),
        (ss.RMSprop(**PAPER), "lr = c / t"),
    ],
)
def test_a_broken_assumption_is_named(optimizer, words):
    with pytest.raises(ValueError, match=f"assumes.*{words}"):
        stability.theorem4(stability.cosine_task().constants, optimizer, steps=10)
