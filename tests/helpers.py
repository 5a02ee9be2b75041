import math
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import tilepool as tp


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """The same tree, shapes and dtypes, and values within `tolerance` of each leaf's scale."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = (np.asarray(leaf).astype(np.complex128) for leaf in (a, e))
        scale = np.abs(e[np.isfinite(e)]).max(initial=1.0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale)


def value_and_pullback(fn, *args):
    """The result of `fn`, and its gradients for a fixed cotangent that differs everywhere."""

    def both(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(lambda v: noise(*v.shape, seed=7, dtype=v.dtype), y))

    return jax.jit(both)(*args)


def working_memory(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def assert_tiles_exactly(fn, x, tile_shape, *stitch, tolerance=1e-4, **options):
    """Values and input gradients equal the untiled ones, and there really are several tiles."""
    assert math.prod(tp.plan_tiles(fn, x, tile_shape, *stitch, **options).grid_shape) > 1
    tiled = tp.tile_subnet(fn, tile_shape, *stitch, **options)
    assert_close(value_and_pullback(tiled, x), value_and_pullback(fn, x), tolerance)


def convolve(x, size=3, stride=1, padding="SAME", seed=0, scale=1, **options):
    """A convolution that keeps the channels of a batched, channels-last array of any rank."""
    rank, channels = x.ndim - 2, x.shape[-1]
    kernel = noise(*[size] * rank, channels, channels, seed=seed) / (size**rank * channels) ** 0.5
    space = "HWD"[:rank]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    padding = padding if isinstance(padding, str) else [padding] * rank
    options = {name: [value] * rank for name, value in options.items()}
    return jax.lax.conv_general_dilated(
        x,
        (scale * kernel).astype(x.dtype),
        [stride] * rank,
        padding,
        dimension_numbers=layout,
        **options,
    )


def random_variables(module, *args, **kwargs):
    """Variables for a Linen module, with no zero biases to hide a fault, and nothing compiled."""
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs))
    leaves, tree = jax.tree.flatten_with_path(shapes)

    def draw(seed, path, leaf):
        values = noise(*leaf.shape, seed=seed) / math.prod(leaf.shape[:-1]) ** 0.5
        return 1 + values**2 if path[-1].key == "var" else values

    return tree.unflatten(draw(seed, *pair) for seed, pair in enumerate(leaves))


def assert_same_both_ways(tiled, untiled, *args, tolerance=1e-4):
    """Values and gradients agree. One program holds both, which halves the time to compile."""

    def both(fn, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(lambda v: noise(*v.shape, seed=7, dtype=v.dtype), y))

    actual, expected = jax.jit(lambda *args: (both(tiled, *args), both(untiled, *args)))(*args)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    assert_close(actual, expected, tolerance)


def in_two_processes(arguments):
    """Run Python with `arguments(address, number)` twice at once, and return what each prints."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = ([sys.executable, *map(str, arguments(address, number))] for number in range(2))
    root = Path(__file__).parents[1]
    runs = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True, cwd=root) for c in commands]
    try:
        outputs = [run.communicate(timeout=180)[0] for run in runs]
    finally:
        for run in runs:
            run.kill()
    assert [run.returncode for run in runs] == [0, 0]
    return outputs
