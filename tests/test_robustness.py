"""Faults that similar libraries have had."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sde_sim as ss

DIAGONAL, DENSE = ss.OrnsteinUhlenbeck([1.0, 2.0], 1.0), ss.OrnsteinUhlenbeck([[1.0, 0.3], [0.0, 2.0]], 1.0)


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


@pytest.mark.validation  # it compiles from nothing
def test_nowhere_to_write_no_avx_and_a_cp1252_console(tmp_path):
    # Files in the place of the cache folders stop even root from writing.
    package = shutil.copytree(
        Path(ss.__file__).parent, tmp_path / "sde_sim", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    np.save(tmp_path / "λ.npy", [0.5, 2.0])
    nowhere = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": "", "PYTHONPATH": str(tmp_path)}
    old = {"NUMBA_CPU_NAME": "generic", "PYTHONIOENCODING": "cp1252"}
    done = python("-m", "sde_sim", "validate", "λ.npy", "--seed", "0", cwd=tmp_path, **nowhere, **old)
    assert b"Yes: the simulated SDE" in done.stdout and b"Compiling" in done.stderr
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.validation
def test_a_process_pool_after_a_simulation(tmp_path, method):
    script = f"""
import multiprocessing
import sde_sim as ss
def final_states(drift):
    return ss.simulate(ss.OrnsteinUhlenbeck(drift, 1.0), steps=200, rng=0).final.sum()
if __name__ == "__main__":
    drifts = [[1.0, 2.0], [[1.0, 0.3], [0.0, 2.0]]]
    here = list(map(final_states, drifts))
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        print(pool.map(final_states, drifts) == here)
"""
    (tmp_path / "pool.py").write_text(script)
    assert python("pool.py", cwd=tmp_path).stdout.strip() == b"True"


def test_threads_do_not_disturb_each_other():
    def final_states(case):
        return ss.simulate(case[0], steps=3000, rng=case[1]).final

    cases = [(process, seed) for seed in range(3) for process in (DIAGONAL, DENSE)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(final_states, cases)), list(map(final_states, cases)))


@pytest.mark.parametrize("process", [DIAGONAL, DENSE], ids=["diagonal", "dense"])
def test_memory_does_not_grow_with_the_steps_under_progress(process, monkeypatch):
    def peak(steps):
        tracemalloc.start()
        ss.simulate(process, steps=steps, paths=256, threads=1, progress=True, rng=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    monkeypatch.setenv("FORCE_COLOR", "1")  # the bar, as in a terminal
    peak(60_000)
    assert peak(300_000) < peak(60_000) + 100_000  # less than a byte a step


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("rate", [1e11, 1e-11])
def test_extreme_time_scales(rate, dense, dtype):
    process = ss.OrnsteinUhlenbeck(rate * np.eye(1) if dense else [rate], np.sqrt(2 * rate), forcing=3 * rate)
    run = ss.simulate(process, dt=1e-3 / rate, dtype=dtype, rng=0)
    assert ss.compare(run, ss.Gaussian([3], [1])).verdict == "agree"


@pytest.mark.parametrize("dense", [False, True])
def test_float32_keeps_the_variance_far_from_zero(dense):
    process = ss.OrnsteinUhlenbeck(np.eye(1) if dense else [1.0], np.sqrt(2), forcing=1e4)
    assert ss.compare(ss.simulate(process, dtype="float32", rng=0), ss.Gaussian([1e4], [1])).verdict == "agree"


@pytest.mark.validation  # it takes four billion steps
def test_float32_keeps_the_variance_over_more_steps_than_it_can_count():
    process = ss.OrnsteinUhlenbeck([1.0], np.sqrt(2), forcing=1e4, start=1e4)
    estimate = ss.simulate(
        process, dt=0.1, steps=2**25, paths=128, threads=1, dtype="float32", progress=False, rng=0
    ).estimate
    # 4.3e9 steps in all, with a correlation time of 10, give a standard error of 7e-5.
    assert estimate.variances[0] * (1 - 0.05) == pytest.approx(1, abs=4 * 7e-5)


def read_only(values):
    (array := np.array(values, float)).flags.writeable = False
    return array


FORMS = {
    "integer": np.array,
    "float32": lambda values: np.array(values, np.float32),
    "big-endian": lambda values: np.array(values, ">f8"),
    "Fortran": lambda values: np.asfortranarray(values, float),
    "read-only": read_only,
    "strided": lambda values: np.repeat(np.array(values, float), 2, axis=-1)[..., ::2],
    "list": list,
    "tensor": lambda values: pytest.importorskip("torch").tensor(values).float().requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_of_any_kind_are_read_alike_and_left_alone(form):
    def results(drift, matrix, point, starts):
        problem, optimizer = ss.Quadratic.from_matrix(matrix, noise=matrix, minimum=point), ss.AdamW(batch_size=2)
        settings = {"x0": starts, "steps": 20, "burn_in": 0, "rng": 0}
        runs = (
            ss.simulate(ss.OrnsteinUhlenbeck(drift, drift, point), **settings),
            ss.run_optimizer(problem, optimizer, **settings),
        )
        return [*(run.final for run in runs), ss.pac_bayes.kl(ss.Gaussian(point, matrix), prior_mean=point)]

    values = [[[2, 1], [0, 3]], [[4, 1], [1, 1]], [1, -2], [[1, 2], [3, 4], [5, 6]]]
    given = [FORMS[form](value) for value in values]
    np.testing.assert_equal(results(*given), results(*(np.array(value, float) for value in values)))
    assert [array if form == "list" else array.tolist() for array in given] == values
    assert all(array.flags.writeable == (form != "read-only") for array in given if isinstance(array, np.ndarray))
