import numpy as np
import zarr

from tests.helpers import assert_close, in_two_processes, noise
from tests.scale.streams import normalised


def test_two_processes_share_stages_and_statistics_and_each_chunk_has_one_writer(tmp_path):
    x = noise(150, 130, 2)
    zarr.create_array(tmp_path / "source", data=x, chunks=(32, 32, 2))
    out = zarr.create_array(tmp_path / "out", shape=x.shape, dtype="f4", chunks=(20, 24, 2))
    zarr.create_array(tmp_path / "again", shape=x.shape, dtype="f4", chunks=(20, 24, 2))
    np.lib.format.open_memmap(tmp_path / "both.npy", "w+", "f4", (2, *x.shape))
    in_two_processes(lambda address, i: ["-m", "tests.scale.shared_stream", tmp_path, address, i])
    first, second = (np.load(tmp_path / f"process-{i}.npz") for i in range(2))
    assert_close(out[...], expected := normalised(x), 1e-4)
    assert_close((first["mean"], second["mean"]), (expected.mean(),) * 2, 1e-4)
    assert ((first["touched"] > 0) != (second["touched"] > 0)).all()
    assert 0.3 < (first["touched"] > 0).mean() < 0.7
    assert not list(tmp_path.glob("tilepool-*"))
