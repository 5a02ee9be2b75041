"""Windows, strides, dilations and paddings of any size cost what the data costs."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback, working_memory
from tests.pooling import reference
from tests.pooling.test_against_loops import POOLS

KEY = jax.random.key(0)
HUGE = 2**40
# One function for each kernel.
KERNELS = ["max", "mean", "unpadded mean", "L2.5", "median", "variance"]


def geometry(size, stride, padding, dilation=1, remainder="drop"):
    return {
        "window_shape": (size,),
        "strides": (stride,),
        "padding": padding if isinstance(padding, str) else [padding],
        "dilation": (dilation,),
        "remainder": remainder,
        "axes": (0,),
    }


VAST = {
    "window": geometry(10**9, 1, "SAME"),
    "stride": geometry(3, 10**20, (1, 1), remainder="partial"),
    "dilation": geometry(3, 1, "SAME", dilation=HUGE),
    "padding": geometry(3 * HUGE, HUGE + 1, (3 * HUGE - 2, 2 * HUGE), remainder="partial"),
    "falling places": geometry(4, HUGE - 1, (3 * HUGE - 6, 3 * HUGE), dilation=HUGE),
}


def assert_equals_a_plain_loop(name, x, geometry):
    pool, rule, _ = POOLS[name]
    expected, pullback = reference.pool(rule, x, **geometry)
    y, (gradient,) = value_and_pullback(partial(pool, **geometry), x)
    # A mean that counts vast padding is tiny, and must be right all the same.
    scale = min(abs(expected).max() or 1, 1)
    assert_close(y / scale, expected / scale)
    assert_close(gradient / scale, pullback(noise(*y.shape, seed=7)) / scale)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("case", VAST)
def test_vast_settings_give_the_values_of_a_plain_loop(case, name):
    if name == "variance" and VAST[case]["window_shape"][0] > 4:
        with pytest.raises(ValueError, match=r"at most 8 of them hold an element.*\nUse a smaller"):
            tp.pool(jnp.var, noise(8), **VAST[case])
    else:
        assert_equals_a_plain_loop(name, noise(8), VAST[case])


@pytest.mark.parametrize(
    "pool", [tp.max_pool_with_indices, tp.stochastic_pool, partial(tp.stochastic_pool, key=KEY)]
)
def test_a_vast_window_takes_little_memory(pool):
    assert working_memory(lambda x: pool(x, (10**9, HUGE), 1, "SAME"), noise(4, 4)) < 2**16


def test_a_reducer_sees_each_tap_in_its_place_however_far_apart_they_are():
    def place(windows, axis, where):
        return jnp.argmax(where, axis)

    assert tp.pool(place, np.ones(8), **VAST["falling places"]).tolist() == [3, 2, 1, 0]


def test_an_empty_window_is_found_among_very_many():
    with pytest.raises(ValueError, match="Window 8 along axis 0 holds no element"):
        tp.max_pool(np.ones(8), (2,), 1, HUGE, dilation=HUGE)


def test_a_vast_blur_is_the_mean_of_the_reflected_input():
    y = tp.blur_pool(jnp.array([0.0, 3.0, 12.0]), (10**9,), HUGE)
    assert_close(y, np.float32([(0 + 3 + 12 + 3) / 4]))


@pytest.mark.parametrize(
    ("length", "size"), [(3, 4), (3, 5), (20, 32), (20, 33), (40, 1024), (40, 1025), (600, 1025)]
)
def test_long_blurs_equal_their_matrix(length, size):
    x, weights = noise(length), [math.comb(size - 1, i) / 2 ** (size - 1) for i in range(size)]
    places = np.pad(np.arange(length), ((size - 1) // 2, size // 2), "reflect")
    rows = [np.bincount(places[i : i + size], weights, length) for i in range(0, length, 2)]
    matrix = np.float32(rows)
    expected = matrix @ x, (noise(len(rows), seed=7) @ matrix,)
    assert_close(value_and_pullback(lambda x: tp.blur_pool(x, (size,), 2), x), expected)


@pytest.mark.parametrize("shape", [(9,), (10,), (32,), (33,), (4, 8), (2, 4, 4)])
def test_medians_compile_on_both_sides_of_each_threshold(shape):
    x = noise(*shape)
    assert_close(tp.median_pool(x, shape), np.median(x, keepdims=True))


@pytest.mark.parametrize("name", ["max", "sum", "L2"])
@pytest.mark.parametrize("size", [32, 33])
def test_windows_with_a_tap_in_many_strides_equal_a_plain_loop(name, size):
    assert_equals_a_plain_loop(name, noise(240), geometry(size, 6, (2, 3), dilation=7))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, size: tp.max_pool(x, (size,), dilation=size),
        lambda x, size: tp.sum_pool(x, (size,), dilation=size),
        lambda x, size: tp.max_pool(x, (size**2,)),
        lambda x, size: tp.blur_pool(x, (size,), 1),
    ],
)
def test_the_gradients_program_does_not_grow_with_the_window(pool):
    def characters(size):
        gradient = jax.jit(jax.grad(lambda x: pool(x, size).sum()))
        return len(gradient.lower(jax.ShapeDtypeStruct((10**6,), np.float32)).as_text())

    assert characters(400) < 1.5 * characters(80)


def test_a_block_too_wide_for_a_table_has_the_same_gradient():
    assert_equals_a_plain_loop("max", noise(4099), geometry(2, 4097, "VALID"))


def test_the_taps_of_many_long_windows_are_not_stored():
    x = jnp.arange(4400.0)
    pool = partial(tp.fractional_max_pool, window_shape=(4101,), output_shape=(300,), key=KEY)
    assert_close(pool(x), x[4100:])
    assert working_memory(pool, x) < 10 * x.nbytes


def test_the_compiler_is_not_left_to_work_out_a_table_of_a_long_axis():
    gradient = jax.jit(jax.grad(lambda x: tp.adaptive_max_pool(x, (7,)).sum()))
    program = gradient.lower(jax.ShapeDtypeStruct((5000,), np.float32)).compile().as_text()
    # The running count of the bins is still there to be run.
    assert re.search(r"s32\S* reduce-window", program)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (tp.median_pool, (2**16, 2**16)),
        (partial(tp.stochastic_pool, key=KEY), (2**16, 2**16)),
        (partial(tp.avg_pool, count_include_pad=False), (2**31,)),
        (tp.lp_pool, (2**31,)),
    ],
)
def test_more_places_than_int32_can_number_are_refused(pool, shape):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    with pytest.raises(ValueError, match=r"too many for int32 indices.\n.*jax_enable_x64"):
        jax.eval_shape(lambda x: pool(x, (3,) * x.ndim, 2, "SAME"), x)
