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
from tests.scale.streams import Both, normalised, stream  # noqa: E402

source = zarr.open_array(folder / "source")
out, mean = Both(zarr.open_array(folder / "out", mode="r+"), (20, 24, 2)), np.zeros((), "f4")
options = {"memory": "1MiB", "resume": folder / "journal"}
stream(lambda x: (y := normalised(x), y.mean()), source, (out, mean), None, **options)
np.savez(folder / f"process-{number}", touched=out.touched, mean=mean)

# With an `out` of its own, each does all the work.
assert_close(stream(abs, source, np.empty(source.shape, "f4")), abs(source[...]))
with pytest.raises(ValueError, match="differs in its network"):
    stream(lambda x: x + number, source, out)
