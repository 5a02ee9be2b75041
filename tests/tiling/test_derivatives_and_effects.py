"""What tiles could silently change: custom rules, effects, and values that are not finite."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilepool as tp
from tests.helpers import assert_close, assert_same_both_ways, convolve, noise
from tests.tiling.layers import with_backward

X = noise(1, 24, 24, 2)


@pytest.mark.parametrize(
    "backward",
    [lambda g, x: -g, lambda g, x: g / g.size, lambda g, x: g / jnp.linalg.norm(g)],
    ids=["negated", "by the size", "normalised"],
)
def test_custom_derivatives_are_kept(backward):
    net = with_backward(backward)
    assert_same_both_ways(tp.tile_subnet(net, (14, 14)), net, X)


def test_a_custom_gradient_counts_as_the_users_though_jax_wraps_it():
    net = jax.custom_gradient(lambda x: (x, lambda g: g / jnp.linalg.norm(g)))
    assert_same_both_ways(tp.tile_subnet(net, (8, 8)), net, X)


def test_a_weights_gradient_is_clipped_once_and_not_in_each_tile():
    clip = jax.custom_gradient(lambda w: (w, lambda g: g.clip(-1, 1)))
    tiled = tp.tile_subnet(lambda x, w: convolve(x) @ clip(w), (12, 12))
    gradient = jax.grad(lambda w: tiled(jnp.ones_like(X), w).sum())(noise(2, 2))
    assert abs(gradient).tolist() == [[1, 1], [1, 1]]


def test_a_derivative_that_needs_the_whole_image_costs_nothing_until_it_is_taken():
    net, x = with_backward(lambda g, x: g - g.mean()), jnp.zeros((1, 512, 512, 2))
    tiled = jax.jit(tp.tile_subnet(net, memory="1MiB"))
    assert tiled.eval_shape(x).shape == x.shape
    with pytest.raises(tp.NotLocalError, match="For the gradient"):
        jax.eval_shape(jax.grad(lambda x: tiled(x).sum()), x)


def test_references_and_callbacks_take_effect_once():
    running, seen = jax.new_ref(jnp.ones(())), []

    def net(x):
        running[...] += x.mean()
        jax.debug.callback(seen.append, x.max())
        return convolve(x - x.mean())

    y = tp.tile_subnet(net, (12, 12))(X + 3)
    jax.effects_barrier()
    assert_close(y, convolve(X - X.mean()))
    assert_close((running[...], np.float32(seen)), (4 + X.mean(), 3 + X.max()[None]))


def with_a_reference_inside(x):
    total = jax.new_ref(x)
    total[...] += convolve(x)
    return total[...]


def after_a_long_chain(x):
    ones = jnp.ones_like(x)
    for _ in range(1200):
        ones += 1
    return x * ones


@pytest.mark.parametrize(
    "net",
    [
        lambda x: x.mean(1) + x.mean(2),
        lambda x: x[:, :0],
        lambda x: (x[:, :0].sum(), convolve(x)),
        with_a_reference_inside,
        after_a_long_chain,
    ],
)
def test_unusual_nets_run(net):
    assert_close(tp.tile_subnet(net, (12, 12))(X), jax.jit(net)(X))


def test_a_reference_made_inside_is_differentiated():
    tiled = tp.tile_subnet(with_a_reference_inside, (12, 12))
    assert_same_both_ways(tiled, with_a_reference_inside, X)


def test_an_infinity_spoils_only_the_windows_over_it():
    x = X.copy()
    x[0, 11, 11, 0] = np.inf
    y = tp.tile_subnet(lambda x: convolve(x, 7, padding="VALID"), (8, 8))(x)
    spoilt = np.zeros(y.shape, bool)
    spoilt[:, 5:12, 5:12] = True
    assert (np.isfinite(y) != spoilt).all()


@pytest.mark.parametrize("padding", [(-1, 1), (3, -1)])
def test_a_convolution_may_crop_one_end_and_pad_the_other(padding):
    def spelled_out(x):
        ends = [(0, 0, 0), (*padding, 0), (*padding, 0), (0, 0, 0)]
        return convolve(lax.pad(x, 0.0, ends), 2, padding="VALID")

    tiled = tp.tile_subnet(lambda x: convolve(x, 2, padding=padding), (12, 12))
    assert_same_both_ways(tiled, spelled_out, X)


def by_its_norm(x, w):
    """Where a window's slack holds zeros, this is 0 / 0."""
    y = nn.relu(convolve(x @ w)) + convolve(x * x, padding=(2, 0)) ** 2
    return convolve(y / jnp.linalg.norm(y, axis=-1, keepdims=True))


def with_a_rule(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: jax.vjp(fn, *args), lambda pullback, g: pullback(g))
    return wrapped


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fn: fn,
        jax.checkpoint,
        lambda fn: lambda x, w: lax.scan(lambda x, w: (fn(x, w), None), x, jnp.stack([w, w]))[0],
        lambda fn: lambda x, w: lax.cond(w[0, 0] != 0, fn, lambda x, w: x / w[0, 0], x, w),
        with_a_rule,
    ],
    ids=["plain", "checkpoint", "scan", "cond", "custom"],
)
def test_halos_make_no_nan(wrap):
    net = wrap(by_its_norm)
    assert_same_both_ways(tp.tile_subnet(net, (17, 19)), net, noise(1, 31, 29, 2), noise(2, 2))


def test_windows_that_only_a_tile_leaves_empty_make_no_nan():
    def net(x, w):
        y = tp.avg_pool(x, (3, 3), 1, "SAME", where=mask)
        return convolve(y @ w)

    mask = np.zeros((1, 24, 24, 1), bool)
    mask[:, 1::3, 1::3] = True
    assert_same_both_ways(tp.tile_subnet(net, (11, 12)), net, X, noise(2, 2))


def test_a_logarithm_of_zero_padding_reaches_no_gradient():
    def net(x, scale):
        return convolve(jnp.log(tp.sum_pool(x, (3,), 1, 1) - 2.5) * scale)

    x = np.ones((1, 20, 1), np.float32)
    x[0, [0, -1]] = 5
    assert_same_both_ways(tp.tile_subnet(net, (8,)), net, x, np.float32(2))


@pytest.mark.parametrize("flag", ["jax_custom_jvp3", "jax_remat3"])
def test_the_new_forms_of_custom_rules_and_checkpoints_are_local(flag):
    if flag not in jax.config.values:
        pytest.skip("This version of jax has no such flag.")
    jax.config.update(flag, True)
    try:
        net = jax.checkpoint(lambda x: convolve(jax.nn.relu(convolve(x))))
        (stage,) = tp.plan_tiles(net, X, (12, 12), gradient=True).stages
        assert stage.halo == ((2, 2), (2, 2))
        assert_same_both_ways(tp.tile_subnet(net, (12, 12)), net, X)
    finally:
        jax.config.update(flag, False)


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Exact(2, 1)])
def test_a_second_derivative_goes_through_the_code_of_the_rule(stitch):
    reversed_gradient = with_backward(lambda g, x: -g)

    def penalty(fn):
        slope = jax.grad(lambda x: (fn(x) ** 2).sum())
        return jax.jit(jax.grad(lambda x: (slope(x) ** 2).sum()))(X)

    tiled = tp.tile_subnet(reversed_gradient, (12, 12), stitch)
    assert_close(penalty(tiled), penalty(reversed_gradient), 1e-4)


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_rule_gives_the_values_only_where_it_is_differentiated(wanted):
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (x, None), lambda _, g: (g,))

    def loss(x, w):
        return (convolve(rounded(x) @ w) ** 2).sum()

    tiled, w = tp.tile_subnet(loss, (12, 12)), noise(2, 2)
    assert_close(*(jax.value_and_grad(fn, wanted)(X, w) for fn in (tiled, loss)))


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Concat()])
def test_half_precision_gradients_do_not_stall_over_many_tiles(stitch):
    tiled = tp.tile_subnet(lambda x, w: x * w.astype(x.dtype), (2,), stitch, tiles_per_step=1)
    x = jnp.ones(2048, jnp.bfloat16)
    assert jax.grad(lambda w: tiled(x, w).astype("f4").sum())(1.0) == 2048
    assert tp.tile_subnet(lambda x: lax.reduce_sum(x, (0,)), (2,), tiles_per_step=1)(x) == 2048


def test_top_k_heeds_the_sign_of_a_nan():
    x = np.float32([-np.nan, -0.5, -1, -2, 0, -3, np.nan, -0.5, -4])
    assert tp.tile_subnet(lambda x: lax.top_k(x, 3)[1], (3,))(x).tolist() == [6, 4, 1]


def test_eager_calls_tell_apart_the_two_forms_of_the_generator():
    def noisy(x, partitionable):
        with jax.threefry_partitionable(partitionable):
            return x + jax.random.normal(jax.random.key(0), x.shape)

    for form in (True, False):
        assert_close(tp.tile_subnet(noisy, (12, 12))(X, form), noisy(X, form))


def test_nans_that_a_derived_mask_hides_reach_no_gradient():
    def net(w, x):
        clouds = tp.max_pool(jnp.isnan(x).astype("f4"), (3, 3), 1, "SAME") > 0
        return (convolve(jnp.where(clouds, 0, x) @ w) ** 2).sum()

    x, w = np.where(noise(*X.shape, seed=1) > 1.8, np.nan, X), noise(2, 2)
    tiled = tp.tile_subnet(lambda x, w: net(w, x), (10, 11))
    assert_close(jax.grad(tiled, 1)(x, w), jax.grad(net)(w, x))


def test_what_does_not_move_gets_no_tangent():
    def net(x, w):
        y = convolve(x @ w)
        return y - y.mean() + jnp.sqrt(x.min()), x

    def pushed(fn):
        return jax.jvp(lambda w: jnp.sqrt((ys := fn(x, w))[1]) + ys[0], (w,), (w,))[1]

    x, w = X.clip(0), noise(2, 2)
    assert np.isfinite(pushed(net)).all()
    assert_close(pushed(tp.tile_subnet(net, (12, 12))), pushed(net))


def test_tiles_with_a_callback_can_be_mapped():
    def net(tile):
        return jax.experimental.io_callback(np.negative, jax.typeof(tile), tile)

    x = noise(2, 128, 128)
    assert_close(jax.jit(jax.vmap(tp.tile_subnet(net, (32, 32), tp.Concat())))(x), -x)


@pytest.mark.parametrize("first", [lambda x: x, lambda x: tp.max_pool(x, (3,), 1, "SAME")])
def test_a_square_does_not_overflow_in_the_slack_of_float16(first):
    def filtered(x, w):
        return jax.lax.conv(x.mT, w, (1,), "SAME").mT

    def net(x, w):
        return filtered((first(x) - dark) ** 2 / 100, w) + filtered(filtered(x / 1000, w), w)

    dark = (1000 + noise(1, 3000, 1)).astype(np.float16)
    x, w = dark + 1, np.full((1, 1, 3), 0.01, np.float16)
    tiled, untiled = (
        jax.jit(jax.grad(lambda w, fn=fn: fn(x, w).mean()))(w)
        for fn in (tp.tile_subnet(net, (800,)), net)
    )
    assert_close(tiled, untiled, 1e-2)
