"""Keeps a CPU under jaxlib 0.10 from widening a whole array to slice it or to update it.

It has no kernels that do so in bfloat16 or in 8-bit floats. Later versions do.
"""

import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array

from tilepool.xla.fusion import barrier

_WIDENS = jaxlib.__version__.startswith("0.10.")


def _is_widened(array: Array) -> bool:
    dtype = array.dtype
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (8, 16)
    return _WIDENS and is_narrow and dtype != np.float16


def as_updated_in_place(canvas: Array) -> Array:
    """The array, or its bits."""
    return canvas.view(f"u{canvas.dtype.itemsize}") if _is_widened(canvas) else canvas


def sliced_before_widened(array: Array, turn: Array) -> Array:
    """The array, tied to the `turn` of a loop so that no conversion is hoisted out of it."""
    return barrier((array, turn))[0] if _is_widened(array) else array
