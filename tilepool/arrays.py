"""Small operations on arrays, shared by pooling and tiling."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.shapes import static_size

type Index = int | Array  # An int in unrolled code, and traced in a loop.
MOST_UNROLLED = 32
_MOST_LOOPED = 4096
_LARGEST_STACKED_TERM = 256


class Monoid(NamedTuple):
    """An associative way to combine two elements."""

    combine: Callable[[Any, Any], Array]
    identity: Callable[[Any], np.ndarray]
    # The same function in a form that XLA's CPU library kernels do not take over: in jaxlib 0.11
    # they drop NaN from a maximum, and they are slow along the last axis.
    spelled_out: Callable[[Any, Any], Array]


def lacks_zero(dtype: np.dtype) -> bool:
    """A float of exponents alone does."""
    return jnp.issubdtype(dtype, jnp.floating) and float(np.array(0.0, dtype)) != 0


def _bound(dtype: Any, side: int) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.array(complex(*[(-np.inf, np.inf)[side]] * 2), dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        if np.isinf(np.array(np.inf, dtype)):
            return np.array((-np.inf, np.inf)[side], dtype)
        return np.array((jnp.finfo(dtype).min, jnp.finfo(dtype).max)[side], dtype)
    return np.array((jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)[side], dtype)


MAX = Monoid(lax.max, lambda t: _bound(t, 0), lambda a, b: lax.select((a > b) | (a != a), a, b))
MIN = Monoid(lax.min, lambda t: _bound(t, 1), lambda a, b: lax.select((a < b) | (a != a), a, b))
SUM = Monoid(lax.add, lambda t: np.zeros((), t), lax.add)


def fold(monoid: Monoid, count: int, term: Callable[[Any], Array]) -> Array:
    """Combine `term(0)` to `term(count - 1)`, in code that stays short when they are many."""

    def one_by_one() -> Array:
        return in_turns(count - 1, lambda i, total: monoid.combine(total, term(i + 1)), term(0))

    def all_at_once() -> Array:
        terms = jax.vmap(term)(jnp.arange(count))
        return lax.reduce(terms, monoid.identity(terms.dtype), monoid.spelled_out, (0,))

    def in_parts() -> Array:
        """A loop of loops, which rounds a sum far less often in a row than one loop does."""
        size = math.isqrt(count)
        parts, rest = divmod(count, size)

        def part(first: Index, size: int) -> Array:
            return fold(monoid, size, lambda i: term(first + i))

        def add_part(i: Array, total: Array) -> Array:
            return monoid.combine(total, part(i * size, size))

        last = part((parts - 1) * size, size + rest)
        return lax.fori_loop(np.int32(0), np.int32(parts - 1), add_part, last)

    def on_cpu() -> Array:
        if count <= _MOST_LOOPED:
            return one_by_one()
        # A CPU stores all the terms before it reduces them.
        size = static_size(jax.eval_shape(lambda: term(0)).shape)
        return all_at_once() if size <= _LARGEST_STACKED_TERM else in_parts()

    if count <= MOST_UNROLLED:
        return one_by_one()
    return lax.platform_dependent(cpu=on_cpu, default=all_at_once)


def in_turns[T](count: int, step: Callable[[Any, T], T], carry: T, width: int = 8) -> T:
    """`fori_loop` with `width` steps to a kernel, or all of them if they are few."""

    def steps(numbers: Iterable[Any], carry: T) -> T:
        return functools.reduce(lambda carry, number: step(number, carry), numbers, carry)

    def turn(i: Array, carry: T) -> T:
        return steps((i * width + j for j in range(width)), carry)

    turns = count // width if count > MOST_UNROLLED else 0
    carry = lax.fori_loop(np.int32(0), np.int32(turns), turn, carry) if turns else carry
    return steps(range(turns * width, count), carry)


def along(axis: int, rank: int, vector: Any) -> Any:
    """Shape a vector to broadcast along one axis."""
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


def index_dtype(count: int) -> np.dtype:
    """JAX's default integer, which must be able to number `count` elements."""
    dtype = jnp.result_type(int)
    if not jax.export.is_symbolic_dim(count) and count >= jnp.iinfo(dtype).max:
        raise ValueError(
            f"Pooling must number {count} places here, which is too many for {dtype} indices.\n"
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    return dtype


def _clamped(positions: Array | np.ndarray, length: int) -> Array | np.ndarray:
    index_dtype(length)
    return positions.clip(0, length - 1)


def take(x: Array, positions: Any, axis: int) -> Array:
    """Read `x` at `positions` along an axis, clamped to its ends."""
    others = [i if i < axis else i + positions.ndim - 1 for i in range(x.ndim) if i != axis]
    return lax.gather(
        x,
        _clamped(positions, x.shape[axis])[..., None],
        lax.GatherDimensionNumbers(tuple(others), (axis,), (axis,)),
        tuple(1 if i == axis else n for i, n in enumerate(x.shape)),
        mode="promise_in_bounds",
    )


def widened(x: Array) -> Array:
    """`x` as floats of at least 32 bits."""
    if x.dtype.itemsize < 4 or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)
    return x


def narrowed(result: Array, x: Array) -> Array:
    """Undo `widened(x)` on a result, unless the dtype of `x` has no NaN.

    Integers have none, and nor do the floats of under 8 bits, which would hide an overflow or an
    empty window behind an ordinary number.
    """
    has_nan = jnp.issubdtype(x.dtype, jnp.inexact) and np.isnan(np.array(np.nan, x.dtype))
    return result.astype(x.dtype) if has_nan else result


def in_whole_bytes(x: Array) -> Array:
    """`x` with booleans and integers of under 8 bits as bytes, which more operations accept."""
    if x.dtype == bool or (jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8):
        return x.astype(jnp.uint8 if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else jnp.int8)
    return x
