"""A verdict or a bound claims no more than was checked."""

import numpy as np
import pytest

import sde_sim as ss
from sde_sim.laws.linear_process import LinearProcess

ADAMW = ss.AdamW(weight_decay=0.1, batch_size=64)


def test_only_agree_is_true():
    process = ss.OrnsteinUhlenbeck([2.0], [1.0])
    run, short = ss.simulate(process, rng=0), ss.simulate(process, steps=3, paths=8, rng=0)
    checks = [
        ss.compare(run, process.stationary()),
        ss.compare(run, ss.Gaussian(0, 1)),
        ss.compare(short, run.estimate),
    ]
    assert {check.verdict: bool(check) for check in checks} == {"agree": True, "disagree": False, "inconclusive": False}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("reach", [1e11, 1e13, 1e15, 1e18])
@pytest.mark.parametrize("hessian", [[[4, 1], [1, 1]], [4, 1]], ids=["matrix", "diagonal"])
def test_rounding_never_refutes_a_correct_law(hessian, reach, dtype):
    make = ss.Quadratic.from_matrix if np.ndim(hessian) == 2 else ss.Quadratic.from_diagonal
    problem = make(hessian, minimum=[reach, -2 * reach])
    check = ss.compare(ss.simulate(ss.sde(problem, ADAMW), dtype=dtype, rng=0), ss.lemma4(problem, ADAMW))
    assert check or (check.verdict == "inconclusive" and "precision" in check.reason)


def test_an_exact_fit_has_only_rounding_for_noise():
    rng = np.random.default_rng(0)
    problem = ss.Quadratic.from_least_squares(rng.normal(size=(4, 7)), rng.normal(size=4))
    process = ss.sde(problem, ss.AdamW(weight_decay=1e-6, batch_size=64), model="diagonal", noise="problem")
    assert "precision" in ss.compare(ss.simulate(process, rng=0), process.stationary()).reason


def test_a_far_minimum_does_not_excuse_a_law_that_is_plainly_wrong(rotate):
    problem = ss.Quadratic.from_matrix(rotate([1e-4, 1, 100]), minimum=1e4)
    law = ss.lemma4(problem, ADAMW)
    run = ss.simulate(ss.sde(problem, ADAMW), rng=0)
    assert ss.compare(run, ss.Gaussian(law.mean, 1.1 * law.covariance)).verdict == "disagree"


@pytest.mark.parametrize(
    "options",
    ["--optimizer sgd", "--model diagonal", "--noise problem", "--optimizer sgd --momentum 0.5 --noise problem"],
)
@pytest.mark.parametrize("noise", [[[2, 1], [1, 3]], [2, 3]], ids=["matrix", "diagonal"])
def test_validate_catches_a_fault_planted_in_any_models_sde(cli, monkeypatch, options, noise):
    np.savez("h.npz", hessian=[[4, 1], [1, 1]], minimum=[1, -2], noise=noise)
    words = ["validate", "h.npz", *options.split(), "--seed", 0, "--json"]
    outcome = cli(*words)
    assert (outcome.status, outcome.json["results"][0]["tested"]) == (0, "model")
    build = LinearProcess.checked
    monkeypatch.setattr(LinearProcess, "checked", lambda a, b, *rest, **more: build(a, 1.1 * b, *rest, **more))
    assert cli(*words).status == 1
    grid = ss.sweep(ss.load_quadratic("h.npz"), ADAMW, model="diagonal", simulate=True, rng=0)
    assert grid.verdict == "disagree"


def test_where_no_formula_exists_validate_says_what_it_tested(cli):
    outcome = cli("validate", "--model", "self-consistent", "--optimizer", "adamw", "--seed", 0)
    assert outcome.status == 0 and outcome.out.startswith("Only the integrator was tested")


@pytest.mark.parametrize("make", [ss.Quadratic.from_spectrum, ss.Quadratic.from_diagonal])
def test_stated_curvatures_are_not_rounding(make):
    values = np.array([1e-20, 1e-17, 100.0])
    ratios = 1e-3 * np.sqrt(values) / (128 * (values + 0.1)) / 0.1
    law = ss.lemma4(make(values), ss.AdamL2(weight_decay=0.1, batch_size=64))
    assert ss.pac_bayes.kl(law) == pytest.approx((ratios - np.log(ratios) - 1).sum() / 2)
    assert make([-1e-17, 1e-17, 100.0]).curvatures.tolist() == [0, 0, 100]


def test_a_problem_knows_its_examples_keeps_them_and_passes_them_on(cli):
    table = np.random.default_rng(0).normal(size=(300, 3))
    ss.Quadratic.from_least_squares(table[:, 1:], table[:, 0]).save("rows.npz")
    ss.Quadratic.from_diagonal([1, 2], samples=40).save("told.npz")
    np.savez("own.npz", hessian=np.eye(2), samples=70)
    np.save("bare.npy", np.eye(2))
    sizes = {"rows.npz": 300, "told.npz": 40, "own.npz": 70, "bare.npy": 50_000}
    grid = ss.sweep({name: ss.load_quadratic(name) for name in sizes}, ADAMW, lr=[1e-3, 1e-2])
    for name, n in sizes.items():
        bound = ss.pac_bayes.gap_bound(ss.sde(ss.load_quadratic(name), ADAMW).stationary())
        expected = 4 * np.sqrt((bound.kl + np.log(2 * n / 0.05)) / n)
        result = cli("bound", name, "--json").json["results"][0]
        found = bound.value, result["gap_bound"], grid.gap_bound.sel(problem=name, lr=1e-3).item()
        assert found == pytest.approx([expected] * 3)
        assert grid.samples.sel(problem=name) == n
        said = " ".join(bound.notes), " ".join(result["notes"]), grid.attrs["notes"].replace(f"{name}: ", "@")
        assert ["assumed" in said[0], "assumed" in said[1], "@" in said[2]] == [n == 50_000] * 3
    assert ss.example_quadratic().samples == 442
    assert ss.pac_bayes.gap_bound(ss.lemma4(ss.load_quadratic("bare.npy"), ADAMW), samples=9).notes == ()


def test_a_sweep_over_decay_says_that_a_center_does_not_move():
    centred, free = (ss.Quadratic.from_diagonal([1.0], **{place: 1.0}) for place in ("center", "minimum"))
    notes = [ss.sweep(problem, ADAMW, weight_decay=[0.1, 0.2]).attrs["notes"] for problem in (centred, free)]
    assert ["does not move the mean" in note for note in notes] == [True, False]


def test_a_run_from_a_gpu_is_judged_on_a_machine_without_that_gpu(tmp_path, rotate):
    process = ss.OrnsteinUhlenbeck(rotate(np.linspace(1, 2, 512)), 1.0)
    run = ss.simulate(process, dt=0.1, steps=2, burn_in=0, paths=2, rng=0)
    vars(run)["device"] = "cuda:99"
    run.save(tmp_path / "run.npz")
    assert ss.compare(ss.load_run(tmp_path / "run.npz"), process.stationary()).verdict == "inconclusive"
