"""Elementwise steps before a pooling, whose gradient is zero wherever their result goes unused.

JAX multiplies a zero cotangent by the slope, which gives NaN at a NaN or an infinity that no
window reads.
"""

import jax
import jax.numpy as jnp
from jax import Array

from tilepool.xla.linear import linear


def _product_or_zero(change: Array, slope: Array) -> Array:
    return jnp.where(change == 0, 0, change * slope)


def _scaled(tangent: Array, slope: Array) -> Array:
    return linear(_product_or_zero, _product_or_zero, tangent, slope)


@jax.custom_jvp
def square(x: Array) -> Array:
    return x * x


@square.defjvp
def _square_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return square(*primals), _scaled(*tangents, 2 * primals[0])


def magnitude(x: Array) -> Array:
    """`abs(x)`, with no slope at zero."""
    if jnp.iscomplexobj(x):
        return _modulus(x)
    # The sign of NaN is NaN. Any finite slope there keeps a zero cotangent zero, at no cost.
    return x * jnp.sign(jnp.where(x == x, x, 1))


@jax.custom_jvp
def _modulus(z: Array) -> Array:
    return jnp.abs(z)


@_modulus.defjvp
def _modulus_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    size = _modulus(*primals)
    direction = primals[0] / jnp.where(size == 0, 1, size).astype(primals[0].dtype)
    return size, _scaled(*tangents, direction.conj()).real
