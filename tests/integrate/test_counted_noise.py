"""The noise of traced steps: draw k of path p is a function of the key, p and k alone."""

import numpy as np
import pytest
import scipy

import sde_sim as ss
from sde_sim.integrate.backends.numba.counted_noise import draws_of_paths

RISK = 1e-4
KEY = 0x0123456789ABCDEF
WIDTHS = [1, 2, 4, 8, 16, 32]  # This many paths fill one tile.


def philox(counter, key):
    """Philox4x32-10 in Python's integers, as Salmon, Moraes, Dror and Shaw (2011) define it."""
    for _ in range(10):
        first, second = divmod(0xD2511F53 * counter[0], 2**32), divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = second[0] ^ counter[1] ^ key[0], second[1], first[0] ^ counter[3] ^ key[1], first[1]
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def word(path, draw, stream):
    """Draw 4 c + r is word r of the counter c."""
    high, low = divmod(draw // 4, 2**32)
    return philox((low, high, path, stream), (KEY % 2**32, KEY >> 32))[draw % 4]


def test_the_reference_has_the_published_answer():
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert philox(counter, key) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.mark.parametrize("first", [0, 1003, 2**40 + 5])
@pytest.mark.parametrize(("dtype", "digits"), [("float64", 31), ("float32", 23)])
def test_uniform_draws_are_philoxs_words(first, dtype, digits):
    paths = [0, 7, 1_000_000]
    words = np.array([[word(path, draw, 3) for path in paths] for draw in range(first, first + 70)])
    expected = ((words >> (32 - digits)) + 0.5) / 2**digits
    np.testing.assert_array_equal(draws_of_paths(KEY, np.array(paths), "uniform", first, 70, dtype), expected)


def test_normal_draws_are_box_and_mullers_transform_of_philoxs_words():
    """A counter's first two words give the radii, and its last two the angles."""
    high, low = np.array([word(5, draw, 2) for draw in range(96)]).reshape(-1, 2, 2).swapaxes(0, 1)
    radius = np.sqrt(-2 * np.log((high + 0.5) / 2**32)) * (1 - 2 * (low & 1))
    angle = ((low | 1) / 2**32 - 0.5) * np.pi
    expected = np.hstack([radius * np.cos(angle), radius * np.sin(angle)]).reshape(-1, 1)
    np.testing.assert_allclose(draws_of_paths(KEY, np.array([5]), "normal", 0, 96, "float64"), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_a_draw_depends_on_neither_the_tile_nor_the_first_draw_that_is_asked_for(kind):
    whole = draws_of_paths(KEY, np.arange(70), kind, 0, 2500, "float64")
    for width in [*WIDTHS, 3, 33]:
        paths = np.arange(69, 69 - 2 * width, -2)
        np.testing.assert_array_equal(draws_of_paths(KEY, paths, kind, 45, 2400, "float64"), whole[45:2445, paths])


@pytest.mark.parametrize("width", WIDTHS)
def test_the_draws_are_normal_or_uniform_and_uncorrelated(width):
    count = 2**17 // width
    normals, uniforms = (
        draws_of_paths(KEY, np.arange(width), kind, 0, count, "float64").astype(float) for kind in ("normal", "uniform")
    )
    assert scipy.stats.kstest(normals.ravel(), "norm").pvalue > RISK
    assert scipy.stats.kstest(uniforms.ravel(), "uniform").pvalue > RISK
    # The squares would show two draws that share a radius or an angle, and are uncorrelated all the same.
    series = [(each - each.mean()) / each.std() for each in (normals, normals**2, uniforms)]
    shifts = [(lag, 0) for lag in range(1, 65)] + [(lag, path) for lag in (0, 1) for path in range(1, (width + 1) // 2)]
    products = [(each * np.roll(each, shift, axis=(0, 1))).mean() for each in series for shift in shifts]
    products += [(each * series[2]).mean() for each in series[:2]]
    assert np.abs(products).max() * normals.size**0.5 < scipy.stats.norm.isf(RISK / 2 / len(products))


def brownian_paths(**options):
    """Three coordinates put the steps out of line with the four draws of a counter."""
    process = ss.Diffusion(lambda x: 0 * x, 1.0, dim=3)
    return ss.simulate(process, **{"dt": 1.0, "steps": 3000, "paths": 70, "rng": 1} | options)


def mixed_walks(**options):
    """Each step reads both kinds of draw."""
    walk = ss.Objective(
        loss=np.sum, gradient=np.zeros_like, stochastic_gradient=lambda x, rng: rng.normal(size=3) + rng.random(3)
    )
    settings = {"x0": [0, 0, 0], "steps": 3000, "paths": 70, "rng": 1}
    return ss.run_optimizer(walk, ss.SGD(lr=1, batch_size=1), **settings | options)


@pytest.mark.parametrize("run", [brownian_paths, mixed_walks])
def test_a_path_depends_on_neither_the_threads_nor_the_other_paths_nor_the_steps_in_a_call(run):
    expected = run(threads=1).final
    assert np.unique(expected).size == expected.size
    changes = [{"threads": 3}, {"paths": 1}, {"paths": 5}, {"paths": 200}, {"record_every": 1}, {"record_every": 701}]
    for change in [*changes, {"burn_in": 1234, "steps": 3000 - 1234}]:
        final = run(**change).final
        np.testing.assert_array_equal(final[:70], expected[: len(final)], err_msg=str(change))
    assert not np.isin(run(rng=2).final, expected).any()


@pytest.mark.parametrize("run", [brownian_paths, mixed_walks])
def test_a_path_is_the_same_in_machine_code_and_on_arrays(run, request):
    runs = [run(steps=300), run(steps=300, backend="torchsde", device="cpu")]
    request.getfixturevalue("on_arrays")
    runs.append(run(steps=300))
    assert [each.backend for each in runs] == ["numba", "torchsde", "arrays"]
    for other in runs[1:]:
        np.testing.assert_allclose(other.final, runs[0].final, rtol=0, atol=1e-11)


def test_a_path_is_the_same_where_python_is_called_for_each_path():
    def opaque(x):
        return 0.0 * len(np.asarray(x, float).tobytes()) * x[::-1].reshape(3)

    run = ss.simulate(ss.Diffusion(opaque, 1.0, dim=3), dt=1.0, steps=40, paths=5, rng=1)
    assert run.backend == "python" and "drift is not compiled" in run.why_not_compiled
    np.testing.assert_allclose(run.final, brownian_paths(steps=40, paths=5).final, rtol=0, atol=1e-12)
