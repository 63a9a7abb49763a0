"""Triton kernels for channels-last tensors, laid out as (pictures, pixels, channels).

A program of the norm takes one picture, one slab of whole groups, and one chunk of the pixels. It makes two passes:
one for the sums, and one that applies them. With one chunk a launch does both; otherwise each pass is a launch.
"""

# Triton reads annotations as kernel types, so only the compile-time arguments have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# Triton would otherwise compile anew for each of these that is 1 or a multiple of 16.
_ANY_VALUE = ["pixels", "span", "group", "has_shift", "silu", "sums_pass", "apply_pass"]


@triton.jit
def _place(pixels, channels, span, slab, COLUMNS: tl.constexpr):
    """Return this program's channels, which of them exist, its first pixel's offset, and its count of pixels."""
    column = tl.arange(0, COLUMNS)
    first = tl.program_id(1) * span
    start = (_picture(channels, slab).to(tl.int64) * pixels + first) * channels
    channel = tl.program_id(0) % (channels // slab) * slab + column
    return channel, column < slab, start, tl.minimum(span, pixels - first)


@triton.jit
def _picture(channels, slab):
    return tl.program_id(0) // (channels // slab)


@triton.jit
def _tile(row, count, channels, channel, exists, ROWS: tl.constexpr):
    """Return the offsets of the next `ROWS` pixels, and which of them exist."""
    rows = row + tl.arange(0, ROWS)
    return rows[:, None] * channels + channel[None, :], (rows < count)[:, None] & exists[None, :]


@triton.jit
def _over_chunks(sums, stride, exists):
    total = tl.zeros(exists.shape, tl.float32)
    for chunk in range(tl.num_programs(1)):
        total += tl.load(sums + chunk * stride, exists, 0.0)
    return total


@triton.jit
def _group_mean(sums, group, pixels, COLUMNS: tl.constexpr):
    """Turn each channel's sum over the pixels into the mean of its group."""
    if COLUMNS > 128:  # so wide a slab is one group, and the square below would take minutes to compile
        totals = tl.zeros_like(sums) + tl.sum(sums, 0)
    else:
        number = tl.arange(0, COLUMNS) // group
        totals = tl.sum(tl.where(number[:, None] == number[None, :], sums[None, :], 0.0), 1)
    return totals / pixels / group


@triton.jit(do_not_specialize=_ANY_VALUE)
def norm_forward(
    x, shift, weight, bias, y, moments, sums, eps,
    pixels, channels, span, slab, group, shift_stride, has_shift, silu, sums_pass, apply_pass,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write y = silu(norm(x + shift)), and `moments` (B, 2, C) for the gradient. `sums` is scratch."""
    channel, exists, start, count = _place(pixels, channels, span, slab, COLUMNS)
    picture = _picture(channels, slab)
    added = tl.load(shift + picture * shift_stride + channel, exists, 0.0) * has_shift
    sums += picture * tl.num_programs(1) * 3 * channels + channel
    if sums_pass:
        values = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for row in range(0, count, ROWS):
            offsets, inside = _tile(row, count, channels, channel, exists, ROWS)
            v = tl.where(inside, tl.load(x + start + offsets, inside, 0.0).to(tl.float32) + added[None, :], 0.0)
            values += v
            squares += v * v
        total = tl.sum(values, 0)
        total_square = tl.sum(squares, 0)
        tl.store(sums + tl.program_id(1) * 3 * channels, total, exists)
        tl.store(sums + (tl.program_id(1) * 3 + 1) * channels, total_square, exists)
    else:
        total = _over_chunks(sums, 3 * channels, exists)
        total_square = _over_chunks(sums + channels, 3 * channels, exists)
    if apply_pass:
        mean = _group_mean(total, group, pixels, COLUMNS)
        variance = tl.maximum(_group_mean(total_square, group, pixels, COLUMNS) - mean * mean, 0.0)
        rstd = tl.rsqrt(variance + eps)
        tl.store(moments + picture * 2 * channels + channel, added - mean, exists)
        tl.store(moments + (picture * 2 + 1) * channels + channel, rstd, exists)
        scale = rstd * tl.load(weight + channel, exists, 0.0)
        offset = tl.load(bias + channel, exists, 0.0) + (added - mean) * scale
        # Backwards, because the pixels that were read last are still in the cache.
        for row in range((count - 1) // ROWS * ROWS, -1, -ROWS):
            offsets, inside = _tile(row, count, channels, channel, exists, ROWS)
            z = tl.load(x + start + offsets, inside, 0.0).to(tl.float32) * scale[None, :] + offset[None, :]
            if silu:
                z *= tl.sigmoid(z)
            tl.store(y + start + offsets, z, inside)


@triton.jit
def _before_silu(x, of_y, inside, recentre, rstd, scale, offset, silu):
    """Return the normalised values, and the gradient at the SiLU's input."""
    normal = (tl.load(x, inside, 0.0).to(tl.float32) + recentre[None, :]) * rstd[None, :]
    gradient = tl.load(of_y, inside, 0.0).to(tl.float32)
    if silu:
        z = normal * scale[None, :] + offset[None, :]
        gate = tl.sigmoid(z)
        gradient *= gate * (1 + z * (1 - gate))
    return normal, gradient


@triton.jit(do_not_specialize=_ANY_VALUE)
def norm_backward(
    x, of_y, weight, bias, of_x, moments, sums,
    pixels, channels, span, slab, group, silu, sums_pass, apply_pass,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `of_x`, and into `sums` (B, chunks, 3, C) each chunk's gradient of the bias, weight and shift."""
    channel, exists, start, count = _place(pixels, channels, span, slab, COLUMNS)
    picture = _picture(channels, slab)
    recentre = tl.load(moments + picture * 2 * channels + channel, exists, 0.0)
    rstd = tl.load(moments + (picture * 2 + 1) * channels + channel, exists, 0.0)
    scale = tl.load(weight + channel, exists, 0.0)
    offset = tl.load(bias + channel, exists, 0.0)
    sums += picture * tl.num_programs(1) * 3 * channels + channel
    own_sums = sums + tl.program_id(1) * 3 * channels
    if sums_pass:
        plain = tl.zeros((ROWS, COLUMNS), tl.float32)
        weighted = tl.zeros((ROWS, COLUMNS), tl.float32)
        for row in range(0, count, ROWS):
            offsets, inside = _tile(row, count, channels, channel, exists, ROWS)
            normal, gradient = _before_silu(
                x + start + offsets, of_y + start + offsets, inside, recentre, rstd, scale, offset, silu
            )
            plain += gradient
            weighted += gradient * normal
        of_bias = tl.sum(plain, 0)
        of_weight = tl.sum(weighted, 0)
        tl.store(own_sums, of_bias, exists)
        tl.store(own_sums + channels, of_weight, exists)
    else:
        of_bias = _over_chunks(sums, 3 * channels, exists)
        of_weight = _over_chunks(sums + channels, 3 * channels, exists)
    if apply_pass:
        # The group's mean pulls every pixel back by a constant, and its variance in proportion to the pixel.
        constant = _group_mean(scale * of_bias, group, pixels, COLUMNS)
        slope = _group_mean(scale * of_weight, group, pixels, COLUMNS)
        of_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
        for row in range((count - 1) // ROWS * ROWS, -1, -ROWS):
            offsets, inside = _tile(row, count, channels, channel, exists, ROWS)
            normal, gradient = _before_silu(
                x + start + offsets, of_y + start + offsets, inside, recentre, rstd, scale, offset, silu
            )
            result = (gradient * scale[None, :] - constant[None, :] - normal * slope[None, :]) * rstd[None, :]
            of_shift += tl.where(inside, result, 0.0)
            tl.store(of_x + start + offsets, result, inside)
        tl.store(own_sums + 2 * channels, tl.sum(of_shift, 0), exists)


@triton.jit(do_not_specialize=["count", "has_plus"])
def add_bias(x, bias, plus, y, count, channels, has_plus, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Write y = x + bias + plus over `count` pixels, in one pass."""
    first = tl.program_id(0) * ROWS
    start = first.to(tl.int64) * channels
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets, inside = _tile(0, count - first, channels, channel, channel < channels, ROWS)
    total = tl.load(x + start + offsets, inside).to(tl.float32) + tl.load(bias + channel, channel < channels)[None, :]
    if has_plus:
        total += tl.load(plus + start + offsets, inside).to(tl.float32)
    tl.store(y + start + offsets, total, inside)


@triton.jit(do_not_specialize=["count", "span"])
def sum_pixels(x, sums, count, channels, span, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Add up `span` of the `count` pixels into each row of `sums` (chunks, C)."""
    first = tl.program_id(0) * span
    start = first.to(tl.int64) * channels
    own = tl.minimum(span, count - first)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in range(0, own, ROWS):
        offsets, inside = _tile(row, own, channels, channel, channel < channels, ROWS)
        total += tl.load(x + start + offsets, inside, 0.0).to(tl.float32)
    tl.store(sums + tl.program_id(0) * channels + channel, tl.sum(total, 0), channel < channels)
