"""Reads rows of an image for a block of boxes at a time, and adds into them on the way back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tilepool.arrays import take
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape, static_size

# Elements of the result per block: what a CPU's cache holds, and what keeps an accelerator busy.
_BLOCK_ON_CPU = 2**16
_BLOCK = 2**22


class Blocks(NamedTuple):
    """The boxes' `numbers` with a row for each block, and the place of each box among those."""

    numbers: Array
    places: Array

    @classmethod
    def of(cls, costs: Array, shape: Shape, on_cpu: bool) -> "Blocks":
        """For a result of `shape` from each. A block takes as long as its dearest box."""
        count, most = costs.shape[0], (_BLOCK_ON_CPU if on_cpu else _BLOCK) // static_size(shape)
        blocks = ceil_div(count, max(1, most)) if isinstance(count, int) else 1
        order = jnp.argsort(costs)
        filled = jnp.pad(order, (0, -count % blocks), constant_values=count)
        return cls(filled.reshape(blocks, -1), jnp.argsort(order))

    def map[T](self, fn: Callable[[T], Array], per_box: T) -> Array:
        results = lax.map(lambda numbers: fn(_picked(per_box, numbers)), self.numbers)
        return take(lax.collapse(results, 0, 2), self.places, 0)

    def add[T](
        self, fn: Callable[[Array, Array, T], Array], canvas: Array, values: Array, per_box: T
    ) -> Array:
        """Apply `canvas = fn(canvas, values, per_box)` for each block."""

        def step(canvas: Array, numbers: Array) -> tuple[Array, None]:
            own = values.at[numbers].get(mode="fill", fill_value=0)
            return fn(canvas, own, _picked(per_box, numbers)), None

        return lax.scan(step, canvas, self.numbers)[0]


def _picked[T](per_box: T, numbers: Array) -> T:
    return jax.tree.map(lambda table: take(table, numbers, 0), per_box)


def digits(turn: Array, lengths: Array) -> list[Array]:
    """For each box, the row-major position of `turn` in its own grid. The first may run past."""
    rest, found = jnp.broadcast_to(turn, lengths.shape[:1]).astype(lengths.dtype), []
    for length in jnp.unstack(jnp.maximum(lengths, 1), axis=1)[:0:-1]:
        rest, digit = lax.div(rest, length), lax.rem(rest, length)
        found.append(digit)
    return [rest, *found[::-1]]


def outer(combine: Callable[[Array, Array], Array], first: Array, second: Array) -> Array:
    """From (boxes, m) and (boxes, n), all pairs, as (boxes, m * n)."""
    return lax.collapse(combine(first[:, :, None], second[:, None]), 1)


def added(canvas: Array, rows: Array, values: Array, on_cpu: bool) -> Array:
    """Add `values` into `rows`, of which there is one for all channels or one for each.

    A row past the end is dropped. The order of the sums is the same at every run.
    """
    rows, values = (lax.collapse(array, 0, array.ndim - 1) for array in (rows, values))
    if not on_cpu:
        rows, values = _summed_by_row(rows, values, canvas.shape[0])
    if rows.shape[1] == 1:
        return canvas.at[rows[:, 0]].add(values, mode="drop")
    return canvas.at[rows, jnp.arange(canvas.shape[1])[None]].add(values, mode="drop")


def _summed_by_row(rows: Array, values: Array, nowhere: int) -> tuple[Array, Array]:
    """With each row named once, since a GPU would add repeats in any order."""

    def within_a_row(before: Any, after: Any) -> tuple[Array, Array]:
        return after[0], jnp.where(before[0] == after[0], before[1] + after[1], after[1])

    order = jnp.argsort(rows, 0)
    pairs = tuple(jnp.take_along_axis(array, order, 0) for array in (rows, values))
    rows, sums = lax.associative_scan(within_a_row, pairs)
    following = lax.pad(rows, jnp.asarray(nowhere, rows.dtype), [(-1, 1, 0), (0, 0, 0)])
    return jnp.where(rows == following, nowhere, rows), sums


def divided(lengths: Array, count: int) -> Array:
    """`lengths / count`, rounded as PyTorch's is, which decides where a bin ends.

    XLA multiplies by the reciprocal. In two halves, the quotient gives its remainder exactly.
    """
    rough, precision = lengths / count, jnp.finfo(lengths.dtype)
    high = lax.reduce_precision(rough, precision.nexp, precision.nmant // 2)
    return rough + ((lengths - high * count) - (rough - high) * count) / count
