"""Streams between Zarr arrays. Each figure comes from a process of its own."""

import functools
import math
import tempfile
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import zarr

import tilepool as tp
from benchmarks import networks
from benchmarks.harness import MIB, Table, agree, bound, race
from benchmarks.scale import alone
from benchmarks.tiling import small_net

CHUNK, TILE = 1024, 260


def noisy_store(path, shape, chunks, dtype="u1"):
    store = zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype)
    patch = np.random.default_rng(0).integers(0, 64, chunks).astype(dtype)
    for index in np.ndindex(store.cdata_shape):
        region = tuple(slice(i * c, (i + 1) * c) for i, c in zip(index, chunks, strict=True))
        store[region] = patch[
            tuple(slice(n - own.start) for n, own in zip(shape, region, strict=True))
        ]
    return store


def new_store(path, shape, chunks):
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", overwrite=True)


def timed(call):
    """The seconds, and the MiB that the process held before, with JAX and its compiler started."""
    tp.stream(jnp.sin, zarr.ones(64, dtype="f4"), zarr.ones(64, dtype="f4"), (8,), progress=False)
    before, start = psutil.Process().memory_info().rss / MIB, time.perf_counter()
    call()
    return time.perf_counter() - start, before


def two_convolutions():
    net, params = small_net(8, channels=1, depth=2)
    return lambda image: net(image[None, ..., None] / 255, params)[0, ..., 0]


def tissue(cells):
    """Three islands that cover a tenth."""
    rows, columns = np.ogrid[: 1 : cells * 1j, : 1 : cells * 1j]
    islands = (0.3, 0.3, 0.13), (0.7, 0.6, 0.1), (0.25, 0.8, 0.0703)
    return sum((rows - r) ** 2 + (columns - c) ** 2 < radius**2 for r, c, radius in islands) > 0


class Counting:
    """A store that counts the elements that are read."""

    def __init__(self, store):
        self.store, self.read, self.ndim = store, 0, store.ndim
        self.shape, self.dtype, self.chunks = store.shape, store.dtype, store.chunks

    def __getitem__(self, region):
        values = self.store[region]
        self.read += values.size
        return values


def over_a_slide(method, folder):
    source, net = Counting(zarr.open_array(folder / "source")), two_convolutions()
    out = new_store(folder / "out", source.shape, source.chunks)
    stream = functools.partial(tp.stream, net, source, out, memory="256MiB", progress=False)

    def with_dask():
        import dask.array as da

        step = jax.jit(net)
        image = da.from_array(source, source.chunks, name=False)
        image.map_overlap(lambda b: np.asarray(step(b)), 2, "none", dtype="f4").store(
            out, lock=False
        )

    call = {
        "stream": stream,
        "stream, with a journal": functools.partial(stream, resume=folder / "journal"),
        "stream, with a mask": functools.partial(stream, mask=tissue(2057)),
        "dask map_overlap": with_dask,
    }[method]
    seconds, _ = timed(call)
    share, start = source.read / math.prod(source.shape), int(0.28 * source.shape[0])
    around, inside = (slice(start - n, start + 500 + n) for n in (2, 0))
    agree(out[inside, inside], net(source[around, around])[2:-2, 2:-2], 1e-3)
    return seconds, share


def slides():
    columns = "Seconds", "Megapixels per second", "Share read", "Peak of the process (MiB)"
    table = Table("Two convolutions from Zarr to Zarr", "Method", "Side", *columns)
    image = jnp.ones((6144, 6144), np.uint8)
    seconds = race({0: bound(tp.tile_subnet(two_convolutions(), (TILE, TILE)), image)})[0] / 1e3
    table.row("tile_subnet, in memory", len(image), seconds, image.size / seconds / 1e6, None, None)
    further = ["stream, with a journal", "stream, with a mask", "dask map_overlap"]
    for side, methods in [(10_408, ["stream"]), (32_914, ["stream", *further])]:
        with tempfile.TemporaryDirectory() as name:
            noisy_store(Path(name) / "source", (side, side), (CHUNK, CHUNK))
            for method in methods:
                (seconds, share), peak = alone(over_a_slide, method, Path(name))
                table.row(method, side, seconds, side**2 / seconds / 1e6, share, peak)


def over_a_volume(side, memory, folder):
    source = noisy_store(folder / "source", (192, side, side), (64, 64, 64))
    out = new_store(folder / "out", source.shape, source.chunks)

    def net(x):
        return tp.avg_pool(x.astype(np.float32), (3, 3, 3), 1, "SAME")

    return timed(lambda: tp.stream(net, source, out, (64,) * 3, memory=memory, progress=False))


def volumes():
    columns = "`memory`", "Seconds", "Growth of the process (MiB)"
    table = Table("A volume 192 deep, in tiles of 64 x 64 x 64", "Cross-section", *columns)
    for side, memory in [(512, "128MiB"), (1024, "128MiB"), (3264, "128MiB"), (1024, None)]:
        with tempfile.TemporaryDirectory() as name:
            (seconds, before), peak = alone(over_a_volume, side, memory, Path(name))
        table.row(f"{side} x {side}", memory, seconds, peak - before)


class Decoder(nn.Module):
    """Stable Diffusion's, with 64 channels throughout."""

    @nn.compact
    def __call__(self, z):
        def unit(x, width=64):
            return nn.Conv(width, (3, 3))(nn.swish(nn.GroupNorm(4)(x)))

        def block(x):
            return x + unit(unit(x))

        x = block(nn.Conv(64, (3, 3))(z))
        tokens = nn.GroupNorm(4)(x).reshape(1, -1, 64)
        x = block(x + nn.MultiHeadAttention(1)(tokens).reshape(x.shape))
        for level in range(4):
            x = block(block(block(x)))
            x = nn.Conv(64, (3, 3))(x.repeat(2, 1).repeat(2, 2)) if level < 3 else x
        return unit(x, 3)


def normalised_net(name):
    """The net, its input's shape and chunks, and the bytes of its largest activation."""
    if name == "VAE decoder":
        variables = jax.jit(Decoder().init)(jax.random.key(0), jnp.ones((1, 2, 2, 4)))
        net = functools.partial(Decoder().apply, variables)
        return net, (1, 256, 256, 4), (1, 256, 256, 4), 2048**2 * 64 * 4
    net = functools.partial(
        networks.unet, weights=networks.unet_weights(3, (8, 16, 32, 64, 80, 80))
    )
    return net, (1, 320, 320, 320, 1), (1, 32, 32, 32, 1), 320**3 * 16 * 4


def in_stages(name, memory, folder):
    net, shape, chunks, activation = normalised_net(name)
    source = noisy_store(folder / "source", shape, chunks, "f4")
    plan = tp.plan_tiles(net, source, memory=memory)
    out = new_store(folder / "out", plan.output_shape, (*chunks[:-1], plan.output_shape[-1]))
    seconds, before = timed(lambda: tp.stream(net, source, out, memory=memory, progress=False))
    return activation / MIB, len(plan.stages), plan.overhead, seconds, before


def scratch():
    columns = "Activation (MiB)", "Stages", "Overhead", "Seconds", "Growth of the process (MiB)"
    table = Table("Normalised networks, with stored values on disk", "Net", "`memory`", *columns)
    for net, memory in [("nnU-Net, 3-d", "480MiB"), ("VAE decoder", "256MiB")]:
        with tempfile.TemporaryDirectory() as name:
            (*figures, before), peak = alone(in_stages, net, memory, Path(name))
        table.row(net, memory, *figures, peak - before)


class Classifier(nn.Module):
    """Strided convolutions, and attention over all positions (Ilse et al. 2018)."""

    @nn.compact
    def __call__(self, image):
        x = nn.Conv(16, (4, 4), 4)(image[None] / 255)
        for width in (32, 64, 64):
            x = nn.Conv(width, (3, 3), 2)(nn.gelu(x))
        features = x.reshape(-1, 64)
        attention = nn.softmax(nn.Dense(1)(nn.tanh(nn.Dense(32)(features)))[:, 0])
        return nn.Dense(2)(attention @ features)


def gradient_step(memory, folder):
    slide, model = zarr.open_array(folder / "slide"), Classifier()
    variables = model.init(jax.random.key(0), jnp.ones((64, 64, 3)))
    tiled = tp.tile_subnet(lambda x, variables: model.apply(variables, x), memory=memory)
    start = time.perf_counter()
    gradients = jax.jit(jax.grad(lambda v: -nn.log_softmax(tiled(slide, v))[0]))(variables)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    return time.perf_counter() - start


def training(side=32_768, memory="1GiB"):
    title = f"One gradient of a classifier with attention, from a Zarr slide of {side} x {side} x 3"
    table = Table(title, "`memory`", "Seconds", "Peak of the process (MiB)")
    with tempfile.TemporaryDirectory() as name:
        noisy_store(Path(name) / "slide", (side, side, 3), (512, 512, 3))
        table.row(memory, *alone(gradient_step, memory, Path(name)))
