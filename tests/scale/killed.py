"""A stream in a folder, in a process that is killed soon after so many of its tiles are done."""

import os
import signal
import sys
import threading
from pathlib import Path

import jax
import tqdm
import zarr

from tests.scale.streams import normalised, on_one_device, stream


def run(folder):
    source, out = (zarr.open_array(folder / name, mode="r+") for name in ("source", "out"))
    stream(normalised, source, out, None, memory="1MiB", resume=folder / "journal", progress=True)


if __name__ == "__main__":
    folder, tiles_left, delay = Path(sys.argv[1]), [int(sys.argv[2])], float(sys.argv[3])

    def update(self, count):
        tiles_left[0] -= count
        if tiles_left[0] <= 0:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()

    tqdm.std.tqdm.update = update
    # As in the suite: XLA starts a thread for each device, and their number changes how sums round.
    jax.config.update("jax_num_cpu_devices", 4)
    with on_one_device():
        run(folder)
