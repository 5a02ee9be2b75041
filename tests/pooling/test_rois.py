import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import tilepool as tp
from tests.helpers import (
    assert_close,
    assert_same_both_ways,
    convolve,
    noise,
    value_and_pullback,
    working_memory,
)
from tests.pooling import reference

both = pytest.mark.parametrize("pool", [tp.roi_align, tp.roi_pool])
X, BOXES = (
    noise(2, 9, 11, 3),
    np.float32([[[1, 2], [7.5, 6]], [[-2, 5], [4, 14]], [[3, 3], [3, 3]]]),
)
IMAGES = np.array([1, 0, 1])


def drawn_boxes(lengths, count, seed=0):
    """Some are empty, some inside out, and some partly or wholly outside. All are in eighths."""
    rng = np.random.default_rng(seed)
    low = rng.uniform(-0.5, 1.2, (count, len(lengths))) * lengths
    sizes = rng.uniform(0, 1.3, low.shape) * lengths * rng.choice([0, 1, 1, 1, -0.2], (count, 1))
    return np.float32(np.round(8 * np.stack([low, low + sizes], 1)) / 8)


def align_matrix(low, high, length, bins, samples, aligned):
    """The weight of each pixel in each bin, along one axis."""
    size = (high - low if aligned else max(high - low, 1)) / bins
    samples, matrix = samples or math.ceil(size), np.zeros((bins, length))
    for i, j in itertools.product(range(bins), range(samples)):
        place = low - aligned / 2 + (i + (j + 0.5) / samples) * size
        if -1 <= place <= length:
            matrix[i] += (1 - abs(np.arange(length) - np.clip(place, 0, length - 1))).clip(0)
    return matrix / max(samples, 1)


def plain_align(x, boxes, images, bins, samples, aligned):
    results = []
    for (lows, highs), image in zip(boxes.tolist(), images, strict=True):
        y = x[image]
        for axis, along in enumerate(zip(lows, highs, x.shape[1:-1], bins, strict=True)):
            matrix = np.float32(align_matrix(*along, samples, aligned))
            y = jnp.moveaxis(jnp.tensordot(matrix, y, (1, axis)), 0, axis)
        results.append(y)
    return jnp.stack(results)


def plain_pool(x, boxes, images, bins, cotangent):
    y, gradient = np.zeros_like(cotangent), np.zeros_like(x)
    for box, *cell, channel in np.ndindex(y.shape):
        first, last = np.trunc(boxes[box] + np.copysign(0.5, boxes[box]))
        size = np.maximum(last - first + 1, 1) / np.float32(bins)
        ends = np.floor(np.float32(cell) * size), np.ceil((np.float32(cell) + 1) * size)
        ranges = map(range, *((first + end).clip(0, x.shape[1:-1]).astype(int) for end in ends))
        if places := [(images[box], *i, channel) for i in itertools.product(*ranges)]:
            winner = places[np.argmax([x[i] for i in places])]
            y[box, *cell, channel] = x[winner]
            gradient[winner] += cotangent[box, *cell, channel]
    return y, (gradient,)


@pytest.fixture(params=["cpu", "accelerator"])
def backend(request):
    if request.param == "accelerator":
        request.getfixturevalue("default_branches")


@pytest.mark.parametrize(
    ("lengths", "bins", "samples", "aligned"),
    [((13,), (4,), 3, True), ((9, 11), (2, 4), None, True), ((5, 6, 7), (2, 1, 2), 2, False)],
)
def test_align_equals_a_plain_loop(lengths, bins, samples, aligned, backend):
    x, boxes, images = noise(2, *lengths, 2), drawn_boxes(lengths, 12), np.arange(12) % 2
    options = {"batch_index": images, "samples": samples, "aligned": aligned, "scale": 0.25}
    assert_close(
        value_and_pullback(lambda x: tp.roi_align(x, 4 * boxes, bins, **options), x),
        value_and_pullback(lambda x: plain_align(x, boxes, images, bins, samples, aligned), x),
    )


@pytest.mark.parametrize(
    ("lengths", "bins"), [((90,), (7,)), ((9, 11), (3, 4)), ((5, 6, 7), (2, 1, 3))]
)
def test_pool_equals_a_plain_loop_with_ties_and_nan(lengths, bins, backend):
    x = reference.with_ties((2, *lengths, 2), 0, [np.nan, -np.inf])
    boxes, images = drawn_boxes(lengths, 30), np.arange(30) % 2
    actual = value_and_pullback(lambda x: tp.roi_pool(x, boxes, bins, batch_index=images), x)
    assert_close(actual, plain_pool(x, boxes, images, bins, noise(30, *bins, 2, seed=7)))


@both
def test_boxes_in_several_blocks_give_what_each_does_alone(pool):
    x, boxes = noise(12, 12, 1500), drawn_boxes((12, 12), 23)
    together = value_and_pullback(lambda x: pool(x, boxes, (3, 3)), x)
    alone = jax.vmap(lambda x, box: pool(x, box[None], (3, 3))[0], (None, 0))
    assert_close(together, value_and_pullback(lambda x: alone(x, boxes), x))


@both
def test_other_layouts_and_orders_of_axes_agree(pool):
    expected = pool(X, BOXES, (2, 3), batch_index=IMAGES)
    first = pool(
        X.transpose(0, 3, 1, 2), BOXES.tolist(), (3, 2), batch_index=[1, -2, 1], axes=(3, 2)
    )
    assert_close(first.transpose(0, 2, 3, 1), expected)
    assert_close(pool(X, BOXES, (2, 3))[np.arange(3), IMAGES], expected)


@both
def test_derivatives_hold_to_second_order(pool, x64):
    x = np.random.default_rng(0).permutation(X.size).reshape(X.shape) / 50
    pooled = jax.jit(lambda x: jnp.sin(pool(x, BOXES, (2, 2), batch_index=IMAGES)))
    check_grads(pooled, (x,), order=1, eps=1e-6)
    check_grads(jax.jit(jax.grad(lambda x: pooled(x).sum())), (x,), 1, ["fwd"], eps=1e-6)


@both
def test_boxes_can_be_split_over_devices(pool):
    boxes, mesh = drawn_boxes((9, 11), 8), jax.sharding.Mesh(np.array(jax.devices()), ("boxes",))
    whole = partial(pool, output_shape=(2, 2))
    split = jax.shard_map(
        whole, mesh=mesh, in_specs=(jax.P(), jax.P("boxes")), out_specs=jax.P("boxes")
    )
    assert_same_both_ways(lambda x: split(x, boxes), lambda x: whole(x, boxes), X[0])


@both
@pytest.mark.parametrize(
    "specs", [(["data"], []), ([], ["data"]), ([None, None, None, "data"], [])]
)
def test_any_operand_can_be_sharded_explicitly(pool, specs):
    x, boxes, images = noise(4, 9, 11, 4), drawn_boxes((9, 11), 8), np.arange(8) % 4
    pooled = partial(pool, output_shape=(2, 2), batch_index=images)
    gradient = jax.jit(jax.value_and_grad(lambda x, boxes: jnp.sin(pooled(x, boxes)).sum()))
    expected = gradient(x, boxes)
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        actual = gradient(*jax.device_put((x, boxes), tuple(jax.P(*spec) for spec in specs)))
    assert_close(actual, expected)


@both
@pytest.mark.parametrize("images", [None, 1])
def test_the_batch_and_the_boxes_can_be_symbolic(pool, images):
    pooled = jax.jit(partial(pool, output_shape=(2, 2), batch_index=images))
    types = jax.export.symbolic_args_specs((X, BOXES), ("batch, ...", "count, ..."))
    assert_close(jax.export.export(pooled)(*types).call(X, BOXES), pooled(X, BOXES))


def test_a_refusal_names_the_function_and_does_not_offer_a_halo():
    x = jax.ShapeDtypeStruct((1000, 1000, 8), np.float32)
    with pytest.raises(tp.NotLocalError, match=r"in roi_pool at test_rois") as caught:
        tp.plan_tiles(lambda x: tp.roi_pool(jnp.sin(x), BOXES, (2, 2)), x, memory="1MiB")
    assert "halo" not in str(caught.value)


@pytest.mark.parametrize("pool", [tp.roi_align, partial(tp.roi_align, samples=None), tp.roi_pool])
def test_a_tiled_backbone_feeds_the_boxes(pool):
    def net(x):
        return pool(convolve(x, stride=2), 4 * BOXES, (2, 2), batch_index=IMAGES, scale=0.5)

    assert_same_both_ways(tp.tile_subnet(net, (16, 16)), net, noise(2, 36, 44, 2))


@both
def test_no_boxes_and_half_precision(pool):
    y, (gradient,) = value_and_pullback(lambda x: pool(x, [], (2, 2), batch_index=[]), X)
    assert (y.shape, gradient.any()) == ((0, 2, 2, 3), False)
    assert pool(X.astype(jnp.bfloat16), BOXES, (2, 2)).dtype == jnp.bfloat16


@both
def test_a_traced_box_that_is_invalid_gives_nan_and_spares_the_others(pool):
    boxes = np.concatenate([BOXES, [[[0, 0], [np.inf, np.nan]]]])
    y = jax.jit(lambda b, i: pool(X, b, (2, 2), batch_index=i))(boxes, np.array([1, 0, 2, 0]))
    assert np.isnan(y).all((1, 2, 3)).tolist() == [False, False, True, True]


def test_a_nan_that_no_sample_weighs_stays_out():
    x = np.float32([np.nan, 1, 3, np.nan])
    y = tp.roi_align(x, [[[1], [3]], [[-9], [-5]]], (2,), samples=1)
    assert y.tolist() == [[1, 3], [0, 0]]


def test_a_vast_box_costs_what_the_image_does():
    box = [[[-(2.0**20)] * 2, [2.0**20] * 2]]
    assert tp.roi_pool(X[0], box, (1, 1)).ravel().tolist() == X[0].max((0, 1)).tolist()
    y = tp.roi_align(np.ones((9, 11)), box, (1, 1), samples=None, aligned=False)
    np.testing.assert_allclose(y * 2.0**42, [[[10 * 12]]], 1e-5)


@both
def test_memory_follows_the_output(pool):
    x, boxes = (jax.ShapeDtypeStruct(s, np.float32) for s in [(200, 300, 256), (1000, 2, 2)])
    gradient = jax.grad(lambda x, boxes: jnp.sin(pool(x, boxes, (7, 7))).sum())
    assert working_memory(gradient, x, boxes) < 5 * 4 * 1000 * 7 * 7 * 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": BOXES.reshape(3, 4)}, r"shape \(count, 2, 2\)(.|\n)*reshape\(-1, 2, 2\)"),
        ({"boxes": BOXES * np.float32([1, np.nan, 1])[:, None, None]}, r"boxes\[1\] is not finite"),
        ({"batch_index": [0, 2, 1]}, "holds 2, but x has 2 images"),
        ({"batch_index": [0, 1]}, "there are 3 boxes"),
        ({"batch_index": [0.0, 1.0, 1.0]}, "must hold integers"),
        ({"batch_index": IMAGES, "axes": (0, 1)}, "that axis is pooled"),
        ({"scale": 0}, "must be positive"),
        ({"samples": -1}, "samples=None"),
    ],
)
def test_bad_arguments_say_how_to_repair_them(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tp.roi_align(**{"x": X, "boxes": BOXES, "output_shape": (2, 2), **options})
