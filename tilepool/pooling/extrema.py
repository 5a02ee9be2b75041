"""Max and min pooling."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from tilepool.arrays import MAX, MIN, Monoid
from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.pooling.chains import with_stencils
from tilepool.pooling.entry import (
    as_mask,
    as_real,
    long_windows,
    pooled,
    pooled_by_monoid,
    presence,
    readable,
)
from tilepool.pooling.labelled import extremes_and_indices
from tilepool.pooling.winners import extremes


def max_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The maximum of each window.

    The gradient goes to the first maximum in row-major order. A NaN wins, and padding never does.

    Args:
        x: An array of any rank and any real dtype.
        window_shape: One length per pooled axis. A single int needs `axes`.
        strides: Steps between windows; by default, their lengths. `"SAME"` padding needs it.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an int, or per axis an int or `(low, high)`.
            Negative amounts crop.
        dilation: Steps between the elements of a window.
        remainder: What becomes of elements after the last whole window. `"drop"` ignores them,
            `"partial"` adds a short window (ceil mode), `"shift"` adds a whole one that ends at
            the edge, and `"center"` drops them from both ends.
        axes: The pooled axes. By default, those just before the last, or all of them if the
            window has the array's rank.
        where: A boolean mask that broadcasts to `x`. False elements are absent. A window with
            none left gives the reduction's identity, and no gradient.

    Returns:
        An array with the dtype of `x` and one element per window along the pooled axes.

    Examples:
        >>> tp.max_pool(jnp.array([1, 5, 2, 4, 3]), (2,), remainder="partial").tolist()
        [5, 4, 3]
        >>> tp.max_pool(jnp.ones((8, 32, 32, 3)), (3, 3), 2, "SAME").shape
        (8, 16, 16, 3)
    """
    x = as_real(x, "max_pool")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return _extreme_pool("max_pool", MAX, windows, x, as_mask(where, x))


def min_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The minimum of each window, with the arguments and rules of `max_pool`.

    Examples:
        >>> tp.min_pool(jnp.array([1, 5, 2, 4, 3]), (2,), 1).tolist()
        [1, 2, 2, 3]
    """
    x = as_real(x, "min_pool")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return _extreme_pool("min_pool", MIN, windows, x, as_mask(where, x))


def _extreme_pool(
    name: str, monoid: Monoid, windows: tuple[Windows, ...], x: Array, mask: Array | None
) -> Array:
    if mask is None:
        return pooled_by_monoid(name, _extremes, monoid, windows, x)
    if long_windows(windows):
        return extremes_and_indices(name, monoid, windows, x, mask)[0]
    return pooled(name, _extremes, windows, (monoid,), x, mask)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _extremes(
    windows: tuple[Windows, ...], monoid: Monoid, x: Array, mask: Array | None = None
) -> Array:
    kernel = functools.partial(extremes, monoid, readable(x, windows), presence(mask, x, windows))
    return with_stencils(windows, x.shape, kernel)
