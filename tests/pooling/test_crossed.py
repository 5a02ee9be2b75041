"""Uneven windows over many channels take one pass on a CPU, which must equal one for each axis."""

from functools import partial

import jax
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, noise
from tests.pooling import reference

KEYS = jax.random.split(jax.random.key(0), 2)
SHIFTED = {
    "window_shape": (3, 2),
    "strides": (4, 5),
    "padding": [(1, 0), (0, 0)],
    "remainder": "shift",
}


def fractional(x, axes):
    return jax.vmap(lambda key: tp.fractional_max_pool(x, 2, (8, 7), key=key, axes=axes))(KEYS).sum(
        0
    )


def with_indices(x, axes):
    return sum(tp.max_pool_with_indices(x, **SHIFTED, axes=axes, where=x != 0))


POOLS = {
    "mean of 16 taps": partial(tp.adaptive_avg_pool, output_shape=(5, 4)),
    "maximum of 16 taps": partial(tp.adaptive_max_pool, output_shape=(5, 4)),
    "maximum of 9 taps": partial(tp.adaptive_max_pool, output_shape=(7, 6)),
    "fractional": fractional,
    "shifted and dilated": partial(tp.avg_pool, **SHIFTED, dilation=(1, 2)),
    "shifted and masked": with_indices,
}


@pytest.mark.parametrize("name", POOLS)
def test_values_and_derivatives_do_not_depend_on_where_the_channels_are(name):
    def channels_first(x):
        return POOLS[name](x.transpose(2, 0, 1), axes=(1, 2)).transpose(1, 2, 0)

    def with_derivatives(pool, x):
        y, pullback = jax.vjp(pool, x)
        return pool(x), y, pullback(noise(*y.shape)), jax.jvp(pool, (x,), (noise(*x.shape),))[1]

    x = reference.with_ties((13, 11, 32), 0)
    x[3, 4, :2], x[:4, :4, 2] = np.nan, -np.inf
    ours, expected = (
        jax.jit(partial(with_derivatives, pool))(x)
        for pool in (partial(POOLS[name], axes=(0, 1)), channels_first)
    )
    assert_close(ours, expected)
