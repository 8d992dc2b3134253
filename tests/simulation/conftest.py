import functools
import os
from dataclasses import dataclass

import pytest

import sde_sim as ss


@dataclass
class Engine:
    backend: str
    device: str

    @property
    def simulate(self):
        return functools.partial(ss.simulate, backend=self.backend, device=self.device, progress=False)


@pytest.fixture(params=["numba-cpu", "torchsde-cpu", "torchsde-cuda", "triton-cpu", "triton-cuda"])
def engine(request):
    backend, device = request.param.split("-")
    if device == "cuda":
        request.getfixturevalue("cuda")
    if backend != "numba":
        pytest.importorskip(backend)
    if backend == "triton":
        if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("with a GPU present, Triton's interpreter is off")
        if "process" in request.fixturenames and not request.getfixturevalue("process").is_diagonal:
            pytest.skip("the triton back end takes only diagonal processes")
    return Engine(backend, device)


@pytest.fixture(params=["diagonal", "dense", "mixed noise"])
def process(request):
    if request.param == "diagonal":
        return ss.OrnsteinUhlenbeck([0.5, 1.0, 2.0], [1.0, 0.5, 2.0], [1.0, -1.0, 0.0], start=[1.0, 2.0, 3.0])
    drift = [[1.0, 0.6, 0.0], [-0.2, 0.8, 0.3], [0.0, 0.1, 2.0]]
    diffusion = [1.0, 0.5, 2.0] if request.param == "dense" else [[1.0, 0.2], [0.0, 0.9], [0.7, -0.4]]
    return ss.OrnsteinUhlenbeck(drift, diffusion, [1.0, -1.0, 0.0], start=[1.0, 2.0, 3.0])
