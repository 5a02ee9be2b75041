"""The kernel of `roi_pool`: the maximum over each bin's rows, and which of them has it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tilepool.arrays import MAX, MIN, Monoid, take
from tilepool.geometry.link import ceil_div
from tilepool.pooling.rois.rows import Blocks, added, digits, divided, outer
from tilepool.xla.fusion import on_each_backend
from tilepool.xla.linear import linear

_ROWS_PER_TURN = 8


class _Bins(NamedTuple):
    """Along each axis, where they start and stop, as (boxes, bins)."""

    images: Array
    starts: Sequence[Array]
    stops: Sequence[Array]

    @property
    def longest(self) -> Array:
        """For each box and axis."""
        pairs = zip(self.starts, self.stops, strict=True)
        return jnp.stack([(stop - start).max(1) for start, stop in pairs], 1)

    @property
    def are_filled(self) -> Array:
        pairs = zip(self.starts, self.stops, strict=True)
        masks = (start < stop for start, stop in pairs)
        return functools.reduce(functools.partial(outer, jnp.logical_and), masks)[..., None]

    def rows(self, plane: Sequence[int], number: Array) -> Array:
        """One row of each bin. A bin that is shorter than its box's longest repeats its last."""
        rows = self.images[:, None]
        axes = zip(self.starts, self.stops, digits(number, self.longest), plane, strict=True)
        for start, stop, digit, length in axes:
            rows = outer(jnp.add, rows * length, jnp.minimum(start + digit[:, None], stop - 1))
        return rows


def bin_maxima(
    plane: tuple[int, ...], counts: Sequence[int], rows: Array, images: Array, corners: Array
) -> Array:
    """As (boxes, bins, channels). A box holds both of its corners, once they are rounded."""
    firsts, lasts = jnp.unstack(lax.round(corners), axis=1)
    starts, stops = [], []
    for a, (length, count) in enumerate(zip(plane, counts, strict=True)):
        first = firsts[:, a, None]
        size = divided((lasts[:, a, None] - first + 1).clip(1), count)
        edges = jnp.arange(count + 1, dtype=size.dtype)[None] * size
        starts.append((first + jnp.floor(edges[:, :-1])).clip(0, length).astype(images.dtype))
        stops.append((first + jnp.ceil(edges[:, 1:])).clip(0, length).astype(images.dtype))
    return _maxima(plane, rows, _Bins(images, starts, stops))


def _fold(monoid: Monoid, bins: _Bins, term: Callable[[Array], Array]) -> Array:
    def turn(i: Array, total: Array) -> Array:
        terms = (term(i * _ROWS_PER_TURN + j) for j in range(_ROWS_PER_TURN))
        return functools.reduce(monoid.combine, terms, total)

    turns = ceil_div(bins.longest.prod(1).max(), _ROWS_PER_TURN)
    return lax.fori_loop(0, turns, turn, term(jnp.int32(0)))


def _in_blocks(fn: Callable[..., Array], rows: Array, bins: _Bins, *per_box: Array) -> Array:
    shape = (*(start.shape[1] for start in bins.starts), rows.shape[1])

    def on_backend(on_cpu: bool) -> Array:
        blocks = Blocks.of(bins.longest.prod(1), shape, on_cpu)
        return blocks.map(lambda own: fn(*own), (bins, *per_box))

    return on_each_backend(on_backend)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maxima(plane: tuple[int, ...], rows: Array, bins: _Bins) -> Array:
    def on_block(own: _Bins) -> Array:
        maxima = _fold(MAX, own, lambda number: take(rows, own.rows(plane, number), 0))
        return jnp.where(own.are_filled, maxima, jnp.zeros((), rows.dtype))

    return _in_blocks(on_block, rows, bins)


def _winners(plane: tuple[int, ...], rows: Array, bins: _Bins, maxima: Array) -> Array:
    """The first row that has each maximum, or one past the last in an empty bin."""

    def on_block(own: _Bins, maxima: Array) -> Array:
        def if_winner(number: Array) -> Array:
            values = take(rows, places := own.rows(plane, number), 0)
            return jnp.where(
                (values == maxima) | (values != values), places[..., None], rows.shape[0]
            )

        return jnp.where(own.are_filled, _fold(MIN, own, if_winner), rows.shape[0])

    return _in_blocks(on_block, rows, bins, maxima)


@_maxima.defjvp
def _tangent_at_winners(plane: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    (rows, bins), shape = primals, primals[0].shape
    maxima = _maxima(plane, rows, bins)
    winners = _winners(plane, lax.stop_gradient(rows), bins, lax.stop_gradient(maxima))

    def follow(tangent: Array, winners: Array) -> Array:
        channels = jnp.arange(shape[1])[None, None]
        return tangent.at[winners, channels].get(mode="fill", fill_value=0)

    def route(cotangent: Array, winners: Array) -> Array:
        def on_backend(on_cpu: bool) -> Array:
            def add(canvas: Array, values: Array, own: Array) -> Array:
                return added(canvas, own, values, on_cpu)

            blocks = Blocks.of(jnp.zeros(winners.shape[0]), winners.shape[1:], on_cpu)
            return blocks.add(add, jnp.zeros_like(cotangent, shape=shape), cotangent, winners)

        return on_each_backend(on_backend)

    return maxima, linear(follow, route, tangents[0], winners)
