"""`pad_mode` and `wrap`."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, assert_same_both_ways, noise, working_memory
from tests.tiling.test_blend_and_concat import not_local, window_by_formula

MODES = ["constant", "edge", "linear_ramp", "reflect", "symmetric", "wrap"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "tile_shape", "strides"),
    [((9, 2), (4, 7), (4, 7)), ((1, 11, 7), (2, 5, 2), (2, 4, 9))],
)
def test_concat_pads_as_jnp_pad_does(mode, shape, tile_shape, strides):
    axes = list(zip(shape, tile_shape, strides, strict=True))
    ends = [(0, max(0, math.ceil((n - k) / s)) * s + k - n) for n, k, s in axes]
    places = [
        np.add.outer(np.arange(0, n + high - k + 1, s), np.arange(k)).ravel()
        for (n, k, s), (_, high) in zip(axes, ends, strict=True)
    ]
    tiled = tp.tile_subnet(jnp.sin, tile_shape, tp.Concat(strides, pad_mode=mode.upper()))
    assert_same_both_ways(
        tiled, lambda x: jnp.sin(jnp.pad(x, ends, mode)[np.ix_(*places)]), noise(*shape)
    )


@pytest.mark.parametrize("mode", MODES[1:])
def test_blend_pads_a_short_axis_of_each_input_on_both_sides(mode):
    def net(x):
        return not_local(x[0]) + x[1].repeat(2, 0).repeat(2, 1).sum()

    x, ends = (noise(4, 20), np.int32(9 * noise(2, 10))), np.array([(4, 4), (0, 0)])
    padded = jnp.pad(x[0], ends, mode), jnp.pad(x[1], ends // 2, mode)
    expected = tp.tile_subnet(net, (12, 8), tp.Blend())(padded)[4:-4]
    assert_close(tp.tile_subnet(net, (12, 8), tp.Blend(pad_mode=mode))(x), expected)


def around(net, x, tile_shape, strides):
    """Blending on a torus."""
    total, weight, window = 0 * x, np.zeros(x.shape), window_by_formula("gaussian", tile_shape)
    for corner in itertools.product(*map(range, [0] * x.ndim, x.shape, strides)):
        axes = zip(corner, tile_shape, x.shape, strict=True)
        cell = np.ix_(*((start + np.arange(k)) % n for start, k, n in axes))
        total = total.at[cell].add(np.float32(window) * net(x[cell]))
        np.add.at(weight, cell, window)
    return total / np.float32(weight)


@pytest.mark.parametrize(
    ("shape", "tile_shape", "overlap"),
    [((61,), (8,), 5), ((3,), (8,), 2), ((8,), (8,), 2), ((12, 9), (6, 5), 2), ((40,), (4,), 0)],
)
def test_wrapped_tiles_equal_a_loop_around_a_torus(shape, tile_shape, overlap):
    tiled = tp.tile_subnet(not_local, tile_shape, tp.Blend(overlap, wrap=range(len(shape))))
    strides = np.subtract(tile_shape, overlap)
    assert_same_both_ways(tiled, lambda x: around(not_local, x, tile_shape, strides), noise(*shape))


def test_the_edge_is_like_any_other_place():
    def net(x):
        return tp.avg_pool(not_local(x), (2, 2)).repeat(3, 2)

    x, tiled = noise(1, 10, 48, 2), tp.tile_subnet(net, (8, 13), tp.Blend(4, wrap=-2))
    assert_close(tiled(np.roll(x, 8, 2)), jnp.roll(tiled(x), 12, 2))


def test_a_tile_that_crosses_the_edge_has_one_key_and_one_aux():
    def net(tile, key, origin):
        return 0 * tile + (draw := jax.random.uniform(key)), (draw, origin[0])

    options = {"has_aux": True, "pass_origin": True}
    tiled = tp.tile_subnet(net, (4,), tp.Blend(0, wrap=0), **options)
    y, (draws, origins) = tiled(noise(9), jax.random.key(0))
    assert origins.tolist() == [0, 4, 8]
    assert len(set(draws.tolist())) == 3
    window = window_by_formula("gaussian", (4,))
    assert_close(y[0], np.float32(np.average(draws[::2], weights=window[:2])))


@pytest.mark.parametrize(
    "stitch", [tp.Blend(wrap=1), tp.Concat((6, 8), pad_mode="wrap"), tp.Concat(pad_mode="reflect")]
)
def test_streams_stores_and_meshes_agree(stitch, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (24, 27))
    x[...], options = noise(24, 27), {"tile_shape": (6, 8), "stitch": stitch}
    expected = tp.tile_subnet(not_local, **options)(np.array(x))
    assert_close(tp.tile_subnet(not_local, **options)(x), expected)
    assert_close(
        tp.stream(not_local, x, np.empty_like(expected), **options, progress=False), expected
    )
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        assert_close(tp.tile_subnet(not_local, **options, mesh_axis="rows")(np.array(x)), expected)


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (jnp.sin, {"pad_mode": "circular"}, "Use one of .*'wrap'"),
        (jnp.sin, {"wrap": 2}, r"not tiled(.|\n)*\(0, 1\)"),
        (lambda x: x[::4], {"wrap": 0}, "multiple of 4"),
        (lambda x: x[1:-1], {"wrap": 0}, "trims a tile of 8 pixels to 6"),
    ],
)
def test_what_cannot_wrap_says_why(net, options, message):
    with pytest.raises(ValueError, match=message):
        tp.tile_subnet(net, (8, 8), tp.Blend(**options))(noise(18, 18, 2))


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda x: f(x).sum())])
@pytest.mark.parametrize("stitch", [tp.Blend(wrap=(0, 1, 2)), tp.Concat(pad_mode="wrap")])
def test_wrapping_keeps_to_a_budget_that_holds_no_image(stitch, transform):
    x = jax.ShapeDtypeStruct((100, 100, 100, 2), np.float32)
    tiled = tp.tile_subnet(jnp.tanh, (12, 12, 12), stitch, memory="3MiB")
    assert working_memory(transform(tiled), x) <= 3 * 2**20


def test_a_pad_mode_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="pads no tile"):
        tp.Concat(edge="crop", pad_mode="reflect")
