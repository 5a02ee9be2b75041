"""Lp pooling, as a norm of norms that never overflows."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import MAX, SUM, along, fold, narrowed, widened
from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.graph.pooling import reduce_bins
from tilepool.pooling.chains import longest_rows_first, with_stencils
from tilepool.pooling.entry import as_array, as_mask, long_windows, pooled, readable
from tilepool.pooling.slopes import magnitude
from tilepool.pooling.stencils import Regular, Stencil, tap_or_identity
from tilepool.pooling.totals import accumulate, sums
from tilepool.pooling.winners import extremes
from tilepool.xla.fusion import apart
from tilepool.xla.linear import linear

_tap_or_zero = functools.partial(tap_or_identity, SUM)


def lp_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
    p: float = 2,
) -> Array:
    """`sum(abs(x) ** p) ** (1 / p)` over each window, with the arguments of `max_pool`.

    `p` is any positive number, or `inf`. Large powers do not overflow, and the gradient at zero
    is zero.

    Examples:
        >>> tp.lp_pool(jnp.array([-3.0, 4.0]), (2,)).tolist()
        [5.0]
    """
    x = as_array(x)
    if isinstance(p, np.ndarray | Array) and not isinstance(p, jax.core.Tracer) and p.ndim == 0:
        p = p.item()
    if not isinstance(p, numbers.Real):
        raise TypeError(f"p={p!r} must be a plain number. Under jax.jit, make it static.")
    if not p > 0:
        raise ValueError(f"p={p} gives no norm. Use a positive number, or inf.")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    mask, long = as_mask(where, x), long_windows(windows)
    if not long:
        return pooled("lp_pool", _lp_pool, windows, (float(p),), x, mask)
    y = magnitude(widened(x) if mask is None else jnp.where(mask, widened(x), 0))
    for w in reversed(windows):
        if w in long:
            y = _across_tiles(w, float(p), readable(y, [w]))
        else:
            y = pooled("lp_pool", _lp_pool, (w,), (float(p),), y, None)
    return narrowed(y, x.real)


def _across_tiles(w: Windows, p: float, sizes: Array) -> Array:
    """A few long windows, as plain reductions."""
    starts = w.starts(np.arange(w.count))
    if p == math.inf:
        return reduce_bins(MAX, sizes, w.axis, starts, starts + w.size)
    positions, norms = along(w.axis, sizes.ndim, jnp.arange(w.length)), []
    for start in starts.tolist():
        inside = jnp.where((positions >= start) & (positions < start + w.size), sizes, 0)
        scale = _as_divisor(lax.stop_gradient(inside).max(w.axis, keepdims=True))
        norms.append(scale * _power(_power(inside / scale, p).sum(w.axis, keepdims=True), 1 / p))
    return jnp.concatenate(norms, w.axis)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _lp_pool(windows: tuple[Windows, ...], p: float, x: Array, mask: Array | None) -> Array:
    wide = widened(x) if mask is None else jnp.where(mask, widened(x), 0)

    def kernel(stencils: list[Stencil]) -> Array:
        sizes = readable(magnitude(wide), windows)
        if p == 1:
            return sums(sizes, stencils)
        if p == math.inf:
            return extremes(MAX, sizes, None, stencils)
        on_cpu = any(stencil.on_cpu for stencil in stencils)
        joined = functools.partial(_joined, p, on_cpu)
        return accumulate(sizes, longest_rows_first(stencils), functools.partial(_norms, p), joined)

    return narrowed(with_stencils(windows, x.shape, kernel), x.real)


def _joined(p: float, on_cpu: bool, first: Array, second: Array) -> Array:
    pair = Regular((Windows(0, 2, 2, 2, 1, 0, 1),), on_cpu)
    return _norms(p, pair, jnp.stack([first, second]))[0]


def _power(base: Array, exponent: float) -> Array:
    """`base ** exponent` for a base that is not negative, and 0 at 0."""
    if exponent.is_integer() and 0 < exponent < 2**31:
        return lax.integer_pow(base, int(exponent))
    positive = jnp.where(base == 0, 1, base)
    # XLA vectorises `exp` and `log` for the CPU, but not `pow`.
    power = jnp.sqrt(positive) if exponent == 0.5 else jnp.exp(exponent * jnp.log(positive))
    return jnp.where(base == 0, 0, power)


def _as_divisor(size: Array) -> Array:
    return jnp.where((size == 0) | (size == jnp.inf), 1, size)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _norms(p: float, stencil: Stencil, sizes: Array) -> Array:
    def scaled_by_the_largest(stencil: Stencil, sizes: Array) -> Array:
        taps = functools.partial(_tap_or_zero, stencil, sizes)
        largest = fold(MAX, stencil.size, taps)
        total = fold(SUM, stencil.size, lambda n: _power(taps(n) / _as_divisor(largest), p))
        return largest * _power(total, 1 / p)

    return apart(stencil.on_cpu, scaled_by_the_largest, stencil, sizes)


@_norms.defjvp
def _norms_tangent(p: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    def slope(size: Array, norm: Array) -> Array:
        return _power(size / _as_divisor(norm), p - 1)

    def push(tangent: Array, stencil: Stencil, sizes: Array, norms: Array) -> Array:
        def term(n: Any) -> Array:
            return slope(_tap_or_zero(stencil, sizes, n), norms) * _tap_or_zero(stencil, tangent, n)

        return fold(SUM, stencil.size, term)

    def pull(cotangent: Array, stencil: Stencil, sizes: Array, norms: Array) -> Array:
        def term(tap: Array, cotangent: Array, norm: Array, size: Array) -> Array:
            # A long window's parts include some that nothing uses, whose NaN must stay there.
            counts = (tap >= 0) & (norm != 0) & (cotangent != 0)
            return jnp.where(counts, cotangent * slope(size, norm), 0)

        return stencil.spread(term, (cotangent, norms), (sizes,))

    norms = _norms(p, *primals)
    transposed = functools.partial(apart, True, pull) if primals[0].on_cpu else pull
    return norms, linear(push, transposed, tangents[1], *primals, norms)
