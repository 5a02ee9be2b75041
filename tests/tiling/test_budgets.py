"""`memory=`: what it accepts, that XLA keeps to it, and what it says when it cannot be kept."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import (
    assert_close,
    assert_same_both_ways,
    convolve,
    noise,
    value_and_pullback,
    working_memory,
)
from tests.tiling.layers import EVERY_LAYER
from tilepool.geometry.sizes import parse_bytes
from tilepool.tiling.exact.plans import Problem

X = noise(1, 96, 80, 2)
MIB = 2**20


def image(*lengths, dtype=np.float32):
    return jax.ShapeDtypeStruct((1, *lengths, 2), dtype)


def block(x, seed=0):
    x = convolve(x, seed=seed)
    return nn.gelu((x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True))


def unet(x):
    skip = block(convolve(x.repeat(8, -1)))
    deep = block(block(tp.max_pool(skip, (2, 2)), 1), 2)
    return block(skip + deep.repeat(2, 1).repeat(2, 2), 3)[..., :2]


def residual(x):
    x = x.repeat(16, -1)
    for seed in range(6):
        x += convolve(nn.relu(convolve(x, seed=seed)), seed=seed + 9) / 3
    return x[..., :2]


def around(name):
    def net(x):
        wide = convolve(x.repeat(4, -1))
        return EVERY_LAYER[name](wide.reshape(*x.shape[:-1], 4, 2).sum(-2)).mean()

    return net


NETS = {"unet": unet, "residual": residual}
NETS |= {name: around(name) for name in ["dropout", "median", "odd ratio", "top_k", "unpooled"]}


def loss_of(fn):
    return lambda x: jnp.sin(fn(x).astype(np.float32)).mean()


@pytest.mark.parametrize(
    "memory", [2**24, 2.0**24, np.int64(2**24), "16MiB", " 16 mib ", "16.777216MB"]
)
def test_a_budget_is_bytes_or_a_size_as_people_write_it(memory):
    plan = tp.plan_tiles(residual, image(512, 512), memory=memory)
    assert plan == tp.plan_tiles(residual, image(512, 512), memory=2**24)
    assert 2**23 < plan.memory <= 2**24


@pytest.mark.parametrize("memory", ["lots", "4 GiBs", "", -1, 0, float("nan"), True, (4,)])
def test_a_malformed_budget_is_shown_one_that_works(memory):
    with pytest.raises((TypeError, ValueError), match='"4GiB"'):
        tp.tile_subnet(convolve, memory=memory)


def test_one_of_memory_and_tile_shape_is_needed():
    with pytest.raises(TypeError, match=r'memory="4GiB".*tile_shape=\(512, 512\)'):
        tp.tile_subnet(convolve)
    with pytest.raises(TypeError, match="write memory='4GiB'"):
        tp.tile_subnet(convolve, "4GiB")
    with pytest.raises(TypeError, match="tile_shape is needed"):
        tp.tile_subnet(convolve, stitch=tp.Blend(), memory="4GiB")


@pytest.mark.filterwarnings("ignore:This tiling")
@pytest.mark.parametrize("stitch", [(), ((32, 32), tp.Blend())], ids=["exact", "blend"])
def test_a_budget_that_is_too_small_is_told_one_that_works(stitch):
    with pytest.raises(ValueError, match="too little") as caught:
        tp.tile_subnet(residual, *stitch, memory=1000)(X)
    least = re.findall(r'memory="(.*?)"', str(caught.value))[-1]
    assert jax.eval_shape(tp.tile_subnet(residual, *stitch, memory=least), X).shape == X.shape


def test_a_dear_plan_warns_at_the_users_line_with_a_budget_that_is_cheap():
    def net(x):
        return unet(unet(x))

    with pytest.warns(UserWarning, match=r"does \d+ times") as caught:
        tp.plan_tiles(net, image(1024, 1024), memory="2MiB")
    assert caught[0].filename == __file__
    better = re.search(r'memory="(.*?)"', str(caught[0].message))[1]
    assert tp.plan_tiles(net, image(1024, 1024), memory=better).overhead < 2


def test_a_net_that_fits_is_not_tiled():
    tiled = tp.tile_subnet(unet, memory="1GiB")
    assert tp.plan_tiles(unet, X, memory="1GiB").overhead == 1
    assert "while" not in jax.jit(tiled).lower(X).as_text()


def test_tiles_are_as_short_as_their_number_allows():
    plan = tp.plan_tiles(convolve, image(512), (256,))
    assert (plan.grid_shape, plan.tile_shape) == ((3,), (172,))


def test_more_memory_stores_more_and_recomputes_less():
    little, much = (tp.plan_tiles(unet, image(1024, 1024), memory=m * MIB) for m in (24, 160))
    assert much.overhead < 1.3 < little.overhead
    assert max(s.bytes_stored for s in little.stages) < max(s.bytes_stored for s in much.stages)


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("gradient", [False, True])
def test_xla_keeps_to_the_budget(name, gradient):
    x, budget = image(1500, 1400), (160 if gradient else 48) * MIB
    tiled = tp.tile_subnet(loss_of(NETS[name]), memory=budget)
    assert working_memory(jax.grad(tiled) if gradient else tiled, x) <= budget


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: tp.adaptive_max_pool(x, (16, 16)),
        lambda x: nn.avg_pool(x, (128, 128), (128, 128)),
        lambda x: tp.median_pool(x, (7, 7), 1, "SAME"),
    ],
    ids=["many bins", "long windows", "wide median"],
)
def test_xla_keeps_to_the_budget_around_large_windows(pool):
    tiled = tp.tile_subnet(lambda x: pool(jnp.tanh(convolve(x.repeat(4, -1)))), memory=16 * MIB)
    assert working_memory(tiled, image(1024, 1024)) <= 16 * MIB


def test_a_short_signal_does_not_fit_if_the_matrix_of_its_resize_does_not():
    tiled = tp.tile_subnet(lambda x: jax.image.resize(x, (1, 16000, 2), "linear"), memory=16 * MIB)
    assert working_memory(tiled, image(8000)) <= 16 * MIB


def test_a_batch_under_vmap_shares_the_budget():
    tiled = jax.vmap(tp.tile_subnet(loss_of(residual), memory=32 * MIB))
    assert working_memory(tiled, jax.ShapeDtypeStruct((6, 1, 400, 400, 2), "f4")) <= 32 * MIB


TILINGS = {"exact": (), "blend": ((24, 24), tp.Blend()), "concat": ((24, 24), tp.Concat())}


@pytest.mark.parametrize("name", TILINGS)
def test_gradients_for_each_example_share_the_budget(name):
    tiled = tp.tile_subnet(lambda x, w: residual(x * w), *TILINGS[name], memory=16 * MIB)
    gradients = jax.vmap(jax.grad(lambda w, x: tiled(x, w)[0, 0, 0, 0]), (None, 0))
    x = jax.ShapeDtypeStruct((32, 1, 240, 240, 2), "f4")
    # The output's cotangent is no part of the budget.
    assert working_memory(gradients, noise(2), x) <= 16 * MIB + 4 * x.size


@pytest.mark.parametrize(
    "options",
    [
        {"tile_shape": (9,), "tiles_per_step": 1},
        {"tile_shape": (9,), "tiles_per_step": 4},
        {"tile_shape": (9,), "tiles_per_step": 3, "stitch": tp.Blend()},
        {"tile_shape": (9,), "tiles_per_step": 2, "mesh_axis": "rows"},
    ],
    ids=str,
)
def test_examples_that_run_in_turn_give_what_they_do_side_by_side(options):
    def transformed(**budget):
        tiled = tp.tile_subnet(
            lambda x, w: jnp.sin(convolve(x * w) - x.mean()), **options, **budget
        )
        slopes = jax.grad(lambda x, w: (tiled(x, w) ** 2).sum(), (0, 1))
        each = jax.vmap(jax.vmap(slopes, (1, None)), (None, 0))
        return value_and_pullback(each, noise(1, 3, 38, 2), noise(2, 2))

    with jax.set_mesh(
        jax.sharding.Mesh(np.array(jax.devices()[: 1 + ("mesh_axis" in options)]), ("rows",))
    ):
        assert_close(transformed(memory="1MiB"), transformed())


def test_stages_hold_under_every_transform():
    def net(x, w):
        return jnp.sin(block(block(x * w), 1)).sum()

    def transformed(fn):
        second = jax.jacfwd(jax.grad(fn, 1), 1)
        pushed = jax.jvp(fn, (X, w), (X, w))
        return jax.vmap(second, (0, None))(jnp.stack([X, X**2]), w), pushed

    w, tiled = noise(2), tp.tile_subnet(net, memory="600KiB")
    assert len(tp.plan_tiles(net, X, memory="600KiB", args=[w], gradient=True).stages) > 2
    assert_close(jax.jit(lambda: transformed(tiled))(), jax.jit(lambda: transformed(net))(), 1e-4)


def test_a_net_with_norms_and_skips_is_exact_in_stages():
    assert_same_both_ways(tp.tile_subnet(unet, memory="3MiB"), unet, X)


def test_a_repeated_eager_call_neither_plans_nor_compiles(compilations, monkeypatch):
    tiled = tp.tile_subnet(lambda x, w: block(x @ w), memory="100KiB")
    x, first, second = jax.device_put((X, noise(2, 2), noise(2, 2, seed=1)))
    expected = block(x @ second)
    tiled(x, first)
    compilations.clear()
    monkeypatch.delattr(Problem, "solved")
    actual = tiled(x, second)
    assert not compilations
    assert_close(actual, expected)


def test_the_program_does_not_grow_with_the_number_of_tiles():
    tiled = jax.jit(tp.tile_subnet(block, (32, 32)))
    few, many = (tiled.lower(image(n, n)).as_text().count("\n") for n in (301, 3001))
    assert many < 1.2 * few


def test_a_sum_over_the_image_is_cut_along_the_axes_that_it_removes():
    plan = tp.plan_tiles(lambda x: x.var((0, 1, 2)), image(4096, 4096), memory="4MiB")
    assert plan.overhead < 1.01


@pytest.mark.parametrize(
    "net",
    [
        lambda x: x * jax.random.gamma(jax.random.key(0), abs(x)),
        jax.grad(lambda x: jnp.sin(nn.max_pool(x, (9, 9), padding="SAME")).sum()),
    ],
)
@pytest.mark.filterwarnings("ignore:This tiling")
def test_xla_keeps_to_the_least_budget_that_a_refusal_offers(net):
    with pytest.raises(ValueError, match="The least that works") as caught:
        tp.plan_tiles(net, image(256, 256), memory=1000)
    least = parse_bytes("memory", re.findall(r'memory="(.*?)"', str(caught.value))[-1])
    assert working_memory(tp.tile_subnet(net, memory=least), image(256, 256)) <= least


def test_bfloat16_is_not_widened_as_a_whole():
    x = image(2048, 2048, dtype=jnp.bfloat16)
    assert working_memory(tp.tile_subnet(jnp.sin, (256, 256)), x) <= MIB


def attending(x):
    tokens = convolve(x.repeat(8, -1)).reshape(1, -1, 2, 8)
    return jax.nn.dot_product_attention(tokens, tokens, tokens)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (attending, "dot_general.* needs all of axis"),
        (lambda x: convolve(x).cumsum(1).cumsum(2), "cumsum at"),
        (
            lambda x: x * jax.random.normal(jax.random.key(0, impl="rbg"), x.shape),
            "random_bits in normal at test_budgets.py:.* runs whole",
        ),
        (lambda x: tp.median_pool(x, (400, 400)), "tiles, in which median_pool at .* reads"),
    ],
)
def test_a_refusal_blames_what_takes_the_memory(net, message):
    with pytest.raises(ValueError, match=message) as caught:
        tp.plan_tiles(
            net, image(512, 512), memory="1MiB", axes=None if net is attending else (1, 2)
        )
    sizes = [parse_bytes("size", s) for s in re.findall(r"[\d.]+[KMG]iB", str(caught.value))]
    assert max(sizes) == sizes[-1]


@pytest.mark.parametrize("side", [64, 96, 256])
@pytest.mark.parametrize("stitch", [(), ((32, 32), tp.Blend())])
def test_the_members_of_an_ensemble_keep_to_one_budget(side, stitch):
    def member(x, seed):
        return jnp.tanh(x @ noise(2, 48, seed=seed)) @ noise(48, 2, seed=seed)

    def ensemble(x):
        return sum(member(convolve(x, seed=seed), seed) for seed in range(6))

    x = noise(1, side, side, 2)
    tiled = tp.tile_subnet(ensemble, *stitch, memory="3MiB")
    assert working_memory(tiled, x) <= 3 * 2**20
    if not stitch:
        assert_close(tiled(x), ensemble(x))


def test_sorting_a_small_sample_does_not_make_the_image_be_stored():
    def stretched(x):
        y = convolve(jnp.tanh(convolve(x.repeat(8, -1), 5)), 5)[..., :2]
        return y / jnp.percentile(abs(y[:, ::16, ::16]), 99)

    x = jax.ShapeDtypeStruct((1, 2048, 2048, 2), np.float32)
    assert tp.plan_tiles(stretched, x, memory="16MiB").overhead < 3.3
