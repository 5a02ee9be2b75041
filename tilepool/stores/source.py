"""The one way in for arrays of any library: their values, as JAX is to receive them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.stores.adapters import adapted
from tilepool.stores.backing import Backing
from tilepool.stores.casts import converted, unmasked
from tilepool.stores.kinds import chunk_edges, is_from, is_store
from tilepool.stores.regions import Region, everything, region_shape

_FILL_THE_MASK = (
    "Say what they stand for, as in source.filled(np.nan), or open the file with xarray, which "
    "reads them as NaN."
)
_TURN_ON_X64 = 'Turn on 64-bit types, with jax.config.update("jax_enable_x64", True).'


def as_jax_array(name: str, value: object) -> Array:
    """JAX alone would wrap integers that 32 bits cannot hold, and refuse another byte order."""
    if isinstance(value, Array):
        return value
    array = adapted(name, value)
    if isinstance(array, np.ndarray):
        array = unmasked(array, name, f"Say what they stand for, as in {name}.filled(np.nan).")
        dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
        array = converted(array, dtype, name, _TURN_ON_X64)
    elif is_outside_memory(value):
        array = Source(name, value).read(everything(array.shape))
    return jnp.asarray(array)


def is_outside_memory(value: object) -> bool:
    """Whether it is a store that can be read in parts, and that may be too large to load."""
    in_memory = isinstance(value, np.ndarray | np.generic | Array) or is_from(value, "torch")
    is_lazy = is_store(value) and not in_memory and not hasattr(type(value), "__jax_array__")
    return is_lazy or isinstance(value, np.memmap)


class Source:
    """A store whose `dtype` is the one that JAX gives to its slices. It equals any other of it."""

    def __init__(self, name: str, given: object) -> None:
        self._given, store = given, adapted(name, given)
        if not hasattr(store, "__getitem__"):
            raise TypeError(
                f"{name} is a {type(store).__name__}, which cannot be sliced.\n"
                "Pass an array or a store that holds the values."
            )
        if isinstance(store, np.ma.MaskedArray):  # Now, rather than when a tile meets the mask.
            unmasked(store, name, _FILL_THE_MASK)
        self.name, self.shape, self._store = name, tuple(store.shape), store
        self.chunks = chunk_edges(store, writing=False)
        self.backing = Backing(store)
        # A store that rescales, as nibabel's does, states the dtype on the disk.
        sliced = self._slice((slice(0, 1),) * len(self.shape)).dtype
        dtype = np.dtype(store.dtype) if np.can_cast(sliced, store.dtype) else sliced
        self.dtype: np.dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
        self._repair = (
            _TURN_ON_X64
            if self.dtype.itemsize < dtype.itemsize
            else "Make the source return one dtype for all slices."
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Source) and other._given is self._given and other.dtype == self.dtype
        )

    def __hash__(self) -> int:
        return id(self._given)

    @property
    def in_memory(self) -> np.ndarray | None:
        """The array itself, if it is a plain NumPy array."""
        return self._store if type(self._store) is np.ndarray else None

    def _slice(self, region: Region) -> np.ndarray:
        with self.backing.lock:
            values = self._store[region]
            if is_from(values, "dask"):  # np.asarray would compute it too, but drop its mask.
                values = values.compute()
            return unmasked(values, self.name, _FILL_THE_MASK)

    def read(self, region: Region) -> np.ndarray:
        """A new array of the values in `region`."""
        values, shape = self._slice(region), region_shape(region, self.shape)
        if values.shape != shape:
            raise ValueError(
                f"{self.name} gave shape {values.shape} for a slice of shape {shape}.\n"
                "Make it slice as a NumPy array of its shape does."
            )
        result = converted(values, self.dtype, self.name, self._repair)
        # The store may reuse its buffer, and a memmap reads nothing until it is copied.
        return result.copy() if result is values else result
