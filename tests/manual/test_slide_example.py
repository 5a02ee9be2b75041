import numpy as np
import zarr

from tests.helpers import in_two_processes


def test_two_hosts_segment_the_tissue_of_the_sample_slide(tmp_path):
    arguments = ["examples/slide.py", "--side=1500", "--memory=64MiB", f"--out={tmp_path}"]
    first, _ = in_two_processes(
        lambda address, i: [
            *arguments,
            f"--coordinator={address}",
            "--processes=2",
            f"--process={i}",
        ]
    )
    labels = zarr.open(tmp_path / "sample.zarr")[...]
    assert "Wrote" in first
    assert (tmp_path / "sample.png").stat().st_size
    assert not labels[:300].any()
    assert (labels[500:1150, 500:700] > 0).mean() > 0.8
    assert set(np.unique(labels)) == {0, 1, 2, 3}
