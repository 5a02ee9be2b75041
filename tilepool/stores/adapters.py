"""Gives NumPy's manners to arrays that lack them, and says what to do with what is no array."""

import os

import jax.numpy as jnp
import numpy as np

from tilepool.stores.kinds import Foreign, is_from
from tilepool.stores.regions import Region


def adapted(name: str, value: Foreign) -> Foreign:
    """Something that slices as NumPy does, if `value` is an array of any library."""
    if is_from(value, "torch") and hasattr(value, "numpy"):
        return _from_torch(value)
    if is_from(value, "tensorstore") and hasattr(value, "domain"):
        return _TensorStore(value)
    if repair := _how_to_get_an_array(value):
        raise TypeError(f"{name} is not an array, but {repair}")
    return value


def _from_torch(tensor: Foreign) -> np.ndarray:
    """A view, if the tensor is on the CPU, and otherwise a copy that cannot be written."""
    import torch

    if tensor.dtype == torch.bfloat16:
        array = tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    else:
        array = tensor.numpy(force=True)
    if array.ctypes.data != tensor.data_ptr():
        array.flags.writeable = False
    return array


class _TensorStore:
    """A TensorStore is read on request, has dtypes of its own, and may start at any index."""

    def __init__(self, store: Foreign) -> None:
        self.store, self.read_only = store, not store.writable
        self.shape, self.dtype = tuple(store.shape), store.dtype.numpy_dtype
        self._from_zero = store.translate_to[0]
        layout = self._from_zero.chunk_layout
        self.read_chunk_sizes = self._sizes(layout.grid_origin, layout.read_chunk.shape)
        self.write_chunk_sizes = self._sizes(layout.grid_origin, layout.write_chunk.shape)

    def _sizes(self, origin: Foreign, chunk: Foreign) -> list[np.ndarray] | None:
        if None in chunk:
            return None
        axes = zip(origin, chunk, self.shape, strict=True)
        return [np.diff(np.unique([0, *range((o or 0) % c, n, c), n])) for o, c, n in axes]

    def __getitem__(self, region: Region) -> np.ndarray:
        return self._from_zero[region].read().result()

    def __setitem__(self, region: Region, values: np.ndarray) -> None:
        self._from_zero[region].write(values).result()


def _how_to_get_an_array(value: Foreign) -> str | None:
    if isinstance(value, str | os.PathLike):
        return f"a path.\nOpen it first, as in zarr.open({os.fspath(value)!r}, mode='r+')."
    if is_from(value, "tifffile") and not isinstance(value, np.ndarray):
        return (
            f"a {type(value).__name__}.\nOpen one level of the file, as in "
            "zarr.open(tifffile.imread(path, aszarr=True, level=0), mode='r')."
        )
    if is_from(value, "zarr", "h5py", "xarray") and hasattr(type(value), "keys"):
        members = sorted(map(str, value.keys()))
        return (
            f"a group or a pyramid, which holds {members}.\nPick one level or array, as in "
            f"group[{next(iter(members), '0')!r}]. A pyramid's first level is its largest."
        )
    return None
