"""Where a store's values really are, behind any views, wrappers, graphs, URLs and links."""

import contextlib
import os
import posixpath
import threading
import urllib.parse
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from tilepool.stores.kinds import Foreign, Store, is_from, wrapped

# The netCDF library is not thread-safe, even across files, and netCDF4 releases the GIL around it.
_NETCDF_LOCK = threading.Lock()
_ADDRESSED = ("file", "gcs", "s3")  # TensorStore's drivers whose URLs say where values are.


class Place(NamedTuple):
    container: Hashable  # A file, a folder or an address.
    name: str | None = None  # The array in there, or None for all of it.
    path: str | None = None  # What other hosts know it by.

    def meets(self, other: "Place") -> bool:
        names = {self.name, other.name}
        return self.container == other.container and (None in names or len(names) == 1)


class Backing:
    """The memory and the places of a store, and of all that `behind` finds behind it.

    Hold `lock` to read or write the store.
    """

    def __init__(self, store: Store, behind: Callable[[Store], list[Store]] = wrapped) -> None:
        self.lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._stores: dict[int, Store] = {}
        self._places: list[Place] = []
        pending = [store]
        while pending:
            store = pending.pop()
            if id(store) not in self._stores:
                self._stores[id(store)] = store
                self._places += _places(store)
                pending += behind(store)
        self._arrays = [s for s in self._stores.values() if isinstance(s, np.ndarray)]
        if any(is_from(s, "netCDF4") for s in self._stores.values()):
            self.lock = _NETCDF_LOCK

    @property
    def paths(self) -> list[tuple[str, str | None]]:
        """The files or addresses, each with the name of the array in there."""
        return [(place.path, place.name) for place in self._places if place.path]

    @property
    def views(self) -> list[object]:
        """Which part of its file each memmap or TensorStore is."""
        stores: list[Foreign] = list(self._stores.values())
        views = [s.spec().transform.to_json() for s in stores if is_from(s, "tensorstore")]
        for array in self._arrays:
            *_, whole = (base for base in bases(array) if isinstance(base, np.ndarray))
            offset = array.ctypes.data - whole.ctypes.data + getattr(whole, "offset", 0)
            views += [(offset, array.strides)] * isinstance(whole, np.memmap)
        return views

    @property
    def has_one_writer(self) -> bool:
        """Whether only one process at a time may write to its files."""
        return any(is_from(store, "h5py", "netCDF4") for store in self._stores.values())

    def flush(self) -> None:
        """Hand to the system what a library holds back, so that it outlives the process."""
        store: Foreign
        for store in self._stores.values():
            if is_from(store, "h5py") and hasattr(store, "file"):
                store.file.flush()
            elif is_from(store, "netCDF4") and hasattr(type(store), "group"):
                with self.lock:
                    store.group().sync()

    def overlaps(self, other: "Backing") -> bool:
        return (
            not self._stores.keys().isdisjoint(other._stores)
            or any(np.shares_memory(a, b) for a in self._arrays for b in other._arrays)
            or any(a.meets(b) for a in self._places for b in other._places)
        )


def bases(array: np.ndarray) -> Iterator[object]:
    """An array, what it is a view of, and so on down to the owner of the memory."""
    base: object = array
    while base is not None:
        yield base
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)


def _on_disk(path: str | os.PathLike[str], name: str | None = None) -> Place:
    """A place that is the same however its path is spelled or linked."""
    if not os.path.exists(path):
        return Place(os.path.realpath(path), name, os.path.realpath(path))
    status = os.stat(path)
    return Place((status.st_dev, status.st_ino), name, os.path.realpath(path))


def _places(store: Foreign) -> list[Place]:
    if isinstance(store, np.ndarray):
        return [
            _on_disk(m.filename) for m in bases(store) if isinstance(m, np.memmap) and m.filename
        ]
    if is_from(store, "zarr"):
        return [_zarr_place(store)]
    if (
        is_from(store, "tensorstore")
        and store.kvstore
        and store.kvstore.spec().to_json()["driver"] in _ADDRESSED
    ):
        return [_at_address(store.kvstore.url)]
    if is_from(store, "h5py") and hasattr(store, "file"):
        return _hdf5_places(store)
    if is_from(store, "netCDF4") and hasattr(type(store), "group"):
        group = store.group()
        return [_on_disk(group.filepath(), posixpath.join(group.path, store.name))]
    if is_from(store, "nibabel") and isinstance(getattr(store, "file_like", 0), str | os.PathLike):
        return [_on_disk(store.file_like)]
    return []


def _zarr_place(array: Foreign) -> Place:
    store = array.store
    while is_from(getattr(store, "_store", None), "zarr"):  # A store that logs or caches another.
        store = store._store
    if hasattr(store, "root"):
        return _on_disk(os.path.join(store.root, array.path))
    if hasattr(store, "fs"):
        return _fsspec_place(store.fs, posixpath.join(store.path, array.path))
    if is_from(store, "tifffile") and (pages := getattr(store, "_data", None)):
        return _on_disk(pages[0].parent.filehandle.path)  # There is no public way back to the file.
    if archive := getattr(store, "path", None):
        return _on_disk(archive, array.path)
    return Place(str(store), array.path)


def _fsspec_place(filesystem: Foreign, path: str) -> Place:
    filesystem = getattr(filesystem, "sync_fs", filesystem)
    while hasattr(filesystem, "storage") and hasattr(filesystem, "fs"):  # A cache of another.
        filesystem = filesystem.fs
    if getattr(filesystem, "local_file", False):
        return _on_disk(path)
    return _at_address(f"{np.ravel(filesystem.protocol)[0]}://{path}")


def _at_address(url: str) -> Place:
    if url.startswith("file://"):
        return _on_disk(urllib.parse.unquote(url.removeprefix("file://")))
    scheme, _, path = url.partition("://")
    address = f"{scheme}://{path.strip('/')}"
    return Place(address, path=None if scheme == "memory" else address)


def _hdf5_places(dataset: Foreign) -> list[Place]:
    file = dataset.file.filename
    # The id is the same under all of a dataset's names.
    places = [Place(dataset.id), _on_disk(file, dataset.name)]
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(file), part.file_name)
        path = file if part.file_name == "." else beside
        places.append(_on_disk(path, posixpath.join("/", part.dset_name)))
    return places
