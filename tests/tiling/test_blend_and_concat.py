import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilepool as tp
from tests.helpers import (
    assert_close,
    assert_tiles_exactly,
    noise,
    value_and_pullback,
    working_memory,
)


def not_local(tile):
    return jnp.sin(tile) + tile.mean() + jnp.flip(tile)


def axes_drawn(data, *strategies):
    return zip(*data.draw(st.lists(st.tuples(*strategies), min_size=1, max_size=3)), strict=True)


def window_by_formula(name, sizes):
    def profile(k):
        i = np.arange(k)
        return {
            "gaussian": np.exp(-(((i - (k - 1) / 2) / (k / 8)) ** 2) / 2),
            "constant": np.ones(k),
            "linear": np.minimum(i + 0.5, k - i - 0.5),
            "hann": np.sin(np.pi * (i + 0.5) / k) ** 2,
        }[name]

    return np.maximum(math.prod(np.ix_(*map(profile, sizes))), 1e-3 * (name == "gaussian"))


@given(
    st.data(),
    st.sampled_from(["gaussian", "constant", "linear", "hann"]),
    st.sampled_from([1, 3, None]),
)
def test_blend_equals_a_plain_loop(data, name, step):
    shape, sizes, overlaps = axes_drawn(
        data, st.integers(1, 24), st.integers(2, 7), st.sampled_from([0, 0.25, 0.6, 1])
    )
    x, window = noise(*shape), window_by_formula(name, sizes)
    ends = [(max(0, k - n) // 2, max(0, k - n + 1) // 2) for n, k in zip(shape, sizes, strict=True)]
    padded = np.pad(x, ends)
    total, weight, rows = np.zeros(padded.shape), np.zeros(padded.shape), []
    for n, k, overlap in zip(padded.shape, sizes, overlaps, strict=True):
        stride = k - 1 if overlap == 1 else max(1, int(k * (1 - overlap)))
        rows.append([slice(i, i + k) for i in [*range(0, n - k, stride), n - k]])
    for cell in itertools.product(*rows):
        total[cell] += window * (np.sin(padded[cell]) + padded[cell].mean() + np.flip(padded[cell]))
        weight[cell] += window
    expected = (total / weight)[
        tuple(slice(low, low + n) for (low, _), n in zip(ends, shape, strict=True))
    ]
    tiled = tp.tile_subnet(not_local, sizes, tp.Blend(overlaps, name), tiles_per_step=step)
    assert_close(jax.jit(tiled)(x), expected.astype(np.float32))


@given(st.data(), st.sampled_from(["pad", "crop"]), st.sampled_from([1, 2, None]))
def test_concat_equals_a_plain_loop(data, edge, step):
    shape, sizes, strides = axes_drawn(
        data, st.integers(1, 7), st.integers(2, 4), st.integers(2, 4)
    )

    def net(tile):
        return not_local(tile).repeat(2, 0)

    def by_loop(x, axis=0):
        if axis == x.ndim:
            return net(x)
        n, k, stride = shape[axis], sizes[axis], strides[axis]
        starts = [i * stride for i in range(max(1, math.ceil((n - k) / stride) + 1))]
        if edge == "pad" and any(np.greater(shape, sizes)):
            x = jnp.pad(x, [(0, 2 * stride + k) if i == axis else (0, 0) for i in range(x.ndim)])
        tiles = [x[(slice(None),) * axis + (slice(start, start + k),)] for start in starts]
        return jnp.concatenate([by_loop(tile, axis + 1) for tile in tiles if tile.size], axis)

    x, tiled = (
        noise(*shape),
        tp.tile_subnet(net, sizes, tp.Concat(strides, edge), tiles_per_step=step),
    )
    assert_close(value_and_pullback(tiled, x), value_and_pullback(by_loop, x))


def test_the_last_tile_stays_on_the_outputs_grid():
    halved = tp.tile_subnet(lambda x: tp.avg_pool(x, (2,)), (4,), tp.Blend(0.5))
    assert_close(halved(jnp.arange(11)), np.float32([0.5, 2.5, 4.5, 6.5, 8.5]))
    strided = tp.tile_subnet(lambda x: tp.max_pool(x, (3,), 2, "SAME"), (4,), tp.Blend())
    assert_close(strided(jnp.ones(11)), np.ones(6, np.float32))


@pytest.mark.parametrize("length", [3, 4, 11, 12, 13, 30])
@pytest.mark.parametrize("tile", [3, 5, 8])
def test_pooling_nets_blend_to_their_untiled_result_at_any_size(length, tile):
    def net(x):
        return tp.avg_pool(x, (3,))

    assert_close(tp.tile_subnet(net, (tile,), tp.Blend())(noise(length)), net(noise(length)))


@pytest.mark.parametrize(
    "net",
    [
        lambda x: x.repeat(2, 0).repeat(2, 1),
        jax.nn.sigmoid,
        lambda x: (tp.avg_pool(x, (2, 2)), x),
        lambda x: (x, tp.avg_pool(x, (2, 2))),
        lambda x: {"inner": x[1:-1, 1:-1], "complex": x * 1j},
    ],
)
def test_nets_without_a_halo_blend_to_their_untiled_result(net):
    assert_tiles_exactly(net, noise(8, 8), (4, 4), tp.Blend())


def test_outputs_too_short_to_meet_on_their_common_grid_are_an_error():
    with pytest.raises(ValueError, match="must start 2 apart"):
        tp.tile_subnet(lambda x: (x[1:-2], x[::2]), (4,), tp.Blend())(noise(12))


def test_a_net_of_fixed_size_needs_its_scale():
    def net(x):
        return x.reshape(4, 2).mean(1)

    with pytest.raises(ValueError, match=r"Blend\(scale=0.5\)"):
        tp.tile_subnet(net, (8,), tp.Blend())(jnp.ones(21))
    halved = tp.tile_subnet(net, (8,), tp.Blend(scale=0.5))(jnp.arange(21))
    assert_close(halved, np.float32([*np.arange(0.5, 20, 2), 10]))
    trimmed = tp.tile_subnet(lambda x: x.reshape(8)[2:6], (8,), tp.Blend(scale=1))(jnp.arange(21))
    assert trimmed.tolist() == list(range(2, 19))


@pytest.mark.parametrize("window", ["hann", "LINEAR", [1, 2, 2, 1], np.ones(4)])
def test_weights_sum_to_one_at_the_border_too(window):
    assert_close(tp.tile_subnet(lambda x: x, (4,), tp.Blend(2, window))(jnp.ones(8)), jnp.ones(8))


def test_the_result_has_the_nets_dtype_and_sums_are_wide():
    def blended(net, x):
        return tp.tile_subnet(net, (4,), tp.Blend(0.5))(x)

    large = blended(lambda x: x * 40_000, jnp.ones(9, jnp.float16))
    assert_close(large, np.full(9, 40_000, np.float16), 0)
    pixels = jnp.arange(246, 256, dtype=jnp.uint8)
    assert_close(blended(lambda x: x / 2, pixels), pixels / 2)
    assert_close(blended(lambda x: (x, x > 250), pixels), (pixels, pixels > 250), 0)


@pytest.mark.parametrize("stitch", [tp.Blend(), tp.Concat()])
def test_forward_memory_holds_no_copy_of_the_image(stitch):
    x = jax.ShapeDtypeStruct((1, 3001, 3001, 4), np.float32)
    assert working_memory(tp.tile_subnet(jnp.sin, (128, 128), stitch), x) < x.size


@pytest.mark.parametrize(
    ("stitch", "message"),
    [
        (lambda: tp.Blend((1, 4)), "overlap=4 .* axis 1"),
        (lambda: tp.Blend(1.0), "overlap=1.0"),
        (lambda: tp.Blend(-1), "overlap=-1"),
        (lambda: tp.Blend((1, 1, 1)), "3 entries for 2 axes"),
        (lambda: tp.Blend(window="box"), "window='box'"),
        (lambda: tp.Blend(window=np.ones(4)), r"window has shape \(4,\).*axes \(0, 1\)"),
        (lambda: tp.Blend(window=-np.eye(4)), r"window holds -1.0 at \(0, 0\)"),
        (lambda: tp.Blend(window=[[0, 1, 1, 1]] * 4), "along axis 1 with no weight"),
        (lambda: tp.Blend(scale=0), "scale=0"),
        (lambda: tp.Concat(0), "strides=0"),
        (lambda: tp.Concat(edge="wrap"), "edge='wrap'"),
        (lambda: tp.Exact(-1), "halo=-1"),
    ],
)
def test_bad_settings_are_named(stitch, message):
    with pytest.raises(ValueError, match=message):
        tp.tile_subnet(jnp.sin, (4, 4), stitch())(jnp.ones((9, 9)))


def test_edge_tiles_that_cannot_be_joined_are_an_error():
    with pytest.raises(ValueError, match="cannot be joined"):
        tp.tile_subnet(jnp.transpose, (4, 4), tp.Concat(edge="crop"))(jnp.ones((9, 8)))
