from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import tilepool as tp
from tests.helpers import assert_close, noise


def scalar(pool):
    return lambda x: jnp.sin(pool(x * x)).sum()


def in_scan(fn):
    return lambda x: jax.lax.scan(lambda x, _: (x * fn(x), None), x, length=2)[0].sum()


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "hessian": lambda pool: jax.hessian(scalar(pool)),
    "forward over forward": lambda pool: jax.jacfwd(jax.jacfwd(scalar(pool))),
    "grad of grad": lambda pool: jax.grad(lambda x: (jax.grad(scalar(pool))(x) ** 2).sum()),
    "vmap of grad": lambda pool: jax.vmap(jax.grad(scalar(pool)), in_axes=0),
    "grad of inner vmap": lambda pool: jax.grad(scalar(jax.vmap(pool, 0, 1))),
    "checkpoint": lambda pool: jax.grad(jax.checkpoint(scalar(pool))),
    "scan": lambda pool: jax.grad(in_scan(lambda x: pool(x).mean())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("ours", "flax"), [(tp.max_pool, nn.max_pool), (tp.avg_pool, nn.avg_pool)])
def test_transforms_equal_those_of_flax(transform, ours, flax):
    x, options = noise(2, 5, 4, 1), {"window_shape": (3, 2), "strides": (2, 1), "padding": "SAME"}
    actual, expected = (
        jax.jit(TRANSFORMS[transform](partial(pool, **options)))(x) for pool in (ours, flax)
    )
    assert_close(actual, expected)


def test_vmap_over_an_inner_axis_pools_the_right_ones():
    x, pool = noise(6, 3, 4), partial(tp.max_pool, window_shape=(2, 2))
    assert_close(jax.vmap(pool, 1, 1)(x), tp.max_pool(x, 2, axes=(0, 2)))


@pytest.mark.parametrize("pool", [tp.max_pool, tp.avg_pool])
def test_eager_calls_compile_once(pool, compilations):
    def calls():
        pool(noise(2, 9, 9, 3), [3, 3], 2)
        jax.grad(lambda x: pool(x, [3, 3], 2).sum())(noise(2, 9, 9, 3))

    calls()
    compilations.clear()
    calls()
    assert not compilations


def test_the_gradient_of_max_saves_only_small_offsets():
    x = jnp.ones((4, 32, 32, 8))
    _, pullback = jax.vjp(lambda x: tp.max_pool(x, (3, 3), 2, 1), x)
    residuals = [leaf for leaf in jax.tree.leaves(pullback) if leaf.ndim]
    assert {leaf.dtype.name for leaf in residuals} == {"int8"}
    assert sum(leaf.nbytes for leaf in residuals) < 0.2 * x.nbytes


@pytest.mark.parametrize("options", [{}, {"strides": 1, "dilation": 2}])
def test_second_derivatives_keep_the_first_of_tied_maxima(options):
    def cubed(x):
        return (tp.max_pool(x, (2,), **options)[0] ** 3).sum()

    for hessian in (jax.hessian(cubed), jax.jacrev(jax.grad(cubed))):
        assert_close(jax.jit(hessian)(jnp.ones(4)), jnp.zeros((4, 4)).at[0, 0].set(6))
