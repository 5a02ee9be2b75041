"""Gathers and scatters. They are local along an axis whose indices do not depend on the data."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along
from tilepool.geometry.link import Table
from tilepool.graph.indices import entries_of
from tilepool.graph.nodes import Node, ancestors
from tilepool.locality.rules import Path, Site, emitter, others, reduced, rule

REDUCING_SCATTERS = ("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
SCATTERS = ("scatter", *REDUCING_SCATTERS)
_LARGEST_SMALL_TABLE = 2**16


class _Component(NamedTuple):
    """Entry `number` of the index vectors, which goes with the position along `index_dim`."""

    number: int
    dim: int  # The axis that it indexes.
    index_dim: int
    table: Table
    values: np.ndarray | None  # If they depend on nothing else.


def _static_components(node: Node, dims: Sequence[int], sizes: Sequence[int]) -> list[_Component]:
    """The entries of the index vectors that keep to a narrow band, each along its own axis."""
    x, indices = node.inputs[:2]
    found: dict[int, _Component] = {}
    for number, entry in enumerate(entries_of(indices)):
        dim, length, source = dims[number], x.shape[dims[number]], entry.source
        has_room = isinstance(length, int) and sizes[dim] < length
        if not (entry.is_known and has_room):
            continue
        is_vector = sum(n > 1 for n in source.shape) == 1 and entry.place is None
        # A tile may round a float differently from the planner, unless it is given the result.
        floats = any(value.inexact for step in ancestors([source]) for value in step.outputs)
        margin, candidates = int(floats and not is_vector), []
        for index_dim, least, most in entry.extents():
            if len(least) > 1 and index_dim not in found:
                room = length - sizes[dim]
                first, last = (least - margin).clip(0, room), (most + margin).clip(0, room)
                table = Table(first, last + sizes[dim] - 1, _ratio(first, length))
                values = least if is_vector else None
                candidates.append(_Component(number, dim, index_dim, table, values))
        best = min(candidates, key=lambda component: component.table.width, default=None)
        if best and best.table.width <= length / 2:
            found[best.index_dim] = best
    return list(found.values())


def _ratio(first: np.ndarray, length: int) -> Fraction:
    steps = np.unique(abs(np.diff(first)))
    return Fraction(int(steps[0])) if len(steps) == 1 and steps[0] else Fraction(length, len(first))


def _components(node: Node) -> list[_Component]:
    if "components" not in node.memo:
        numbers, rank = node.params["dimension_numbers"], len(node.inputs[0].shape)
        if not any(value.from_image for value in node.inputs):
            found = []
        elif node.name == "gather":
            found = _static_components(node, numbers.start_index_map, node.params["slice_sizes"])
        else:
            found = _static_components(node, numbers.scatter_dims_to_operand_dims, [1] * rank)
            found = [c for c in found if c.dim in numbers.inserted_window_dims]
        batch = numbers[-1]  # The batching dims of the indices.
        node.memo["components"] = [c for c in found if c.index_dim not in batch]
    return node.memo["components"]


def _as_int32[Indices: (Array, np.ndarray)](indices: Indices) -> Indices:
    """An index that 32 bits cannot hold stays out of range, on its own side."""
    own, narrow = np.iinfo(indices.dtype), np.iinfo(np.int32)
    if own.max > narrow.max:
        indices = indices.clip(max(own.min, narrow.min), narrow.max)
    return indices.astype(np.int32)


def _entries(site: Site) -> list[Array]:
    """The entries of the index vectors, as positions in the whole operand."""
    indices, place = site.arrays[1], site.operands[1]
    entries = list(jnp.unstack(_as_int32(indices), axis=-1))
    for component in _components(site.node):
        if component.values is not None:
            values = jnp.asarray(_as_int32(component.values))[
                place.coordinates(component.index_dim)
            ]
            values = along(component.index_dim, indices.ndim - 1, values)
            entries[component.number] = jnp.broadcast_to(values, indices.shape[:-1])
    return entries


@rule("gather")
def _gather(node: Node) -> Iterable[Path]:
    numbers, shape = node.params["dimension_numbers"], node.inputs[0].shape
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    for dim, out_dim in zip(others(len(shape), dropped), numbers.offset_dims, strict=True):
        if node.params["slice_sizes"][dim] == shape[dim] and dim not in numbers.start_index_map:
            yield Path(0, dim, int(out_dim))
    out_dims = others(len(node.outputs[0].shape), numbers.offset_dims)
    yield from (Path(1, dim, out_dim) for dim, out_dim in enumerate(out_dims))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    yield from (Path(0, int(dim), out_dims[index_dim]) for dim, index_dim in pairs)
    yield from (Path(0, c.dim, out_dims[c.index_dim], c.table) for c in _components(node))


@emitter("gather")
def _gather_from_a_window(site: Site) -> Sequence[Array]:
    (x, indices), source, params = site.arrays, site.operands[0], site.node.params
    sizes = tuple(
        new if size == old else size
        for size, old, new in zip(params["slice_sizes"], source.shape, x.shape, strict=True)
    )
    windowed = [(c, a) for c in _components(site.node) if (a := source.axis_on(c.dim)) is not None]
    if windowed:
        entries = _entries(site)
        for (number, dim, *_), a in windowed:
            inside = entries[number].clip(0, source.shape[dim] - sizes[dim])
            local = (inside - source.start(a)).clip(0, x.shape[dim] - sizes[dim])
            # An index out of range stays so, for the mode to deal with.
            entries[number] = local + (entries[number] - inside)
        indices = jnp.stack(entries, -1)
    promises = {"unique_indices": False, "indices_are_sorted": False}
    return site.node.run(x, indices, slice_sizes=sizes, **promises)


def _sprinkled(node: Node) -> dict[int, int]:
    """The axes of a large target along which each tile looks at all of a few updates.

    They come with the number of their entry in the index vectors.
    """
    numbers, (target, _, updates) = node.params["dimension_numbers"], node.inputs[:3]
    if not updates.size <= _LARGEST_SMALL_TABLE < target.size:
        return {}
    free = {*numbers.inserted_window_dims} - {component.dim for component in _components(node)}
    return {dim: i for i, dim in enumerate(numbers.scatter_dims_to_operand_dims) if dim in free}


@rule(*SCATTERS)
def _scatter(node: Node) -> Iterable[Path]:
    numbers, (target, _, updates) = node.params["dimension_numbers"], node.inputs[:3]
    dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    window_dims = others(len(target.shape), dropped)
    for dim, update_dim in zip(window_dims, numbers.update_window_dims, strict=True):
        whole = target.shape[dim] == updates.shape[update_dim]
        if whole and dim not in numbers.scatter_dims_to_operand_dims:
            yield from (Path(0, dim, dim), Path(2, int(update_dim), dim))
    update_dims = dict(enumerate(others(len(updates.shape), numbers.update_window_dims)))
    batch_dims = numbers.operand_batching_dims
    for dim, index_dim in zip(batch_dims, numbers.scatter_indices_batching_dims, strict=True):
        yield Path(0, dim, dim)
        yield Path(1, index_dim, dim)
        yield Path(2, update_dims.pop(index_dim), dim)
    for _, dim, index_dim, table, _ in _components(node):
        rows = table.inverse(target.shape[dim])
        yield Path(0, dim, dim)
        yield Path(1, index_dim, dim, rows)
        yield Path(2, update_dims.pop(index_dim), dim, rows)
    yield from (Path(0, dim, dim) for dim in _sprinkled(node))
    is_small = target.size <= max(_LARGEST_SMALL_TABLE, updates.size // 4)
    if node.name not in REDUCING_SCATTERS or not is_small:
        return
    for index_dim, update_dim in update_dims.items():
        yield from (Path(1, index_dim, reduced(index_dim)), Path(2, update_dim, reduced(index_dim)))


def scattered_to(site: Site) -> Array:
    """The indices in a tile. Updates that it does not need go out of range, to be dropped."""
    node, place = site.node, site.operands[0]
    numbers, entries = node.params["dimension_numbers"], _entries(site)
    if node.params["mode"] == lax.GatherScatterMode.CLIP:
        lengths = iter(node.inputs[2].shape[dim] for dim in numbers.update_window_dims)
        dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
        block = [1 if dim in dropped else next(lengths) for dim in range(len(place.shape))]
        pairs = zip(entries, numbers.scatter_dims_to_operand_dims, strict=True)
        entries = [entry.clip(0, place.shape[dim] - block[dim]) for entry, dim in pairs]
    for component in _components(node):
        if (a := place.axis_on(component.dim)) is not None:
            entries[component.number] -= place.start(a)
    for dim, number in _sprinkled(node).items():
        if place.axis_on(dim) is not None:
            coordinates = place.coordinates(dim)
            local = jnp.searchsorted(coordinates, entries[number]).clip(max=len(coordinates) - 1)
            entries[number] = jnp.where(coordinates[local] == entries[number], local, -1)
    return site.operands[1].masked(jnp.stack(entries, -1), -1)


@emitter(*SCATTERS)
def scatter_into_a_window(site: Site) -> Sequence[Array]:
    target, _, *updates = site.arrays
    options = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "indices_are_sorted": False}
    return site.node.run(target, scattered_to(site), *updates, **options)
