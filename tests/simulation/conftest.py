import functools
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


@pytest.fixture(params=["numba-cpu"])
def engine(request):
    return Engine(*request.param.split("-"))


@pytest.fixture(params=["diagonal", "dense", "mixed noise"])
def process(request):
    if request.param == "diagonal":
        return ss.OrnsteinUhlenbeck([0.5, 1.0, 2.0], [1.0, 0.5, 2.0], [1.0, -1.0, 0.0], start=[1.0, 2.0, 3.0])
    drift = [[1.0, 0.6, 0.0], [-0.2, 0.8, 0.3], [0.0, 0.1, 2.0]]
    diffusion = [1.0, 0.5, 2.0] if request.param == "dense" else [[1.0, 0.2], [0.0, 0.9], [0.7, -0.4]]
    return ss.OrnsteinUhlenbeck(drift, diffusion, [1.0, -1.0, 0.0], start=[1.0, 2.0, 3.0])
