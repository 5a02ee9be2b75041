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


def test_outputs_of_the_same_rank_are_flipped_where_they_have_the_axes():
    x = X[:, :18]
    assert_close(tp.mirrored(lambda x: x.transpose(0, 3, 2, 1), (1, 2))(x), x.transpose(0, 3, 2, 1))


def classify(x):
    return x.reshape(2, -1) @ noise(X[0].size, 3)


@pytest.mark.parametrize(
    ("fn", "axes"),
    [
        (classify, (1, 2)),
        (lambda x: x.reshape(2, -1), (1, 2)),
        (lambda x: x.mean(1) @ noise(2, 5), 1),
        (lambda x: jax.image.resize(x[..., 0], (2, 8, 8), "linear"), (1, 2)),
        (lambda x: jax.image.resize(x[0, ..., 0], (8, 8), "linear"), (1, 2)),
        (lambda x: jax.image.resize(x[0, ..., 0], (8, 8), "linear"), 2),
        (lambda x: x.mean((1, 2)) @ noise(2, 22), 1),
        (lambda x: x[:, :18].reshape(2, 18, 18, 2)[:, None, ..., 0], 2),
        (lambda x: x[:, :18].reshape(2, 18, 18, 2)[0, ..., :1], (1, 2)),
    ],
)
def test_an_output_whose_axes_are_unclear_needs_out_axes(fn, axes):
    with pytest.raises(ValueError, match="Name them with out_axes"):
        tp.mirrored(fn, axes)(X)


def test_a_net_of_fixed_size_that_keeps_its_axes_needs_no_out_axes():
    assert_close(tp.mirrored(lambda x: x.reshape(X.shape)[..., :1], (1, 2))(X), X[..., :1])


def test_out_axes_can_differ_by_output():
    both = tp.mirrored(lambda x: (x, classify(x), 1), (1, 2), out_axes=((1, 2), (), ()))
    logits = sum(classify(np.flip(X, axes)) for axes in FLIPS) / 4
    assert_close(both(X), (X, logits, np.float32(1)))


def test_inputs_must_agree_on_what_the_axes_are():
    with pytest.raises(ValueError, match="one rank"):
        tp.mirrored(lambda x: x[0], (-3, -2))([X, X[..., 0]])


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


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda x: f(x).var())])
@pytest.mark.parametrize("mebibytes", [3, 10, 24])
def test_the_stages_of_the_flips_do_not_overlap(transform, mebibytes):
    def normalised(x):
        y = wide(x).repeat(16, -1)
        return wide(convolve(y) - y.mean())

    x, memory = jax.ShapeDtypeStruct((1, 256, 256, 1), np.float32), mebibytes * 2**20
    tiled = tp.tile_subnet(tp.mirrored(normalised, (1, 2)), memory=memory)
    assert working_memory(transform(tiled), x) <= memory
