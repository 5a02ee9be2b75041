"""What holds under every stitch: pytrees, arguments, keys, transforms, plans and errors."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, convolve, noise, value_and_pullback

STITCHES = {
    "exact": tp.Exact(),
    "trusted": tp.Exact(0, 2),
    "blend": tp.Blend(),
    "concat": tp.Concat(edge="crop"),
}
every_stitch = pytest.mark.parametrize("stitch", STITCHES.values(), ids=STITCHES)
independent = pytest.mark.parametrize("stitch", [tp.Blend(0), tp.Concat()], ids=["blend", "concat"])


@every_stitch
def test_pytrees_at_several_resolutions_with_shared_arguments(stitch):
    def net(x, gain, *, offset, mode):
        assert mode == "train"
        coarse = x["coarse"] * gain + tp.avg_pool(x["fine"], (2, 2))
        return coarse.astype(jnp.bfloat16), [jnp.sin(x["fine"] + offset)]

    def call(fn):
        return lambda x, gain, offset: fn(x, gain, offset=offset, mode="train")

    args = {"fine": noise(10, 14, 2), "coarse": noise(5, 7, 1)}, noise(2), np.float32(0.5)
    actual, expected = (
        value_and_pullback(call(fn), *args) for fn in (tp.tile_subnet(net, (4, 6), stitch), net)
    )
    assert_close(actual[0], expected[0])
    # Under Blend each tile's share of a bfloat16 cotangent is rounded by itself.
    assert_close(actual[1], expected[1], 1e-2 if stitch == tp.Blend() else 1e-5)


@every_stitch
def test_a_result_in_a_float_that_has_no_zero(stitch):
    x = np.float32([1, 2, 4, 8, 0.5, 16])
    y = tp.tile_subnet(lambda t: t.astype(jnp.float8_e8m0fnu), (2,), stitch)(x)
    assert_close(y, x.astype(jnp.float8_e8m0fnu), 0)


def blockwise(x, w):
    return jnp.sin(tp.max_pool(x * w, (2,)) * w)


def scalar(fn):
    return lambda x, w: (fn(x, w) ** 2).sum()


TRANSFORMS = {
    "hessian": lambda fn: jax.hessian(scalar(fn), (0, 1)),
    "grad of grad": lambda fn: jax.grad(scalar(jax.grad(scalar(fn))), (0, 1)),
    "vmap of grad": lambda fn: lambda x, w: jax.vmap(jax.grad(scalar(fn), 1), (None, 0))(x, w + x),
    "grad of vmap": lambda fn: jax.grad(
        lambda x, w: jax.vmap(fn, (1, None))(jnp.outer(x, x), w).sum(), (0, 1)
    ),
    "checkpoint": lambda fn: jax.grad(scalar(jax.checkpoint(fn)), (0, 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend(0.5)], ids=["exact", "blend"])
def test_a_tiled_function_is_an_ordinary_function(stitch, transform):
    def tiled(x, w):
        return tp.tile_subnet(lambda tile: blockwise(tile, w), (4,), stitch, tiles_per_step=2)(x)

    actual, expected = (
        jax.jit(TRANSFORMS[transform](fn))(noise(10), 0.7) for fn in (tiled, blockwise)
    )
    assert_close(actual, expected)


@every_stitch
def test_one_tiling_inside_another(stitch):
    outer = tp.Exact() if stitch == tp.Exact() else tp.Blend()
    nested = tp.tile_subnet(tp.tile_subnet(blockwise, (4,), stitch), (10,), outer)
    assert_close(*(value_and_pullback(fn, noise(26), 0.7) for fn in (nested, blockwise)))


def test_a_named_vmap_axis_reaches_the_tiles():
    def net(x):
        return x - jax.lax.pmean(x, "batch")

    actual, expected = (
        jax.vmap(fn, axis_name="batch")(noise(3, 9)) for fn in (tp.tile_subnet(net, (4,)), net)
    )
    assert_close(actual, expected)


@every_stitch
def test_export_with_a_symbolic_batch(stitch):
    def net(x):
        wide = tp.max_pool(x, (2, 2)).reshape(x.shape[0], x.shape[1] // 2, -1, 1, 2)
        return jnp.sin(wide[..., 0, :])

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 10, 14, 2"), np.float32)
    exported = jax.export.export(jax.jit(tp.tile_subnet(net, (4, 6), stitch)))(shape)
    x = noise(3, 10, 14, 2)
    assert_close(exported.call(x), net(x))


@pytest.mark.parametrize("stitch", [tp.Blend(0), tp.Concat(), tp.Exact(0, 1)])
def test_keys_are_folded_with_the_tiles_number_whatever_the_step(stitch):
    def net(tile, typed, *, key, rngs):
        return jnp.stack(
            [jax.random.uniform(k, tile.shape[:2]) for k in (typed, key, rngs["a"])], -1
        )

    typed, raw = jax.random.key(1), jax.random.PRNGKey(1)
    draws = [jax.random.uniform(jax.random.fold_in(typed, i), (2, 2)) for i in range(6)]
    expected = jnp.block([draws[:3], draws[3:]])[..., None].repeat(3, -1)
    for step in (1, 4):
        tiled = tp.tile_subnet(net, (2, 2), stitch, tiles_per_step=step)
        assert_close(tiled(jnp.ones((4, 6, 1)), typed, key=raw, rngs={"a": raw}), expected)


def draw(key):
    return jax.random.uniform(key, (2,))


def in_a_scan(key):
    # The key reaches the draw only through the carry, on the second turn.
    def turn(carry, _):
        return (carry[1], carry[1]), draw(carry[0])

    return jax.lax.scan(turn, (jax.random.PRNGKey(9), key), length=2)[1][1]


def in_a_while_loop(key):
    def turn(carry):
        return carry[0] + 1, draw(key)

    return jax.lax.while_loop(lambda carry: carry[0] < 1, turn, (0, jnp.zeros(2)))[1]


DRAWS = {
    "plain": draw,
    "after a split": lambda key: jax.jit(draw)(jax.random.split(key)[1]),
    "in a branch": lambda key: jax.lax.cond(True, draw, lambda _: jnp.zeros(2), key),
    "in a scan": in_a_scan,
    "in a while loop": in_a_while_loop,
    "in another tiling": lambda key: tp.tile_subnet(lambda _, k: draw(k), (2,), tp.Concat())(
        jnp.zeros(2), key
    ),
}


def test_raw_keys_are_folded_wherever_they_lie_and_however_they_reach_a_draw():
    def net(_, keys):
        return {name: DRAWS[name](key[0]) for name, key in keys.items()}

    def keys(key):
        return {name: np.asarray(key)[None] for name in DRAWS}

    key = jax.random.PRNGKey(0)
    actual = jax.jit(lambda x: tp.tile_subnet(net, (2,), tp.Concat())(x, keys(key)))(jnp.zeros(4))
    untiled = jax.jit(net)
    tiles = [untiled(None, keys(jax.random.fold_in(key, i))) for i in range(2)]
    assert_close(actual, jax.tree.map(lambda *draws: np.concatenate(draws), *tiles))


def test_uint32_data_is_not_taken_for_a_key():
    def net(tile, raw, ids, static, *, key):
        noisy = draw(jax.random.fold_in(raw, ids[0])) + draw(jax.random.PRNGKey(ids[1]))
        rewrapped = jax.random.key_data(jax.random.wrap_key_data(key))
        return noisy, ids, rewrapped, tile + int(static[0])

    data = np.uint32([3, 4])
    tiled = tp.tile_subnet(net, (2,), tp.Concat())
    noisy, *others = tiled(np.zeros(4, np.uint32), jax.random.PRNGKey(0), data, data, key=data)
    assert len(set(noisy.tolist())) == 4
    assert [y.tolist() for y in others] == [[3, 4, 3, 4], [3, 4, 3, 4], [3] * 4]


def test_a_named_raw_key_is_folded_for_a_callback_that_hides_its_draw():
    def net(tile, *, key):
        return jax.pure_callback(np.copy, tile, key, vmap_method="sequential")

    key = jax.random.PRNGKey(0)
    seen = tp.tile_subnet(net, (2,), tp.Concat())(np.zeros(4, np.uint32), key=key)
    assert seen.reshape(2, 2).tolist() == [jax.random.fold_in(key, i).tolist() for i in range(2)]


def test_a_key_packed_with_other_data_is_an_error():
    tiled = tp.tile_subnet(lambda _, packed: draw(packed[:2]), (2,), tp.Concat())
    with pytest.raises(TypeError, match=r"from args\[0\], a uint32 array of shape \(3,\)"):
        tiled(jnp.zeros(4), np.uint32([1, 2, 3]))


@pytest.mark.parametrize("raw", [False, True], ids=["typed", "raw"])
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_do_not_depend_on_the_step(impl, raw):
    with jax.default_prng_impl(impl):
        key = jax.random.PRNGKey(0) if raw else jax.random.key(0)
        tiled = tp.tile_subnet(lambda _, key: draw(key), (2,), tp.Concat(), tiles_per_step=2)
        expected = np.concatenate([draw(jax.random.fold_in(key, i)) for i in range(3)])
        assert_close(tiled(jnp.zeros(6), key), expected, 0)


@independent
def test_aux_is_stacked_on_the_grid_and_origins_are_passed(stitch):
    def net(tile, origin):
        return tile, {"origin": origin, "sum": tile.sum()}

    tiled, x = tp.tile_subnet(net, (2, 3), stitch, has_aux=True, pass_origin=True), noise(4, 9)
    _, aux = tiled(x)
    assert aux["origin"].tolist() == [[[i, j] for j in (0, 3, 6)] for i in (0, 2)]
    assert_close(aux["sum"], x.reshape(2, 2, 3, 3).sum((1, 3)))
    assert (jax.grad(lambda x: tiled(x)[1]["sum"].sum())(x) == 1).all()


@every_stitch
def test_filler_tiles_reach_nothing(stitch):
    def loss(x, w):
        return tp.tile_subnet(lambda t: jnp.log(t * w), (2,), stitch, tiles_per_step=4)(x).sum()

    x = 1 + noise(10) ** 2
    assert_close(jax.grad(loss, (0, 1))(x, 2.0), (1 / x, np.float32(5)))


@every_stitch
def test_eager_calls_compile_once_and_see_new_weights(stitch, compilations):
    def call(w):
        tiled = tp.tile_subnet(lambda x: jax.nn.relu(blockwise(x, w)), (4,), stitch)
        assert_close(tiled(noise(12)), jax.nn.relu(blockwise(noise(12), w)))

    call(jnp.array(2.0))
    compilations.clear()
    call(jnp.array(3.0))
    assert not compilations


@every_stitch
def test_the_program_does_not_grow_with_the_number_of_tiles(stitch):
    def operations(n):
        tiled = tp.tile_subnet(convolve, (8, 8), stitch, tiles_per_step=2)
        shape = jax.ShapeDtypeStruct((1, n, n, 1), np.float32)
        return (
            jax.jit(jax.grad(lambda x: tiled(x).sum())).lower(shape).as_text().count("stablehlo.")
        )

    assert operations(800) == operations(80)


@every_stitch
def test_an_error_inside_fn_reaches_the_caller_unchanged(stitch):
    error = KeyError("mine")

    def net(_):
        raise error

    with pytest.raises(KeyError) as caught:
        tp.tile_subnet(net, (4,), stitch)(noise(10))
    assert caught.value is error


@every_stitch
def test_lists_numpy_integers_and_an_empty_batch_are_ordinary_input(stitch):
    tiled = tp.tile_subnet(jnp.negative, np.int64(2), stitch, axes=[-1], tiles_per_step=np.int8(2))
    assert tiled([[1, 2, 3, 4, 5, 6]]).tolist() == [[-1, -2, -3, -4, -5, -6]]
    assert tiled(np.ones((0, 6))).shape == (0, 6)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (noise(8, 8), {"tile_shape": 4}, ValueError, "does not say which axes"),
        (noise(8, 8), {"tile_shape": (0, 4)}, ValueError, "tile_shape"),
        (noise(8, 8), {"tile_shape": (2.5, 4)}, TypeError, "whole numbers"),
        (noise(8, 8), {"axes": (0, 0)}, ValueError, "repeats an axis"),
        (noise(8, 8), {"stitch": tp.Blend}, TypeError, "parentheses"),
        (noise(8, 8), {"tiles_per_step": 0}, ValueError, "tiles_per_step=0"),
        (noise(8, 8), {"fn": jnp.sum}, ValueError, "has_aux"),
        (noise(8, 8), {"fn": lambda t: t[..., None]}, ValueError, "out_axes"),
        (noise(8, 8), {"has_aux": True}, TypeError, "Return a pair"),
        (noise(8, 8), {"mesh_axis": "rows"}, ValueError, "set_mesh"),
        (noise(0, 8), {}, ValueError, "empty along axis 0"),
        ((noise(8, 8), noise(8, 3)), {}, ValueError, r"x\[1\] has length 3 along axis 1"),
        ((noise(9, 8), noise(3, 8)), {}, ValueError, "multiple of 3"),
        ((noise(8, 8), noise(3)), {}, ValueError, "lacks the tiled axes"),
    ],
)
def test_bad_input_is_named(x, options, error, message):
    with pytest.raises(error, match=message):
        tp.tile_subnet(
            **{"fn": lambda t: t, "tile_shape": (4, 4), "stitch": tp.Blend(), **options}
        )(x)


def test_a_plan_describes_the_run_from_shapes_alone():
    def net(x, w):
        return {"half": convolve(x, stride=2) @ w}

    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 21, 30, 2), (2, 5)])
    plan = tp.plan_tiles(
        net, x, (10, 10), args=(w,), finish=lambda block: block.argmax(-1).astype("u1")
    )
    assert (plan.output_shape, plan.output_dtype) == ({"half": (1, 11, 15)}, {"half": np.uint8})
    assert (plan.tile_shape, plan.grid_shape, plan.halo) == ((9, 10), (3, 4), ((1, 0), (0, 1)))
    convolved, multiplied = 2 * 18 * 2, 2 * 2 * 5  # Operations for each output pixel.
    done = 12 * (5 * 5 * convolved + 4 * 4 * multiplied)
    assert plan.overhead == pytest.approx(done / (11 * 15 * (convolved + multiplied)))
    assert str(plan).startswith("TilePlan: 3 x 4 tiles of 9 x 10 over 21 x 30")


@pytest.mark.parametrize("shape", [(50,), (100_000, 100_000), (300, 200, 150)])
def test_a_plan_draws_itself_in_a_small_picture_even_with_a_million_tiles(shape):
    plan = tp.plan_tiles(
        jnp.sin, jax.ShapeDtypeStruct(shape, np.float32), (100,) * len(shape), tp.Blend()
    )
    picture = plan._repr_svg_()
    assert ElementTree.fromstring(picture).findall(".//{*}rect")
    assert len(picture) < 40_000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2},
        {"size": 4, "padding": (3, -1)},
        {"rhs_dilation": 2},
        {"padding": (1, 1), "lhs_dilation": 2},
    ],
)
@pytest.mark.parametrize("shape", [(2, 60, 2), (1, 23, 20, 3), (1, 13, 12, 14, 1)])
def test_weight_gradients_of_every_kind_of_convolution(options, shape):
    def net(x, scale):
        return convolve(x, scale=scale, **options)

    x, rank = noise(*shape), len(shape) - 2
    scale = noise(*[options.get("size", 3)] * rank, shape[-1], shape[-1])
    tiled = tp.tile_subnet(net, (11,) * rank, tiles_per_step=2)
    assert_close(value_and_pullback(tiled, x, scale), value_and_pullback(net, x, scale), 1e-4)
