"""Holds what XLA's GPU compiler makes of tilepool. It needs the CUDA plugin, and no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from benchmarks.harness import both_ways
from benchmarks.traffic import compiled, devices, measured, traffic
from tests.helpers import convolve

IMAGE = jax.ShapeDtypeStruct((1, 1024, 1024, 3), np.float32)


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1)])
@pytest.mark.parametrize(("pool", "most"), [(tp.max_pool, 1.15), (tp.avg_pool, 1.05)])
def test_small_windows_take_one_kernel_each_way(pool, most, size, stride):
    kernels, ratio, _ = measured(pool, size, stride)
    assert kernels == 2
    assert ratio <= most


@pytest.mark.parametrize(
    ("pool", "size", "stride", "most"),
    [
        (tp.max_pool, 9, 1, 3),
        *((pool, 3, s, 2) for pool in (tp.lp_pool, tp.blur_pool, tp.median_pool) for s in (1, 2)),
    ],
)
def test_the_rest_of_the_family_moves_few_bytes_and_scatters_none(pool, size, stride, most):
    kernels, ratio, scatters = measured(pool, size, stride)
    assert kernels <= 6
    assert ratio <= most
    assert not scatters


def test_channels_first_is_as_lean():
    x = jax.ShapeDtypeStruct((64, 64, 112, 112), np.float32)
    assert traffic(lambda x: tp.max_pool(x, 3, 2, 1, axes=(2, 3)), x).ratio <= 1.15


def net(x):
    return tp.max_pool(jnp.sin(x), (3, 3), 1, "SAME")


def assert_the_host_never_waits(program):
    loops = [line for line in program.as_text().splitlines() if " while(" in line]
    assert loops
    assert all("known_trip_count" in line for line in loops)
    assert " conditional(" not in program.as_text()


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend(), tp.Concat()])
@pytest.mark.parametrize("step", [1, 4, 64])
def test_every_loop_has_a_known_number_of_turns(stitch, step):
    tiled = tp.tile_subnet(net, (64, 64), stitch, tiles_per_step=step)
    assert_the_host_never_waits(compiled(both_ways(tiled), IMAGE, IMAGE))


def test_so_it_has_on_a_mesh():
    mesh = jax.sharding.Mesh(np.array(devices(2)), ("rows",))
    tiled, rows = tp.tile_subnet(net, (99, 99), mesh_axis="rows"), jax.P(None, "rows")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = compiled(both_ways(tiled), IMAGE, IMAGE, sharding=jax.NamedSharding(mesh, rows))
    assert_the_host_never_waits(program)


@pytest.mark.parametrize(("size", "options"), [(40, {}), (3, {"remainder": "shift"}), (99, {})])
def test_the_gradient_of_any_reducer_needs_no_scatter(size, options):
    x = jax.ShapeDtypeStruct((4, 64 if size < 99 else 8, 8), np.float32)
    padding = "VALID" if options else "SAME"
    assert not traffic(lambda x: tp.pool(jnp.var, x, (size,), 2, padding, **options), x).scatters


@pytest.mark.parametrize(
    ("shape", "dtype", "channel_axis"),
    [((1, 160, 160, 160, 8), "float32", -1), ((1, 8, 2048, 2048), "bfloat16", 1)],
)
def test_no_whole_image_is_copied_into_the_layout_of_a_convolution(shape, dtype, channel_axis):
    def two_layers(x):
        y = convolve(jnp.tanh(convolve(jnp.moveaxis(x, channel_axis, -1))))
        return jnp.moveaxis(y, -1, channel_axis)

    axes, x = np.delete(range(len(shape)), [0, channel_axis]), jax.ShapeDtypeStruct(shape, dtype)
    tiled = tp.tile_subnet(two_layers, memory="32MiB", axes=axes)
    for program in (compiled(tiled, x), compiled(both_ways(tiled), x, x)):
        assert program.memory_analysis().temp_size_in_bytes <= 32 * 2**20


def test_the_default_step_is_that_of_the_device_and_not_of_the_host():
    text = compiled(tp.tile_subnet(jnp.sin, (64, 64), tp.Concat()), IMAGE).as_text()
    assert '"known_trip_count":{"n":"4"}' in text
