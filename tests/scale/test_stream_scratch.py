"""Streams in stages: what they store, where, and in how much memory."""

import shutil
import tempfile
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilepool as tp
from tests.helpers import assert_close, convolve, noise
from tests.scale.streams import Sink, Source, normalised, on_one_device, stream
from tests.tiling.layers import EVERY_LAYER
from tilepool.stores import source
from tilepool.stores.reshaped import reshaped

X = noise(200, 180, 2)
MIB = 2**20


@pytest.fixture(autouse=True)
def one_device():
    with on_one_device():
        yield


class Watching(Sink):
    """Notes what is in a folder at the first write."""

    def __init__(self, folder, fault=None):
        super().__init__(np.empty_like(X), fault=fault)
        self.folder, self.seen = folder, 0

    def __setitem__(self, region, values):
        self.seen = self.seen or sum(f.stat().st_size for f in self.folder.rglob("*.block"))
        super().__setitem__(region, values)


@pytest.mark.parametrize("given_a_folder", [True, False])
def test_values_that_do_not_fit_go_to_scratch_which_is_emptied(
    given_a_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "mine").write_text("kept")
    image, out = Source(X), Watching(tmp_path)
    stream(
        normalised, image, out, None, memory="2MiB", scratch=tmp_path if given_a_folder else None
    )
    assert_close(out.data, normalised(X), 1e-4)
    assert out.seen == 8 * X.nbytes
    assert tp.plan_tiles(normalised, image, memory="2MiB").overhead < 1.3
    assert [file.name for file in tmp_path.iterdir()] == ["mine"]


def test_values_that_fit_stay_in_memory(tmp_path):
    out = stream(normalised, X, Watching(tmp_path), (128, 128), scratch=tmp_path)
    assert_close(out.data, normalised(X), 1e-4)
    assert not out.seen


def test_scratch_is_emptied_after_a_failure(tmp_path):
    out = Watching(tmp_path, OSError("disk"))
    with pytest.raises(OSError, match="disk"):
        stream(normalised, X, out, None, memory="2MiB", scratch=tmp_path)
    assert out.seen
    assert not list(tmp_path.iterdir())


def test_too_little_disk_is_refused_before_any_work(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    image = Source(X)
    with pytest.raises(ValueError, match=r"stores 4.4MiB .* has 1MiB free.\n.*scratch="):
        stream(normalised, image, np.empty_like(X), None, memory="2MiB", scratch=tmp_path)
    assert image.touched.sum() == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["attention", "fft", "flip", "wrap", "class token", "blocks"])
def test_layers_that_read_far_or_in_another_shape_stream_through_disk(name, tmp_path):
    def net(x):
        return convolve(EVERY_LAYER[name](convolve(x - x.mean())))

    x = noise(1, 37, 29, 2)
    out = np.empty(jax.eval_shape(net, x).shape, np.float32)
    assert_close(stream(net, x, out, resume=tmp_path / "journal"), net(x), 1e-4)


class Volume:
    """Chunks that cost nothing to keep."""

    chunks, dtype = (16, 16, 16), np.dtype("f4")

    def __init__(self, side):
        self.shape, self.written = (40, side, side), 0

    def __getitem__(self, region):
        return np.broadcast_to(np.float32(1), self.shape)[region].copy()

    def __setitem__(self, region, values):
        self.written += values.size


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend()])
def test_the_buffers_of_a_volume_stay_within_memory_however_wide_it_is(stitch):
    def net(x):
        return tp.avg_pool(x, (3, 3, 3), 1, "SAME")

    out = Volume(320)  # One band of its chunks takes over 6 MiB.
    stream(net, Volume(24), Volume(24), (24, 24, 24), stitch, tiles_per_step=1)
    tracemalloc.start()
    stream(net, Volume(320), out, (24, 24, 24), stitch, memory="6MiB", tiles_per_step=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * MIB
    assert out.written == np.prod(out.shape)


def test_chunks_too_large_for_memory_are_refused_with_a_budget_that_works():
    x, out = noise(512, 512), Sink(np.empty((512, 512), "f4"), (512, 512))
    with pytest.raises(ValueError, match="too little to assemble whole chunks") as caught:
        stream(jnp.sin, x, out, None, memory="1MiB")
    stream(jnp.sin, x, out, None, memory=str(caught.value).split('"')[-2])
    assert_close(out.data, np.sin(x))


@given(st.data())
def test_a_store_in_another_shape_gives_what_numpy_does_and_reads_little_more(data):
    def a_shape():
        factors = data.draw(st.permutations([2, 3, 4, 5, 6, 7, 8, 1]))
        cuts = sorted(data.draw(st.sets(st.integers(1, 7), max_size=3)))
        return tuple(int(np.prod(group)) for group in np.split(factors, cuts))

    values, shape = np.arange(40320, dtype=np.int32).reshape(a_shape()), a_shape()
    starts = [data.draw(st.integers(0, n - 1)) for n in shape]
    region = tuple(
        slice(i, data.draw(st.integers(i + 1, n))) for i, n in zip(starts, shape, strict=True)
    )
    store = Source(values, None)
    read = reshaped(source.Source("x", store), shape).read(region)
    np.testing.assert_array_equal(read, values.reshape(shape)[region])
    assert max(values[own].size for own in store.regions) <= 2 * read.size + 4096


def test_a_finish_that_enlarges_gets_a_part_of_a_block_at_a_time():
    x, out = noise(64, 128, 1), Sink(np.empty((64, 128, 8), "f4"), (4, 64, 8))
    stream(jnp.sin, x, out, (32, 64), finish=lambda block: block * np.arange(8))
    assert_close(out.data, np.sin(x) * np.arange(8, dtype="f4"))
    assert [rows.stop - rows.start for rows, _, _ in out.regions] == [4] * 32
