"""The processes that share a stream."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from tilepool.stores.adapters import adapted
from tilepool.stores.backing import Backing
from tilepool.stores.casts import as_bytes, from_bytes


class _FailedElsewhere(RuntimeError):
    pass


def _all_are_well(is_well: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.array(is_well)).all())


class Team(NamedTuple):
    """This process is `number` of `size`. All of them must call the same methods in turn."""

    number: int = 0
    size: int = 1

    def gathered(self, array: np.ndarray) -> np.ndarray:
        """The arrays of all processes, stacked. It returns when all have called it."""
        if self.size == 1:
            return array[None]
        if not _all_are_well(True):
            raise _FailedElsewhere("The stream has failed in another process, which has the cause.")
        # As bytes, which no setting of JAX's narrows.
        stack = multihost_utils.process_allgather(as_bytes(array))
        return from_bytes(stack, (self.size, *array.shape), array.dtype)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error here is raised in the others too, when they next call on the team."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not isinstance(error, _FailedElsewhere):
                _all_are_well(False)
            raise

    def first(self, token: bytes) -> bytes:
        """That of the first process."""
        return self.gathered(np.frombuffer(token, np.uint8))[0].tobytes()

    def all(self, flag: bool) -> bool:
        return bool(self.gathered(np.array(flag)).all())

    def wait(self) -> None:
        self.all(True)

    def agrees_on(self, text: str) -> bool:
        digests = self.gathered(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8))
        return bool((digests == digests[0]).all())

    def summed(self, array: np.ndarray) -> np.ndarray:
        return self.gathered(array).sum(0, array.dtype)


def team_for(outs: Sequence[object]) -> Team:
    """All processes, if they write to the same files. Otherwise each has a stream of its own."""
    everyone = Team(jax.process_index(), jax.process_count())
    if everyone.size == 1:
        return everyone
    backings = [Backing(adapted("out", out)) for out in outs]
    paths = [backing.paths for backing in backings]
    if not (
        any(paths) and everyone.agrees_on(repr([paths, [b.views for b in backings if b.paths]]))
    ):
        return Team()
    if any(backing.has_one_writer for backing in backings):
        raise ValueError(
            "out is in an HDF5 or netCDF file, which several processes would corrupt.\n"
            "Write to a Zarr array, or call stream in one process with distributed=False."
        )
    return everyone
