"""What streaming needs to know of Zarr arrays, HDF5 datasets and NumPy arrays, without imports."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilepool.execute.streaming.finish import Finished


def chunk_shape(store: Any, writing: bool) -> Sequence[int] | None:
    """The unit in which the store is read or written, if it has one."""
    chunks = (writing and getattr(store, "shards", None)) or getattr(store, "chunks", None)
    return chunks and [int(np.max(lengths)) for lengths in chunks]


def _is_read_only(store: Any) -> bool:
    if isinstance(store, np.ndarray):
        return not store.flags.writeable or getattr(store, "mode", None) == "c"
    if isinstance(store, jax.Array) or not hasattr(store, "__setitem__"):
        return True
    return (
        getattr(store, "read_only", False)
        or getattr(getattr(store, "file", None), "mode", "") == "r"
    )


def _home(store: Any) -> tuple[str | None, Any]:
    """The file or folder that holds a store, and its place in there if others can share it."""
    if isinstance(store, np.ndarray):
        while store is not None and not isinstance(store, np.memmap):
            store = getattr(store, "base", None)
        return getattr(store, "filename", None), None
    if hasattr(store, "store_path"):  # Zarr
        inner = store.store
        if hasattr(inner, "root"):
            return os.path.join(inner.root, store.path), None
        if pages := getattr(inner, "_data", None):  # tifffile has no public way back to the file.
            return pages[0].parent.filehandle.path, None
        return getattr(inner, "path", None), str(store.store_path)
    return getattr(getattr(store, "file", None), "filename", None), getattr(store, "id", None)


def _overlap(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if (
        isinstance(first, np.ndarray)
        and isinstance(second, np.ndarray)
        and np.shares_memory(first, second)
    ):
        return True
    (path, place), (other_path, other_place) = _home(first), _home(second)
    if place is not None and other_place is not None:
        return bool(place == other_place)
    paths = [p for p in (path, other_path) if p is not None and os.path.exists(p)]
    return len(paths) == 2 and os.path.samefile(*paths)


def _kind(dtype: Any) -> int:
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.inexact, jnp.complexfloating))


def check_destination(name: str, out: Any, result: Finished, others: Sequence[Any]) -> None:
    """Refuse an `out` that cannot take the result, or that is also one of the `others`."""
    if tuple(getattr(out, "shape", (None,))) != result.shape:
        raise ValueError(
            f"{name} has shape {getattr(out, 'shape', None)}, but the result has {result.shape}.\n"
            "Allocate it with the output_shape and output_dtype of plan_tiles(...)."
        )
    if _is_read_only(out):
        raise ValueError(f'{name} is read-only.\nOpen it with mode "r+", or pass a NumPy array.')
    if _kind(out.dtype) < _kind(result.dtype):
        raise ValueError(
            f"{name} has dtype {out.dtype}, which would truncate the {result.dtype} result.\n"
            f"Allocate {result.dtype}, or convert on purpose with finish=."
        )
    if any(_overlap(out, other) for other in others):
        raise ValueError(
            f"{name} shares its memory or its file with the source or another output, so tiles "
            "would overwrite what others have yet to read.\nWrite to a separate array."
        )


def converted(values: Any, dtype: Any, name: str) -> np.ndarray:
    """`values` in a store's dtype, unless integers would wrap or lose their meaning."""
    values = np.asarray(values)
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype, copy=False)
    if result is not values and not _kind(dtype) and (wrong := values[result != values]).size:
        raise ValueError(
            f"{name} holds {wrong[0]}, which does not fit in out's dtype, {dtype}.\n"
            "Use a wider dtype."
        )
    return result
