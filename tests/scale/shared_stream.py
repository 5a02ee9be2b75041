"""One of two processes that share some streams in a folder. It notes the chunks that it writes."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import zarr

folder, address, number = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)

from tests.helpers import assert_close  # noqa: E402  They start JAX's backend.
from tests.scale.streams import Written, normalised, stream  # noqa: E402

source = zarr.open_array(folder / "source")
out, mean = Written(zarr.open_array(folder / "out", mode="r+"), (20, 24, 2)), np.zeros((), "f4")
options = {"memory": "1MiB", "resume": folder / "journal"}
stream(lambda x: (y := normalised(x), y.mean()), source, (out, mean), None, **options)
np.savez(folder / f"process-{number}", touched=out.touched, mean=mean)

# With an `out` of its own, each does all the work.
assert_close(stream(abs, source, np.empty(source.shape, "f4")), abs(source[...]))
with pytest.raises(ValueError, match="differs in its network"):
    stream(lambda x: x + number, source, out)

view = np.load(folder / "both.npy", "r+")[number]
assert_close(np.asarray(stream(abs, source, view)), abs(source[...]))

# One journal that is gone makes all start again.
other = Written(zarr.open_array(folder / "again", mode="r+"), (20, 24, 2))
for _ in range(2):
    other.regions.clear()
    stream(abs, source, other, resume=folder / "second")
    assert other.regions
    if number == 0:
        (folder / "second").unlink()

other.fault = OSError("disk") if number else None
other.regions.clear()
with pytest.raises((OSError, RuntimeError), match="disk" if number else "another process"):
    stream(abs, source, other)


class OwnHalf:
    """A view that nothing but its values can tell from the other process's."""

    def __init__(self):
        self.both, self.shape, self.dtype = (
            np.load(folder / "both.npy", "r+"),
            view.shape,
            view.dtype,
        )

    def __getitem__(self, region):
        return self.both[number][region]

    def __setitem__(self, region, values):
        self.both[number][region] = values


with pytest.raises(ValueError, match="not one array"):
    stream(lambda x: x + 5, source, OwnHalf())
