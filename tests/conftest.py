import os
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import settings

import sde_sim as ss

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
HAS_GPU = find_spec("torch") is not None and import_module("torch").cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.fixture
def cuda():
    if not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    return "cuda"


@pytest.fixture(scope="session")
def rotate():
    def rotated(values, seed=0):
        basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
        return (basis * values) @ basis.T

    return rotated


@pytest.fixture(scope="session")
def reference_problem():
    return ss.Quadratic.from_matrix([[4, 1], [1, 1]], minimum=[1, -2])
