"""The arrays that people have, at both ends of a stream, tiled and pooled."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts
import tifffile
import xarray as xr
import zarr

import tilepool as tp
from tests.helpers import assert_close, convolve, noise
from tests.scale.streams import Sink, Source, X, stream


def net(x):
    return convolve(x[None])[0]


def tensorstore(path, shape=X.shape):
    layout = ts.ChunkLayout(chunk_shape=(8, 8, 2))
    spec = {"driver": "zarr3", "kvstore": path.as_uri()}
    return ts.open(spec, create=True, shape=shape, dtype="float32", chunk_layout=layout).result()


def test_tensorstores_at_both_ends_may_start_anywhere(tmp_path):
    source, out = (tensorstore(tmp_path / name, (80, 95, 2))[3:73, 5:] for name in "ab")
    source.write(X).result()
    assert tp.plan_tiles(net, source, (16, 20)).output_shape == X.shape
    assert stream(net, source, out) is out
    assert_close(out.read().result(), net(X))


def test_a_tensorstore_that_is_read_only_or_is_the_source_is_refused(tmp_path):
    source = tensorstore(tmp_path / "a")
    with pytest.raises(ValueError, match="read-only"):
        stream(net, X, ts.open(source.spec(), read=True).result())
    with pytest.raises(ValueError, match="shares its memory or its file"):
        stream(net, source, zarr.open(tmp_path / "a", mode="r+"))


@pytest.mark.skipif(not hasattr(zarr.Array, "write_chunk_sizes"), reason="They came in zarr 3.2.")
def test_rectilinear_zarr_at_both_ends(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        options = {"shape": X.shape, "dtype": "f4", "chunks": [[5, 30, 35], [40, 3, 47], [2]]}
        source, out = (zarr.create_array(tmp_path / name, **options) for name in "ab")
        source[...] = X
        assert_close(stream(net, source, out)[...], net(X))


def test_chunks_of_several_lengths_are_written_whole():
    out = stream(net, X, Sink(np.empty_like(X), ((5, 30, 35), (40, 3, 47), (2,))))
    assert {rows.start for rows, _, _ in out.regions} == {0, 5, 35}
    assert {columns.start for _, columns, _ in out.regions} == {0, 40, 43}
    assert_close(out.data, net(X))


def pyramid(path):
    with tifffile.TiffWriter(path) as file:
        options = {"tile": (16, 16), "photometric": "minisblack", "planarconfig": "contig"}
        file.write(X, subifds=1, **options)
        file.write(X[::2, ::2], subfiletype=1, **options)
    return path


def test_a_level_of_a_pyramid_streams_as_the_error_for_the_whole_says(tmp_path):
    whole = zarr.open(tifffile.imread(pyramid(tmp_path / "a.tif"), aszarr=True), mode="r")
    for call in (tp.plan_tiles, lambda fn, x, tile: tp.tile_subnet(fn, tile)(x)):
        with pytest.raises(TypeError, match=r"holds \['0', '1'\].\nPick one level.*group\['0'\]"):
            call(net, whole, (16, 20))
    assert_close(stream(net, whole["0"], np.empty_like(X)), net(X))


def test_what_is_no_array_is_told_how_to_get_one(tmp_path):
    with (
        h5py.File(tmp_path / "a.h5", "w") as file,
        tifffile.TiffFile(pyramid(tmp_path / "t")) as tiff,
    ):
        file["image"] = X
        for value, repair in [
            (file, r"group\['image'\]"),
            (xr.Dataset({"image": (("y", "x", "c"), X)}), r"group\['image'\]"),
            (tiff.series[0], "level=0"),
            (tiff.aszarr(), "level=0"),
            ("slide.zarr", "Open it first"),
        ]:
            with pytest.raises(TypeError, match=f"(?s)source is not an array.*{repair}"):
                stream(net, value, np.empty_like(X))
            with pytest.raises(TypeError, match=f"(?s)out is not an array.*{repair}"):
                stream(net, X, value)


@pytest.mark.parametrize("make", [lambda x: x.astype(">f4"), zarr.array, ts.array, xr.DataArray])
def test_any_array_can_be_pooled_and_tiled(make):
    assert_close(tp.max_pool(make(X), (2, 2)), tp.max_pool(X, (2, 2)))
    assert_close(tp.tile_subnet(net, (40, 40))(make(X)), net(X))


def attention_head(x, w):
    features = jnp.tanh(convolve(x[None] @ w, stride=2)).reshape(-1, 2)
    return (jax.nn.softmax(features @ w[0]) @ features).sum()


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (attention_head, {"memory": "200KiB"}),
        (attention_head, {"tile_shape": (16, 20), "tiles_per_step": 3}),
        (lambda x, w: x @ w, {"tile_shape": (16, 20), "stitch": tp.Blend()}),
        (lambda x, w: x @ w, {"tile_shape": (16, 20), "stitch": tp.Concat()}),
    ],
)
def test_a_store_is_read_tile_by_tile_and_gradients_reach_the_weights(fn, options):
    def step(x):
        tiled = tp.tile_subnet(fn, **options)
        return jax.jit(jax.value_and_grad(lambda w: jnp.sin(tiled(x, w)).mean()))(noise(2, 2))

    store = Source(X)
    assert_close(step(store), step(X))
    assert max(X[region].size for region in store.regions) <= X.size / 3


def test_a_store_goes_with_arrays_vmap_and_a_mesh():
    def fn(x, w):
        return attention_head(x["slide"] * x["weight"], w)

    weights, ws = noise(70, 90, 1), noise(3, 2, 2)

    def gradients(fn, slide):
        loss = jax.grad(lambda weight, w: fn({"slide": slide, "weight": weight}, w), (0, 1))
        return jax.jit(jax.vmap(loss, (None, 0)))(weights, ws)

    expected = gradients(fn, X)
    assert_close(gradients(tp.tile_subnet(fn, (16, 20)), Source(X)), expected)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))):
        assert_close(gradients(tp.tile_subnet(fn, (16, 20), mesh_axis="rows"), Source(X)), expected)


def test_eager_calls_read_each_store_as_it_is_then(compilations):
    tiled, first, second = tp.tile_subnet(jnp.sin, (16, 20)), Source(X.copy()), Source(2 * X)
    assert_close(tiled(first), np.sin(X))
    first.data *= 3
    compilations.clear()
    again = tiled(first)
    assert not compilations
    assert_close((again, tiled(second)), (np.sin(3 * X), np.sin(2 * X)))


def test_a_store_among_the_further_arguments_is_told_where_it_goes():
    store = zarr.array(noise(*X.shape))
    with pytest.raises(TypeError, match=r"is a store.* as in \(image, labels\)"):
        tp.tile_subnet(jnp.multiply, (8, 8))(X, store)
    with pytest.raises(TypeError, match=r"is a store.* as in \(image, labels\)"):
        stream(jnp.multiply, X, np.empty_like(X), (8, 8), args=[store])
