"""Steps on arrays of shape (batch, *lengths, 2), spelled so that they hold in any rank."""

import functools

import jax
import jax.numpy as jnp


def space(x):
    return tuple(range(1, x.ndim - 1))


def each(x, length):
    """One entry for each tiled axis."""
    return (length,) * (x.ndim - 2)


def padded(x, mode, low=2, high=1):
    return jnp.pad(x, [(0, 0), *each(x, (low, high)), (0, 0)], mode)


def sliced(x, *ends):
    return x[:, *each(x, slice(*ends))]


def whole_blocks(x, size):
    return x[:, *(slice(x.shape[axis] // size * size) for axis in space(x))]


def resized_to(x, lengths, method, **options):
    return jax.image.resize(x, (len(x), *lengths, 2), method, **options)


def rows(x, vector):
    """A vector shaped to broadcast along the first tiled axis."""
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def tokens(x):
    return x.reshape(len(x), -1, 2)


def repeated(x, times):
    return functools.reduce(lambda x, axis: x.repeat(times, axis), space(x), x)
