"""Finds the extreme of each window of one stencil, and the tap that has it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MAX, MIN, MOST_UNROLLED, Index, Monoid, fold
from tilepool.pooling.spreading import tap_dtype
from tilepool.pooling.stencils import AllTaps, Stencil, folded
from tilepool.pooling.taps import reads_rows, stacked_rows
from tilepool.xla.fusion import apart, in_a_branch

MOST_IN_ONE_PASS = 9  # LLVM does not unroll a longer reduction, and then cannot vectorise it.


class Found(NamedTuple):
    extremes: Array
    offsets: Array  # The number of the winning tap, or the stencil's size in an empty window.
    labels: Array | None = None  # Those of the winners, if they came for nothing.


def search(
    monoid: Monoid, stencil: Stencil, x: Array, present: Array | None, labels: Array | None
) -> Found:
    """Where it is not `present`, `x` must hold the monoid's identity."""
    is_small = stencil.size <= MOST_IN_ONE_PASS and jax.dtypes.itemsize_bits(x.dtype) >= 8
    if stencil.on_cpu and is_small and reads_rows(x.shape, stencil.axes):
        backwards = jax.tree.map(lambda table: table[..., ::-1], stencil.all_taps(x.ndim))
        kernel = functools.partial(_in_one_pass, monoid, np.int8(stencil.size))
        return in_a_branch(kernel, backwards, x, present, labels)
    if stencil.on_cpu and stencil.is_joint:  # In one scope, XLA would store every tap for both.
        extremes = stencil.reduce(x, monoid)
        return Found(extremes, in_a_branch(first_at, stencil, x, present, extremes))

    def both(stencil: Stencil, x: Array, present: Array | None) -> Found:
        extremes = stencil.reduce(x, monoid) if stencil.on_cpu else folded(stencil, x, monoid)
        return Found(extremes, first_at(stencil, x, present, extremes))

    return apart(stencil.on_cpu, both, stencil, x, present)


def _in_one_pass(
    monoid: Monoid,
    nobody: np.int8,
    all_taps: AllTaps,
    x: Array,
    present: Array | None,
    labels: Array | None,
) -> Found:
    """Only a reduction gives a CPU's kernel several results.

    It takes the taps in order and lets a later one win a tie, so they go from last to first.
    """
    positions, numbers = all_taps
    taps = stacked_rows(x, positions)
    there = jnp.ones_like(taps, bool)
    there = there if present is None else there & stacked_rows(present, positions)
    operands = [taps, jnp.where(there, numbers.astype(np.int8), nobody)]
    starts = [monoid.identity(x.dtype), nobody]
    if labels is not None:
        operands.append(jnp.where(there, stacked_rows(labels, positions), 0))
        starts.append(np.zeros((), labels.dtype))

    def better(best: Sequence[Array], tap: Sequence[Array]) -> list[Array]:
        loses = ~(tap[0] >= best[0] if monoid == MAX else tap[0] <= best[0]) & (tap[0] == tap[0])
        loses = loses if present is None else loses | (tap[1] == nobody)
        return [lax.select(loses, *pair) for pair in zip(best, tap, strict=True)]

    return Found(*lax.reduce(operands, starts, better, (x.ndim,)))


def first_at(stencil: Stencil, x: Array, present: Array | None, extreme: Array) -> Array:
    """The number of the first tap that has each window's extreme."""

    def number_if_extreme(number: Index, otherwise: Array) -> Array:
        values, inside = stencil.tap(x, number)
        wins = ((values == extreme) | (values != values)) & inside
        if present is not None:
            wins &= stencil.tap(present, number)[0]
        return jnp.where(wins, jnp.asarray(number, otherwise.dtype), otherwise)

    if stencil.size > MOST_UNROLLED:
        nobody = jnp.int32(stencil.size)
        first = fold(MIN, stencil.size, lambda number: number_if_extreme(number, nobody))
    else:  # A CPU would choose between integers with branches, which it mispredicts.
        first = jnp.float32(stencil.size)
        for number in reversed(range(stencil.size)):
            first = number_if_extreme(number, first)
    return first.astype(tap_dtype(stencil.size))
