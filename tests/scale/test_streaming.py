import threading
import tracemalloc

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tifffile
import zarr

import tilepool as tp
from tests.helpers import assert_close, convolve, noise
from tests.scale.streams import Sink, Source, X, stream

STITCHES = {
    "exact": tp.Exact(),
    "trusted": tp.Exact(2, 2),
    "blend": tp.Blend(0.4),
    "concat": tp.Concat(),
    "cropped": tp.Concat((10, 14), "crop"),
}
every_stitch = pytest.mark.parametrize("stitch", STITCHES.values(), ids=STITCHES)


def net(x):
    return convolve(x[None], stride=2)[0]


@every_stitch
@pytest.mark.parametrize("in_panels", [False, True])
def test_a_stream_equals_tile_subnet_and_writes_whole_chunks_once(stitch, in_panels, monkeypatch):
    if in_panels:
        monkeypatch.setattr("tilepool.tiling.stream._ROOM_WITHOUT_A_BUDGET", 1)
    expected = tp.tile_subnet(net, (16, 20), stitch)(X)
    source, out = Source(X), Sink(np.full(expected.shape, np.nan, np.float32), (6, 7, 2))
    assert stream(net, source, out, (16, 20), stitch, tiles_per_step=4) is out
    assert_close(out.data, expected)
    assert (out.touched == 1).all()
    assert all(rows.start % 6 == columns.start % 7 == 0 for rows, columns, _ in out.regions)
    source.touched[0, 0, 0] -= 1  # It is also read to learn the dtype of slices.
    assert in_panels or (source.touched == 1).all()


def zarr_pair(folder, shape):
    source = zarr.create_array(folder / "in.zarr", data=X, chunks=(32, 16, 1))
    return source, zarr.create_array(
        folder / "out.zarr", shape=shape, dtype="f4", chunks=(4, 4, 2), shards=(8, 16, 2)
    )


def hdf5_pair(folder, shape):
    file = h5py.File(folder / "both.h5", "w")
    return file.create_dataset("in", data=X.astype(">f8")), file.create_dataset(
        "out", shape, "f4", chunks=(8, 8, 2)
    )


def memmap_pair(folder, shape):
    np.save(folder / "in.npy", X)
    return np.load(folder / "in.npy", "r"), np.memmap(
        folder / "out.raw", np.float32, "w+", shape=shape
    )


def tiff_pair(folder, shape):
    tifffile.imwrite(folder / "in.tif", X, tile=(32, 32), planarconfig="contig", compression="zlib")
    source = zarr.open(tifffile.imread(folder / "in.tif", aszarr=True), mode="r")
    return source, tifffile.memmap(folder / "out.tif", shape=shape, dtype=np.float32)


@pytest.mark.parametrize("make", [zarr_pair, hdf5_pair, memmap_pair, tiff_pair])
def test_real_stores(make, tmp_path):
    source, out = make(tmp_path, (35, 45, 2))
    assert tp.plan_tiles(net, source, (16, 20)).output_shape == out.shape
    assert_close(np.asarray(stream(net, source, out)[...]), net(X))


def test_pytrees_arguments_and_outputs_without_tiled_axes():
    def fn(x, gain):
        y = gain * net(x["fine"]) + x["coarse"]
        return {"image": y - y.mean(), "loss": (y**2).mean(), "rows": y.max(1)}

    x, out = (
        {"fine": X, "coarse": noise(35, 45, 1)},
        {"image": (35, 45, 2), "loss": (), "rows": (35, 2)},
    )
    out = {name: np.zeros(shape, np.float32) for name, shape in out.items()}
    assert_close(stream(fn, x, out, args=(2.0,)), fn(x, 2.0))


def test_aux_keys_and_origins():
    def fn(tile, key, origin):
        return tile + jax.random.normal(key, tile.shape), origin

    options, key = {"has_aux": True, "pass_origin": True}, jax.random.key(0)
    expected = tp.tile_subnet(fn, (16, 20), tp.Blend(), **options)(X, key)
    assert_close(
        stream(fn, X, np.empty_like(X), (16, 20), tp.Blend(), args=[key], **options), expected
    )


def test_an_image_that_fits_one_tile():
    out = stream(net, X, np.zeros((35, 45), int), (99, 99), finish=lambda block: block.argmax(-1))
    np.testing.assert_array_equal(out, net(X).argmax(-1))


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend(), tp.Concat()])
def test_skipped_tiles_get_the_fill_value_after_finish(stitch):
    x = np.zeros((3, 64, 64), np.float32)
    x[:, 20:30, 35:40] = 1 + noise(3, 10, 5) ** 2
    out = np.zeros((64, 64), np.uint8)
    options = {
        "skip": lambda tile: not tile.any(),
        "finish": lambda block: block.argmax(0),
        "fill_value": 255,
    }
    stream(jnp.sqrt, x, out, (16, 16), stitch, axes=(1, 2), **options)
    np.testing.assert_array_equal(out[20:30, 35:40], x[:, 20:30, 35:40].argmax(0))
    assert (out[48:] == 255).all()
    assert set(out[~x.any(0)]) == {0, 255}


def test_blending_beside_a_skipped_tile_uses_the_tiles_that_ran():
    x = np.float32([0] * 6 + [1] * 4)
    out = stream(
        lambda t: t + 1,
        x,
        np.empty_like(x),
        (4,),
        tp.Blend(2),
        skip=lambda t: not t.any(),
        fill_value=-1,
    )
    assert_close(out, np.float32([-1] * 4 + [1] * 2 + [2] * 4))


def test_skipping_never_changes_statistics():
    def fn(x):
        return x - x.mean(), x.max()

    x = np.float32([9, 9, 1, 3])
    image, top = stream(
        fn, x, (np.empty_like(x), np.empty((), "f4")), (2,), skip=lambda t: t[0] == 9
    )
    assert (image.tolist(), top) == ([0, 0, -4.5, -2.5], 9)


@pytest.mark.parametrize("tile_shape", [(2, 2), (4, 2), (4, 4)])
def test_finish_goes_to_outputs_with_tiled_axes_whatever_the_tile(tile_shape):
    def fn(x):
        return x, x.max(1), x.sum((0, 1)), x.max()

    x = np.arange(64, dtype=np.float32).reshape(4, 4, 4)
    image, rows, channels, top = fn(x)
    out = stream(fn, x, tuple(map(np.empty_like, fn(x))), tile_shape, finish=np.negative)
    assert_close(out, (-image, -rows, channels, top), 0)
    plan = tp.plan_tiles(fn, x, tile_shape, finish=np.signbit)
    assert plan.output_dtype == (bool, bool, np.float32, np.float32)


@pytest.mark.parametrize("tile", [2, 4])
def test_finish_goes_to_a_statistic_that_is_the_only_output(tile):
    assert stream(jnp.sum, np.ones(4), np.empty((), "f4"), (tile,), finish=np.negative) == -4


@pytest.mark.parametrize("tile", [2, 4])
def test_a_statistic_never_gets_the_fill_value(tile):
    def fn(x):
        return x, x.sum(0), x.max()

    x = np.float32([[1, 2]] * 4)
    out = np.empty_like(x), np.empty(2, "f4"), np.empty((), "u1")
    finish = None, None, lambda top: top.astype("u1")
    stream(fn, x, out, (tile,), skip=np.any, fill_value=-1, finish=finish)
    assert [leaf.tolist() for leaf in out] == [[[-1, -1]] * 4, [4, 8], 2]


@pytest.mark.parametrize("stitch", [tp.Blend(), tp.Concat(), tp.Exact(0, 1)])
def test_an_axis_may_be_longer_than_int32_counts(stitch):
    class FirstBlock:
        shape, dtype = (2**31 + 2**21,), np.dtype("u1")

        def __setitem__(self, region, values):
            raise InterruptedError(values.min(), values.max())

    source = np.broadcast_to(np.uint8(6), FirstBlock.shape)
    with pytest.raises(InterruptedError) as stop:
        stream(lambda x: x + 1, source, FirstBlock(), (2**20,), stitch)
    assert stop.value.args == (7, 7)


def test_a_position_beyond_int32_is_refused_before_any_write():
    class Long:
        shape, dtype = (2**31 + 2**21,), np.dtype("u1")

        def __setitem__(self, region, values):
            raise AssertionError

    source = np.broadcast_to(np.uint8(0), Long.shape)
    with pytest.raises(ValueError, match="must fit in int32"):
        stream(lambda x, origin: x, source, Long(), (2**20,), tp.Concat(), pass_origin=True)


def test_fn_compiles_once_for_each_device_or_for_the_default_one(compilations):
    stream(net, X, np.empty((35, 45, 2), np.float32), tiles_per_step=3)
    assert len(compilations) == jax.local_device_count() == 4
    with jax.default_device(jax.devices()[2]):
        stream(net, X, np.empty((35, 45, 2), np.float32), tiles_per_step=3)
    assert len(compilations) == 5


def test_host_memory_stays_far_below_the_images_size():
    class Discard:
        shape, dtype = (4096, 2048), np.dtype("f4")

        def __setitem__(self, region, values):
            pass

    source = np.broadcast_to(np.float32(1), (4096, 2048))
    tracemalloc.start()
    stream(
        lambda x: x[..., None].repeat(16, -1),
        source,
        Discard(),
        (128, 128),
        tp.Blend(),
        out_axes=(0, 1),
        finish=lambda b: b.max(-1),
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * source.nbytes / 8


def test_the_progress_bar_counts_tiles_and_leaves_no_thread(capsys):
    before = threading.enumerate()
    stream(jnp.sin, X, np.empty_like(X), (35, 30), progress=True)
    assert "6/6" in capsys.readouterr().err
    assert threading.enumerate() == before


@pytest.mark.parametrize("fault", [OSError("disk"), KeyboardInterrupt()])
@pytest.mark.parametrize("end", ["source", "out"])
def test_a_failure_reaches_the_caller_promptly_and_leaves_no_thread(fault, end):
    x = X[:64, :88]  # Whole tiles.
    source, out, before = Source(x.copy()), Sink(np.empty_like(x)), threading.enumerate()
    (source if end == "source" else out).fault = fault
    with pytest.raises(type(fault)):
        stream(jnp.sin, source, out, (8, 8), tiles_per_step=1)
    assert source.touched.mean() < 0.2
    assert threading.enumerate() == before
    np.testing.assert_array_equal(source.data, x)
