"""Convolutions whose bands are laid side by side, as a CPU under jaxlib 0.10 runs them."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import tilepool as tp
from tests.helpers import assert_close, assert_same_both_ways, convolve, noise, working_memory
from tilepool.xla import long_rows

LAYOUT = "NHWC", "HWIO", "NHWC"


@pytest.fixture
def joins(monkeypatch):
    """Makes any convolution worth it, on any jaxlib, and lists those whose bands were joined."""
    joined, seen = long_rows._joined, []
    monkeypatch.setattr(long_rows, "_SHARES_ONLY_COLUMNS", True)
    monkeypatch.setattr(long_rows, "_MOST_CHANNELS_OF_ANOTHER_KERNEL", 0)
    monkeypatch.setattr(long_rows, "_ROW_FOR_TWO_THREADS", 0)
    monkeypatch.setattr(long_rows, "_LOWEST_BAND", 2)
    monkeypatch.setattr(long_rows, "_MOST_WASTE", 99)
    monkeypatch.setattr(long_rows, "_joined", lambda *args: seen.append(1) or joined(*args))
    return seen


def plain(image, kernel, params):
    options = {name: params[name] for name in ("window_strides", "padding", "rhs_dilation")}
    return lax.conv_general_dilated(image, kernel, dimension_numbers=LAYOUT, **options)


def test_any_stride_padding_and_dilation_gives_the_plain_values_and_keeps_a_nan_in_place(joins):
    rng, x = np.random.default_rng(0), noise(2, 3, 21, 13, 2)
    x[0, 1, 9, 0] = x[1, 0, 4, -1] = np.nan

    def both(taps, **params):
        params |= {"lhs_dilation": (1, 1)}
        kernel = noise(*taps, 2, 3)
        each = jax.vmap(functools.partial(plain, kernel=kernel, params=params))
        return lambda x: (long_rows.in_long_rows(plain, x, kernel, params), each(x))

    def draw(low, high, *shape):
        return rng.integers(low, high, (2, *shape)).tolist()

    cases = [
        both(draw(1, 4), window_strides=draw(1, 4), padding=draw(-2, 5, 2), rhs_dilation=draw(1, 3))
        for _ in range(10)
    ]
    for ends in (0, 0), (1, -1):
        cases.append(both((1, 1), window_strides=(1, 1), padding=[ends] * 2, rhs_dilation=(1, 1)))
    for actual, expected in jax.jit(lambda x: [case(x) for case in cases])(x):
        assert_close(actual, expected)
    assert len(joins) == len(cases) - 1


@pytest.mark.parametrize("shape", [(2, 23, 20, 3), (1, 12, 13, 9, 2)])
def test_a_tiled_net_keeps_its_values_and_gradients(joins, shape):
    def net(x):
        return convolve(jax.nn.tanh(convolve(x, stride=2)), 1)

    tiled = tp.tile_subnet(net, (11,) * (len(shape) - 2))
    assert_same_both_ways(tiled, net, noise(*shape))
    assert joins


@pytest.mark.parametrize("dilation", [1, 6, 24])
def test_bands_keep_to_the_budget_whatever_the_dilation(dilation):
    x, memory = jax.ShapeDtypeStruct((1, 1024, 1024, 32), np.float32), 8 * 2**20
    tiled = tp.tile_subnet(functools.partial(convolve, rhs_dilation=dilation), memory=memory)
    assert working_memory(tiled, x) <= memory
