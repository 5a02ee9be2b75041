"""The rules for ties, NaN, padding and dtypes, on inputs small enough to check by eye."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilepool as tp


def gradient_of_sum(pool, x, *args, **kwargs):
    return jax.grad(lambda x: pool(x, *args, **kwargs).sum())(jnp.array(x, jnp.float32)).tolist()


@pytest.mark.parametrize("pool", [tp.max_pool, tp.min_pool])
@pytest.mark.parametrize(
    ("size", "stride"), [(2, 2), (3, 2), (3, 1), (2, 3), (8, 8), (33, 1), (64, 1), (64, 64)]
)
def test_nan_wins_in_arrays_large_enough_for_library_kernels(pool, size, stride):
    x = np.ones((2, 64, 64, 4), np.float32)
    x[0, 1, 1, 0] = x[1] = np.nan
    y = pool(x, (size, size), stride)
    assert np.isnan(y[0, 0, 0, 0])
    assert np.isnan(y[1]).all()
    assert (y[0, ..., 1:] == 1).all()


def test_the_first_nan_gets_the_gradient():
    assert gradient_of_sum(tp.max_pool, [np.nan, 1], (2,)) == [1, 0]
    assert gradient_of_sum(tp.max_pool, [9, np.nan, np.nan], (3,)) == [0, 1, 0]


def test_padding_never_wins_against_minus_infinity():
    assert gradient_of_sum(tp.max_pool, [-np.inf] * 3, (3,), 1, "SAME") == [2, 1, 0]
    assert sum(gradient_of_sum(tp.max_pool, [-np.inf] * 20, (41,), 1, "SAME")) == 20


def test_ties_go_to_the_first_in_row_major_order_whatever_the_order_of_axes():
    assert gradient_of_sum(tp.max_pool, [[0, 1], [1, 0]], 2, axes=(1, 0)) == [[0, 1], [0, 0]]


def test_dilated_windows_have_a_gradient():
    assert gradient_of_sum(tp.max_pool, [1, 3, 4, 2], (2,), 1, dilation=2) == [0, 1, 1, 0]


@pytest.mark.parametrize("pool", [tp.max_pool, tp.sum_pool])
def test_windows_of_one_element_can_crop(pool):
    assert pool(np.arange(5.0), (1,), padding=[(-1, 0)]).tolist() == [1, 2, 3, 4]


def test_the_last_axis_can_be_pooled():
    assert tp.max_pool([[1, 2], [3, 4]], 2, axes=-1).tolist() == [[2], [4]]


def test_partial_windows_leave_out_the_overhang():
    x = np.arange(1.0, 6.0)
    assert tp.avg_pool(x, (2,), remainder="partial").tolist() == [1.5, 3.5, 5]
    assert tp.max_pool(x, (2,), padding=1, remainder="partial").tolist() == [1, 3, 5]


@pytest.mark.parametrize(("dtype", "value"), [(jnp.bfloat16, 1), (jnp.float16, 100)])
def test_half_precision_means_are_summed_wide(dtype, value):
    y = tp.avg_pool(jnp.full((32, 32), value, dtype), (32, 32))
    assert (y.dtype, y.item()) == (dtype, value)


@pytest.mark.parametrize("pool", [tp.sum_pool, tp.max_pool])
def test_half_precision_gradients_are_summed_wide(pool):
    x = jnp.zeros((39, 39), jnp.bfloat16).at[19, 19].set(1)
    gradient = jax.grad(lambda x: pool(x, (20, 20), 1).astype(float).sum())(x)
    assert (gradient.dtype, gradient[19, 19]) == (jnp.bfloat16, 400)


def test_integer_means_do_not_wrap():
    assert tp.avg_pool(np.uint8([200, 200]), (2,)).tolist() == [200]
    assert tp.avg_pool(np.int32([2**30, 2**30]), (2,)).tolist() == [2**30]


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "bfloat16", "float16", "int64", "int8", "uint8", "bool"]
)
def test_dtypes_follow_jax_numpy(dtype, x64):
    x = jnp.array([[0, 100, 100], [0, 0, 0], [100, 100, 100]]).astype(dtype)
    pairs = {tp.max_pool: jnp.max, tp.min_pool: jnp.min, tp.sum_pool: jnp.sum}
    for pool, reduce in pairs.items():
        y = pool(x, 3, 1, 1, axes=1)[:, 1]
        assert y.dtype == reduce(x).dtype
        assert_array_equal(y, reduce(x, axis=1))
    mean = tp.avg_pool(x, 2, axes=1)[:, 0]
    assert mean.dtype == jnp.mean(x).dtype
    assert_array_equal(mean, x[:, :2].mean(axis=1))


def test_complex_numbers_can_be_averaged():
    assert tp.avg_pool(jnp.array([1j, 3 + 1j]), (2,)).tolist() == [1.5 + 1j]


@pytest.mark.parametrize("pool", [tp.max_pool, tp.avg_pool])
def test_an_empty_batch_is_fine(pool):
    x = jnp.zeros((0, 8, 8, 3))
    assert pool(x, (3, 3), 2, 1).shape == (0, 4, 4, 3)
    assert jax.grad(lambda x: pool(x, (3, 3), 2, 1).sum())(x).shape == x.shape


def test_numpy_values_and_any_letter_case_are_ordinary_input():
    y = tp.max_pool(
        np.arange(5), np.array([2]), np.int64(2), "same", remainder="Drop", axes=[np.int8(0)]
    )
    assert y.tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"window_shape": 2}, ValueError, r"window_shape=2 .* \(2, 5, 3\).*\n.*axes=\(1,\)"),
        ({"window_shape": (7,)}, ValueError, "spans 7 elements, but the axis has 5"),
        ({"window_shape": (0,)}, ValueError, r"window_shape=\(0,\) holds 0"),
        ({"window_shape": (2.5,)}, TypeError, "window_shape.*2.5 is not an int"),
        ({"window_shape": ()}, ValueError, "0 entries"),
        ({"window_shape": (1, 1, 1, 1)}, ValueError, "4 entries"),
        ({"strides": -1}, ValueError, "strides=-1"),
        ({"strides": (1, 1)}, ValueError, "strides.* 2 entries for 1 axes"),
        ({"dilation": True}, TypeError, "dilation=True"),
        ({"padding": "SAME"}, ValueError, "needs strides"),
        ({"padding": "full"}, ValueError, "padding='full' is unknown.*'SAME'"),
        ({"padding": (1, 2)}, ValueError, r"padding=\[\(1, 2\)\]"),
        ({"padding": [(1, 2, 3)]}, ValueError, r"\(low, high\)"),
        ({"padding": 2}, ValueError, "Window 0 along axis 1 holds no element"),
        ({"remainder": "ceil"}, ValueError, "remainder='ceil'.*'partial'"),
        ({"axes": 3}, ValueError, "axes=3 .*\n.*from -3 to 2"),
        ({"window_shape": 1, "axes": (1, -2)}, ValueError, "repeats"),
        ({"where": np.ones(3)}, TypeError, "where must be boolean"),
        ({"where": np.ones(5, bool)}, ValueError, r"where has shape \(5,\)"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tp.max_pool(np.ones((2, 5, 3)), **{"window_shape": (2,), **arguments})


def test_a_window_that_steps_over_the_input_is_an_error():
    with pytest.raises(ValueError, match="holds no element"):
        tp.max_pool([7], (2,), 1, 1, dilation=2)


def test_traced_sizes_and_complex_maxima_are_type_errors():
    with pytest.raises(TypeError, match=r"window_shape is traced(.|\n)*static_argnames"):
        jax.jit(tp.max_pool)(np.ones(4), (2,))
    with pytest.raises(TypeError, match="complex64 values have no order"):
        tp.max_pool(jnp.ones(4, jnp.complex64), (2,))
