"""The script behind `make gpu`, with stand-ins for its steps."""

from importlib import import_module

import pytest

PASSING = "def test_one(): pass"
SKIPPING = "import pytest\ndef test_one(): pytest.skip()"
MET = "print('large: diffrax / triton   7.00   target 5: met')"


@pytest.fixture
def make_gpu(tmp_path, monkeypatch, capsys):
    gpu = import_module("benchmarks.gpu")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*scripts, tests=PASSING, find="print('A card')"):
        names = [f"step{index}.py" for index in range(len(scripts))]
        for name, code in zip(["test_it.py", *names], [tests, *scripts], strict=True):
            (tmp_path / name).write_text(code)
        for name, value in {"ROOT": tmp_path, "FIND_GPU": find, "TESTS": ["test_it.py"], "SCRIPTS": names}.items():
            monkeypatch.setattr(gpu, name, value)
        status = gpu.main()
        table = capsys.readouterr().out.rpartition("\n\n")[2]
        return status, [" ".join(line.split()) for line in table.splitlines()]

    return run


def test_a_failure_does_not_stop_the_later_steps(make_gpu):
    status, table = make_gpu("raise RuntimeError('Unknown backend')", MET)
    assert status == 1
    assert [line.split()[1] for line in table] == ["passed", "passed", "FAILED", "passed", "met"]
    assert table[2].endswith("RuntimeError: Unknown backend")


def test_a_missing_peer_is_named_and_is_no_failure(make_gpu):
    status, table = make_gpu("print('diffrax is missing')")
    assert status == 0 and table[-1].startswith("Triton against diffrax not run")


def test_a_missed_target_fails(make_gpu):
    status, table = make_gpu(MET.replace("met", "MISSED"))
    assert status == 1 and table[-1] == "target MISSED large: diffrax / triton 7.00 target 5"


def test_it_fails_if_every_test_was_skipped(make_gpu):
    status, table = make_gpu(MET, tests=SKIPPING)
    assert status == 1 and table[1].startswith("tests FAILED") and table[1].endswith("1 skipped")


def test_it_fails_without_a_gpu(make_gpu):
    status, table = make_gpu(MET, find="raise SystemExit('No GPU.')")
    assert status == 1 and table[0].endswith("No GPU.") and table[1:] == ["tests not run", "step0.py not run"]
