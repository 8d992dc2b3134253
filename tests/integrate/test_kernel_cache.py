"""What an edit recompiles: a kernel whose code, helpers or constants changed, and nothing else."""

import json
import os
import subprocess
import sys
from importlib import import_module

import pytest

HELPERS = """
from sde_sim.integrate.backends.numba.compiler import inlined

GAIN = 2.0

@inlined
def amplify(x):
    return GAIN * x
"""
KERNELS = """
from typing import NamedTuple

from cache_helpers import amplify
from sde_sim.integrate.backends.numba.compiler import kernel

class Pair(NamedTuple):
    first: float
    second: float

@kernel
def amplified(x):
    return amplify(x) + defined_later(x)

@kernel
def defined_later(x):
    return 0.0

@kernel
def unrelated(pair):
    if pair is None:
        return None
    return pair.first + 10.0
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that edits both files, imports them afresh, and says what each kernel gives and did."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit_and_run(*edits):
        for name, source in (("cache_helpers", HELPERS), ("cache_kernels", KERNELS)):
            for old, new in edits:
                source = source.replace(old, new)
            (tmp_path / f"{name}.py").write_text(source)
            sys.modules.pop(name, None)
        module = import_module("cache_kernels")
        values = module.amplified(1.0), module.unrelated(module.Pair(1.0, 2.0))
        return values, {name for name in ("amplified", "unrelated") if getattr(module, name).stats.cache_misses}

    assert edit_and_run() == ((2.0, 11.0), {"amplified", "unrelated"})
    yield edit_and_run
    del sys.modules["cache_helpers"], sys.modules["cache_kernels"]


def test_comments_and_docstrings_recompile_nothing(run):
    comments = "\n@", "\n# A comment moves every line.\n@"
    docstrings = [(f"({name}):\n", f'({name}):\n    """A docstring."""\n') for name in ("x", "pair")]
    assert run(comments, *docstrings) == ((2.0, 11.0), set())


def test_an_edit_recompiles_the_kernels_that_read_it_and_no_others(run):
    assert run(("GAIN = 2.0", "GAIN = 3.0")) == ((3.0, 11.0), {"amplified"})
    assert run(("GAIN * x", "GAIN + x + x")) == ((4.0, 11.0), {"amplified"})
    assert run(("return 0.0", "return 5.0")) == ((7.0, 11.0), {"amplified"})
    assert run(("10.0", "20.0")) == ((2.0, 21.0), {"unrelated"})
    swapped_fields = "first: float\n    second: float", "second: float\n    first: float"
    assert run(swapped_fields) == ((2.0, 12.0), {"unrelated"})


DESCRIBE_KERNELS = """
import json, sde_sim as ss
from sde_sim._support.jit import digest
from sde_sim.integrate.backends.numba import dense, diagonal, optimizer

rule = ss.AdamW(batch_size=1).update_rule()
kernels = dense._advance, diagonal._advance, optimizer.dense._advance, optimizer.rules.move_all(rule)
print(json.dumps([digest(kernel) for kernel in kernels]))
"""


def test_our_kernels_have_the_same_digests_in_every_process():
    command = [sys.executable, "-c", DESCRIBE_KERNELS]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and len(set(json.loads(first))) == 4
