import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, convolve, noise
from tests.scale.streams import Sink, Source, normalised, on_one_device, stream

X = noise(256, 320, 2)
MASK = np.zeros((16, 20), bool)
MASK[3:7, 5:11] = MASK[15, 19] = True
PIXELS = MASK.repeat(16, 0).repeat(16, 1)


@pytest.fixture(autouse=True)
def one_device():
    with on_one_device():
        yield


def net(x):
    return convolve(x[None])[0]


def masked(fn, source, *args, mask=MASK, **options):
    out = Sink(np.zeros(tp.plan_tiles(fn, source, (99, 99)).output_shape, np.float32))
    stream(fn, source, out, *args, mask=mask, fill_value=np.nan, **options)
    assert (out.touched == 1).all()
    return out.data


@pytest.mark.parametrize(
    "stitch", [tp.Exact(), tp.Exact(1, 1), tp.Blend(2), tp.Concat(edge="crop")]
)
def test_what_a_mask_leaves_out_is_filled_and_not_read(stitch):
    source = Source(X, (4, 4, 2))
    y = masked(net, source, (12, 12), stitch)
    assert_close(y[PIXELS], tp.tile_subnet(net, (12, 12), stitch)(X)[PIXELS])
    assert np.isnan(y[140:220]).all()
    assert (source.touched > 0).mean() < 0.2


def test_with_memory_alone_tiles_follow_the_mask_along_the_axes_that_it_is_shaped_like():
    def channels_first(x):
        return jnp.sin(x)

    class Slide:
        shape, dtype, read = (3, 16_000, 20_000), np.dtype("u1"), 0

        def __getitem__(self, region):
            values = np.broadcast_to(np.uint8(1), self.shape)[region]
            self.read += values.size
            if self.read > 1:
                raise InterruptedError(values.shape)
            return values

        def __setitem__(self, region, values):
            pass

    mask, out = np.zeros((16, 20), bool), Slide()
    mask[:4, :6], out.dtype = True, np.dtype("f4")
    with pytest.raises(InterruptedError) as first_tile:
        stream(channels_first, Slide(), out, None, memory="64GiB", mask=mask)
    channels, *lengths = first_tile.value.args[0]
    assert channels == 3
    assert max(lengths) <= 7000


def test_statistics_still_count_what_the_mask_leaves_out():
    y = masked(normalised, X, None, memory="2MiB")
    assert_close(y[PIXELS], normalised(X)[PIXELS], 1e-4)
    assert np.isnan(y).mean() > 0.5


def test_earlier_stages_make_only_what_the_kept_tiles_read():
    def deep(x):
        x = tp.avg_pool(convolve(x[None].repeat(8, -1)), (4, 4))
        for seed in range(8):
            x = jnp.tanh(convolve(x, seed=seed))
        return x[0].repeat(4, 0).repeat(4, 1)[..., :2]

    source = Source(X, (4, 4, 2))
    assert len(tp.plan_tiles(deep, source, (24, 24)).stages) > 1
    y = masked(deep, source, (24, 24), mask=np.arange(320).reshape(16, 20) == 21)
    assert_close(y[16:32, 16:32], deep(X)[16:32, 16:32])
    assert (source.touched > 0).mean() < 0.4


@pytest.mark.parametrize("cells", [2057, 2058])
@pytest.mark.parametrize("cell", [0, 1000, 2056])
def test_a_level_of_a_pyramid_keeps_every_pixel_of_its_cells(cells, cell):
    mask = np.arange(cells) == cell
    out = stream(lambda x: x, np.ones(32_914, "f4"), np.zeros(32_914, "f4"), (7,), mask=mask)
    assert out[16 * cell : 16 * cell + 16].all()
    assert out.sum() < 50


def test_an_output_that_is_cropped_and_shrunk_keeps_what_lies_under_the_mask():
    def fn(x):
        return tp.avg_pool(x, (41,), 2)

    mask = np.arange(400) == 200
    out = stream(fn, np.ones(400, "f4"), np.zeros(180, "f4"), (50,), mask=mask)
    assert out[(200 - 20) // 2] > 0
    assert 0 < out.sum() < 40


@pytest.mark.parametrize("mask", [MASK.tolist(), 255 * MASK.astype("u1"), jnp.array(MASK), PIXELS])
def test_a_mask_may_be_spelled_in_any_way(mask):
    np.testing.assert_array_equal(
        ~np.isnan(masked(jnp.sin, X, (16, 16), mask=mask)[..., 0]), PIXELS
    )


def test_an_empty_mask_reads_nothing():
    source = Source(X)
    assert np.isnan(masked(net, source, None, memory="1MiB", mask=~np.ones((2, 2), bool))).all()
    assert source.touched.sum() <= 2


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK * 0.5, "must be boolean"),
        (MASK[..., None], r"tiled axes have lengths \(256, 320\)"),
        (MASK[:0], "has shape"),
        (True, "has shape"),
    ],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        masked(net, X, mask=mask)


@pytest.mark.parametrize(
    "moved",
    [
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 70, 0),
        lambda x: jnp.pad(x[32:], ((0, 32), (0, 0), (0, 0))),
    ],
)
def test_the_mask_follows_what_the_network_moves(moved):
    def fn(x):
        return moved(net(x - x.mean()))

    y, kept = masked(fn, X, (32, 32)), moved(PIXELS[..., None])[..., 0]
    assert_close(y[kept], fn(X)[kept])
    assert np.isnan(y).mean() > 0.6


def test_a_mask_that_could_lie_over_the_channels_needs_axes():
    x, mask = noise(40, 100, 32), np.eye(4, dtype=bool)
    with pytest.raises(ValueError, match=r"unclear which axes.*\n.*axes=\(0, 1\)"):
        stream(jnp.sin, x, np.empty_like(x), None, memory="1MiB", mask=mask)


def test_a_nearly_empty_mask_does_not_make_tiles_tiny():
    mask, x = np.zeros((256, 256), bool), np.zeros((2048, 2048), np.float32)
    mask[100, 100] = True
    assert len(stream(jnp.sin, x, Sink(x.copy(), None), (512, 512), mask=mask).regions) < 400
