import errno
import json
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import xarray

import sde_sim as ss

PROBLEM = ss.Quadratic.from_matrix([[4, 1], [1, 1]], minimum=[1, -2])
GRID = {"weight_decay": [i / 10 for i in range(12)], "batch_size": 8, "simulate": True, "progress": False}


def sweep(problem=PROBLEM, **changes):
    return ss.sweep(problem, ss.AdamW, **GRID | {"rng": 5} | changes)


@pytest.fixture(scope="module")
def serial():
    with ThreadPoolExecutor(1) as one:
        return sweep(executor=one)


def stored(folder):
    return len(list(folder.glob("cells/[!.]*.json")))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Elsewhere(Executor):
    """One worker that gets nothing but the bytes of each call."""

    def __init__(self):
        self.problems = []

    def submit(self, *call):
        function, problem, job = pickle.loads(pickle.dumps(call))
        self.problems.append(problem)
        future = Future()
        future.set_result(function(problem, job))
        return future


def test_a_wider_grid_reuses_cells_and_the_stores_seed(tmp_path, serial):
    sweep(weight_decay=[0.5, 0.3], store=tmp_path)
    counting = Elsewhere()
    wider = sweep(weight_decay=[0.3, 0.4, 0.5], prior_variance=[1.0, 0.1], store=tmp_path, rng=None, executor=counting)
    assert len(counting.problems) == 1 and stored(tmp_path) == 3
    xarray.testing.assert_equal(wider.sel(prior_variance=0.1), serial.sel(weight_decay=[0.3, 0.4, 0.5]))
    assert sweep(weight_decay=[0.3], rng=6).kl_simulated.item() != wider.kl_simulated.values[0, 1]


STIFF = ss.Quadratic.from_matrix([[2500, 1], [1, 1]], minimum=[1, -2])
WIDE = [i / 100 for i in range(32)]


def test_the_whole_grids_work_decides_on_a_shortcut_and_other_grids_reuse_either_kind_of_cell(tmp_path):
    narrow = sweep(STIFF, weight_decay=WIDE[:1], store=tmp_path)
    wide = sweep(STIFF, weight_decay=WIDE, store=tmp_path, executor=Elsewhere())
    assert wide.shortcut.values.tolist() == [""] + 31 * ["jumps"]
    assert (wide.verdict == "agree").all()
    xarray.testing.assert_equal(wide.isel(weight_decay=[0]), narrow)
    xarray.testing.assert_equal(sweep(STIFF, weight_decay=WIDE[1:2], store=tmp_path), wide.isel(weight_decay=[1]))


def test_a_resumed_sweep_takes_the_shortcut_of_an_unbroken_one(tmp_path):
    unbroken = sweep(STIFF, weight_decay=WIDE, store=tmp_path)
    next(tmp_path.glob("cells/*.json")).unlink()
    xarray.testing.assert_identical(sweep(STIFF, weight_decay=WIDE, store=tmp_path), unbroken)


@pytest.mark.parametrize("length", [{"steps": 10}, {"steps": 10, "dt": 0.001}])
def test_a_length_of_ones_own_keeps_plain_steps_in_any_grid(length):
    assert (sweep(STIFF, weight_decay=WIDE, paths=8, **length).shortcut == "").all()


def test_a_stored_cell_that_names_no_shortcut_is_reused_and_says_so(tmp_path):
    before = sweep(weight_decay=0.3, store=tmp_path)
    (file,) = tmp_path.glob("cells/*.json")
    record = json.loads(file.read_text())
    del record["shortcut"]
    file.write_text(json.dumps(record))
    xarray.testing.assert_identical(sweep(weight_decay=0.3, store=tmp_path), before.assign(shortcut="not recorded"))


def test_a_remote_worker_gets_only_each_jobs_own_problem():
    worker = Elsewhere()
    problems = {"small": ss.Quadratic.from_diagonal([1.0]), "large": ss.Quadratic.from_diagonal([1.0, 3.0])}
    assert (sweep(problems, executor=worker).verdict == "agree").all()
    assert [problem.dim for problem in worker.problems] == 12 * [1] + 12 * [2]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.validation
def test_a_killed_sweep_resumes_and_a_live_one_holds_its_store(tmp_path, serial, how):
    PROBLEM.save(tmp_path / "p.npz")
    # A test run that a shell started in the background inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += f"import sde_sim as ss; ss.sweep(ss.load_quadratic('p.npz'), ss.AdamW, **{GRID}, store='s', rng=5)"
    environment = os.environ | {"NUMBA_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL
    ) as child:
        wait_until(lambda: stored(tmp_path / "s") >= 2)
        child.send_signal(signal.SIGSTOP)
        with pytest.raises(ValueError, match="in use"):
            sweep(store=tmp_path / "s")
        child.send_signal(how)
        child.send_signal(signal.SIGCONT)
    assert stored(tmp_path / "s") < 12
    xarray.testing.assert_identical(sweep(store=tmp_path / "s", rng=None), serial)


def test_a_full_disk_and_a_damaged_cell_lose_nothing(tmp_path, serial, monkeypatch):
    write = Path.write_text

    def filling(path, text, **options):
        if stored(tmp_path) == 3:
            write(path, text[:10], **options)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, text, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", filling)
        with pytest.raises(OSError, match=r"No space left.*resumes"):
            sweep(store=tmp_path)
    files = list((tmp_path / "cells").iterdir())
    assert len(files) == 3
    files[0].write_text("{")
    xarray.testing.assert_identical(sweep(store=tmp_path), serial)


def test_another_problems_store_and_other_folders_are_refused(tmp_path):
    other = ss.Quadratic.from_matrix([[4, 1], [1, 1]], minimum=[1, -2.1])
    sweep({"a": PROBLEM}, store=tmp_path / "s", simulate=False)
    sweep({"a": PROBLEM, "b": other}, store=tmp_path / "s", simulate=False)
    for problem in (ss.example_quadratic(), {"a": other}):
        with pytest.raises(ValueError, match="another problem"):
            sweep(problem, store=tmp_path / "s")
    with pytest.raises(ValueError, match="something else"):
        sweep(store=tmp_path)
    manifest = tmp_path / "s" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sde_sim_format": "sweep store 2"}))
    with pytest.raises(ValueError, match="version 2"):
        sweep(store=tmp_path / "s")


def killing_midway(folder, process_id):
    def kill():
        wait_until(lambda: stored(folder) >= 2)
        left.append(12 - stored(folder))
        os.kill(process_id, signal.SIGKILL)

    left = []
    threading.Thread(target=kill, daemon=True).start()
    return left


@pytest.mark.validation
def test_a_process_pool_gives_the_same_numbers_even_if_a_worker_dies(tmp_path, serial):
    xarray.testing.assert_identical(sweep(), serial)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        xarray.testing.assert_identical(sweep(executor=pool), serial)
        killing_midway(tmp_path, pool.submit(os.getpid).result())
        with pytest.warns(UserWarning, match="A worker died"):
            xarray.testing.assert_identical(sweep(executor=pool, store=tmp_path), serial)


@pytest.mark.validation
def test_so_does_a_dask_cluster(tmp_path, serial):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        xarray.testing.assert_identical(sweep(executor=client.get_executor()), serial)
        left = killing_midway(tmp_path / "s", next(iter(client.run(os.getpid).values())))
        xarray.testing.assert_identical(sweep(executor=client, store=tmp_path / "s"), serial)
        assert left[0] > 0
        PROBLEM.save(tmp_path / "p.npz")
        flags = shlex.split(
            "--optimizer adamw --batch-size 8 --weight-decay 0.3 --simulate --seed 5 --json --scheduler"
        )
        command = [sys.executable, "-m", "sde_sim", "sweep", tmp_path / "p.npz", *flags, cluster.scheduler_address]
        (cell,) = json.loads(subprocess.check_output(command))["results"]
        assert cell["kl_simulated"] == serial.kl_simulated.sel(weight_decay=0.3)
