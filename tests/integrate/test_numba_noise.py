"""The generators against their published vectors, and the polynomials against libm."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest

from sde_sim.integrate.backends.numba import noise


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
    philox = numba.njit(lambda counter, key: noise.philox(counter, key))
    assert philox(tuple(map(np.uint64, counter)), tuple(map(np.uint64, key))) == expected


def test_xoshiro_reference_sequence():
    streams = np.repeat(np.array([1, 2, 3, 4], np.uint64), noise.LANES)
    expected = [41943041, 58720359, 3588806011781223, 3591011842654386, 9228616714210784205, 9973669472204895162]
    next_word = numba.njit(lambda streams, lane: noise.next_word(streams, lane))
    assert [next_word(streams, 5) for _ in expected] == expected


def box_muller(words):
    """Transform the words in float64, with libm."""
    high, low = words >> np.uint64(32), words & np.uint64(0xFFFFFFFF)
    radius = np.sqrt(-2 * np.log((high + 0.5) / 2**32)) * (1 - 2.0 * (low & 1))
    angle = ((low | 1) / 2**32 - 0.5) * np.pi
    return radius * np.array([np.cos(angle), np.sin(angle)])


def drawn_from(words):
    """Return our draws for these random words. A stream whose first word is 0 gives its last one, rotated."""
    streams = np.zeros((len(words) // noise.LANES, 4, noise.LANES), np.uint64)
    streams[:, 3] = ((words >> np.uint64(23)) | (words << np.uint64(41))).reshape(-1, noise.LANES)
    normals = np.empty((2, len(words)))
    noise.fill_normals(streams.reshape(len(streams), -1), normals)
    return normals


def test_the_transform_matches_libm_far_into_the_tail():
    rng = np.random.default_rng(0)
    high = (2 ** rng.uniform(0, 32, 200 * noise.LANES)).astype(np.uint64)
    words = (high << np.uint64(32)) | rng.integers(2**32, size=high.size, dtype=np.uint64)
    words[:2] = 0, 2**33 - 1
    expected = box_muller(words)
    # Rounding u moves a radius r by its error over r.
    radius = np.hypot(*expected)
    assert (np.abs(drawn_from(words) - expected) < 2e-6 * (radius + 1 / radius)).all()


def test_single_precision_moves_no_moment():
    words = np.random.default_rng(0).integers(2**64, size=2**21, dtype=np.uint64)
    ours, exact = drawn_from(words), box_muller(words)
    assert abs((ours - exact).mean()) < 1e-8
    for power in (2, 4, 8):
        assert (ours**power).mean() == pytest.approx((exact**power).mean(), rel=1e-6)


@pytest.mark.parametrize("word", [0, 2**64 - 1])
def test_extreme_words_give_finite_draws(word):
    assert np.abs(drawn_from(np.full(noise.LANES, word, np.uint64))).max() < 6.77


WIDTHS = """
import numba, numpy as np
from sde_sim.integrate.backends.numba import compiler

def theirs(x):
    for i in range(x.size):
        x[i] *= x[i]

def ours(x):
    compiler.prefer_wide_vectors()
    for i in range(x.size):
        x[i] *= x[i]

helper = compiler.inlined(ours)

def calls_ours(x):
    helper(x)

for function in (ours, calls_ours, theirs):
    built = numba.njit("(float64[::1],)")(function)
    print("zmm" in built.inspect_asm(built.signatures[0]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an Intel processor")
def test_wide_vectors_are_ours_alone():
    xeon = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run([sys.executable, "-c", WIDTHS], env=os.environ | xeon, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True", "False"], done.stderr
