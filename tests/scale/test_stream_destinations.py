"""Each result reaches its own `out`, stays there, and overwrites nothing that is needed."""

import collections
import mmap
import time

import dask.array as da
import fsspec
import h5py
import jax
import jax.numpy as jnp
import netCDF4
import nibabel
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

from tests.scale.streams import Sink, Source, X, stream


def netcdf_variables(file, *names, dtype="f4"):
    for axis, length in zip("yxc", X.shape, strict=True):
        file.createDimension(axis, length)
    return [file.createVariable(name, dtype, tuple("yxc")) for name in names]


def aliases_in_memory(folder):
    array = X.copy()
    yield array, array
    yield array, array[::-1]
    yield Source(array), array
    yield array, Sink(array)
    yield xr.DataArray(array), array
    yield array, xr.DataArray(array)
    shared = np.asarray(source := jnp.array(X))
    interface = {**shared.__array_interface__, "data": (shared.ctypes.data, False)}
    yield source, np.asarray(type("Writable", (), {"__array_interface__": interface})())


def aliases_of_mapped_files(folder):
    np.save(folder / "a.npy", X)
    (folder / "soft.npy").symlink_to(folder / "a.npy")
    (folder / "hard.npy").hardlink_to(folder / "a.npy")
    source = np.load(folder / "a.npy", "r")
    yield np.asarray(source), np.load(folder / "soft.npy", "r+")
    yield np.asarray(memoryview(source)), np.load(folder / "hard.npy", "r+")
    out = tifffile.memmap(folder / "a.tif", shape=X.shape, dtype=X.dtype)
    yield zarr.open(tifffile.imread(folder / "a.tif", aszarr=True), mode="r"), out
    nibabel.save(nibabel.Nifti1Image(X, np.eye(4)), folder / "a.nii")
    yield (
        nibabel.load(folder / "a.nii").dataobj,
        np.memmap(folder / "a.nii", "f4", "r+", 352, X.shape),
    )


def aliases_of_zarr_arrays(folder):
    path = folder / "g.zarr"
    out = zarr.create_array(path, name="a", data=X, dimension_names=tuple("yxc"))
    (folder / "link.zarr").symlink_to(path)
    yield zarr.open(path / "a", mode="r"), out
    yield zarr.open(folder / "link.zarr", mode="r")["a"], out
    yield zarr.open(f"file://{path}", mode="r")["a"], out
    yield out, zarr.open(f"file://{folder}/link.zarr/a", mode="r+")
    yield zarr.open(fsspec.get_mapper(path / "a"), mode="r"), out
    cache = {"simplecache": {"cache_storage": str(folder / "cache")}}
    yield zarr.open(f"simplecache::file://{path}/a", mode="r", storage_options=cache), out
    yield zarr.open(zarr.storage.WrapperStore(out.store), path="a"), out
    yield da.from_zarr(out), out
    yield da.from_zarr(path / "a", inline_array=True)[::-1] + 1, out
    yield da.zeros(X.shape).map_blocks(lambda block: out[...], meta=X), out
    for chunks in (None, {}):
        yield xr.open_zarr(path, chunks=chunks, consolidated=False)["a"], out
    group = zarr.group()
    yield group.create_array("a", data=X), group["a"]
    zarr.create_array(fsspec.get_mapper(f"memory://{folder}"), data=X)
    yield tuple(zarr.open(fsspec.get_mapper(f"memory://{folder}{end}")) for end in ("", "/"))


def aliases_of_hdf5_datasets(folder):
    with h5py.File(folder / "a.h5", "w") as first, h5py.File(folder / "a.h5", "r+") as second:
        first["link"] = source = first.create_dataset("a", data=X)
        yield source, second["a"]
        yield source, second["link"]
        yield source.astype("f8"), second["a"]
        yield da.from_array(source), second["a"]
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[...] = h5py.VirtualSource(source)
        yield first.create_virtual_dataset("virtual", layout), source


def aliases_of_netcdf_variables(folder):
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        (out,) = netcdf_variables(file, "a")
        out[:] = X
        yield da.from_array(out), out
        yield xr.open_dataset(xr.backends.NetCDF4DataStore(file))["a"], out


@pytest.mark.parametrize(
    "aliases",
    [
        aliases_in_memory,
        aliases_of_mapped_files,
        aliases_of_zarr_arrays,
        aliases_of_hdf5_datasets,
        aliases_of_netcdf_variables,
    ],
)
def test_writing_over_the_source_is_refused(aliases, tmp_path):
    for source, out in aliases(tmp_path):
        with pytest.raises(ValueError, match="shares its memory or its file with source"):
            stream(jnp.sin, source, out)


def test_writing_over_an_argument_or_another_output_is_refused():
    out = np.zeros_like(X)
    with pytest.raises(ValueError, match="with an argument"):
        stream(lambda x, gain: x * gain, X, out, args=[out[0, 0]])
    with pytest.raises(ValueError, match=r"out\[1\] shares .* with out\[0\]"):
        stream(lambda x: (x, -x), X, (out, out[::-1]))


def neighbours(folder):
    both = np.stack([X, np.zeros_like(X)], -1)
    yield both[..., 0], both[..., 1]
    source = xr.DataArray(X, {"y": np.arange(70)}, tuple("yxc"))
    yield source, source.copy(deep=False, data=np.zeros_like(X))
    source, out = Source(X), Sink(np.zeros_like(X))
    source.affine = out.affine = np.eye(4)
    yield source, out
    group = zarr.open_group(folder / "g.zarr", mode="w")
    group.create_array("a", data=X)
    source = da.from_zarr(zarr.open(f"file://{folder}/g.zarr", mode="r")["a"])
    yield source, group.create_array("b", shape=X.shape, dtype="f4")


def test_arrays_that_are_only_neighbours_are_streamed(tmp_path):
    for source, out in neighbours(tmp_path):
        stream(jnp.negative, source, out, X.shape[:2])
        np.testing.assert_array_equal(out.data if isinstance(out, Sink) else out[...], -X)


def test_the_netcdf_library_is_never_entered_by_two_threads(tmp_path):
    inside, most = [], []

    class Watched:
        def __init__(self, variable):
            self.variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

        def _alone(self, method, *args):
            inside.append(self)
            time.sleep(0.002)
            most.append(len(inside))
            result = method(*args)
            inside.pop()
            return result

        def __getitem__(self, region):
            return self._alone(self.variable.__getitem__, region)

        def __setitem__(self, region, values):
            self._alone(self.variable.__setitem__, region, values)

    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        source, out = netcdf_variables(file, "a", "b")
        source[:] = X
        stream(jnp.negative, Watched(source), Watched(out), tiles_per_step=1)
        np.testing.assert_array_equal(out[:], -X)
    assert max(most) == 1


def forgetful(folder):
    stored = zarr.create_array(folder / "g.zarr", name="a", data=X, dimension_names=tuple("yxc"))
    yield da.from_zarr(stored), "dask array"
    yield xr.open_zarr(folder / "g.zarr", consolidated=False)["a"], "dask array"
    lazy = xr.open_zarr(folder / "g.zarr", chunks=None, consolidated=False)["a"]
    yield lazy, "xarray variable"
    yield lazy[::-1].variable, "xarray variable"
    np.save(folder / "a.npy", X)
    private = np.load(folder / "a.npy", "c")
    for view in (private, np.asarray(private)[::-1], xr.DataArray(private)):
        yield view, "copy-on-write"
    with open(folder / "a.npy", "rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    yield np.frombuffer(buffer, "f4", X.size).reshape(X.shape), "copy-on-write"
    yield np.ma.array(X.copy(), mask=X > 0, hard_mask=True), "hard mask"
    yield np.lib.stride_tricks.as_strided(X.copy(), strides=(4, 4, 4)), "share memory"
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        (packed,) = netcdf_variables(file, "a", dtype="i2")
        packed.scale_factor = 0.001
        yield packed, "packs values"


def test_an_out_that_would_not_keep_the_result_is_refused(tmp_path):
    for out, message in forgetful(tmp_path):
        with pytest.raises(ValueError, match=message):
            stream(lambda x: x.astype(jnp.int16), X, out)


def test_a_read_only_out_is_refused(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=X)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = X
    with h5py.File(tmp_path / "a.h5") as file:
        for out in (
            np.broadcast_to(X, X.shape),
            jnp.array(X),
            zarr.open(tmp_path / "a.zarr", mode="r"),
            file["a"],
        ):
            with pytest.raises(ValueError, match="read-only"):
                stream(jnp.sin, X.copy(), out)


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        (np.empty((70, 90), "f4"), {}, r"shape \(70, 90\), but the result has \(70, 90, 2\)"),
        (np.empty(X.shape, "u1"), {}, "would truncate"),
        ([np.empty_like(X)] * 2, {}, "one array for each leaf"),
        (np.empty_like(X), {"finish": lambda block: block[::2]}, "must keep the lengths"),
        (
            np.empty(X.shape, "u1"),
            {"finish": lambda b: b > 0, "skip": np.any, "fill_value": -1},
            "fill_value holds -1",
        ),
    ],
)
def test_an_unfit_out_is_refused_before_any_tile_is_read(out, options, message):
    source = Source(X)
    with pytest.raises(ValueError, match=message):
        stream(jnp.sin, source, out, **options)
    assert source.touched.sum() == 1


Gaussian = collections.namedtuple("Gaussian", "mean logvar")
Reversed = collections.namedtuple("Reversed", "logvar mean")
Other = collections.namedtuple("Other", "mu sigma")


def as_tuple(mean, logvar):
    return mean, logvar


def as_list(mean, logvar):
    return [mean, logvar]


@pytest.mark.parametrize(
    ("returned", "given"),
    [
        (dict, collections.OrderedDict),
        (dict, Gaussian),
        (Gaussian, Reversed),
        (Gaussian, as_tuple),
        (as_tuple, as_list),
    ],
)
def test_each_output_goes_to_its_own_out_and_finish(returned, given):
    mean, logvar = np.empty(2, "f4"), np.empty(2, "f4")
    out, finish = given(mean=mean, logvar=logvar), given(mean=np.negative, logvar=None)
    stream(lambda x: returned(mean=x, logvar=2 * x), np.ones(2), out, (2,), finish=finish)
    assert (mean.tolist(), logvar.tolist()) == ([-1, -1], [2, 2])


@pytest.mark.parametrize(
    ("fn", "tree"),
    [
        (lambda x: {"mean": x, "logvar": x}, (0, 0)),
        (lambda x: {"mean": x, "logvar": x}, {"mean": 0, "var": 0}),
        (lambda x: [{"mean": x, "logvar": x}], [(0, 0)]),
        (lambda x: (x, x), {"mean": 0, "logvar": 0}),
        (lambda x: Gaussian(x, x), Other(0, 0)),
    ],
)
def test_outputs_are_never_paired_by_the_alphabet(fn, tree):
    def arrays(like):
        return jax.tree.map(lambda _: np.empty(2, "f4"), like)

    with pytest.raises(ValueError, match="with the same keys"):
        stream(fn, np.ones(2), arrays(tree), (2,))
    with pytest.raises(TypeError, match="with the same keys"):
        stream(fn, np.ones(2), arrays(fn(0)), (2,), finish=jax.tree.map(lambda _: abs, tree))
