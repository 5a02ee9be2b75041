"""The kernel of max and min pooling: who wins each window, and the gradient that follows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tilepool.arrays import SUM, Index, Monoid, fold, widened
from tilepool.graph.calls import being_read
from tilepool.pooling.chains import crossed, longest_rows_first, much_overlapping
from tilepool.pooling.searching import MOST_IN_ONE_PASS, first_at, search
from tilepool.pooling.stencils import Regular, Stencil, guarded
from tilepool.xla.fusion import apart, in_a_branch
from tilepool.xla.linear import linear

# Each stencil with its offsets: the number of the winning tap, or `size` in an empty window.
type Trail = Sequence[tuple[Stencil, Array]]
_MOST_OVERLAP_ON_CPU, _MOST_OVERLAP = 7, 16
_TAPS_PER_LEVEL = 5


def extremes(monoid: Monoid, x: Array, present: Array | None, stencils: Sequence[Stencil]) -> Array:
    """The maximum or minimum of each window, differentiable in every mode."""
    return _extremes(monoid, *_prepared(monoid, x, present, stencils)).astype(x.dtype)


def labelled_extremes(
    monoid: Monoid, labels: Array, x: Array, present: Array | None, stencils: Sequence[Stencil]
) -> tuple[Array, Array]:
    """The extreme of each window and its winner's label, which is 0 where the window is empty."""
    y, _, found = _searched(monoid, *_prepared(monoid, x, present, stencils), labels)
    assert found is not None
    return y.astype(x.dtype), found


def put_back(
    stencil: Regular, labels: Array, values: Array, winners: Array, otherwise: Callable[[], Array]
) -> Array:
    """Each value at the place whose label it won with, if that is always in its own window."""
    offsets = in_a_branch(first_at, stencil, labels, None, winners)
    routed = functools.partial(linear, _route, _follow, values, [(stencil, offsets)])
    return jax.lax.cond(offsets.max() < stencil.size, routed, otherwise)


def _prepared(
    monoid: Monoid, x: Array, present: Array | None, stencils: Sequence[Stencil]
) -> tuple[Array, Array | None, list[Stencil]]:
    x = x.astype(jnp.uint8) if x.dtype == bool else x
    if present is not None:
        x = jnp.where(present, x, monoid.identity(x.dtype))
    return x, present, [short for stencil in stencils for short in _shortened(stencil)]


def _shortened(stencil: Stencil) -> list[Stencil]:
    """Long windows as maxima of maxima, at a cost that grows with the logarithm of their size.

    The parts may overlap. They are in order, so the first maximum still wins.
    """
    w = much_overlapping(stencil, _MOST_OVERLAP_ON_CPU if stencil.on_cpu else _MOST_OVERLAP)
    # Taps that step over the whole input leave empty parts, which must never win.
    if w is None or w.length < w.dilation:
        return [stencil]
    taps = min(_TAPS_PER_LEVEL, round((w.size // w.stride) ** 0.5))
    spacing = w.size // taps // w.stride * w.stride
    inner, outer = w.nested(w.size - (taps - 1) * spacing, taps, spacing)
    return [*_shortened(Regular((inner,), stencil.on_cpu)), Regular((outer,), stencil.on_cpu)]


def _in_native_floats(x: Array, stencils: Sequence[Stencil]) -> Array:
    """A CPU would widen and round a half-precision value at every comparison. Once is enough."""
    is_half = x.dtype.itemsize == 2 and jnp.issubdtype(x.dtype, jnp.floating)
    return widened(x) if is_half and any(stencil.on_cpu for stencil in stencils) else x


def _values(monoid: Monoid, x: Array, present: Array | None, stencils: Sequence[Stencil]) -> Array:
    y = _in_native_floats(x, stencils)
    for stencil in longest_rows_first(crossed(stencils, x.shape)):
        y = guarded(stencil, functools.partial(stencil.reduce, monoid=monoid), y)
    return y.astype(x.dtype)


def _searched(
    monoid: Monoid,
    x: Array,
    present: Array | None,
    stencils: Sequence[Stencil],
    labels: Array | None = None,
) -> tuple[Array, Trail, Array | None]:
    y, trail = _in_native_floats(jax.lax.stop_gradient(x), stencils), []
    for stencil in crossed(stencils, x.shape, MOST_IN_ONE_PASS, to_spread=True):
        y, offsets, found = search(monoid, stencil, y, present, labels)
        present = None if present is None else offsets < stencil.size
        trail.append((stencil, offsets))
        labels = _follow(labels, trail[-1:]) if labels is not None and found is None else found
    return _at_winners(y.astype(x.dtype), x, trail), trail, labels


def _if_equal(stencil: Stencil, offsets: Array, tap: Array, values: Array) -> Array:
    """`where(offsets == tap, values, 0)`, which a CPU would run as a branch that it mispredicts."""
    has_room = offsets.dtype == jnp.int8 and values.dtype.itemsize >= 4
    if not (stencil.on_cpu and has_room) or being_read.value:  # Bit tricks have no derivative.
        return jnp.where(offsets == tap.astype(offsets.dtype), values, 0)
    is_one_axis, has_no_rows = stencil.overlaps and not stencil.is_joint, values.shape[-1] == 1
    if (is_one_axis or has_no_rows) and values.dtype.kind == "f":
        return jnp.where(offsets.astype(values.dtype) == tap.astype(values.dtype), values, 0)
    bits = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    equal = jnp.maximum(0, 1 - abs(offsets.astype(bits) - tap.astype(bits)))
    return (values.view(bits) * equal).view(values.dtype)


def _route(cotangent: Array, trail: Trail) -> Array:
    """Send each window's cotangent back to its winner."""

    def step(stencil: Stencil, offsets: Array, gradient: Array) -> Array:
        def if_winner(tap: Array, gradient: Array, offsets: Array) -> Array:
            return _if_equal(stencil, offsets, tap, widened(gradient))

        return stencil.spread(if_winner, (gradient, offsets), ())

    gradient = cotangent
    for stencil, offsets in reversed(trail[1:]):
        gradient = apart(stencil.on_cpu, step, stencil, offsets, gradient)
    for stencil, offsets in trail[:1]:
        # The last step may fuse with whatever takes the gradient next.
        gradient = guarded(stencil, functools.partial(step, stencil), offsets, gradient)
    return gradient.astype(cotangent.dtype)


def _follow(x: Array, trail: Trail) -> Array:
    """Read `x` at each window's winner: the transpose of `_route`."""

    def step(stencil: Stencil, offsets: Array, x: Array) -> Array:
        def if_winner(number: Index) -> Array:
            return _if_equal(stencil, offsets, jnp.asarray(number), stencil.tap(x, number)[0])

        return fold(SUM, stencil.size, if_winner)

    for stencil, offsets in trail:
        x = apart(stencil.on_cpu, step, stencil, offsets, x)
    return x


_reversible = jax.custom_vjp(_values, nondiff_argnums=(0,))
_reversible.defvjp(
    lambda *args: _searched(*args)[:2],
    lambda _, trail, cotangent: (linear(_route, _follow, cotangent, trail), None, None),
)
_extremes = jax.custom_jvp(lambda *args: _reversible(*args), nondiff_argnums=(0,))


@_extremes.defjvp
def _forward_mode(monoid: Monoid, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """`custom_vjp` refuses forward mode, so transpose its pullback. Reverse mode undoes that."""
    x, *constants = primals
    y, pullback = jax.vjp(lambda x: _reversible(monoid, x, *constants), x)
    return y, jax.linear_transpose(pullback, y)((tangents[0],))[0]


@jax.custom_jvp
def _at_winners(y: Array, x: Array, trail: Trail) -> Array:
    """`y`, which the search that left `trail` found in `x`, for higher derivatives to follow."""
    return y


@_at_winners.defjvp
def _tangent_at_winners(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _at_winners(*primals), linear(_follow, _route, tangents[1], primals[2])
