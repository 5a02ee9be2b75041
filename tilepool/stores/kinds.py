"""What a store is, and which other arrays it wraps. No library of stores is imported."""

import functools
import gc
import types
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

# An object of a library that is not imported here, such as a Zarr array or a node of a dask graph.
type Foreign = Any
_GRAPH_CONTAINERS = (dict, list, tuple, functools.partial, types.CellType, types.MethodType)


class Store(Protocol):
    """An array with NumPy slicing, wherever its values are."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, region: tuple[slice, ...], /) -> Foreign: ...

    def __setitem__(self, region: tuple[slice, ...], values: np.ndarray, /) -> None: ...


def chunk_edges(store: Store, writing: bool) -> Sequence[np.ndarray] | None:
    """Along each axis, the edges of the units in which the store is read or written, if any."""
    names = ("write_chunk_sizes", "shards") if writing else ("read_chunk_sizes",)
    chunks = next(filter(None, (getattr(store, name, None) for name in (*names, "chunks"))), None)
    if not chunks or 0 in store.shape:
        return None
    # An entry is one length for all chunks, or a length for each.
    return [
        np.cumsum([0, *lengths]) if np.ndim(lengths) else np.append(np.arange(0, n, lengths), n)
        for lengths, n in zip(chunks, store.shape, strict=True)
    ]


def is_from(value: object, *libraries: str) -> bool:
    """Whether the class of `value`, or one of its bases, is defined in one of `libraries`."""
    return any(cls.__module__.partition(".")[0] in libraries for cls in type(value).__mro__)


def is_store(value: object) -> bool:
    sliced = hasattr(type(value), "__getitem__") or hasattr(type(value), "__setitem__")
    return sliced and isinstance(getattr(value, "shape", None), tuple)


def wrapped(store: Foreign) -> list[Store]:
    """The stores directly behind a wrapper. Those that keep their own values wrap none."""
    if isinstance(store, np.ndarray) or is_from(store, "zarr", "netCDF4", "tensorstore"):
        return []
    if isinstance(store, jax.Array):  # On a CPU, it may be a view of a NumPy array.
        return [np.asarray(s.data) for s in store.addressable_shards if s.device.platform == "cpu"]
    if is_from(store, "dask"):
        return _in_graph(store.__dask_graph__())
    if is_from(store, "xarray") and hasattr(type(store), "variable"):
        return [store.variable]  # Not its coordinates, which source and result often share.
    if is_from(store, "xarray") and hasattr(type(store), "get_array"):
        return [store.get_array()]
    return [value for value in _attributes(store) if is_store(value)]


def _attributes(wrapper: object) -> list[Foreign]:
    """The values of its attributes and slots, with lists and tuples opened."""
    state = object.__getstate__(wrapper)
    tables: Iterable[Foreign] = state if isinstance(state, tuple) else [state]
    values = [value for table in tables if table for value in table.values()]
    return [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]


def _in_graph(graph: object) -> list[Store]:
    """The stores that a dask graph mentions, found without making a task for each chunk."""
    stores: list[Foreign] = []
    pending, seen = [graph], set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if is_store(node):
            stores.append(node)
        elif isinstance(node, types.FunctionType):
            pending += [node.__closure__, node.__defaults__]
        elif isinstance(node, _GRAPH_CONTAINERS) or is_from(node, "dask"):
            pending += gc.get_referents(node)
    return stores
