"""Reductions over the image: each tile reduces what it owns, and the parts are combined."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import MAX, MIN, along
from tilepool.graph.nodes import Node
from tilepool.graph.pooling import Winner, first_extreme
from tilepool.locality.families.indexing import scatter_into_a_window, scattered_to
from tilepool.locality.rules import Path, Site, kept, others, reduced, rule


class Reducer(NamedTuple):
    """`partial` gives arrays with the shape of the result. `combine` gets each stacked on axis 0.

    Where the parts are `additive`, some may have been added up before.
    """

    partial: Callable[[Site], Sequence[Array]]
    combine: Callable[..., Sequence[Array]]
    parts: int = 1
    additive: bool = False


def _reduced_dims(node: Node) -> Sequence[int]:
    params, rank = node.params, len(node.inputs[0].shape)
    axes = params["call"].axes if "call" in params else params.get("axes", params.get("dimensions"))
    return [int(axis) % rank for axis in axes]


_SIMPLE: dict[str, tuple[Callable[..., Array], Callable[[np.dtype], Any]]] = {
    "reduce_sum": (lax.reduce_sum, lambda dtype: 0),
    "reduce_prod": (lax.reduce_prod, lambda dtype: 1),
    "reduce_max": (lax.reduce_max, lambda dtype: dtype != np.bool_ and MAX.identity(dtype)),
    "reduce_min": (lax.reduce_min, lambda dtype: dtype == np.bool_ or MIN.identity(dtype)),
    "reduce_or": (lax.reduce_or, lambda dtype: 0),
    "reduce_xor": (lax.reduce_xor, lambda dtype: 0),
    "reduce_and": (lax.reduce_and, lambda dtype: ~np.zeros((), dtype)),
}
_EXTREMES = {"scatter-max": "reduce_max", "scatter-min": "reduce_min"}


@rule(*_SIMPLE, "argmax", "argmin", "moments", "reduce")
def _axes_removed(node: Node) -> Iterable[Path]:
    removed = _reduced_dims(node)
    for i, value in enumerate(node.inputs):
        remaining = others(len(value.shape), removed)
        yield from (Path(i, dim, out_dim) for out_dim, dim in enumerate(remaining))
    if node.name in REDUCERS:
        yield from (Path(0, dim, reduced(number)) for number, dim in enumerate(removed))


def _axis_of(node: Node) -> int:
    axis = node.params["call"].axis if "call" in node.params else node.params["axis"]
    return axis % len(node.inputs[0].shape)


@rule("top_k", "winner")
def _axis_shortened(node: Node) -> Iterable[Path]:
    dim = _axis_of(node)
    yield from kept(node, but=[dim])
    yield from (Path(i, dim, reduced(0)) for i in range(len(node.inputs)))


@rule("dot_general")
def _dot(node: Node) -> Iterable[Path]:
    contracted, batch = node.params["dimension_numbers"]
    out_dim = len(batch[0])
    for i in (0, 1):
        yield from (Path(i, int(dim), position) for position, dim in enumerate(batch[i]))
        yield from (Path(i, int(dim), reduced(number)) for number, dim in enumerate(contracted[i]))
        for dim in others(len(node.inputs[i].shape), [*contracted[i], *batch[i]]):
            yield Path(i, dim, out_dim)
            out_dim += 1


def _owned(site: Site) -> Array:
    """A mask of the elements of the first operand that count in this tile."""
    mask = site.operands[0].needed(site.reduced_axes)
    return jnp.ones((1,) * site.arrays[0].ndim, bool) if mask is None else mask


def _simple_part(site: Site) -> list[Array]:
    (reduce, identity), (x,) = _SIMPLE[site.node.name], site.arrays
    owned = site.operands[0].masked(x, identity(x.dtype), site.reduced_axes)
    return [reduce(owned, _reduced_dims(site.node))]


def _simple_whole(node: Node, parts: Array) -> list[Array]:
    return [_SIMPLE[node.name][0](parts, (0,))]


def _extreme_part(site: Site) -> list[Array]:
    """The gradient of a maximum is shared equally among its ties, so tiles count theirs."""
    (extreme,), axes = _simple_part(site), _reduced_dims(site.node)
    ties = _owned(site) & (site.arrays[0] == jnp.expand_dims(extreme, axes))
    return [extreme, jnp.sum(ties, axes, np.int32).astype(np.float32)]


def _extreme_whole(node: Node, parts: Array, ties: Array) -> list[Array]:
    reduce = functools.partial(_SIMPLE[_EXTREMES.get(node.name, node.name)][0], axes=(0,))
    return [_shared_among_ties(reduce, parts, ties) if node.outputs[0].inexact else reduce(parts)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _shared_among_ties(reduce: Callable[[Array], Array], parts: Array, ties: Array) -> Array:
    return reduce(parts)


@_shared_among_ties.defjvp
def _tangent_of_ties(
    reduce: Callable[[Array], Array], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    parts, ties = primals
    result = _shared_among_ties(reduce, parts, ties)
    ties = jnp.where(parts == result[None], ties, 0)
    shares = ties / ties.sum(0, keepdims=True)
    return result, (tangents[0] * shares.astype(parts.dtype)).sum(0)


def _moments_part(site: Site) -> list[Array]:
    (x,), axes, owned = site.arrays, _reduced_dims(site.node), _owned(site)
    others_per_owned = math.prod(x.shape[axis] // owned.shape[axis] for axis in axes)
    count = owned.sum(axes, np.int32, keepdims=True).astype(x.dtype) * float(others_per_owned)
    x = jnp.where(owned, x, 0)
    mean = x.sum(axes, keepdims=True) / jnp.maximum(count, 1)
    squares = jnp.square(jnp.where(owned, x - mean, 0)).sum(axes)
    return [jnp.broadcast_to(count.squeeze(axes), squares.shape), mean.squeeze(axes), squares]


def _moments_whole(node: Node, counts: Array, means: Array, squares: Array) -> list[Array]:
    """Chan, Golub and LeVeque's rule, which loses no digits to a large mean."""
    mean = (counts * means).sum(0) / jnp.maximum(counts.sum(0), 1)
    return [mean, (squares + counts * jnp.square(means - mean[None])).sum(0)]


def _monoid(node: Node) -> Any:
    if "call" in node.params:
        return node.params["call"].monoid
    return {"argmax": MAX, "argmin": MIN}[node.name]


def _labels(site: Site, dim: int) -> Array:
    return along(dim, site.arrays[0].ndim, site.operands[0].coordinates(dim))


def _winner_part(site: Site) -> Sequence[Array]:
    x, labels = site.arrays
    return site.node.run(x, jnp.where(_owned(site), labels, 0))


def _winner_whole(node: Node, values: Array, labels: Array) -> list[Array]:
    return [part[0] for part in Winner(_monoid(node), 0)(values, labels)]


def _argument_part(site: Site) -> list[Array]:
    (x,), (dim,) = site.arrays, _reduced_dims(site.node)
    parts = first_extreme(_monoid(site.node), x, _labels(site, dim), _owned(site), dim)
    return [part.squeeze(dim) for part in parts]


def _argument_whole(node: Node, values: Array, labels: Array) -> list[Array]:
    _, label = first_extreme(_monoid(node), values, labels, labels < np.iinfo(np.int32).max, 0)
    return [label[0].astype(node.outputs[0].dtype)]


def _ranks(values: Array) -> Array:
    """In the order of `lax.top_k`, which unlike `lax.sort` heeds the sign of a zero or a NaN."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    bits = lax.stop_gradient(values).view(f"i{values.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _best(values: Array, labels: Array, k: int, dim: int) -> list[Array]:
    """The `k` largest values, the least label first among equals. A negative label is absent."""
    ends = [(0, max(0, k - n) if i == dim else 0, 0) for i, n in enumerate(values.shape)]
    values = lax.pad(values, np.zeros((), values.dtype), ends)
    labels = lax.pad(labels, np.int32(-1), ends)
    *_, negated, values = lax.sort((labels >= 0, _ranks(values), -labels, values), dim, num_keys=3)
    return [lax.slice_in_dim(jnp.flip(array, dim), 0, k, axis=dim) for array in (values, -negated)]


def _top_part(site: Site) -> list[Array]:
    (x,), dim = site.arrays, _axis_of(site.node)
    labels = jnp.where(_owned(site), _labels(site, dim), jnp.full_like(x, -1, np.int32))
    return _best(x, labels, site.node.params["k"], dim)


def _top_whole(node: Node, *parts: Array) -> list[Array]:
    dim = _axis_of(node)
    values, labels = (lax.collapse(jnp.moveaxis(part, 0, dim), dim, dim + 2) for part in parts)
    return _best(values, labels, node.params["k"], dim)


def _wide(dtype: np.dtype) -> np.dtype:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def _dot_part(site: Site) -> Sequence[Array]:
    pairs = zip(site.operands, site.arrays, strict=True)
    owned = [place.masked(x, 0, site.reduced_axes) for place, x in pairs]
    return site.node.run(*owned, preferred_element_type=_wide(site.node.outputs[0].dtype))


def _sum_whole(node: Node, parts: Array) -> list[Array]:
    return [parts.sum(0).astype(node.outputs[0].dtype)]


def _product_whole(node: Node, parts: Array) -> list[Array]:
    return [lax.reduce_prod(parts, (0,))]


def _sum_part(site: Site) -> list[Array]:
    (x,) = site.arrays
    return _simple_part(dataclasses.replace(site, arrays=[x.astype(_wide(x.dtype))]))


def _is_first(site: Site) -> Array:
    return functools.reduce(jnp.logical_and, [site.result.index[a] == 0 for a in site.reduced_axes])


def _scattered_part(site: Site, identity: ArrayLike = 0) -> Sequence[Array]:
    """Only the first tile starts from the table that was given."""
    table, *rest = site.arrays
    table = jnp.where(_is_first(site), table, np.array(identity, table.dtype))
    return scatter_into_a_window(dataclasses.replace(site, arrays=[table, *rest]))


def _scattered_extreme_part(site: Site) -> list[Array]:
    (table, _, updates), node = site.arrays, site.node
    (extreme,) = _scattered_part(site, _SIMPLE[_EXTREMES[node.name]][1](table.dtype))
    if not node.outputs[0].inexact:
        return [extreme, extreme]

    def added(terms: Array) -> Array:
        zeros, numbers = jnp.zeros_like(table, terms.dtype), node.params["dimension_numbers"]
        return lax.scatter_add(zeros, scattered_to(site), terms, numbers, mode="drop")

    (to_beat,) = jax.linear_transpose(added, updates)(lax.stop_gradient(extreme))
    ties = added((updates == to_beat).astype(np.int32)) + (_is_first(site) & (table == extreme))
    return [extreme, ties.astype(np.float32)]


REDUCERS: dict[str, Reducer] = {
    **dict.fromkeys(_SIMPLE, Reducer(_simple_part, _simple_whole)),
    "reduce_sum": Reducer(_sum_part, _sum_whole, additive=True),
    **dict.fromkeys(_EXTREMES.values(), Reducer(_extreme_part, _extreme_whole, 2)),
    **dict.fromkeys(["argmax", "argmin"], Reducer(_argument_part, _argument_whole, 2)),
    "winner": Reducer(_winner_part, _winner_whole, 2),
    "scatter-add": Reducer(_scattered_part, _sum_whole, additive=True),
    "scatter-sub": Reducer(_scattered_part, _sum_whole, additive=True),
    "scatter-mul": Reducer(functools.partial(_scattered_part, identity=1), _product_whole),
    **dict.fromkeys(_EXTREMES, Reducer(_scattered_extreme_part, _extreme_whole, 2)),
    "dot_general": Reducer(_dot_part, _sum_whole, additive=True),
    "moments": Reducer(_moments_part, _moments_whole, 3),
    "top_k": Reducer(_top_part, _top_whole, 2),
}
