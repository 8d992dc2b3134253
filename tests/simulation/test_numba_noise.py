"""The generators against their published vectors, and the polynomials against libm."""

import numpy as np
import pytest

from sde_sim.simulation.backends.numba import noise


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_known_answers(counter, key, expected):
    assert noise.philox(tuple(map(np.uint64, counter)), tuple(map(np.uint64, key))) == expected


def test_xoshiro_reference_sequence():
    streams = np.repeat(np.array([1, 2, 3, 4], np.uint64), noise.LANES)
    expected = [41943041, 58720359, 3588806011781223, 3591011842654386, 9228616714210784205, 9973669472204895162]
    assert [noise.next_word(streams, 5) for _ in expected] == expected


@pytest.mark.parametrize(("dtype", "accuracy"), [(np.float64, 1e-12), (np.float32, 2e-6)])
def test_box_muller_matches_libm(dtype, accuracy):
    rng = np.random.default_rng(0)
    for _ in range(200):
        high = (2 ** rng.uniform(0, 32, noise.LANES)).astype(np.uint32)  # reaches far into the tail
        low = rng.integers(2**32, size=noise.LANES, dtype=np.uint32)
        high[:2], low[:2] = (0, 1), (0, 2**32 - 1)
        normals = np.empty(noise.WIDTH, dtype)
        noise.box_muller(np.r_[high, low], normals)
        radius = np.sqrt(-2 * np.log((high + 0.5) / 2**32)) * (1 - 2.0 * (low & 1))
        angle = ((low | 1) / 2**32 - 0.5) * np.pi
        # Rounding u moves a radius r by its error over r.
        scale = np.tile(np.abs(radius) + 1 / np.abs(radius), 2)
        assert (np.abs(normals - np.r_[radius * np.cos(angle), radius * np.sin(angle)]) < accuracy * scale).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_extreme_words_give_finite_draws(dtype, word):
    normals = np.empty(noise.WIDTH, dtype)
    noise.box_muller(np.full(noise.WIDTH, word, np.uint32), normals)
    assert np.abs(normals).max() < 6.77
