"""Dtypes of a byte or less give the results of float32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp

KEY = jax.random.key(0)
PRESENT = np.array([1, 0, 1, 1, 0, 1, 1], bool)
WINDOWED = [
    tp.max_pool,
    tp.min_pool,
    tp.sum_pool,
    tp.avg_pool,
    tp.lp_pool,
    tp.median_pool,
    tp.stochastic_pool,
    partial(tp.stochastic_pool, key=KEY),
    partial(tp.pool, lambda taps, axis, where: taps.astype(float).var(axis, where=where)),
]


@jax.jit
def every_pooling(x):
    return [
        *(pool(x, (3,), 2, "SAME", where=PRESENT) for pool in WINDOWED),
        tp.max_unpool(*tp.max_pool_with_indices(x, (2,)), x.shape),
        tp.adaptive_avg_pool(x, (3,)),
        tp.adaptive_max_pool(x, (3,)),
        tp.fractional_max_pool(x, (2,), (4,), key=KEY),
        tp.blur_pool(x, (3,), 2),
    ]


@pytest.mark.parametrize(
    "dtype", ["bool", "int2", "int4", "uint4", "float4_e2m1fn", "float8_e4m3fnuz"]
)
def test_every_function_takes_small_dtypes(dtype):
    x = np.array([1, 0, -2, -1, 1, 1, 0]).astype(jnp.dtype(dtype))
    for y, expected in zip(every_pooling(x), every_pooling(x.astype(np.float32)), strict=True):
        rounded = np.asarray(expected).astype(y.dtype)
        np.testing.assert_array_equal(np.float32(y), np.float32(rounded))


def test_sums_of_small_integers_are_wide():
    signed, unsigned = (tp.sum_pool(jnp.full(4, 7, t), (4,)) for t in (jnp.int4, jnp.uint4))
    assert (signed.dtype, signed.item()) == (jnp.int32, 28)
    assert (unsigned.dtype, unsigned.item()) == (jnp.uint32, 28)


def test_floats_without_nan_hide_neither_an_overflow_nor_an_empty_window():
    x = jnp.full(2, 6, jnp.float4_e2m1fn)
    assert tp.sum_pool(x, (2,)).tolist() == [12]
    assert np.isnan(tp.avg_pool(x, (2,), where=False)).all()


def test_a_reducers_gradients_are_summed_wide():
    def total(x):
        return tp.pool(jnp.sum, x, (41,), 1, "SAME").astype(float).sum()

    assert jax.grad(total)(jnp.zeros(20, jnp.float8_e5m2)).tolist() == [20] * 20


@pytest.mark.skipif(not hasattr(jnp, "float8_e5m3fnu"), reason="This JAX lacks the dtype.")
def test_medians_of_floats_without_a_sign_are_in_order():
    x = np.array([1, 8, 4, 2, 16]).astype(jnp.float8_e5m3fnu)
    assert np.float32(tp.median_pool(x, (5,))).tolist() == [4]


def test_floats_without_zero_and_random_keys_are_refused():
    with pytest.raises(TypeError, match=r"float8_e8m0fnu has no zero.*\nPool x.astype"):
        tp.max_pool(jnp.ones(2, jnp.float8_e8m0fnu), (2,))
    with pytest.raises(TypeError, match="needs numbers or booleans"):
        tp.sum_pool(jax.random.split(KEY), (2,))


def test_long_rows_of_two_bit_integers_have_their_maxima():
    x = np.random.default_rng(0).integers(-2, 2, (4, 4, 16))
    values, indices = tp.max_pool_with_indices(x.astype(jnp.int2), (2, 2))
    expected = tp.max_pool_with_indices(x, (2, 2))
    np.testing.assert_array_equal([values.astype(int), indices], expected)
