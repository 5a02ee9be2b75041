import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import tilepool as tp
from tests.helpers import (
    assert_close,
    convolve,
    in_two_processes,
    noise,
    value_and_pullback,
    working_memory,
)
from tests.pooling.test_family import FAMILY

COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
STITCHES = {
    "exact": tp.Exact(),
    "trusted": tp.Exact(4, 2),
    "blend": tp.Blend(),
    "concat": tp.Concat(edge="crop"),
}
KINDS = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}


def mesh_of(kind, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (KINDS[kind],) * len(sizes))


def collectives(fn, *args):
    return collectives_in(jax.jit(fn).lower(*args).compile())


def collectives_in(program):
    return set(re.findall(f" ({COLLECTIVES})(?:-start)?\\(", program.as_text()))


def net(x, w):
    return convolve(convolve(jnp.tanh(x @ w)), stride=2)


def normalised(x, w):
    y = tp.max_pool(convolve(jnp.tanh(x @ w)), (3, 3), 2, "SAME")
    return convolve(y - y.mean((1, 2), keepdims=True)), y.max((1, 2))


@functools.cache
def on_one_device(stitch, height):
    tiled = tp.tile_subnet(net, (12, 14), STITCHES[stitch])
    return jax.device_get(value_and_pullback(tiled, noise(1, height, 20, 2), noise(2, 2)))


@pytest.mark.parametrize(
    ("kind", "height"), [("explicit", 56), ("automatic", 56), ("explicit", 45)]
)
@pytest.mark.parametrize("stitch", STITCHES)
def test_split_images_equal_whole_ones_and_stay_split(kind, height, stitch):
    x, w, expected = noise(1, height, 20, 2), noise(2, 2), on_one_device(stitch, height)
    tiled = tp.tile_subnet(net, (12, 14), STITCHES[stitch], mesh_axis="rows")
    with jax.set_mesh(mesh_of(kind, rows=4)):
        x = jax.device_put(x, P(None, "rows")) if height % 4 == 0 else x
        program = jax.jit(functools.partial(both_ways, tiled)).lower(x, w).compile()
        actual = program(x, w)
    if height % 4 == 0:  # Halos go to the neighbours, and only the weight's gradient to all.
        assert collectives_in(program) == {"collective-permute", "all-reduce"}
        summed = " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", program.as_text()))
        assert set(re.findall(r"\w+\[.*?\]", summed)) == {"f32[2,2]"}
    assert_close(actual, expected)
    assert actual[0].addressable_shards[0].data.shape[1] == (7 if height == 56 else 23)


def both_ways(fn, *args):
    y, pullback = jax.vjp(fn, *args)
    return y, pullback(jax.tree.map(lambda v: jnp.zeros_like(v) + noise(*v.shape, seed=7), y))


def pulled_back(fn, *args):
    """`value_and_pullback` for explicit meshes, where a cotangent needs its output's sharding."""
    return jax.jit(functools.partial(both_ways, fn))(*args)


@pytest.mark.parametrize("kind", KINDS)
def test_statistics_and_closed_over_weights_sum_across_devices(kind):
    def tiled(x, w):
        return tp.tile_subnet(lambda t: normalised(t, w), (64, 14), mesh_axis="rows")(x)

    x, w = noise(2, 48, 20, 2), noise(2, 2)
    expected = value_and_pullback(normalised, x, w)
    with jax.set_mesh(mesh_of(kind, batch=2, rows=2)):
        assert_close(pulled_back(tiled, jax.device_put(x, P("batch", "rows")), w), expected)


def test_keys_and_aux_do_not_depend_on_the_mesh():
    def noisy(tile, key):
        return tile + jax.random.normal(key, tile.shape), (tile.sum(), tile.sum() > 0)

    x, key = noise(40), jax.random.key(0)
    expected = tp.tile_subnet(noisy, (6,), tp.Blend(), has_aux=True)(x, key)
    with jax.set_mesh(mesh_of("explicit", rows=4)):
        assert_close(
            tp.tile_subnet(noisy, (6,), tp.Blend(), has_aux=True, mesh_axis="rows")(x, key),
            expected,
        )


def test_a_shard_too_thin_for_its_halo_is_told_how_many_devices_work():
    tiled = tp.tile_subnet(lambda x: convolve(x, 15), (20,), tp.Exact(7, 1), mesh_axis="rows")
    x = noise(1, 24, 1)
    with (
        jax.set_mesh(mesh_of("explicit", rows=4)),
        pytest.raises(ValueError, match="mesh axis of 3 devices"),
    ):
        tiled(x)
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()[:3]), ("rows",))):
        y = tiled(x)
    assert_close(y, convolve(x, 15))


def test_exact_tiling_reads_beyond_the_next_shard():
    x = noise(1, 24, 1)
    with jax.set_mesh(mesh_of("explicit", rows=4)):
        y = tp.tile_subnet(lambda x: convolve(x, 15), (20,), mesh_axis="rows")(x)
    assert_close(y, convolve(x, 15))


def convolved(x, kernel):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


@pytest.mark.parametrize("stitch", STITCHES)
def test_weights_that_live_on_the_mesh_are_trained(stitch):
    def trained(x, kernel, closed_over, mesh_axis):
        def loss(kernel):
            fn = (lambda tile: convolved(tile, kernel)) if closed_over else convolved
            tiled = tp.tile_subnet(fn, (12, 14), STITCHES[stitch], mesh_axis=mesh_axis)
            return (tiled(x, *[kernel] * (not closed_over)) ** 2).mean()

        return kernel - jax.grad(loss)(kernel)

    x, kernel = noise(2, 48, 20, 2), noise(3, 3, 2, 2)
    step = jax.jit(trained, static_argnums=(2, 3))
    expected = step(x, kernel, False, None)
    with jax.set_mesh(mesh_of("explicit", batch=2, rows=2)):
        for spec, mesh_axis in (P("batch", "rows"), "rows"), (P("batch"), None):
            operands = jax.device_put(x, spec), jax.device_put(kernel, P())
            for closed_over in False, True:
                assert_close(step(*operands, closed_over, mesh_axis), expected)


@pytest.mark.parametrize("height", [2048, 2044])
def test_stored_values_stay_split_whatever_their_length(height):
    def loss(x):
        x = convolve(x.repeat(8, -1), 4, 3, "VALID")
        for _ in range(3):
            x = convolve(jnp.tanh(x - x.mean()), padding="VALID")
        return x.mean()

    budget, options = 32 * 2**20, {"mesh_axis": "rows"}
    with jax.set_mesh(mesh_of("explicit", rows=4)):
        x = jax.ShapeDtypeStruct((1, height, 2048, 2), "f4", sharding=P(None, "rows"))
        plan = tp.plan_tiles(loss, x, memory=budget, **options)
        assert max(stage.bytes_stored for stage in plan.stages) > budget / 2
        assert working_memory(tp.tile_subnet(loss, memory=budget, **options), x) <= budget


def test_an_image_that_is_split_without_mesh_axis_is_pointed_to_it():
    with (
        jax.set_mesh(mesh_of("explicit", rows=4)),
        pytest.raises(ValueError, match="mesh_axis='rows'"),
    ):
        tp.tile_subnet(jnp.sin, (4,))(jax.device_put(noise(16), P("rows")))


BATCH_WISE = {
    "pooling": lambda x: [
        tp.max_pool(x, (3, 3), 2, 1),
        tp.avg_pool(x, (3, 2), remainder="shift", where=x > 0),
        *(f(x) for name, f in FAMILY.items() if name != "drawn"),
    ],
    "drawn": FAMILY["drawn"],
    "tiling": lambda x: [
        tp.tile_subnet(net, (12, 14), stitch)(x, np.eye(2, dtype="f4"))
        for stitch in STITCHES.values()
    ],
    "statistics": lambda x: tp.tile_subnet(normalised, (14, 14))(x, np.eye(2, dtype="f4")),
}


@pytest.mark.parametrize("name", BATCH_WISE)
def test_a_sharded_batch_needs_no_communication_and_works_inside_a_users_shard_map(name):
    fn, x = BATCH_WISE[name], noise(4, 17, 20, 2)
    expected = value_and_pullback(fn, x)
    with jax.set_mesh(mesh_of("explicit", batch=4)):
        sharded = jax.device_put(x, P("batch"))
        program = jax.jit(functools.partial(both_ways, fn)).lower(sharded).compile()
        assert not collectives_in(program)
        assert_close(program(sharded), expected)
    if name == "drawn":  # There each shard draws from the same key.
        expected = value_and_pullback(jax.vmap(lambda image: fn(image[None])[0]), x)
    with jax.set_mesh(mesh_of("automatic", batch=4)):
        assert not collectives(fn, jax.device_put(x, P("batch")))
        mapped = jax.shard_map(fn, in_specs=P("batch"), out_specs=P("batch"))
        assert_close(value_and_pullback(mapped, x), expected)


def test_inputs_of_which_only_some_vary_inside_a_shard_map():
    def centred(pair):
        return pair[0] * (pair[1] - pair[1].mean()) - pair[0].max()

    def run(fn):
        mapped = jax.shard_map(fn, in_specs=((P("batch"), P()),), out_specs=P("batch"))
        return value_and_pullback(mapped, (noise(4, 9), noise(1, 9, seed=1)))

    with jax.set_mesh(mesh_of("automatic", batch=4)):
        assert_close(run(tp.tile_subnet(centred, 4, axes=1)), run(centred))


def test_the_cluster_script_runs_across_two_processes():
    arguments = ["examples/cluster.py", "--size=256", "--memory=1MiB", "--check", "--processes=2"]
    outputs = in_two_processes(lambda at, i: [*arguments, f"--coordinator={at}", f"--process={i}"])
    assert all("equal the untiled" in output for output in outputs)


@pytest.mark.parametrize("pool", [tp.max_pool, tp.avg_pool, tp.lp_pool, tp.median_pool])
def test_long_rows_are_pooled_both_ways_with_the_batch_or_the_channels_sharded(pool):
    def run(x):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(pool(x, (3, 3), 2, 1)).sum()))(x)

    x = noise(4, 6, 8, 32)
    expected = run(x)
    with jax.set_mesh(mesh_of("explicit", batch=4)):
        for spec in P("batch"), P(None, None, None, "batch"):
            assert_close(run(jax.device_put(x, spec)), expected)
