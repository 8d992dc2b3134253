import sys

import numpy as np
import pytest

import sde_sim as ss
from sde_sim.integrate import backends
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block

torch = pytest.importorskip("torch")
LINE = ss.OrnsteinUhlenbeck([1.0, 2.0], 1.0)
SHORT = {"dt": 0.1, "steps": 40, "burn_in": 7, "paths": 8, "rng": 0}


def test_every_step_goes_through_sdeint_and_torchs_generator_is_untouched(process, monkeypatch):
    torchsde = pytest.importorskip("torchsde")
    spans, sdeint = [], torchsde.sdeint

    def counting(sde, y0, ts, **options):
        spans.append(float(ts[-1] - ts[0]) / options["dt"])
        return sdeint(sde, y0, ts, **options)

    monkeypatch.setattr(torchsde, "sdeint", counting)
    before = torch.get_rng_state()
    ss.simulate(process, backend="torchsde", device="cpu", **SHORT)
    assert sum(spans) == 47
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_a_process_runs_in_a_users_own_solver(process, method):
    torchsde = pytest.importorskip("torchsde")
    start = torch.tensor(np.tile(process.start, (20_000, 1)))
    brownian = torchsde.BrownianInterval(
        0.0, 1.0, (20_000, process.diffusion.shape[-1]), start.dtype, entropy=0, levy_area_approximation="space-time"
    )
    end = torchsde.sdeint(process.to_torchsde(), start, [0.0, 1.0], brownian, method, dt=1 / 64)[1].numpy()
    law = process.at(1.0)
    np.testing.assert_allclose(end.mean(axis=0), law.mean, atol=0.05)
    np.testing.assert_allclose(np.cov(end.T), law.covariance, atol=0.06)


@pytest.mark.only(backend="triton")
def test_triton_noise_is_philox_on_a_64_bit_counter(engine):
    from sde_sim.integrate.backends.numba.noise import philox

    backend = backends.open_backend("triton", device=engine.device, dtype="float64", threads=None)
    key, one = 0xFEDCBA9876543210, np.ones(1)
    for quad in (5, 2**32 + 5):
        ensemble = backend.launch(
            AffineStep(-one, 0 * one, one, 1), 0 * one[None], Block(slice(9, 10), np.array([3, 4])), key
        )
        ensemble._clock = 4 * quad
        ensemble.advance(1)
        counter = tuple(map(np.uint64, (quad % 2**32, quad >> 32, 3, 9)))
        high, low, _, _ = philox(counter, (np.uint64(key % 2**32), np.uint64(key >> 32)))
        angle = (np.uint32(low).view(np.int32) + 0.5) * np.pi / 2**31
        assert ensemble.positions()[0, 0] == pytest.approx(np.sqrt(-2 * np.log((high + 0.5) / 2**32)) * np.cos(angle))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "torchsde", "device": "cuda:99"}, "not available"),
        ({"backend": "auto", "device": "cuda:99"}, "not available"),
        ({"backend": "torchsde", "device": "gpu"}, "not a device"),
        ({"backend": "torchsde", "device": "meta"}, "not available"),
        ({"backend": "torchsde", "device": "mps"}, "no float64"),
    ],
)
def test_what_is_missing_is_an_error(options, cause):
    if options["backend"] == "torchsde":
        pytest.importorskip("torchsde")
    with pytest.raises(ss.InputError, match=cause):
        ss.simulate(LINE, **SHORT, **options)


@pytest.mark.parametrize("missing", ["torch", "torchsde"])
def test_a_missing_extra_gives_the_install_line(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ss.InputError, match=rf"needs {missing}.*pip install .*\[torch\]"):
        ss.simulate(LINE, backend="torchsde", **SHORT)


def test_triton_refuses_a_cpu_and_a_dense_process(monkeypatch):
    pytest.importorskip("triton")
    with pytest.raises(ss.InputError, match="diagonal"):
        ss.simulate(ss.OrnsteinUhlenbeck(np.eye(2), 1.0), backend="triton", **SHORT)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ss.InputError, match="CUDA"):
        ss.simulate(LINE, backend="triton", device="cpu", **SHORT)


def test_auto_keeps_small_work_on_the_cpu():
    run = ss.simulate(LINE, backend="auto", **SHORT)
    assert (run.backend, run.device) == ("numba", "cpu")


def test_auto_takes_large_work_to_cuda(real_cuda):
    pytest.importorskip("triton")
    wide = ss.OrnsteinUhlenbeck(np.ones(3_000_000), 1.0)
    run = ss.simulate(wide, backend="auto", rng=0)
    assert (run.backend, run.device, ss.compare(run, wide.stationary()).verdict) == ("triton", "cuda:0", "agree")


def test_auto_takes_a_matrix_to_torchsde_on_cuda(cuda, rotate):
    pytest.importorskip("torchsde")
    dense = ss.OrnsteinUhlenbeck(rotate([1.0, 2.0]), 1.0)
    assert ss.simulate(dense, backend="auto", device=cuda, **SHORT).backend == "torchsde"


def test_a_large_hessian_is_decomposed_on_cuda(real_cuda, rotate, monkeypatch):
    pytest.importorskip("torchsde")
    hessian, optimizer = rotate(np.geomspace(0.01, 10, 1000)), ss.AdamW(batch_size=8)
    for name in ("eigh", "eigvalsh"):
        monkeypatch.setattr(np.linalg, name, lambda *_: pytest.fail("decomposed on the host"))
    problem = ss.Quadratic.from_matrix(hessian, device=real_cuda)
    np.testing.assert_allclose(problem.curvatures, np.geomspace(0.01, 10, 1000))
    run = ss.simulate(ss.sde(problem, optimizer), backend="auto", device=real_cuda, rng=0)
    assert ss.compare(run, ss.lemma4(problem, optimizer)).verdict == "agree"
