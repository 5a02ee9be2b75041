"""Any network is tiled exactly or refused, and the halo that is found is tight."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tilepool as tp
from tests.helpers import assert_close, convolve, noise, value_and_pullback
from tests.tiling.zoo import resized


def padded(x, mode, low=2, high=1):
    return jnp.pad(x, ((0, 0), (low, high), (0, 0)), mode)


def whole_blocks(x, size):
    return x[:, : x.shape[1] // size * size]


def skip_around(x):
    inner = convolve(tp.avg_pool(x, (3,), 2, "SAME")).repeat(2, 1)
    return x + inner[:, : x.shape[1]]


# In each of these, every output depends on all that it reads, so the Jacobian shows the halo.
DENSE = [
    convolve,
    jnp.tanh,
    functools.partial(convolve, size=4, stride=2),
    functools.partial(convolve, size=3, stride=3, padding=(1, 1)),
    functools.partial(convolve, size=3, rhs_dilation=2),
    functools.partial(convolve, size=3, padding=(2, 0)),
    functools.partial(convolve, size=3, padding=(1, 2), lhs_dilation=2),
    lambda x: convolve(padded(x, "reflect", 2, 2), 5, padding="VALID"),
    lambda x: nn.avg_pool(x, (3,), (2,), "SAME", count_include_pad=False),
    lambda x: tp.avg_pool(x, (3,), 2, 1, remainder="partial"),
    lambda x: tp.blur_pool(x, (3,), 2),
    lambda x: x.repeat(2, 1),
    lambda x: resized(x, 2, "linear"),
    lambda x: resized(x, 2, "cubic"),
    skip_around,
]
LOCAL = [
    *DENSE,
    functools.partial(convolve, size=4, padding="VALID"),
    functools.partial(convolve, size=2, padding=(3, -1)),
    lambda x: padded(x, "edge"),
    lambda x: padded(x, "symmetric", 3, 0),
    lambda x: padded(x[:, 2:-3], "constant"),
    lambda x: x[:, 1::2],
    lambda x: x[:, 1:] - x[:, :-1],
    lambda x: jnp.concatenate([jnp.ones((1, 2, 2)), x], 1),
    lambda x: tp.sum_pool(x, (3,), 2, remainder="shift"),
    lambda x: tp.sum_pool(x, (4,), 3, remainder="center"),
    lambda x: tp.sum_pool(x, (3,), 2, [(1, -2)], remainder="partial"),
    lambda x: tp.lp_pool(x, (2,), 1, dilation=3),
    lambda x: tp.pool(jnp.mean, x, (3,), 2, "SAME", where=x > -9),
    lambda x: resized(x, 3, "nearest"),
    lambda x: resized(whole_blocks(x, 2), 0.5, "nearest"),
    lambda x: resized(whole_blocks(x, 2), 0.5, "linear"),
    lambda x: whole_blocks(x, 3).reshape(1, -1, 3, 2)[:, :, ::-1].cumsum(2).reshape(1, -1, 2),
    lambda x: x.reshape(1, -1, 1).repeat(2, 2),
    lambda x: x.at[..., 0].add(x[..., 1]).T.T[..., ::-1],
    lambda x: jax.lax.cond(noise(1)[0] > 0, convolve, jnp.sin, x),
    lambda x: jax.lax.fori_loop(0, 2, lambda _, x: convolve(x), x),
    jax.checkpoint(jax.jit(convolve)),
    lambda x: x - x.mean(1, keepdims=True),
    lambda x: x / convolve(jnp.ones_like(x) * 1.5, padding=(1, 1)).clip(1),
]
# Each with what its refusal says.
NOT_LOCAL = {
    "attention": (lambda x: nn.softmax(x @ x.mT) @ x, "dot_general .* mixes every position"),
    "fft": (lambda x: jnp.fft.fft(x, axis=1).real, "fft .* mixes"),
    "cumsum": (lambda x: x.cumsum(1), "cumsum .* mixes"),
    "sort": (lambda x: x.sort(1), "sort .* mixes"),
    "flip": (lambda x: x[:, ::-1], "a flip .* mixes"),
    "roll": (lambda x: jnp.roll(x, 1, 1), ""),
    "wrap": (lambda x: padded(x, "wrap"), "wraps around"),
    "position": (lambda x: x + jnp.arange(x.shape[1])[:, None], "depend on the position"),
    "table": (lambda x: x + np.arange(x.shape[1], dtype="f4")[:, None], "depend on the position"),
    "size": (lambda x: x / x.shape[1], "depends on the image's size"),
    "size by counting": (lambda x: x / jnp.ones(x.shape[1]).sum(), "depends on the image's size"),
    "first pixel": (lambda x: x - x[:, :1], "sub .* mixes"),
    "first pixels": (lambda x: x[:, :5], "not the same operation"),
    "first half": (lambda x: x[:, : x.shape[1] // 2], "not the same operation"),
    "halves": (lambda x: whole_blocks(x, 2).reshape(1, 2, -1, 2).sum(1), ""),
    "marked border": (lambda x: x.at[:, 0].set(0), "scatter"),
    "noise": (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "a random draw"),
    "branch on size": (lambda x: x * 2 if x.shape[1] > 40 else x + 2, "not the same operation"),
    "fixed output": (lambda x: jax.image.resize(x, (1, 32, 2), "linear"), "not the same operation"),
    "recurrence": (lambda x: jax.lax.scan(lambda c, v: (c + v, c), x[0, 0] * 0, x[0])[1][None], ""),
    "adaptive": (lambda x: tp.adaptive_avg_pool(x, (8,)), "depend on the image's size"),
    "indices": (lambda x: 1.0 * tp.max_pool_with_indices(x, (2,))[1], "can only feed max_unpool"),
    "drawn": (lambda x: tp.stochastic_pool(x, (2,), key=jax.random.key(0)), "draws at random"),
    "unknown": (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback .* no rule"),
    "argmax": (lambda x: x + x.argmax(1), "argmax .* mixes"),
}


def chain(layers):
    return lambda x: functools.reduce(lambda x, layer: layer(x), layers, x)


def smallest_tile(net, x):
    try:
        return tp.plan_tiles(net, x, (1,)).tile_shape[0]
    except tp.NotLocalError:
        raise
    except ValueError as error:
        return int(re.search(r"works is tile_shape=\((\d+)", str(error))[1])


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_a_refusal_names_the_operation_the_line_and_the_ways_out(name):
    layer, message = NOT_LOCAL[name]
    with pytest.raises(tp.NotLocalError, match=message or None) as caught:
        tp.tile_subnet(layer, (32,))(noise(1, 64, 2))
    assert re.search(r" at test_random_networks.py:\d+ .*Blend\(\)", str(caught.value), re.DOTALL)


@given(
    st.lists(st.sampled_from(LOCAL), min_size=1, max_size=4),
    st.integers(200, 260),
    st.integers(0, 30),
)
def test_local_networks_are_exact(layers, length, spare):
    net, x = chain(layers), noise(1, length, 2)
    tile = smallest_tile(net, x) + spare
    try:
        actual = value_and_pullback(tp.tile_subnet(net, (tile,)), x)
    except tp.NotLocalError:
        # JAX leaves out operations on an axis of length 1, which the smallest tiles can reach.
        assume(False)
    assert_close(actual, value_and_pullback(net, x), 1e-4)


@given(
    st.lists(
        st.sampled_from(LOCAL + 2 * [f for f, _ in NOT_LOCAL.values()]), min_size=2, max_size=3
    ),
    st.integers(20, 99),
)
def test_any_network_is_exact_or_refused(layers, tile):
    net, x = chain(layers), noise(1, 120, 2)
    try:
        actual = jax.jit(tp.tile_subnet(net, (max(tile, smallest_tile(net, x)),)))(x)
    except tp.NotLocalError:
        return
    assert_close(actual, jax.jit(net)(x), 1e-4)


@given(st.lists(st.sampled_from(DENSE), min_size=1, max_size=3), st.integers(0, 5))
def test_the_halo_is_tight_and_can_be_given_back(layers, extra):
    net, x = chain(layers), noise(1, 216 + extra, 2)
    field = tp.receptive_field(net, x)
    (stride,), (halo,), (align,), (size,) = field.stride, field.halo, field.align, field.size
    reads = np.asarray(jax.jit(jax.jacfwd(net))(x)).any((0, 2, 3, 5))
    middle = range(len(reads) // 2, len(reads) // 2 + int(align / stride))
    first, last = (np.array([np.flatnonzero(reads[j])[end] for j in middle]) for end in (0, -1))
    cells = np.array([float(j * stride) for j in middle])
    shown = (
        max(0, (np.floor(cells) - first).max()),
        max(0, (last + 1 - np.ceil(cells + float(stride))).max()),
    )
    assert all(0 <= found - true <= align for found, true in zip(halo, shown, strict=True))
    assert 0 <= size - (last - first + 1).max() <= align
    given_back = tp.tile_subnet(net, (sum(halo) + 4 * align,), tp.Exact(field.halo, field.align))
    assert_close(jax.jit(given_back)(x), jax.jit(net)(x), 1e-4)
