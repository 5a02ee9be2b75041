"""The operations beyond max, min, sum and mean: their own rules, transforms and errors."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback, working_memory
from tests.pooling import reference

KEY = jax.random.key(0)


def unpooled(x, *args, **kwargs):
    return tp.max_unpool(*tp.max_pool_with_indices(x, *args, **kwargs), x.shape[-3:-1] or x.shape)


FAMILY = {
    "unpool": lambda x: unpooled(x, (3, 2), 1),
    "pool": lambda x: tp.pool(jax.nn.logsumexp, x, (3, 2), 2, "SAME"),
    "median": lambda x: tp.median_pool(x, (3, 2), 2, "SAME"),
    "lp": lambda x: tp.lp_pool(x, (3, 2), 2, "SAME", p=3),
    "drawn": lambda x: tp.stochastic_pool(x, (3, 2), 2, key=KEY),
    "expected": lambda x: tp.stochastic_pool(x, (3, 2), 2),
    "blur": lambda x: tp.blur_pool(x, (3, 4), 2),
    "adaptive mean": lambda x: tp.adaptive_avg_pool(x, (3, 7)),
    "adaptive max": lambda x: tp.adaptive_max_pool(x, (3, 7)),
    "fractional": lambda x: tp.fractional_max_pool(x, (2, 2), (3, 3), key=KEY),
}


@pytest.mark.parametrize("name", FAMILY)
def test_derivatives_match_differences_under_vmap(name, x64):
    x = 1 + np.random.default_rng(0).permutation(80).reshape(2, 5, 4, 2) / 40
    pool = jax.jit(jax.vmap(FAMILY[name]))
    assert_close(pool(x), jnp.stack([FAMILY[name](image) for image in x]))
    check_grads(pool, (x,), order=1, eps=1e-6)
    slope = jax.jit(jax.grad(lambda x: jnp.sin(jax.checkpoint(pool)(x)).sum()))
    check_grads(slope, (x,), order=1, modes=["fwd"], eps=1e-6)


@pytest.mark.parametrize("name", FAMILY)
def test_half_precision_is_kept_and_an_empty_batch_is_fine(name):
    assert jax.eval_shape(FAMILY[name], jnp.ones((2, 5, 4, 2), jnp.bfloat16)).dtype == jnp.bfloat16
    assert len(FAMILY[name](np.ones((0, 5, 4, 2), np.float32))) == 0


def test_a_repeated_index_gets_its_gradient_once():
    x = jnp.array([1.0, 9.0, 2.0])
    assert unpooled(x, (2,), 1).tolist() == [0, 9, 0]
    assert jax.grad(lambda x: unpooled(x, (2,), 1).sum())(x).tolist() == [0, 1, 0]


def test_the_last_of_repeated_indices_stays_and_those_out_of_range_are_dropped():
    unpool = partial(tp.max_unpool, indices=[1, 1, -1, 3, 0], output_shape=(3,))
    values = jnp.array([1.0, 2.0, 3.0, 4.0, 5.0])
    assert unpool(values).tolist() == [5, 2, 0]
    assert jax.grad(lambda v: unpool(v).sum())(values).tolist() == [0, 1, 0, 0, 1]


def test_pooling_with_indices_has_a_gradient():
    gradient = jax.grad(lambda x: tp.max_pool_with_indices(x, (2,))[0].sum())(jnp.arange(4.0))
    assert gradient.tolist() == [0, 1, 0, 1]


def test_norms_take_absolute_values_and_do_not_overflow():
    assert tp.lp_pool([-3, 4], (2,), p=1).tolist() == [7]
    assert_close(tp.lp_pool([3.0, 4.0], (2,), p=100), np.float32([4]))
    assert_close(tp.lp_pool([3e30, 4e30], (2,)) / 1e30, np.float32([5]))
    assert_close(tp.lp_pool([3e-30, 4e-30], (2,)) * 1e30, np.float32([5]))
    assert_close(tp.lp_pool([3 + 4j, 12], (2,)), np.float32([13]))
    assert_close(tp.lp_pool([np.inf, 1, np.nan, 1], (2,)), np.float32([np.inf, np.nan]))


def test_norms_of_complex_numbers_have_the_derivatives_of_their_formula(x64):
    z = noise(4, dtype=float) + 1j * noise(4, seed=1, dtype=float)
    check_grads(jax.jit(lambda z: tp.lp_pool(z, (2,), p=3)), (z,), order=2, eps=1e-6)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3.5, math.inf])
def test_the_gradient_of_a_norm_is_zero_at_zero(p):
    assert not jax.grad(lambda x: tp.lp_pool(x, (2,), p=p).sum())(jnp.zeros(4)).any()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, bool, np.float16])
@pytest.mark.parametrize("size", [4, 41])
def test_medians_of_every_dtype_follow_numpy(dtype, size):
    x = np.random.default_rng(0).integers(-128, 128, (7, size))
    x = (x > 0 if dtype is bool else x).astype(dtype)
    np.testing.assert_array_equal(
        tp.median_pool(x, size, axes=1)[:, 0], np.median(x.astype(float), 1)
    )


@pytest.mark.parametrize("remainder", ["partial", "shift"])
def test_windows_that_take_several_blocks_are_each_counted_once(remainder):
    x, options = noise(3, 150, 301, 8), {"strides": (1, 2), "padding": 1, "remainder": remainder}
    by_blocks = partial(tp.pool, jnp.sum, window_shape=(3, 4), **options)
    directly = partial(tp.sum_pool, window_shape=(3, 4), **options)
    assert_close(value_and_pullback(by_blocks, x), value_and_pullback(directly, x))


@pytest.mark.parametrize("pool", [tp.median_pool, partial(tp.pool, jnp.var)])
def test_unfolded_windows_take_bounded_memory(pool):
    x = jax.ShapeDtypeStruct((2048, 2048), np.float32)
    assert working_memory(jax.grad(lambda x: pool(x, (15, 15), 1, "SAME").sum()), x) < 2**28


def test_a_reducer_gets_a_mask_only_if_it_needs_one_and_may_close_over_parameters():
    def weighted(weights, x):
        return tp.pool(lambda windows, axis: windows @ weights, x, (2, 2)).sum()

    assert jax.grad(weighted)(jnp.ones(4), jnp.arange(4.0).reshape(2, 2)).tolist() == [0, 1, 2, 3]


def test_draws_are_independent_and_proportional_to_the_values():
    x = jnp.tile(jnp.array([1.0, -5.0, 3.0, 0.0, 4.0]), (20_000, 2))[:, :6]
    draws = np.asarray(tp.stochastic_pool(x, 5, 1, axes=1, key=KEY))
    shares = [(draws == value).mean() for value in (1, 3, 4)]
    np.testing.assert_allclose(shares, [1 / 8, 3 / 8, 4 / 8], atol=0.01)
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.03


def test_the_gradient_follows_the_draw():
    x = jnp.array([[1.0, 2.0, 3.0]] * 20 + [[-1.0, 0.0, -2.0], [1.0, np.nan, np.nan]])
    y, pullback = jax.vjp(partial(tp.stochastic_pool, window_shape=(1, 3), key=KEY), x)
    (gradient,) = pullback(jnp.ones_like(y))
    np.testing.assert_array_equal(gradient[:20], x[:20] == y[:20])
    np.testing.assert_array_equal(y[20:], [[0], [np.nan]])
    assert gradient[20:].tolist() == [[0, 0, 0], [0, 1, 0]]


@given(st.data())
def test_adaptive_bins_run_from_floor_to_ceiling(data):
    shape = data.draw(st.lists(st.integers(1, 70), min_size=1, max_size=2))
    counts = [data.draw(st.sampled_from([1, 2, 3, 7, n, 2 * n + 1])) for n in shape]
    name = data.draw(st.sampled_from(["avg", "max"]))
    rule = reference.mean if name == "avg" else reference.maximum
    x, cotangent = reference.with_ties(shape, 0), noise(*counts, seed=7)
    expected, gradient = np.zeros(counts, np.float32), np.zeros(shape, np.float32)
    for index in np.ndindex(*counts):
        rows = zip(index, shape, counts, strict=True)
        cell = tuple(slice(i * n // m, math.ceil((i + 1) * n / m)) for i, n, m in rows)
        expected[index], slopes = rule(x[cell].ravel(), 0)
        gradient[cell] += cotangent[index] * slopes.reshape(x[cell].shape)
    pool = partial(getattr(tp, f"adaptive_{name}_pool"), output_shape=counts)
    assert_close(value_and_pullback(pool, x), (expected, (gradient,)))


@pytest.mark.parametrize("channels", [1, 32])
@pytest.mark.parametrize("block", [(2, 2), (3, 1), (4, 5), (6, 7), (1, 1)])
def test_adaptive_means_of_even_bins_share_their_gradient_evenly(block, channels):
    x = noise(3 * block[0], 2 * block[1], channels)
    expected = x.reshape(3, block[0], 2, block[1], channels).mean((1, 3))
    gradient = noise(3, 2, channels, seed=7).repeat(block[0], 0).repeat(block[1], 1)
    actual = value_and_pullback(partial(tp.adaptive_avg_pool, output_shape=(3, 2)), x)
    assert_close(actual, (expected, (gradient / math.prod(block),)))


def test_adaptive_means_of_five_into_three():
    assert tp.adaptive_avg_pool([1, 2, 3, 4, 5], (3,)).tolist() == [1.5, 3, 4.5]


@pytest.mark.parametrize(("n", "k", "m"), [(25, 2, 18), (10, 3, 8), (30, 2, 4), (7, 3, 1)])
def test_fractional_windows_span_the_axis_in_nearly_even_steps(n, k, m):
    def starts_and_gradient(key):
        pool = partial(tp.fractional_max_pool, window_shape=(k,), output_shape=(m,), key=key)
        x = jnp.arange(n, dtype=float)
        return pool(x) - (k - 1), jax.grad(lambda x: pool(-x).sum())(x)

    starts, gradients = map(np.asarray, jax.vmap(starts_and_gradient)(jax.random.split(KEY, 30)))
    assert (starts[:, -1] == n - k).all()
    assert m == 1 or (
        (starts[:, 0] == 0).all() and (abs(np.diff(starts) - (n - k) / (m - 1)) < 1).all()
    )
    assert (len(np.unique(starts, axis=0)) > 1) == (m > 1 and (n - k) % (m - 1) > 0)
    np.testing.assert_array_equal(-gradients, (starts[..., None] == np.arange(n)).sum(1))


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (2, 2), (3, 1), (5, 3), (40, 2)])
def test_blur_is_a_binomial_filter_with_reflected_edges(size, stride):
    x, weights = noise(47), np.poly([-1] * (size - 1)) / 2 ** (size - 1)
    padded = np.pad(x, ((size - 1) // 2, size // 2), "reflect")
    expected = np.convolve(padded, weights, "valid")[::stride].astype(np.float32)
    assert_close(tp.blur_pool(x, (size,), stride), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tp.lp_pool(x, (2,), p=0), ValueError, "p=0"),
        (lambda x: jax.jit(lambda p: tp.lp_pool(x, (2,), p=p))(2), TypeError, "static"),
        (lambda x: tp.pool(x, jnp.var, (2,)), TypeError, "comes first"),
        (lambda x: tp.pool(jnp.cumsum, x, (2,)), ValueError, "one value per window"),
        (lambda x: tp.median_pool(x * 1j, (2,)), TypeError, "real input"),
        (lambda x: tp.max_unpool(x, x, (8,)), TypeError, "indices must be integers"),
        (lambda x: tp.max_unpool(x, [0], (8,)), ValueError, r"\(1,\).*\(4,\)"),
        (lambda x: tp.adaptive_avg_pool(x, (0,)), ValueError, "output_shape"),
        (lambda x: tp.adaptive_max_pool(x[:0], (2,)), ValueError, "empty"),
        (lambda x: tp.fractional_max_pool(x, (2,), (4,), key=KEY), ValueError, "room for 3"),
        (lambda x: tp.blur_pool(x, (3,), 0), ValueError, "strides=0"),
        (lambda x: tp.sum_pool(x, (2,), where=x), TypeError, "boolean"),
        (lambda x: tp.sum_pool(x, (2,), where=[True] * 3), ValueError, "broadcast"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.arange(4.0))


@pytest.mark.parametrize("stray", [None, 0, 34, -1])
def test_unpooling_is_the_same_whether_or_not_every_index_lies_in_its_own_window(stray):
    x = jnp.asarray(np.random.default_rng(0).standard_normal((5, 7), np.float32))
    values, indices = tp.max_pool_with_indices(x, (2, 2))
    indices = indices if stray is None else indices.at[1, 2].set(stray)
    expected = np.zeros(36, np.float32)
    expected[indices.ravel()] = values.ravel()
    y, pull = jax.vjp(lambda values: tp.max_unpool(values, indices, (5, 7)), values)
    np.testing.assert_array_equal(y.ravel(), expected[:35])
    np.testing.assert_array_equal(pull(y)[0], np.where(np.isin(values, y), values, 0))
