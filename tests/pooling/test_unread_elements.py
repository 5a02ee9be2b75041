"""An element that a window does not read has no part in its gradient, even if it is NaN."""

from functools import partial

import jax
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import noise, value_and_pullback
from tests.pooling.test_against_loops import POOLS

CALLS = {name: pool for name, (pool, *_) in POOLS.items()} | {
    "drawn": partial(tp.stochastic_pool, key=jax.random.key(0)),
    "complex norm": lambda x, **options: tp.lp_pool(jax.lax.complex(x, x), **options),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("masked", [False, True])
def test_what_no_window_reads_gets_a_gradient_of_zero(name, masked):
    # The padding crops 0 and 11, the dilation skips 2 and 7, the stride 4 and 5, and 9 and 10 are
    # the remainder.
    read = [1, 3, 6] if masked else [1, 3, 6, 8]
    x = np.tile(np.float32([np.nan, np.inf, -np.inf]), (12, 1))
    x[read] = 1 + abs(noise(len(read), 3))
    where = np.arange(12)[:, None] != 8 if masked else None
    pool = partial(CALLS[name], window_shape=(2,), strides=5, padding=-1, dilation=2, where=where)
    y, (gradient,) = value_and_pullback(pool, x)
    assert np.isfinite(y).all()
    assert np.isfinite(gradient).all()
    assert gradient.any()
    assert not np.delete(gradient, read, 0).any()


def test_a_nan_stays_out_of_the_gradients_of_other_long_windows():
    # The first window that holds 36 starts at 18, but one is also worked out from 17, unused.
    x = np.where(np.arange(41) == 36, np.nan, 1).astype(np.float32)
    pool = partial(tp.lp_pool, window_shape=(20,), strides=2, remainder="shift")
    _, (gradient,) = value_and_pullback(pool, x)
    np.testing.assert_array_equal(np.isnan(gradient), np.arange(41) >= 18)
