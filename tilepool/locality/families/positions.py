"""Primitives whose result depends on the position: coordinates and random bits."""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along
from tilepool.graph.nodes import Node
from tilepool.locality.rules import MAKERS, Path, Site, emitter, kept, makes_windows, rule
from tilepool.xla.equations import draws_by_position
from tilepool.xla.internals import threefry2x32_p

MAKERS["iota"] = MAKERS["empty"] = lambda node: not node.inputs
MAKERS["random_bits"] = MAKERS["random_split"] = lambda node: draws_by_position(
    node.origin.eqns[-1]
)


@rule("iota", "empty")
def _no_operands(node: Node) -> Iterable[Path]:
    return ()


@emitter("iota")
def _coordinates(site: Site) -> Sequence[Array]:
    dim, dtype = site.node.params["dimension"], site.node.outputs[0].dtype
    positions = site.result.coordinates(dim).astype(dtype)
    sharding = site.node.run(shape=site.result.window_shape)[0]
    return [jnp.zeros_like(sharding) + along(dim, sharding.ndim, positions)]


@rule("random_bits")
def _a_draw_for_each_key(node: Node) -> Iterable[Path]:
    return kept(node) if draws_by_position(node.origin.eqns[-1]) else ()


@emitter("random_bits")
def _bits_by_position(site: Site) -> Sequence[Array]:
    (first, second), dtype = _encrypted_positions(site), site.node.outputs[0].dtype
    if dtype.itemsize == 8:
        return [first.astype(dtype) << 32 | second.astype(dtype)]
    return [(first ^ second).astype(dtype)]


@emitter("random_split")
def _keys_by_position(site: Site) -> Sequence[Array]:
    if not makes_windows(site.node):
        return site.node.run(*site.arrays)
    return [
        jax.random.wrap_key_data(jnp.stack(_encrypted_positions(site), -1), impl="threefry2x32")
    ]


def _encrypted_positions(site: Site) -> Sequence[Array]:
    """JAX's default generator encrypts each element's flat index, which is 64 bits wide."""
    (keys,), shape = site.arrays, site.result.shape
    high = low = jnp.zeros((1,) * len(shape), np.uint32)
    for dim in range(keys.ndim, len(shape)):
        positions = along(dim, len(shape), site.result.coordinates(dim).astype(np.uint32))
        stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), 2**32))
        term = positions * stride_low
        low += term
        if math.prod(shape[keys.ndim :]) > 2**32:
            carry = (low < term).astype(np.uint32)
            high += positions * stride_high + lax.mulhi(positions, stride_low) + carry
    words = jnp.moveaxis(jax.random.key_data(keys), -1, 0)
    words = jnp.expand_dims(words, range(keys.ndim + 1, len(shape) + 1))
    # Under vmap, the primitive needs all of its operands batched if any is.
    zeros = jnp.broadcast_to(low ^ low, site.result.window_shape)
    return threefry2x32_p.bind(*(word | zeros for word in (*words, high, low)))
