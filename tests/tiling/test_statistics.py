import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, assert_tiles_exactly, convolve, noise, working_memory

X = noise(2, 21, 26, 2)
NETS = {
    "minimum": (lambda x: convolve(x - convolve(x).min((1, 2), keepdims=True)), 2),
    "variance alone": (lambda x: convolve(x, stride=2).var((1, 2)), 1),
    "independent": (lambda x: x * convolve(x).max() + x.mean() + jnp.sin(x).sum(), 2),
    "rows": (lambda x: convolve(x - convolve(x).mean(2, keepdims=True)), 2),
    "rows alone": (lambda x: convolve(x).max(1), 1),
    "flattened": (lambda x: convolve(x).reshape(2, -1, 2).mean(1), 1),
    "softmax": (lambda x: jax.nn.softmax(convolve(x), (1, 2)), 3),
    "masked": (lambda x: x - x.mean(where=x > 0) * (x > 2).any(), 2),
    "counted": (lambda x: (x * (ones := jnp.ones_like(x))).sum() / ones.sum(), 1),
    "image and loss": (lambda x: (y := convolve(x), (y**2).mean()), 1),
    "global pool": (lambda x: tp.adaptive_avg_pool(convolve(x), (1, 1)), 1),
    "in a loop": (
        lambda x: jax.lax.fori_loop(0, 2, jax.checkpoint(lambda _, x: convolve(x - x.mean())), x),
        3,
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_statistics_are_those_of_the_whole_image_in_the_fewest_passes(name):
    net, passes = NETS[name]
    assert_tiles_exactly(net, X, (11, 12))
    stages = tp.plan_tiles(net, X, (11, 12)).stages
    assert sum(max(stage.grid_shape) > 1 for stage in stages) == passes


def test_the_mean_is_the_images_and_not_the_tiles():
    centred = tp.tile_subnet(lambda x: x - x.mean(), (2,))
    assert centred(jnp.array([0.0, 2, 10, 12])).tolist() == [-6, -4, 4, 6]


def test_ties_across_tiles_share_the_gradient_equally():
    x = np.float32([3, 3, 1, 2, 0, 3, 1, 2, 1])
    assert_tiles_exactly(lambda x: x / x.max(), x, (4,))


def test_integer_statistics_are_exact():
    def net(x):
        return x.max() - x, x.min(), x.sum(), (x > 0).all()

    x = np.arange(3, 250, dtype=np.uint8)
    assert_close(tp.tile_subnet(net, (10,))(x), net(jnp.asarray(x)), 0)


def test_float32_statistics_stay_accurate_over_a_hundred_million_pixels():
    row = 100 + noise(10_000)
    moments = tp.tile_subnet(lambda t: ((v := t[0] + t[1]).mean(), v.var()), (1000, 1000))
    halves = np.broadcast_to(row / 2, (10_000, 10_000))
    mean, variance = jax.jit(lambda x: moments((x, x)))(halves)
    np.testing.assert_allclose(
        [mean, variance], [row.mean(dtype=float), row.var(dtype=float)], 1e-5
    )


def test_a_final_pooling_costs_what_the_trunk_does():
    trunk, head = (
        tp.plan_tiles(f, X, (8, 8)) for f in (convolve, lambda x: convolve(x).mean((1, 2)))
    )
    assert (head.passes, head.stages[0].starts, head.output_shape) == (1, trunk.starts, (2, 2))


def test_gradients_through_statistics_keep_no_activations():
    def net(x):
        wide = convolve(x.repeat(16, -1))
        return jnp.tanh(wide - wide.mean((1, 2), keepdims=True)).mean()

    x = jax.ShapeDtypeStruct((1, 2048, 2048, 1), np.float32)
    assert (
        working_memory(jax.grad(tp.tile_subnet(net, (64, 64), tiles_per_step=1)), x)
        < 2 * 4 * x.size
    )


def test_the_inputs_gradient_through_many_passes_keeps_to_a_budget_that_stores_no_image():
    def net(x):
        for _ in range(7):
            x = convolve(x - x.mean())
        return (x**2).mean()

    x = jax.ShapeDtypeStruct((1, 2048, 2048, 1), np.float32)
    assert working_memory(jax.grad(tp.tile_subnet(net, memory=2 * x.size)), x) <= 2 * x.size


def test_statistics_work_under_composed_transforms():
    def net(x, w):
        return jnp.sin(w * (x - x.mean()) / x.max()).sum()

    def transformed(fn):
        return jax.jit(jax.vmap(jax.hessian(fn, (0, 1)), (0, None)))(noise(2, 7), 0.7)

    assert_close(transformed(tp.tile_subnet(net, (3,))), transformed(net))
