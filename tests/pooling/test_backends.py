"""The ways to read taps that small inputs on a CPU never take: an accelerator's, and whole rows."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback
from tests.pooling import reference
from tests.pooling.test_against_loops import assert_equals_a_plain_loop

few = settings(max_examples=settings().max_examples // 3)


@few
@given(
    name=st.sampled_from(["max", "mean", "unpadded mean", "L2"]),
    sizes=st.tuples(st.integers(2, 3), st.integers(2, 3)),
    strides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.sampled_from([((1, 1), (1, 1)), ((0, 0), (0, 0)), ((-1, 1), (0, -1))]),
    seed=st.integers(0, 999),
)
@pytest.mark.parametrize("remainder", ["drop", "partial", "center"])
def test_whole_rows_give_what_a_plain_loop_does(name, sizes, strides, padding, remainder, seed):
    geometry = {"window_shape": sizes, "strides": strides, "padding": padding, "dilation": (1, 1)}
    geometry |= {"remainder": remainder, "axes": (1, 2)}
    assert_equals_a_plain_loop(name, (2, 6, 7, 32), geometry, seed)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("padding", [0, 1])
def test_only_a_nan_gives_one_among_infinities_and_values_whose_squares_overflow(name, padding):
    values, odds = [np.nan, np.inf, -np.inf, 3e38, -3e38, -1], [0.02, 0.1, 0.1, 0.1, 0.1, 0.58]
    x = np.random.default_rng(0).choice(values, (1, 7, 6, 32), p=odds).astype(np.float32)
    padded = np.pad(x, [(0, 0), *[(padding, padding)] * 2, (0, 0)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    y = getattr(tp, f"{name}_pool")(x, (3, 3), 2, padding)
    np.testing.assert_array_equal(y, getattr(np, name)(windows, (-2, -1)))


@pytest.mark.usefixtures("default_branches")
class TestOnAnAccelerator:
    @few
    @given(case=reference.any_geometry, seed=st.integers(0, 999))
    @pytest.mark.parametrize("name", ["max", "max with indices", "unpadded mean", "median", "L2.5"])
    def test_values_and_gradients_equal_a_plain_loop(self, name, case, seed):
        assert_equals_a_plain_loop(name, *case, seed)

    @pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 2), (4, 1), (9, 3), (40, 2)])
    def test_blur_is_a_binomial_filter_over_reflections(self, size, stride):
        def with_numpy(x):
            weights = np.poly(-np.ones(size - 1)) / 2 ** (size - 1)
            padded = np.pad(x, ((size - 1) // 2, size // 2), "reflect")
            return np.convolve(padded, weights, "valid")[::stride]

        matrix, x = np.float32([with_numpy(row) for row in np.eye(7)]).T, noise(7)
        y, (gradient,) = value_and_pullback(
            partial(tp.blur_pool, window_shape=(size,), strides=stride), x
        )
        assert_close((y, gradient), (matrix @ x, noise(len(y), seed=7) @ matrix))
