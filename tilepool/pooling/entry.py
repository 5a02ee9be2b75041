"""What every pooling function does on its way in and out."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.annotation import Annotation, annotate
from tilepool.geometry.windows import Windows


def as_array(x: ArrayLike) -> Array:
    x = x if isinstance(x, Array) else jnp.asarray(x)
    if not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)):
        raise TypeError(
            f"Pooling needs numbers or booleans, but got an array of {x.dtype}.\n"
            "Check the order of the arguments."
        )
    if jnp.issubdtype(x.dtype, jnp.floating) and not _has_zero(x.dtype):
        raise TypeError(
            f"{x.dtype} has no zero, which padding, masks and gradients need.\n"
            "Pool x.astype(jnp.float32) instead."
        )
    return x


def _has_zero(dtype: np.dtype) -> bool:
    return float(np.array(0.0, dtype)) == 0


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


def described(
    result: Array,
    operation: str,
    windows: Sequence[Windows],
    x: Array,
    mask: Array | None,
    kind: Any = "values",
) -> Array:
    """Mark `result` with its geometry, for exact tiling to read."""
    links = tuple((w.axis - x.ndim, w.link) for w in windows)
    sources = [x] if mask is None else [x, jnp.broadcast_to(mask, x.shape)]
    sources = [readable(source, windows) for source in sources]
    return annotate(result, sources, Annotation(operation, kind, links))
