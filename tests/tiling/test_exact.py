import re
from fractions import Fraction

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import (
    assert_close,
    assert_same_both_ways,
    assert_tiles_exactly,
    convolve,
    noise,
    working_memory,
)
from tests.tiling.zoo import resized

X = noise(2, 21, 26, 2)


def five_taps(x):
    return jnp.convolve(x, jnp.ones(5), "same")


@pytest.mark.parametrize(
    "stitch", [tp.Exact(), tp.Exact(2, 1), tp.Exact(halo=2), tp.Exact(align=1)]
)
@pytest.mark.parametrize("tile", [5, 7, 12, 40])
def test_seams_do_not_move_with_the_tile_length(stitch, tile):
    assert tp.tile_subnet(five_taps, (tile,), stitch)(jnp.ones(12)).tolist() == [3, 4] + [5] * 8 + [
        4,
        3,
    ]


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Exact(0, 2), tp.Exact(halo=0)])
@pytest.mark.parametrize("tile", [4, 5])
def test_tiles_stay_on_the_pooling_grid(stitch, tile):
    coarse = tp.tile_subnet(lambda x: tp.max_pool(x, (2,)).repeat(2), (tile,), stitch)
    assert coarse(jnp.arange(10)).tolist() == [1, 1, 3, 3, 5, 5, 7, 7, 9, 9]
    halved = tp.tile_subnet(lambda x: tp.avg_pool(x, (2,)), (tile,), stitch)
    assert halved(jnp.arange(11)).tolist() == [0.5, 2.5, 4.5, 6.5, 8.5]


def test_parallel_strides_align_to_their_least_common_multiple():
    def net(x):
        return sum(tp.avg_pool(x, (k,)).repeat(k) for k in (2, 3))

    assert tp.receptive_field(net, noise(60)).align == (6,)
    assert_tiles_exactly(net, noise(60), (17,))


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Exact(1, 1), tp.Blend()])
def test_shrinking_is_not_read_as_scaling(stitch):
    assert tp.tile_subnet(lambda x: x[1:-1], (6,), stitch)(jnp.arange(12)).tolist() == list(
        range(1, 11)
    )


@pytest.mark.parametrize(
    ("net", "halo", "align"),
    [
        (lambda x: convolve(convolve(x, padding="VALID")), 2, 1),
        (lambda x: convolve(convolve(x, stride=2)), 4, 2),
        (lambda x: convolve(x.repeat(2, 1), 5), [1, (2, 2)], 1),
        (lambda x: convolve(x, padding=(2, 2)), 1, 1),
    ],
)
def test_a_given_halo_serves_nets_that_shrink_scale_or_grow(net, halo, align):
    assert_tiles_exactly(net, X, (14, 15), tp.Exact(halo, align))


def test_a_given_halo_serves_an_opaque_net_of_fixed_size():
    exported = jax.export.export(jax.jit(convolve))(jax.ShapeDtypeStruct((2, 8, 8, 2), np.float32))
    tiled = tp.tile_subnet(exported.call, (8, 8), tp.Exact(1, 1), tiles_per_step=1)
    assert_close(tiled(X), convolve(X))
    with pytest.raises(tp.NotLocalError, match=r"takes inputs of lengths \(8, 8\) but not"):
        tp.tile_subnet(exported.call, (8, 8))(X)


def test_a_given_halo_serves_a_net_that_returns_only_its_middle():
    def middle(x):
        return convolve(x.reshape(1, 270, 2), 191, padding="VALID")

    x = noise(1, 700, 2)
    y = tp.tile_subnet(middle, (270,), tp.Exact(halo=95, align=1))(x)
    assert_close(y, convolve(x, 191, padding="VALID"))


def test_a_halo_without_align_is_checked():
    with pytest.raises(ValueError, match="halo"):
        tp.tile_subnet(lambda x: convolve(convolve(x)), (12, 12), tp.Exact(halo=1))(X)


def test_a_net_may_be_fixed_to_the_images_size():
    assert_tiles_exactly(lambda x: convolve(x.reshape(2, 21, 26, 1, 2)[..., 0, :]), X, (8, 8))


@pytest.mark.parametrize(
    ("x", "message"),
    [(np.full(20, 2**40), "jax_enable_x64"), (np.ma.masked_less(noise(20), 0), "filled")],
)
def test_an_image_that_jax_would_change_is_refused(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tp.tile_subnet(jnp.abs, (8,))(x)


@pytest.mark.parametrize(("stitch", "out_axes"), [(tp.Exact(), None), (tp.Exact(1, 1), (0, -1))])
def test_tiled_axes_may_move(stitch, out_axes):
    def net(x):
        return convolve(x).sum(-1).transpose(2, 0, 1)

    assert_tiles_exactly(net, X, (9, 8), stitch, axes=(2, 1), out_axes=out_axes)


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Exact([(2, 1), (2, 1)], 2)])
def test_a_tile_too_small_is_told_the_smallest_that_works(stitch):
    def net(x):
        return convolve(x, 5, 2, (2, 2))

    with pytest.raises(ValueError, match=r"too small along axis 1.*\n.*tile_shape=\(5, 9\)"):
        tp.tile_subnet(net, (4, 9), stitch)(X)
    assert_tiles_exactly(net, X, (5, 9), stitch)


@pytest.mark.parametrize("net", [lambda x: x[:, :2], lambda x: tp.max_pool(x, (2, 2))])
def test_an_output_that_cannot_be_reassembled_is_an_error(net):
    with pytest.raises(ValueError, match="cannot be reassembled"):
        tp.tile_subnet(net, (8, 8), tp.Exact(0, 1))(X)


def test_keys_pass_unchanged_so_channel_dropout_matches():
    def net(x, key):
        return nn.Dropout(0.5, (1, 2), False).apply({}, convolve(x), rngs={"dropout": key})

    key = jax.random.key(3)
    assert_close(tp.tile_subnet(net, (8, 8))(X, key), net(X, key))


@pytest.mark.parametrize("option", ["has_aux", "pass_origin"])
def test_options_that_expose_tiles_are_refused(option):
    with pytest.raises(ValueError, match="invisible under Exact"):
        tp.tile_subnet(convolve, (8, 8), **{option: True})


@pytest.mark.parametrize("length", [82, 94, 110])
def test_nearest_downsampling_breaks_ties_as_the_untiled_net_does(length):
    assert_tiles_exactly(lambda x: resized(x, 0.5, "nearest"), noise(1, length, 1), (16,))


def test_receptive_fields_are_per_axis_and_per_output():
    def net(x):
        return {"up": convolve(x, padding=(2, 0)).repeat(2, 1), "mean": x.mean(1)}

    fields = tp.receptive_field(net, jax.ShapeDtypeStruct((1, 64, 64, 2), np.float32))
    assert fields["up"] == tp.ReceptiveField((3, 3), (Fraction(1, 2), 1), ((2, 0), (2, 0)), (1, 1))
    assert fields["mean"] == tp.ReceptiveField((64, 1), (None, 1), ((0, 0), (0, 0)), (1, 1))


def test_an_image_that_pools_to_one_position_still_has_a_receptive_field():
    def net(x):
        return tp.max_pool(x, (8, 8)) + noise(1, 1, 1, 2)

    assert tp.receptive_field(net, X[:, :8, :8]).size == (8, 8)


def test_a_value_tiled_over_the_image_is_the_same_everywhere():
    def net(x):
        return jnp.concatenate([x, jnp.tile(noise(2, 1, 1, 3), (1, *x.shape[1:3], 1))], -1)

    assert_tiles_exactly(net, X, (8, 8))


@pytest.mark.parametrize("tile_shape", [(16, 9), (9, 16)])
def test_a_channels_first_resize_under_vmap_whatever_the_tiles_aspect(tile_shape):
    def net(x):
        return jax.image.resize(x, (2, 2 * x.shape[1], 2 * x.shape[2]), "bilinear")

    assert_tiles_exactly(jax.vmap(net), np.moveaxis(X, -1, 1), tile_shape, axes=(2, 3))


def test_the_analysis_is_structural_so_dead_weights_keep_their_halo():
    assert tp.receptive_field(lambda x: nn.relu(convolve(x * 0) - 9), X).halo == ((1, 1), (1, 1))


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend()])
def test_the_gradients_memory_is_one_step_beyond_the_output_and_its_gradient(stitch):
    def loss(x):
        return (
            tp.tile_subnet(
                lambda t: convolve(t.repeat(16, -1))[..., :1], (64, 64), stitch, tiles_per_step=1
            )(x)
            ** 2
        ).sum()

    small, large = (jax.ShapeDtypeStruct((1, n, n, 1), np.float32) for n in (512, 2048))
    growth = working_memory(jax.grad(loss), large) - working_memory(jax.grad(loss), small)
    assert growth <= 2 * 4 * (large.size - small.size)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2},
        {"rhs_dilation": 2},
        {"size": 2, "lhs_dilation": 2, "padding": (1, 0)},
        {"size": 2, "lhs_dilation": 2, "padding": (1, 1)},
    ],
    ids=str,
)
def test_volumes_are_convolved_as_they_are_untiled(options):
    assert_tiles_exactly(lambda x: convolve(x, **options), noise(2, 13, 12, 5, 2), (8, 9, 5))


@pytest.mark.parametrize(
    "net",
    [
        lambda x: x @ jnp.outer(noise(2), jax.image.resize(noise(4), (9,), "linear")),
        lambda x: x @ jax.image.resize(jnp.eye(8), (2, 5), "linear"),
        lambda x: jnp.einsum("hk,nhwc->nkwc", jax.image.resize(jnp.eye(37), (37, 74), "linear"), x),
    ],
)
def test_a_table_that_was_resized_is_not_taken_for_the_weights_of_a_resize(net):
    assert_same_both_ways(tp.tile_subnet(net, (37, 16)), net, noise(1, 37, 41, 2))


def test_an_index_beyond_int32_stays_out_of_range():
    def net(x):
        indices = (2 * x).astype(np.int32).astype(np.uint32)[:, None]
        numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        return jax.lax.scatter_add(jnp.zeros(4), indices, x, numbers, mode="clip")

    assert_close(tp.tile_subnet(net, (64,))(noise(700)), net(noise(700)))


def test_a_few_updates_reach_a_large_image_tile_by_tile():
    def net(x):
        values, places = jax.lax.top_k(x.ravel(), 9)
        return x.ravel().at[places - 7].add(values).reshape(x.shape).at[:, places % 99, 5].set(3)

    x = noise(1, 300, 200, 2)
    assert not any(s.bytes_stored > 999 for s in tp.plan_tiles(net, x, (99, 70)).stages)
    assert_same_both_ways(tp.tile_subnet(net, (99, 70)), net, x)


@pytest.mark.parametrize("mode", ["nearest", "wrap"])
def test_a_coordinate_gives_its_index_and_its_weight_from_one_rounding(mode):
    def warp(x):
        i, j = jnp.meshgrid(*(jnp.arange(n, dtype=float) for n in x.shape), indexing="ij")
        places = [i + 3 * jnp.sin(j / 7), j + 3 * jnp.cos(i / 5)]
        return jax.scipy.ndimage.map_coordinates(x, places, 1, mode=mode)

    assert_tiles_exactly(warp, noise(64, 80), (24, 24))


def test_several_windows_of_the_image_share_one_gradient():
    x = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    tiled = tp.tile_subnet(lambda x: (x * x[::-1] * x[:, ::-1]).sum(), memory="1MiB")
    assert working_memory(jax.grad(tiled), x) <= 2**20


def test_a_deep_net_keeps_its_windows_and_so_repeats_its_kernels():
    def net(x):
        for seed in range(12):
            x += jnp.tanh(convolve(x, seed=seed))
        return x, (x**2).mean(1), x.mean(2)

    x = noise(1, 3000, 2)
    assert_tiles_exactly(net, x, (1100,))
    text = jax.jit(tp.tile_subnet(net, (1100,))).lower(x).as_text()
    assert 0 < len(set(re.findall(r"stablehlo.convolution.*-> (.*)", text))) <= 2


def test_a_kept_window_is_not_padded_for_what_does_not_come_from_the_image():
    def net(x):
        keys, gain = jax.random.split(jax.random.key(0), 3000), 2 + noise(1, 3000, 1) ** 2
        keys = jax.vmap(jax.random.fold_in)(keys, (convolve(x)[0, :, 0] > 0).astype(int))
        return convolve(jnp.tanh(x * gain)) + convolve(
            jax.vmap(jax.random.uniform)(keys)[None, :, None]
        )

    x = noise(1, 3000, 1)
    assert_tiles_exactly(net, x, (800,))


def test_a_mask_is_dilated_by_a_convolution_of_booleans():
    def dilated(mask):
        layout = "NDHWC", "DHWIO", "NDHWC"
        kernel = np.ones((3, 3, 3, 1, 1), bool)
        return jax.lax.conv_general_dilated(mask, kernel, (1, 1, 1), "SAME", None, None, layout)

    mask = noise(1, 8, 8, 8, 1) > 2
    assert_close(tp.tile_subnet(dilated, (4, 8, 8))(mask), dilated(mask), 0)
