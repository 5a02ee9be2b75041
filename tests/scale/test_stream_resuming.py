import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr

import tilepool as tp
from tests.helpers import convolve, noise
from tests.scale import killed
from tests.scale.streams import Source, Written, X, normalised, on_one_device, stream
from tilepool.execute.streaming import journal


@pytest.fixture(autouse=True)
def one_device_and_every_step_recorded(monkeypatch):
    monkeypatch.setattr(journal, "_REST_AFTER_SAVING", 0)
    with on_one_device():
        yield


def net(x, gain=1.0):
    return gain * convolve(x[None])[0]


class Failing(Written):
    def __init__(self, after):
        super().__init__(np.zeros_like(X), (6, 7, 2))
        self.after = after

    def __setitem__(self, region, values):
        if len(self.regions) == self.after:
            self.after, self.data[region] = None, np.nan  # A torn write.
            raise KeyboardInterrupt
        super().__setitem__(region, values)


def interrupted(path, after=40, fn=net, **options):
    out = Failing(after)
    with pytest.raises(KeyboardInterrupt):
        stream(fn, X, out, resume=path, **options)
    return out


def test_real_kills_in_every_pass_give_the_bytes_of_an_unbroken_run(tmp_path):
    x = noise(150, 130, 2)
    for name in ("unbroken", "broken"):
        source = zarr.create_array(tmp_path / name / "source", data=x, chunks=(32, 32, 2))
        zarr.create_array(tmp_path / name / "out", shape=x.shape, dtype="f4", chunks=(20, 24, 2))
    killed.run(tmp_path / "unbroken")
    stages = tp.plan_tiles(normalised, source, memory="1MiB").stages
    ends, draw = (
        np.cumsum([0, *(math.prod(s.grid_shape) for s in stages)]),
        np.random.default_rng(0),
    )
    assert len(stages) >= 3
    for moment in draw.integers(ends[:-1] + 1, ends[1:] - 8):
        arguments = map(str, [tmp_path / "broken", moment, draw.uniform(0, 0.003)])
        command = [sys.executable, "-m", killed.__name__, *arguments]
        assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    killed.run(tmp_path / "broken")
    unbroken, resumed = (zarr.open(tmp_path / n / "out")[...] for n in ("unbroken", "broken"))
    assert resumed.tobytes() == unbroken.tobytes()
    assert sorted(file.name for file in (tmp_path / "broken").iterdir()) == [
        "journal",
        "out",
        "source",
    ]


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend(0.4), tp.Concat((16, 20), "crop")])
@pytest.mark.parametrize("after", [0, 40])
@pytest.mark.parametrize("room", [1, 2**20])
def test_a_second_run_repeats_only_what_was_in_flight(stitch, after, room, tmp_path, monkeypatch):
    monkeypatch.setattr("tilepool.tiling.stream._ROOM_WITHOUT_A_BUDGET", room)
    options = {"stitch": stitch, "tiles_per_step": 2}
    out, source = interrupted(tmp_path / "journal", after, **options), Source(X)
    stream(net, source, out, resume=tmp_path / "journal", **options)
    assert out.data.tobytes() == stream(net, X, Failing(None), **options).data.tobytes()
    assert (out.touched > 1).mean() < 0.15
    assert not after or (source.touched == 0).mean() > 0.05


def test_a_finished_stream_does_nothing_more_and_returns_its_aux_again(tmp_path):
    def fn(x):
        return net(x), {"peak": x.max()}

    options = {"stitch": tp.Blend(), "has_aux": True, "tiles_per_step": 1}
    out = interrupted(tmp_path / "journal", fn=fn, **options)
    expected = tp.tile_subnet(fn, (16, 20), **options)(X)[1]["peak"]
    for _ in range(2):
        out.regions.clear()
        _, aux = stream(fn, X, out, resume=tmp_path / "journal", **options)
        np.testing.assert_array_equal(aux["peak"], expected)
    assert not out.regions


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"args": [2.0]}, "network"),
        ({"args": [noise(2)]}, "network"),
        ({"fn": lambda x, gain: jnp.sin(net(x, gain))}, "network"),
        ({"tile_shape": (16, 24)}, "settings"),
        ({"finish": np.negative}, "settings"),
        ({"skip": lambda tile: False}, "settings"),
        ({"mask": np.eye(3, dtype=bool)}, "mask"),
        ({"source": X[::-1]}, "source"),
        ({"source": X.astype(np.float16), "fn": lambda x, _: x.astype("f4")}, "shapes"),
    ],
)
def test_a_journal_of_another_stream_is_refused(change, name, tmp_path):
    options = {"args": [noise(2, seed=1)], "resume": tmp_path / "journal"}
    out = interrupted(options["resume"], args=options["args"])
    out.regions.clear()
    with pytest.raises(ValueError, match=f"differs in its.*{name}"):
        stream(**{"fn": net, "source": X, "out": out, **options, **change})
    assert not out.regions


def above(threshold):
    return lambda values: values > threshold


def scaled_on_the_host(gain):
    return lambda x: jax.pure_callback(lambda x: gain * x, x, x, vmap_method="sequential")


def below(threshold):
    return lambda tile: tile.mean() < threshold


@pytest.mark.parametrize(
    ("name", "make"), [("finish", above), ("skip", below), ("fn", scaled_on_the_host)]
)
def test_a_function_that_closes_over_another_number_is_another(name, make, tmp_path):
    out = interrupted(tmp_path / "journal", stitch=tp.Blend(), **{name: make(-0.5)})
    options = {
        "fn": net,
        "source": X,
        "out": out,
        "stitch": tp.Blend(),
        "resume": tmp_path / "journal",
    }
    with pytest.raises(ValueError, match="differs in"):
        stream(**{**options, name: make(-0.75)})
    stream(**{**options, name: make(-0.5)})


def test_another_slide_with_the_same_background_is_refused(tmp_path):
    first, second = np.zeros((2, 64, 64), np.float32)
    second[5, 60] = 1
    stores = [zarr.create_array(tmp_path / n, data=x) for n, x in (("a", first), ("b", second))]
    for number, (one, other) in enumerate([(first, second), stores]):
        out = stream(abs, one, np.empty_like(first), resume=tmp_path / str(number))
        with pytest.raises(ValueError, match="its source"):
            stream(abs, other, out, resume=tmp_path / str(number))


def test_an_out_that_was_made_anew_is_refused(tmp_path):
    interrupted(tmp_path / "journal")
    with pytest.raises(ValueError, match="no longer holds"):
        stream(net, X, Failing(None), resume=tmp_path / "journal")


def test_lost_scratch_is_an_error(tmp_path):
    out = interrupted(tmp_path / "journal", 3, normalised)
    shutil.rmtree(*tmp_path.glob("tilepool-*"))
    with pytest.raises(FileNotFoundError, match="delete its journal"):
        stream(normalised, X, out, resume=tmp_path / "journal")


def test_another_file_is_neither_taken_for_a_journal_nor_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    np.savez(tmp_path / "weights.npz", w=X)
    for path in (tmp_path / "notes", tmp_path / "weights.npz", tmp_path):
        with pytest.raises(ValueError, match="is not the journal"):
            stream(net, X, np.empty_like(X), resume=path)
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_journal_has_a_format_version(tmp_path):
    path = tmp_path / "new" / "journal.npz"
    out = interrupted(path)
    header = json.loads(np.load(path)["header"].item())
    assert header["format"] == 1
    np.savez(path, header=json.dumps({**header, "format": 2}).encode())
    with pytest.raises(ValueError, match="has format 2"):
        stream(net, X, out, resume=path)


def test_an_hdf5_file_holds_on_disk_what_the_journal_says(tmp_path):
    with h5py.File(tmp_path / "open.h5", "w") as file:
        out = file.create_dataset("out", X.shape, "f4", chunks=(8, 8, 2))
        stream(net, X, out, resume=tmp_path / "journal")
        shutil.copy(tmp_path / "open.h5", tmp_path / "copy.h5")
        with h5py.File(tmp_path / "copy.h5") as copy:
            np.testing.assert_array_equal(copy["out"], out)
