"""The rest of the pooling family, against PyTorch or scipy.ndimage."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, stats

import tilepool as tp
from benchmarks.harness import Table, agree, both_ways, bound, compiled, filling, noise, race

KEY = jax.random.key(0)


def operations(side):
    """Each with its PyTorch counterpart, and whether the two must agree."""
    import torch
    from torch.nn import functional as F

    def blur(x):
        taps = torch.tensor([1.0, 2.0, 1.0], device=x.device) / 4
        kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 3, 3)
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), kernel, stride=2, groups=x.shape[1])

    def drawn(x):
        windows = x.unfold(2, 2, 2).unfold(3, 2, 2).flatten(-2)
        chosen = (
            windows.cumsum(-1) < torch.rand_like(windows[..., :1]) * windows.sum(-1, True)
        ).sum(-1, True)
        return windows.gather(-1, chosen.clamp(max=3))[..., 0]

    fraction, bins = (int(side / 1.4),) * 2, (side // 3 + 1,) * 2
    return {
        "max_pool_with_indices": (
            lambda x: sum(tp.max_pool_with_indices(x, (3, 3), 2, 1)),
            lambda x: torch.add(*F.max_pool2d(x, 3, 2, 1, return_indices=True)),
            True,
        ),
        "pool, then max_unpool": (
            lambda x: tp.max_unpool(*tp.max_pool_with_indices(x, (2, 2)), (side, side)),
            lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
            True,
        ),
        "lp_pool, p=2": (
            lambda x: tp.lp_pool(x, (3, 3), 2),
            lambda x: F.lp_pool2d(x, 2, 3, 2),
            True,
        ),
        "lp_pool, p=2.5": (
            lambda x: tp.lp_pool(x, (2, 2), p=2.5),
            lambda x: F.lp_pool2d(x, 2.5, 2),
            True,
        ),
        "adaptive_avg_pool": (
            lambda x: tp.adaptive_avg_pool(x, bins),
            lambda x: F.adaptive_avg_pool2d(x, bins),
            True,
        ),
        "adaptive_max_pool": (
            lambda x: tp.adaptive_max_pool(x, bins),
            lambda x: F.adaptive_max_pool2d(x, bins),
            True,
        ),
        "fractional_max_pool": (
            lambda x: tp.fractional_max_pool(x, (2, 2), fraction, key=KEY),
            lambda x: F.fractional_max_pool2d(x, 2, fraction),
            False,
        ),
        "blur_pool": (lambda x: tp.blur_pool(x, (3, 3), 2), blur, True),
        "stochastic_pool": (lambda x: tp.stochastic_pool(x, (2, 2), key=KEY), drawn, False),
        "pool(jnp.var)": (
            lambda x: tp.pool(jnp.var, x, (3, 3), 2),
            lambda x: x.unfold(2, 3, 2).unfold(3, 3, 2).var((-2, -1), correction=0),
            True,
        ),
    }


def against_pytorch(only=""):
    from benchmarks import pytorch

    columns = "Forward", "PyTorch", "Both passes", "PyTorch", "Limit, forward"
    table = Table("The family, channels last (ms)", "Function", "Input", *columns)
    for shape in [(4, 32, 32, 16), (16, 112, 112, 64)]:
        x = filling(abs(noise(*shape)))
        for name, (ours, theirs, same) in operations(shape[1]).items():
            if only not in name:
                continue
            cotangent = filling(noise(shape[0], *jax.eval_shape(ours, x).shape[1:]))
            calls = [
                bound(ours, x),
                pytorch.call(theirs, x, None, True),
                bound(both_ways(ours), x, cotangent),
                pytorch.call(theirs, x, cotangent, True),
                bound(jnp.negative, jnp.zeros((x.size + cotangent.size) // 2)),
            ]
            if same:
                agree(calls[2](), calls[3](), batch=1)
            table.row(name, "x".join(map(str, x.shape)), *race(dict(enumerate(calls))).values())


LAYOUTS = {
    "2-d": ((8, 90, 102, 64), (1, 2), jnp.float32),
    "1-d": ((8, 9000, 64), (1,), jnp.float32),
    "3-d": ((2, 36, 42, 48, 32), (1, 2, 3), jnp.float32),
    "Channels first": ((8, 64, 90, 102), (2, 3), jnp.float32),
    "bfloat16": ((8, 90, 102, 64), (1, 2), jnp.bfloat16),
    "uint8": ((8, 90, 102, 64), (1, 2), jnp.uint8),
}


def in_any_rank(lengths, axes):
    """Windows of 3 at a stride of 2, or of 2 for what picks among all the taps."""
    overlapping = {"window_shape": 3, "strides": 2, "padding": 1, "axes": axes}
    blocks = {"window_shape": 2, "axes": axes}
    bins = {"output_shape": [n // 3 + 1 for n in lengths], "axes": axes}
    return {
        "max_pool": functools.partial(tp.max_pool, **overlapping),
        "avg_pool": functools.partial(tp.avg_pool, **overlapping),
        "max_pool_with_indices": lambda x: sum(tp.max_pool_with_indices(x, **overlapping)),
        "pool, then max_unpool": lambda x: tp.max_unpool(
            *tp.max_pool_with_indices(x, **blocks), lengths, axes=axes
        ),
        "lp_pool": functools.partial(tp.lp_pool, **overlapping),
        "adaptive_avg_pool": functools.partial(tp.adaptive_avg_pool, **bins),
        "adaptive_max_pool": functools.partial(tp.adaptive_max_pool, **bins),
        "blur_pool": lambda x: tp.blur_pool(x, 3, 2, axes=axes),
        "median_pool": functools.partial(tp.median_pool, **blocks),
        "mode_pool": functools.partial(tp.mode_pool, **blocks),
        "stochastic_pool": functools.partial(tp.stochastic_pool, key=KEY, **blocks),
    }


def layouts():
    table = Table(
        "4.7 million elements: both passes, or forward in uint8 (ms)", "Function", *LAYOUTS
    )
    for name in in_any_rank((), ()):
        calls = {}
        for layout, (shape, axes, dtype) in LAYOUTS.items():
            x, fn = (
                abs(noise(*shape, dtype=dtype)),
                in_any_rank([shape[a] for a in axes], axes)[name],
            )
            calls[layout] = bound(fn, x) if dtype == jnp.uint8 else bound(both_ways(fn), x, fn(x))
        table.row(name, *race(calls, 0.15).values())


def medians():
    table = Table(
        "median_pool, stride 1 (ms)",
        "Input",
        "Window",
        "Forward",
        "Both passes",
        "scipy.ndimage, forward",
    )
    for side, size in [(64, 3), (1024, 3), (1024, 5), (64, 15), (512, 15)]:
        x, rim = noise(side, side), size // 2
        ours = functools.partial(tp.median_pool, window_shape=(size, size), strides=1)
        theirs = functools.partial(ndimage.median_filter, np.asarray(x), size)
        agree(ours(x), theirs()[rim:-rim, rim:-rim])
        times = race({0: bound(ours, x), 1: bound(both_ways(ours), x, ours(x)), 2: theirs})
        table.row(f"{side}x{side}", size, *times.values())


def modes():
    table = Table("mode_pool, 20 labels (ms)", "Input", "Dtype", "Block", "tilepool", "scipy.stats")
    for shape, size, dtype in [
        ((256,) * 3, 2, np.uint8),
        ((256,) * 3, 2, np.int32),
        ((32,) * 3, 2, np.uint8),
        ((2048,) * 2, 8, np.uint8),
        ((2048,) * 2, 32, np.uint8),
    ]:
        x, rank = np.random.default_rng(0).integers(0, 20, shape, dtype), len(shape)
        blocks = x.reshape([length for n in shape for length in (n // size, size)])
        theirs = functools.partial(stats.mode, blocks, tuple(range(1, 2 * rank, 2)))
        ours = bound(functools.partial(tp.mode_pool, window_shape=(size,) * rank), jnp.asarray(x))
        np.testing.assert_array_equal(ours(), theirs().mode)
        times = race({0: ours, 1: theirs}).values()
        table.row("x".join(map(str, shape)), x.dtype, "x".join([str(size)] * rank), *times)


def costs():
    table = Table("Both passes on 2048 x 2048", "Call", "Compile (s)", "Working memory (MiB)")
    x, same = jax.ShapeDtypeStruct((2048, 2048), jnp.float32), {"strides": 1, "padding": "SAME"}
    pools = {
        "max_pool": tp.max_pool,
        "max_pool_with_indices": lambda *args, **options: sum(
            tp.max_pool_with_indices(*args, **options)
        ),
        "avg_pool": tp.avg_pool,
        "lp_pool": tp.lp_pool,
        "stochastic_pool": functools.partial(tp.stochastic_pool, key=KEY),
        "median_pool": tp.median_pool,
        "pool(jnp.var)": functools.partial(tp.pool, jnp.var),
    }
    calls = {
        f"{name}, {size} x {size}": functools.partial(
            pools[name], window_shape=(size, size), **same
        )
        for size, names in ((15, list(pools)[-2:]), (101, pools))
        for name in names
    }
    calls["blur_pool, 101 x 101"] = lambda x: tp.blur_pool(x, (101, 101), 2)
    for name in ("adaptive_avg_pool", "adaptive_max_pool"):
        calls[f"{name} to 500 x 500"] = functools.partial(
            getattr(tp, name), output_shape=(500, 500)
        )
    for name, fn in calls.items():
        table.row(name, *compiled(both_ways(fn), x, jax.eval_shape(fn, x)))
