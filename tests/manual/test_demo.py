import os
import subprocess
import sys

import numpy as np
import tifffile

from tests.manual.test_examples import ROOT


def test_the_demo_works_where_no_model_can_be_downloaded(tmp_path):
    tifffile.imwrite(tmp_path / "grey.tif", np.random.default_rng(0).random((70, 300), np.float32))
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, ROOT / "examples" / "quickstart.py", "grey.tif"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=offline, text=True)
    assert "so they are random" in printed
    assert (tmp_path / "quickstart.png").stat().st_size
