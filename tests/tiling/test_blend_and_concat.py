import itertools
import math
from fractions import Fraction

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
    convolve,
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


def partial_max(x):
    return tp.max_pool(x, (4,) * x.ndim, remainder="partial")


def test_no_tile_ends_on_part_of_an_output_pixel_inside_the_image():
    x = np.float32(np.arange(13) == 7) * 9
    assert jax.jit(tp.tile_subnet(partial_max, (8,), tp.Blend()))(x).tolist() == [0, 9, 0, 0]


@pytest.mark.parametrize(
    ("shape", "tile_shape"), [((21,), (11,)), ((13,), (16,)), ((7,), (7,)), ((13, 18), (8, 9))]
)
def test_the_last_tile_is_shorter_and_sees_no_padding(shape, tile_shape):
    x = -1 - noise(*shape) ** 2
    tiled = tp.tile_subnet(partial_max, tile_shape, tp.Blend(0.5), tiles_per_step=3)
    assert_close(value_and_pullback(tiled, x), value_and_pullback(partial_max, x))


def test_a_short_tile_keeps_the_start_of_the_window():
    def net(tile, origin):
        return partial_max(tile) + origin

    tiled = tp.tile_subnet(net, (12,), tp.Blend(8, np.array([1, 2, 5])), pass_origin=True)
    expected = np.float32([0, 4 * 1 / 3, 4 * 2 / 7, 4])
    assert_close(jax.jit(tiled)(jnp.zeros(13)), expected)


def test_tiles_keep_the_length_that_was_asked_for_and_the_plan_counts_the_short_ones():
    def plan(shape, tile_shape):
        x = jax.ShapeDtypeStruct((1, *shape, 1), np.float32)
        return tp.plan_tiles(lambda x: convolve(x, stride=16), x, tile_shape, tp.Blend())

    large = plan((500, 513), (224, 230))
    assert (large.tile_shape, large.output_shape) == ((224, 224), (1, 32, 33, 1))
    assert large.starts == ((0, 160, 288), (0, 160, 304))
    assert large.overhead == (2 * 224 + 212) * (2 * 224 + 209) / (500 * 513)
    padded = plan((100, 513), (224, 224))
    assert (padded.tile_shape, padded.output_shape) == ((224, 224), (1, 7, 33, 1))
    assert padded.overhead == 224 * (2 * 224 + 209) / (100 * 513)


def test_a_net_that_takes_whole_patches_only_gets_its_last_tile_padded():
    tiled = tp.tile_subnet(lambda x: x.reshape(-1, 4).sum(1), (8,), tp.Blend())
    assert_close(jax.jit(tiled)(jnp.ones(13)), np.float32([4, 4, 4, 1]))


def test_a_tile_shorter_than_one_output_pixel_is_an_error():
    with pytest.raises(ValueError, match="must start 4 apart"):
        tp.tile_subnet(partial_max, (3,), tp.Blend())(noise(13))


def with_aux(tile, origin):
    return (partial_max(tile), partial_max(tile).astype(int)), (tile, origin)


def test_short_tiles_give_the_same_in_memory_on_a_mesh_and_in_a_stream():
    x, settings = -100 * noise(26, 13) ** 2, {"has_aux": True, "pass_origin": True}
    output, (tiles, origins) = expected = jax.jit(
        tp.tile_subnet(with_aux, (8, 8), tp.Blend(), **settings)
    )(x)
    assert_close(output, with_aux(x, None)[0])
    assert origins[-1, -1].tolist() == [20, 8]
    assert_close(tiles[-1, -1], np.pad(x[20:, 8:], [(0, 2), (0, 3)]), 0)
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))):
        tiled = tp.tile_subnet(with_aux, (8, 8), tp.Blend(), mesh_axis="rows", **settings)
        assert_close(jax.jit(tiled)(x), expected)
    out = tuple(np.zeros(leaf.shape, leaf.dtype) for leaf in output)
    streamed = tp.stream(with_aux, x, out, (8, 8), tp.Blend(), progress=False, **settings)
    assert_close(streamed, expected)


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


def extremes(dtype):
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    values = [low, low + 1, high, high - 1, high // 3, 0, 1, min(high, 5_000_001), low // 3]
    return np.array(values * 3, dtype)


@pytest.mark.parametrize(
    "dtypes", [(jnp.int4, "i1", "u1", "i2", "u2", "i4", "u4"), ("i8", "u8")], ids=["32", "64"]
)
def test_integers_on_which_tiles_agree_pass_unchanged(dtypes):
    x = [extremes(jnp.dtype(dtype)) for dtype in dtypes]
    with jax.enable_x64("i8" in dtypes):
        y = jax.jit(tp.tile_subnet(lambda x: x, (12,), tp.Blend(0.75)))(x)
    assert [(v.dtype, v.tolist()) for v in y] == [(v.dtype, v.tolist()) for v in x]


def test_integers_on_which_tiles_differ_give_the_nearest_mean_and_booleans_the_majority():
    offsets, window = [0, -(2**31), 2**24 - 5, 2**31 - 20], [1, 3, 3, 1]

    def net(_, origin):
        values = jnp.full(4, 3 * origin[0], jnp.int32)
        return [values + offset for offset in offsets], values % 2 == 0

    def mean(value, position):
        weights = {s: window[position - s] for s in range(5) if 0 <= position - s < 4}
        return round(Fraction(sum(w * value(s) for s, w in weights.items()), sum(weights.values())))

    tiled = tp.tile_subnet(net, (4,), tp.Blend(3, window), pass_origin=True)
    numbers, flags = jax.jit(tiled)(jnp.zeros(8))
    for offset, actual in zip(offsets, numbers, strict=True):
        assert actual.tolist() == [mean(lambda s, o=offset: 3 * s + o, p) for p in range(8)]
    assert flags.tolist() == [bool(mean(lambda s: s % 2 == 0, p)) for p in range(8)]


def test_large_integers_survive_beside_a_skipped_tile():
    x, out = np.int32([0] * 6 + [2**31 - 9] * 4), np.zeros(10, np.int32)
    options = {"skip": lambda tile: not tile.any(), "fill_value": -1, "progress": False}
    tp.stream(lambda tile: tile + 2, x, out, (4,), tp.Blend(2), **options)
    assert out.tolist() == [-1] * 4 + [2] * 2 + [2**31 - 7] * 4


@pytest.mark.parametrize(
    "window",
    [[1e-50, 2e-50, 3e-50, 1e-50], [1e308, 1.5e308, 1e308, 1e308], [1e-300, 1e300, 3e-300, 1e-60]],
    ids=["tiny", "huge", "both"],
)
def test_windows_beyond_the_range_of_float32(window):
    def net(tile, origin):
        return tile + origin

    weights = [Fraction(weight) for weight in window]
    rows = [{s: weights[p - s] for s in range(0, 13, 2) if 0 <= p - s < 4} for p in range(16)]
    expected = [1 + sum(s * w for s, w in row.items()) / sum(row.values()) for row in rows]
    tiled = tp.tile_subnet(net, (4,), tp.Blend(2, window), pass_origin=True)
    assert_close(jax.jit(tiled)(jnp.ones(16)), np.float32(expected))


def test_a_weight_of_zero_hides_a_nan():
    def net(tile, origin):
        return tile.at[1].set(jnp.where(origin[0] > 0, jnp.nan, tile[1]))

    tiled = tp.tile_subnet(net, (4,), tp.Blend(3, [1, 0, 1, 1]), pass_origin=True)
    assert_close(jax.jit(tiled)(jnp.ones(7)), jnp.ones(7))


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
