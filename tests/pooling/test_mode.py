from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, working_memory
from tests.pooling import reference
from tests.pooling.test_against_loops import assert_equals_a_plain_loop

GEOMETRY = {"strides": (2, 7), "padding": "SAME", "dilation": (1, 1), "remainder": "drop"}


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_long_windows_equal_a_plain_loop(seed):
    geometry = {**GEOMETRY, "window_shape": (15, 19), "axes": (0, 1)}
    assert_equals_a_plain_loop("mode", (17, 21), geometry, seed)


@pytest.mark.parametrize("distinct", [1, 7, 32, 33, 200])
def test_long_windows_are_right_with_few_values_and_with_many(distinct):
    x = np.random.default_rng(0).integers(0, distinct, (4, 3, 300), np.int32) - 9
    expected = np.apply_along_axis(lambda row: np.bincount(row + 9).argmax() - 9, 2, x)
    pool = partial(tp.mode_pool, window_shape=300, axes=-1)
    assert_close(jax.vmap(pool)(x)[..., 0], expected.astype(np.int32), 0)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        spec = jax.P("batch")
        y = jax.jit(jax.shard_map(pool, out_specs=spec))(jax.device_put(x, spec))
    assert_close(np.asarray(y)[..., 0], expected.astype(np.int32), 0)


@pytest.mark.parametrize("window_shape", [(2, 3), (15, 19)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32])
def test_integers_keep_their_dtype_and_their_extremes(dtype, window_shape):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    labels = np.array([limits.min, 1, limits.max - 1, limits.max], dtype)
    x, where = rng.choice(labels, (17, 21)), rng.random((17, 21)) < 0.4
    geometry = {**GEOMETRY, "window_shape": window_shape, "axes": (0, 1)}
    expected = reference.pool(reference.mode, x.astype(float), where, **geometry)[0]
    y = tp.mode_pool(x, where=where, **geometry)
    assert_close(y, np.nan_to_num(expected).astype(dtype), 0)


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.bfloat16, jnp.float8_e4m3fn])
def test_small_dtypes_are_kept(dtype):
    y = tp.mode_pool(np.array([1, 0, 1, 0, 0, 1]).astype(dtype), (3,))
    assert_close(y, np.array([1, 0]).astype(dtype), 0)


def test_labels_are_shrunk_in_tiles():
    labels = np.random.default_rng(0).integers(0, 4, (1, 40, 36, 28, 1), np.uint8)
    shrink = partial(tp.mode_pool, window_shape=(2, 2, 2))
    assert max(tp.plan_tiles(shrink, labels, memory="64KiB").grid_shape) > 1
    assert working_memory(tp.tile_subnet(shrink, memory="64KiB"), labels) <= 2**16
    assert_close(tp.tile_subnet(shrink, memory="64KiB")(labels), shrink(labels), 0)


@pytest.mark.parametrize("size", [15, 64])
def test_memory_is_not_quadratic_in_the_window(size):
    x = jax.ShapeDtypeStruct((1024, 1024), np.int32)
    assert working_memory(lambda x: tp.mode_pool(x, (size, size), 1), x) < 2**25
