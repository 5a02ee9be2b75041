from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback
from tests.pooling import reference

SPECIAL = (np.nan, -np.inf, -np.inf, np.inf)
POOLS = {
    "max": (tp.max_pool, reference.maximum, SPECIAL),
    "min": (tp.min_pool, reference.minimum, SPECIAL),
    "sum": (tp.sum_pool, reference.total, ()),
    "mean": (tp.avg_pool, reference.padded_mean, ()),
    "unpadded mean": (partial(tp.avg_pool, count_include_pad=False), reference.mean, ()),
    "max with indices": (
        lambda *a, **k: tp.max_pool_with_indices(*a, **k)[0],
        reference.maximum,
        SPECIAL,
    ),
    "median": (tp.median_pool, reference.median, SPECIAL),
    "mode": (tp.mode_pool, reference.mode, SPECIAL),
    "variance": (partial(tp.pool, jnp.var), reference.variance, ()),
    "expectation": (tp.stochastic_pool, reference.weighted_by_itself, ()),
    **{f"L{p}": (partial(tp.lp_pool, p=p), reference.norm(p), ()) for p in (1, 2, 2.5, np.inf)},
}


def assert_equals_a_plain_loop(name, shape, geometry, seed):
    pool, rule, special = POOLS[name]
    x, where = reference.with_ties(shape, seed, special), reference.some_mask(shape, seed)
    expected, pullback = reference.pool(rule, x, where, **geometry)
    y, (gradient,) = value_and_pullback(partial(pool, where=where, **geometry), x)
    assert_close(y, expected)
    assert_close(gradient, pullback(noise(*y.shape, seed=7)))


@pytest.mark.parametrize("name", POOLS)
@settings(max_examples=settings().max_examples // 2)
@given(case=reference.any_geometry, seed=st.integers(0, 999))
def test_values_and_gradients_equal_a_plain_loop(name, case, seed):
    assert_equals_a_plain_loop(name, *case, seed)


@given(case=reference.any_geometry, seed=st.integers(0, 999))
def test_tangent_and_plain_call_agree_on_the_winner(case, seed):
    shape, geometry = case
    x, tangent = reference.with_ties(shape, seed, SPECIAL), noise(*shape)
    pool = partial(tp.max_pool, **geometry)
    y, pushed = jax.jit(lambda x, t: (pool(x), jax.jvp(pool, (x,), (t,))[1]))(x, tangent)
    expected = np.zeros_like(y)
    for index, inputs, _ in reference.windows(shape, **geometry)[1]:
        expected[index] = tangent[inputs[np.argmax([x[i] for i in inputs])]]
    np.testing.assert_array_equal(pushed, expected)
    np.testing.assert_array_equal(y, reference.pool(reference.maximum, x, **geometry)[0])


@given(case=reference.any_geometry, seed=st.integers(0, 999))
def test_indices_are_flat_over_the_pooled_axes_and_unpool_restores_the_maxima(case, seed):
    shape, geometry = case
    x, where = reference.with_ties(shape, seed, SPECIAL), reference.some_mask(shape, seed)
    present = np.broadcast_to(True if where is None else where, shape)
    values, indices = tp.max_pool_with_indices(x, where=where, **geometry)
    axes = sorted(axis % x.ndim for axis in geometry["axes"])
    expected, restored = np.full(values.shape, -1), np.zeros_like(x)
    for index, inputs, _ in reference.windows(shape, **geometry)[1]:
        if kept := [i for i in inputs if present[i]]:
            winner = kept[np.argmax([x[i] for i in kept])]
            expected[index] = np.ravel_multi_index(np.take(winner, axes), np.take(shape, axes))
            restored[winner] = x[winner]
    np.testing.assert_array_equal(indices, expected)
    lengths = [shape[axis] for axis in geometry["axes"]]
    assert_close(tp.max_unpool(values, indices, lengths, axes=geometry["axes"]), restored)


@settings(max_examples=150)
@given(reference.geometries(valid=False))
def test_a_geometry_is_refused_exactly_when_a_window_is_missing_or_empty(case):
    shape, geometry = case
    x = jax.ShapeDtypeStruct(shape, np.float32)
    if reference.is_valid(shape, geometry):
        result = jax.eval_shape(partial(tp.sum_pool, **geometry), x)
        assert result.shape == reference.windows(shape, **geometry)[0]
    else:
        with pytest.raises(ValueError, match=r"holds no element|a window that spans"):
            jax.eval_shape(partial(tp.sum_pool, **geometry), x)
