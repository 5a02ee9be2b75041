"""Pooling as plain loops over plain lists, and geometry for Hypothesis to draw."""

import itertools
import math
from fractions import Fraction

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st


def axis_windows(n, k, s, padding, d, remainder):
    """Per window, its positions in the input, and how many taps the padded input holds."""
    span = d * (k - 1) + 1
    if isinstance(padding, str):
        total = 0 if padding == "VALID" else max(0, (n - 1) // s * s + span - n)
        low = total - total // 2 if padding == "SAME_LOWER" else total // 2
        padding = (low, total - low)
    low, high = padding
    room, end = n + low + high - span, min(n, n + high)
    if remainder in ("drop", "center"):
        starts = list(range(room % s if remainder == "center" else 0, room + 1, s))
        starts = [i * s + starts[0] // 2 for i in range(len(starts))]
    else:
        starts = [i * s for i in range(math.ceil(Fraction(room, s)) + 1)]
        if len(starts) > 1 and starts[-1] - low >= end:
            starts.pop()
        if remainder == "shift":
            starts = [min(start, room) for start in starts if room >= 0]
    taps = [range(start - low, start - low + span, d) for start in starts]
    return [
        ([i for i in range(end) if i in row], len(range(row.start, min(row.stop, n + high), d)))
        for row in taps
    ]


def windows(shape, window_shape, strides, padding, dilation, remainder, axes):
    """The output's shape, and per output: its index, its inputs' indices, its padded size."""
    rows = [[([i], 1) for i in range(n)] for n in shape]
    for i, axis in enumerate(axes):
        pad = padding if isinstance(padding, str) else padding[i]
        rows[axis] = axis_windows(
            shape[axis], window_shape[i], strides[i], pad, dilation[i], remainder
        )
    out_shape = tuple(map(len, rows))
    cells = []
    for index in np.ndindex(out_shape):
        positions, sizes = zip(*(row[i] for row, i in zip(rows, index, strict=True)), strict=True)
        cells.append((index, list(itertools.product(*positions)), math.prod(sizes)))
    return out_shape, cells


def pool(rule, x, where=None, **geometry):
    """Apply `rule(values, padding) -> (result, slopes)` to each window: result and pullback."""
    shape, cells = windows(x.shape, **geometry)
    present = np.broadcast_to(True if where is None else where, x.shape)
    y, slopes = np.zeros(shape), []
    for index, inputs, size in cells:
        kept = [i for i in inputs if present[i]]
        y[index], slope = rule(np.array([x[i] for i in kept], float), size - len(inputs))
        slopes += [(index, i, value) for i, value in zip(kept, slope, strict=True)]

    def pullback(cotangent):
        gradient = np.zeros(x.shape)
        for index, i, value in slopes:
            gradient[i] += cotangent[index] * value
        return gradient.astype(x.dtype)

    return y.astype(x.dtype), pullback


def maximum(values, _):
    if not len(values):
        return -np.inf, values
    return values.max(), np.arange(len(values)) == values.argmax()


def minimum(values, _):
    value, slopes = maximum(-values, _)
    return -value, slopes


def total(values, _):
    return values.sum(), np.ones_like(values)


def padded_mean(values, padding):
    if not len(values):
        return np.nan, values
    return values.sum() / (len(values) + padding), np.ones_like(values) / (len(values) + padding)


def mean(values, _):
    return padded_mean(values, 0)


def norm(p):
    def rule(values, _):
        size = np.linalg.norm(values, p) if len(values) else 0.0
        if p == np.inf and size:
            return size, np.sign(values) * maximum(abs(values), _)[1]
        with np.errstate(all="ignore"):
            return size, np.where(values == 0, 0, np.sign(values) * (abs(values) / size) ** (p - 1))

    return rule


def median(values, _):
    if not len(values):
        return np.nan, values
    if np.isnan(values).any():
        return maximum(values, _)
    middle = np.sort(values)[[(len(values) - 1) // 2, len(values) // 2]]
    firsts = [np.arange(len(values)) == np.argmax(values == value) for value in middle]
    with np.errstate(invalid="ignore"):
        return np.median(values), np.mean(firsts, 0)


def mode(values, _):
    if not len(values):
        return np.nan, values
    if np.isnan(values).any():
        return maximum(values, _)
    distinct, firsts, counts = np.unique(values, return_index=True, return_counts=True)
    return distinct[counts.argmax()], np.arange(len(values)) == firsts[counts.argmax()]


def variance(values, _):
    if not len(values):
        return np.nan, values
    return values.var(), 2 * (values - values.mean()) / len(values)


def weighted_by_itself(values, _):
    if values.sum() <= 0:
        return 0.0, np.zeros_like(values)
    result = (values**2).sum() / values.sum()
    return result, (2 * values - result) / values.sum()


@st.composite
def geometries(draw, long=False, valid=True):
    """An array's shape, and keyword arguments that pool it."""
    pooled = 1 if long else draw(st.integers(1, 3))
    rank = pooled + draw(st.integers(0, 2))
    axes = draw(st.permutations(range(rank)))[:pooled]
    most = 120 if long else (14, 9, 6)[pooled - 1]

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in axes)

    shape = [draw(st.integers(1, 3)) for _ in range(rank)]
    for axis, n in zip(axes, each(most // 3, most), strict=True):
        shape[axis] = n
    sizes = each(8, 70) if long else each(1, 4)
    amounts = tuple((draw(st.integers(-1, k - 1)), draw(st.integers(-1, k - 1))) for k in sizes)
    geometry = {
        "window_shape": sizes,
        "strides": draw(st.sampled_from([each(1, 3), each(1, 5), sizes])),
        "padding": draw(st.sampled_from([amounts, amounts, "VALID", "SAME", "SAME_LOWER"])),
        "dilation": draw(st.sampled_from([each(1, 1), each(1, 3)])),
        "remainder": draw(st.sampled_from(["drop", "partial", "shift", "center"])),
        "axes": tuple(axis - rank * draw(st.booleans()) for axis in axes),
    }
    if valid:
        assume(is_valid(shape, geometry))
    return tuple(shape), geometry


def is_valid(shape, geometry):
    cells = windows(shape, **geometry)[1]
    return bool(cells) and all(inputs for _, inputs, _ in cells)


any_geometry = geometries() | geometries(long=True)


def with_ties(shape, seed, special=()):
    """Few distinct values, so that most windows hold a tie."""
    values = [-1.0, 0.0, 1.0, 2.0] * 3 + list(special)
    return np.random.default_rng(seed).choice(values, shape).astype(np.float32)


def some_mask(shape, seed):
    """No mask, or one that broadcasts and is sparse enough to empty some windows."""
    rng = np.random.default_rng(seed)
    mask = rng.random([n if rng.random() < 0.8 else 1 for n in shape]) < rng.choice([0.2, 0.7])
    return mask if seed % 2 else None
