"""Where a stream keeps the values that one pass leaves for later ones."""

import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilepool.execute.streaming.blocks import Blocks, Place
from tilepool.geometry.sizes import spell_bytes
from tilepool.stores.casts import as_bytes
from tilepool.stores.regions import Region, ranges, region_shape, within


class Scratch:
    """A folder that is the stream's alone. It is made when it is first written to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def require_room(self, needed: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        taken = sum(file.stat().st_size for file in self.folder.rglob("*.block"))
        if (free := shutil.disk_usage(self.folder).free) + taken < needed:
            raise ValueError(
                f"The stream stores {spell_bytes(needed)} between its stages, but the disk of "
                f"{self.folder.parent} has {spell_bytes(free + taken)} free.\n"
                "Free some space, or give scratch= a folder on a larger disk."
            )

    def write(self, name: str, array: np.ndarray) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_bytes(array).data)

    def read(self, name: str, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """A mapping of the file, so that a part of it costs only that part."""
        try:
            return np.memmap(self.folder / name, dtype, "r", shape=tuple(shape))
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{error.filename}, which the stream had stored, is gone.\nGive the scratch "
                "folder that it had before, or delete its journal to start again."
            ) from error

    def remove(self, name: str = "") -> None:
        # Other processes may be removing it too.
        shutil.rmtree(self.folder / name, ignore_errors=True)


class StoredValue:
    """An array with a file for each block. Without a `scratch`, the blocks stay in memory."""

    chunks: Sequence[np.ndarray] | None = None  # A part of a file can be read by itself.

    def __init__(self, name: str, blocks: Blocks, dtype: np.dtype, scratch: Scratch | None) -> None:
        self.shape, self.dtype = blocks.shape, dtype
        self._name, self._blocks, self._scratch = name, blocks, scratch
        self._in_memory: dict[Place, np.ndarray] = {}

    def _file(self, block: Place) -> str:
        return f"{self._name}/{'/'.join(map(str, block))}.block"

    def write(self, block: Place, values: np.ndarray) -> None:
        if self._scratch:
            self._scratch.write(self._file(block), values)
        else:
            self._in_memory[block] = values.copy()

    def _block(self, block: Place) -> np.ndarray:
        if not self._scratch:
            return self._in_memory[block]
        shape = region_shape(self._blocks.region(block), self.shape)
        return self._scratch.read(self._file(block), shape, self.dtype)

    def read(self, region: Region) -> np.ndarray:
        wanted, numbers = ranges(region, self.shape), []
        region = tuple(slice(own.start, own.stop) for own in wanted)
        for axis in self._blocks.axes:
            own = range(1) if axis.row.dim is None else wanted[axis.row.dim]
            first, last = np.searchsorted(axis.edges, [own[0], own[-1]], "right") - 1
            numbers.append(range(first, last + 1))
        values = np.empty(region_shape(region, self.shape), self.dtype)
        for block in itertools.product(*numbers):
            held = tuple(
                slice(r.start, r.stop) for r in ranges(self._blocks.region(block), self.shape)
            )
            values[within(region, held)] = self._block(block)[within(held, region)]
        return values

    def free(self) -> None:
        self._in_memory.clear()
        if self._scratch:
            self._scratch.remove(self._name)
