"""The way into a stream: a store's values, as the network receives them."""

import jax
import numpy as np

from tilepool.execute.streaming.blocks import Region, region_shape
from tilepool.execute.streaming.casts import converted, unmasked
from tilepool.execute.streaming.footprint import Footprint
from tilepool.execute.streaming.stores import Store, chunk_shape, is_from

_FILL_THE_MASK = (
    "Say what they stand for, as in source.filled(np.nan), or open the file with xarray, which "
    "reads them as NaN."
)


class Source:
    """A store whose `dtype` is the one that JAX gives to its slices."""

    def __init__(self, name: str, store: Store) -> None:
        if not hasattr(store, "__getitem__"):
            raise TypeError(
                f"{name} is a {type(store).__name__}, which cannot be sliced.\n"
                "Pass an array or a store that holds the values."
            )
        if isinstance(store, np.ma.MaskedArray):  # Now, rather than when a tile meets the mask.
            unmasked(store, name, _FILL_THE_MASK)
        self.name, self.shape, self._store = name, tuple(store.shape), store
        self.chunks = chunk_shape(store, writing=False)
        self.footprint = Footprint(store)
        # A store that rescales, as nibabel's does, states the dtype on the disk.
        sliced = self._slice((slice(0, 1),) * len(self.shape)).dtype
        dtype = np.dtype(store.dtype) if np.can_cast(sliced, store.dtype) else sliced
        self.dtype: np.dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
        self._repair = (
            'Turn on 64-bit types, with jax.config.update("jax_enable_x64", True).'
            if self.dtype.itemsize < dtype.itemsize
            else "Make the source return one dtype for all slices."
        )

    def _slice(self, region: Region) -> np.ndarray:
        with self.footprint.lock:
            values = self._store[region]
            if is_from(values, "dask"):  # np.asarray would compute it too, but drop its mask.
                values = values.compute()
            return unmasked(values, self.name, _FILL_THE_MASK)

    def read(self, region: Region) -> np.ndarray:
        """A new array of the values in `region`."""
        values, shape = self._slice(region), tuple(region_shape(region, self.shape))
        if values.shape != shape:
            raise ValueError(
                f"{self.name} gave shape {values.shape} for a slice of shape {shape}.\n"
                "Make it slice as a NumPy array of its shape does."
            )
        result = converted(values, self.dtype, self.name, self._repair)
        # The store may reuse its buffer, and a memmap reads nothing until it is copied.
        return result.copy() if result is values else result
