"""What every pooling function does on its way in and out."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import Monoid, lacks_zero
from tilepool.geometry.windows import Windows
from tilepool.graph.calls import being_read, in_one_piece
from tilepool.graph.pooling import Pooling, are_few_and_long, reduce_bins
from tilepool.stores.source import as_jax_array


def as_array(x: ArrayLike) -> Array:
    x = as_jax_array("x", x)
    if not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)):
        raise TypeError(
            f"Pooling needs numbers or booleans, but got an array of {x.dtype}.\n"
            "Check the order of the arguments."
        )
    if lacks_zero(x.dtype):
        raise TypeError(
            f"{x.dtype} has no zero, which padding, masks and gradients need.\n"
            "Pool x.astype(jnp.float32) instead."
        )
    return x


def as_real(x: ArrayLike, operation: str) -> Array:
    x = as_array(x)
    if x.dtype.kind == "c":
        raise TypeError(
            f"{operation} needs real input, because {x.dtype} values have no order.\n"
            "Pool jnp.abs(x) or x.real instead."
        )
    return x


def as_mask(where: ArrayLike | None, x: Array) -> Array | None:
    """`where` with the rank of `x`."""
    if where is None:
        return None
    mask = as_array(where)
    if mask.dtype != bool:
        raise TypeError(f"where must be boolean, but it is {mask.dtype}. Pass where=mask != 0.")
    shape = (1,) * (x.ndim - mask.ndim) + mask.shape
    if mask.ndim > x.ndim or any(m not in (1, n) for m, n in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"where has shape {mask.shape}, which does not broadcast to the input's {x.shape}.\n"
            "Shapes align at the last axis, so a mask for all channels is mask[..., None]."
        )
    return mask.reshape(shape)


def readable(x: Array, windows: Sequence[Windows]) -> Array:
    """`x` without what negative padding crops from its far ends."""
    for w in windows:
        if w.length < x.shape[w.axis]:
            x = lax.slice_in_dim(x, 0, w.length, axis=w.axis)
    return x


def presence(mask: Array | None, x: Array, windows: Sequence[Windows]) -> Array | None:
    """A readable mask that is whole along the pooled axes, and as small as it was elsewhere."""
    if mask is None:
        return None
    pooled = {w.axis for w in windows}
    shape = [x.shape[i] if i in pooled else n for i, n in enumerate(mask.shape)]
    return readable(jnp.broadcast_to(mask, shape), windows)


def pooled(
    name: str,
    kernel: Callable[..., Any],
    windows: tuple[Windows, ...],
    settings: tuple[Hashable, ...],
    x: Array,
    *others: Array | None,
    **traits: Any,
) -> Any:
    """`kernel(windows, *settings, x, *others)`, in a form that exact tiling can run on any window.

    `others` broadcast to `x`, unless `traits`, which are those of `Pooling`, say otherwise.
    """
    if not being_read.value:
        return kernel(windows, *settings, x, *others)
    per_input = len(others) - traits.get("per_window", 0)
    operands = [
        readable(x, windows),
        *(presence(o, x, windows) for o in others[:per_input]),
        *others[per_input:],
    ]
    from_back = tuple(dataclasses.replace(w, axis=w.axis - x.ndim) for w in windows)
    call = Pooling(
        name, kernel, from_back, settings, tuple(o is not None for o in operands), **traits
    )
    results = in_one_piece(call, *(operand for operand in operands if operand is not None))
    return results if len(results) > 1 else results[0]


def long_windows(windows: Sequence[Windows]) -> list[Windows]:
    """Those that exact tiling, if it is reading, sums across its tiles."""
    return [
        w
        for w in windows
        if being_read.value
        and w.dilation == 1
        and are_few_and_long(w.count, w.size)
        and w.stop - w.start < 2**31
    ]


def pooled_by_monoid(
    name: str, kernel: Callable[..., Array], monoid: Monoid, windows: tuple[Windows, ...], x: Array
) -> Array:
    """`kernel(windows, monoid, x)`. Exact tiling sums a few long windows across its tiles."""
    long = long_windows(windows)
    if not long:
        return pooled(name, kernel, windows, (monoid,), x)
    for w in reversed(windows):  # So that ties resolve in row-major order.
        if w in long:
            starts = w.starts(np.arange(w.count))
            x = reduce_bins(monoid, readable(x, [w]), w.axis, starts, starts + w.size)
        else:
            x = pooled(name, kernel, (w,), (monoid,), x)
    return x
