import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, assert_same_both_ways, convolve, noise, working_memory

X = noise(2, 22, 18, 2)
FLIPS = [(), (1,), (2,), (1, 2)]


def net(x):
    return convolve(jnp.tanh(convolve(x, seed=1)), stride=2)


def by_hand(x):
    return sum(jnp.flip(net(jnp.flip(x, axes)), axes) for axes in FLIPS) / 4


def test_it_is_the_mean_over_all_flips():
    assert_same_both_ways(tp.mirrored(net, (1, -2)), by_hand, X)


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend()])
def test_it_runs_under_a_stitch(stitch):
    tiled = (tp.tile_subnet(fn, (12, 12), stitch) for fn in (tp.mirrored(net, (1, 2)), by_hand))
    assert_same_both_ways(*tiled, X)


def test_it_runs_around_a_tiled_net():
    assert_same_both_ways(tp.mirrored(tp.tile_subnet(net, (12, 12)), (1, 2)), by_hand, X)


def test_outputs_of_other_ranks_are_flipped_where_they_have_the_axes():
    def heads(x, w):
        y = net(x[0] + x[1]) * w
        return {"logits": y[:, 0, 0], "rows": y[:, :, 0, 0], "turned": y[..., 0].mT, "all": y.max()}

    def flipped_back(axes):
        y = heads([np.flip(X, axes)] * 2, 2.0)
        y["rows"] = jnp.flip(y["rows"], [1] * (1 in axes))
        return {**y, "turned": jnp.flip(y["turned"], [3 - axis for axis in axes])}

    expected = jax.tree.map(lambda *ys: sum(ys) / 4, *map(flipped_back, FLIPS))
    assert_close(tp.mirrored(heads, (1, 2))([X, X], w=2.0), expected)


def test_an_output_whose_axes_are_unclear_needs_out_axes():
    def classify(x):
        return x.reshape(2, -1) @ noise(X[0].size, 3)

    for fn in (classify, lambda x: x.reshape(2, -1)):
        with pytest.raises(ValueError, match=r"out_axes=\(\)"):
            tp.mirrored(fn, (1, 2))(X)
    expected = sum(classify(np.flip(X, axes)) for axes in FLIPS) / 4
    assert_close(tp.mirrored(classify, (1, 2), out_axes=())(X), expected)


def test_half_precision_is_kept_and_integers_give_floats():
    x = jnp.arange(4)
    assert tp.mirrored(lambda x: x.cumsum(), 0)(x).tolist() == [3, 3.5, 4, 4.5]
    assert tp.mirrored(jnp.sin, 0)(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def wide(x):
    for seed in range(3):
        x = jnp.tanh(convolve(x.repeat(16 // x.shape[-1], -1), seed=seed))
    return x[..., :1]


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda x: f(x).var())])
def test_the_memory_is_that_of_one_flip(transform):
    x, flips = jax.ShapeDtypeStruct((1, 256, 256, 1), np.float32), tp.mirrored(wide, (1, 2))
    assert working_memory(transform(flips), x) < 1.3 * working_memory(transform(wide), x)
    assert working_memory(transform(tp.tile_subnet(flips, memory="3MiB")), x) <= 3 * 2**20
    assert tp.plan_tiles(flips, x, memory="3MiB").overhead < 1.3
