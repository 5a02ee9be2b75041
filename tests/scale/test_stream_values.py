"""Values cross both ends of a stream unchanged, or the stream stops."""

import dask.array as da
import jax
import jax.numpy as jnp
import netCDF4
import nibabel
import numpy as np
import pytest
import xarray as xr

import tilepool as tp
from tests.scale.streams import Sink, Source, stream


def copy(source, out, **options):
    return stream(lambda x: x, source, out, (2,) * len(source.shape), **options)


def test_a_rescaling_source_gives_its_rescaled_values(tmp_path):
    image = nibabel.Nifti1Image(np.full((4, 4, 2), 24, np.uint16), np.eye(4))
    image.header.set_slope_inter(1, -1024)
    nibabel.save(image, tmp_path / "ct.nii")
    source = nibabel.load(tmp_path / "ct.nii").dataobj
    plan = tp.plan_tiles(lambda x: x, source, (2, 2))
    out = copy(source, np.empty(plan.output_shape, plan.output_dtype))
    assert (out == -1000).all()


def test_a_packed_netcdf_variable_is_unpacked_and_its_gaps_are_not_data(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        full, gappy = (file.createVariable(n, "i2", "x", fill_value=-1) for n in ("full", "gappy"))
        full.scale_factor = 0.5
        full[:], gappy[:3] = [0.5, 1, 1.5, 2], [1, 2, 3]
        assert copy(full, np.empty(4, "f4")).tolist() == [0.5, 1, 1.5, 2]
        with pytest.raises(ValueError, match="source has masked values"):
            copy(gappy, np.empty(4, "f4"))
    with xr.open_dataset(tmp_path / "a.nc") as file:
        np.testing.assert_array_equal(copy(file["gappy"], np.empty(4, "f4")), [1, 2, 3, np.nan])


def test_a_masked_array_is_refused_before_any_write():
    out = Sink(np.empty(64, "f4"), (2,))
    with pytest.raises(ValueError, match="source has masked values"):
        copy(np.ma.masked_equal(np.arange(64.0), 63), out, tiles_per_step=1)
    assert not out.regions


def test_a_mask_inside_a_dask_array_is_refused():
    with pytest.raises(ValueError, match="source has masked values"):
        copy(da.ma.masked_equal(da.arange(4, chunks=2), 3), np.empty(4))


def test_a_mask_from_finish_is_refused():
    with pytest.raises(ValueError, match="finish has masked values"):
        copy(np.arange(4), np.empty(4), finish=lambda block: np.ma.masked_equal(block, 3))


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("value", [np.uint64(2**40 + 1), np.int64(-(2**31) - 1), np.float64(1e300)])
def test_64_bit_values_need_x64(value, chunks):
    source = Source(np.array([0, 1, 2, value], value.dtype), chunks)
    with pytest.raises(ValueError, match=r"source holds .*\n.*jax_enable_x64"):
        copy(source, np.empty(4, value.dtype))


def test_64_bit_values_pass_with_x64_also_through_jax_in_finish(x64):
    source = np.array([0, 1, 2, 2**40 + 1], np.uint64)
    assert copy(source, np.empty(4, np.uint64), finish=jnp.asarray).tolist() == source.tolist()


class Odd:
    """Gives `later(values)` for all slices but those at the start."""

    shape, dtype = (4,), np.dtype("i4")

    def __init__(self, later):
        self.later = later

    def __getitem__(self, region):
        values = np.arange(4, dtype="i4")[region]
        return self.later(values) if region[0].start else values


@pytest.mark.parametrize(
    ("later", "message"), [(lambda v: v / 2, "holds 1.5"), (lambda v: v[:1], r"gave shape \(1,\)")]
)
def test_a_slice_is_never_truncated_or_broadcast(later, message):
    with pytest.raises(ValueError, match=message):
        copy(Odd(later), np.empty(4))


def test_a_source_without_values_is_refused():
    with pytest.raises(TypeError, match="cannot be sliced"):
        copy(jax.ShapeDtypeStruct((4,), "f4"), np.empty(4))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int32(256), np.uint8),
        (np.int32(-1), np.uint32),
        (np.int32(2), bool),
        (np.int32(2049), np.float16),
        (np.int32(257), jnp.bfloat16),
        (np.int32(2**24 + 1), np.float32),
        (np.int64(2**53 + 1), np.float64),
        (np.float32(1e5), np.float16),
        (np.complex128(1e300j), np.complex64),
    ],
)
def test_a_value_never_changes_on_its_way_out(value, dtype):
    with pytest.raises(ValueError, match=r"The result holds .*\nGive out a wider dtype"):
        copy(np.ones(2), np.empty(2, dtype), finish=lambda block: np.full(block.shape, value))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, ">f4"])
def test_floats_may_round_and_integers_may_narrow(dtype):
    floats = np.float32([0.1, np.inf, np.nan, 1e-30])
    assert copy(floats, np.empty(4, dtype)).tobytes() == floats.astype(dtype).tobytes()
    assert copy(np.arange(4), np.empty(4, dtype)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fill_value", "dtype", "message"),
    [
        (-1, "u1", "holds -1"),
        (np.nan, "u1", "holds nan"),
        (-9999, "f2", "holds -9999"),
        (1e20, "f2", "would become inf"),
        (1j, "f4", "holds 1j"),
        (np.ma.masked, "f4", "masked"),
        ([1, 2], "f4", r"has shape \(2,\)"),
        (None, "f4", "not a value"),
    ],
)
def test_a_fill_value_that_out_cannot_hold_is_refused(fill_value, dtype, message):
    with pytest.raises((ValueError, TypeError), match=f"fill_value.*{message}"):
        copy(np.ones(4, "u1"), np.empty(4, dtype), skip=np.any, fill_value=fill_value)


def test_each_channel_may_have_its_fill_value_and_finish_is_not_judged_where_it_goes():
    source, out = np.int32([[0, 0], [0, 0], [1, 2], [3, 4]]), Sink(np.empty((4, 2), "u1"), (4, 2))
    options = {"skip": lambda tile: not tile.any(), "finish": lambda block: block - 1}
    stream(lambda x: x, source, out, (2,), fill_value=(8, 9), **options)
    assert out.data.tolist() == [[8, 9], [8, 9], [0, 1], [2, 3]]
