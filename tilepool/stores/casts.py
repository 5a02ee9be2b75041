"""Changes of dtype that lose nothing but the last digits of floats."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike


def richness(dtype: np.dtype) -> int:
    """0 for integers and booleans, 1 for real floats and 2 for complex numbers."""
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.inexact, jnp.complexfloating))


def unmasked(values: ArrayLike, name: str, repair: str) -> np.ndarray:
    """`values` as a plain array, unless that would pass off no-data values as data."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values, which would be taken for data.\n{repair}")
    return np.asarray(values)


def converted(values: np.ndarray, dtype: np.dtype, name: str, repair: str) -> np.ndarray:
    """`values` in `dtype`. Floats may round but not overflow, and nothing else may change."""
    if values.dtype == dtype:
        return values
    drops_imaginary = richness(values.dtype) == 2 > richness(dtype)
    with np.errstate(all="ignore"):
        result = (values.real if drops_imaginary else values).astype(dtype)
        lost = _lost(values, result)
    if lost.any():
        raise ValueError(
            f"{name} holds {values[lost][0]}, which would become {result[lost][0]} in {dtype}.\n"
            f"{repair}"
        )
    return result


def _lost(values: np.ndarray, result: np.ndarray) -> np.ndarray:
    old, new = richness(values.dtype), richness(result.dtype)
    if old and new:
        overflows = np.isfinite(values) & ~np.isfinite(result)
        return overflows | (values.imag != 0) if old > new else overflows
    if new:  # The comparison alone would round 64-bit integers just as the cast does.
        return (result != values) | (result.real.astype(values.dtype) != values)
    return result != values


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Flat, for formats and transfers that do not know every dtype."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_bytes(flat: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return flat.view(dtype).reshape(shape)
