"""The fused GPU kernel. A thread keeps one coordinate of one path, its *lane*, in registers for a whole call.

A point is a float64 *anchor* plus a *shift* in the working precision. Every few steps the kernel *recentres*: it moves
the anchor to the point, and adds the shift's running sums to the float64 ones, which are taken about an *origin*.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# Triton compiles these functions, and reads any annotation as a cast or a signature.
# mypy: allow-untyped-defs, allow-incomplete-defs

OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}  # Triton 3.10 turns fusion off by default


@triton.jit
def _normal_pair(high, low, DTYPE: tl.constexpr, FAST: tl.constexpr):
    """Return two normal draws by Box and Muller's method. The radius comes from 32 bits, so none exceeds 6.77."""
    uniform = (high.to(DTYPE) + 0.5) * 2.0**-32
    angle = (low.to(tl.int32, bitcast=True).to(DTYPE) + 0.5) * tl.full((), 3.141592653589793 * 2.0**-31, DTYPE)
    if FAST:
        log = libdevice.fast_logf(uniform)
        cosine = libdevice.fast_cosf(angle)
        sine = libdevice.fast_sinf(angle)
    else:
        log = tl.log(uniform)
        cosine = tl.cos(angle)
        sine = tl.sin(angle)
    radius = tl.sqrt(tl.abs(2 * log))
    return radius * cosine, radius * sine


@triton.jit
def _step(shift, total, squares, change, noise_factor, drift, normal):
    shift += tl.fma(change, shift, tl.fma(noise_factor, normal, drift))
    return shift, total + shift, tl.fma(shift, shift, squares)


@triton.jit(do_not_specialize=["lanes", "size", "first_path", "first_coordinate", "skip", "end", "phase", "period"])
def advance(
    coefficients,  # float64 (3, size): change, offset, noise_factor
    exact,  # float64 (4, lanes): anchor, origin, total, squares
    working,  # (3, lanes): shift, and its total and squares since the last recentring
    counters,  # int64: the key, and the index of the first quad
    lanes,
    size,
    first_path,
    first_coordinate,
    skip,  # steps of the first quad that an earlier call took
    end,  # skip plus the steps to take
    phase,  # quads since the last recentring
    period,  # quads between recentrings
    BLOCK: tl.constexpr,
    FAST: tl.constexpr,
):
    """Take `end - skip` steps. A *quad* is four steps, which share one call of the Philox generator."""
    DTYPE: tl.constexpr = working.dtype.element_ty
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = lane < lanes
    column = lane % size
    path = (lane // size + first_path).to(tl.uint32)
    coordinate = (column + first_coordinate).to(tl.uint32)
    exact_change = tl.load(coefficients + column)
    offset = tl.load(coefficients + size + column)
    change = exact_change.to(DTYPE)
    noise_factor = tl.load(coefficients + 2 * size + column).to(DTYPE)
    wide = exact + lane
    narrow = working + lane
    row = lanes.to(tl.int64)
    anchor = tl.load(wide, live, 0.0)
    origin = tl.load(wide + row, live, 0.0)
    exact_total = tl.load(wide + 2 * row, live, 0.0)
    exact_squares = tl.load(wide + 3 * row, live, 0.0)
    shift = tl.load(narrow, live, 0.0)
    total = tl.load(narrow + row, live, 0.0)
    squares = tl.load(narrow + 2 * row, live, 0.0)
    drift = tl.fma(exact_change, anchor, offset).to(DTYPE)
    key = tl.load(counters)
    quad = tl.load(counters + 1)
    zero = tl.zeros((BLOCK,), tl.uint32)

    now = 0
    while now < end:
        a, b, c, d = tl.philox(key, zero + quad.to(tl.uint32), zero + (quad >> 32).to(tl.uint32), path, coordinate)
        z0, z1 = _normal_pair(a, b, DTYPE, FAST)
        z2, z3 = _normal_pair(c, d, DTYPE, FAST)
        if now >= skip:
            shift, total, squares = _step(shift, total, squares, change, noise_factor, drift, z0)
        if (now + 1 >= skip) & (now + 1 < end):
            shift, total, squares = _step(shift, total, squares, change, noise_factor, drift, z1)
        if (now + 2 >= skip) & (now + 2 < end):
            shift, total, squares = _step(shift, total, squares, change, noise_factor, drift, z2)
        if now + 3 < end:
            shift, total, squares = _step(shift, total, squares, change, noise_factor, drift, z3)
            phase += 1
        if phase == period:
            gap = anchor - origin
            partial = total.to(tl.float64)
            exact_total += 4 * period * gap + partial
            exact_squares += gap * (4 * period * gap + 2 * partial) + squares.to(tl.float64)
            anchor += shift.to(tl.float64)
            drift = tl.fma(exact_change, anchor, offset).to(DTYPE)
            shift, total, squares = tl.zeros_like(shift), tl.zeros_like(shift), tl.zeros_like(shift)
            phase -= period
        now += 4
        quad += 1

    tl.store(wide, anchor, live)
    tl.store(wide + 2 * row, exact_total, live)
    tl.store(wide + 3 * row, exact_squares, live)
    tl.store(narrow, shift, live)
    tl.store(narrow + row, total, live)
    tl.store(narrow + 2 * row, squares, live)
