"""Max and mean pooling against Flax, PyTorch and the memory limit."""

import contextlib
import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import tilepool as tp
from benchmarks.harness import (
    HAS_TORCH,
    Table,
    agree,
    both_ways,
    bound,
    filling,
    geometric_mean,
    noise,
    race,
)

SEED = 60221


class Case(NamedTuple):
    shape: tuple[int, ...]  # Batch, lengths, channels.
    size: int
    stride: int
    padding: int
    dtype: type = jnp.float32

    def __str__(self):
        shape = "x".join(map(str, self.shape))
        return f"{shape} k{self.size} s{self.stride} {jnp.dtype(self.dtype).name}".removesuffix(
            " float32"
        )


COMMON = [
    Case((16, 112, 112, 64), 3, 2, 1),  # ResNet's stem.
    Case((8, 224, 224, 64), 2, 2, 0),  # VGG.
    Case((16, 28, 28, 256), 3, 1, 1),  # Inception.
    Case((8, 40, 40, 256), 5, 1, 2),  # YOLO's pyramids.
    Case((8, 40, 40, 128), 9, 1, 4),
    Case((8, 20, 20, 512), 13, 1, 6),
    Case((2, 48, 48, 48, 32), 2, 2, 0),  # A 3-d U-Net.
]


def fresh(count, seed):
    """Cases drawn at random, which differ in rank, channels, size, window and dtype."""
    rng = np.random.default_rng(seed)
    for i in range(count):
        rank, channels = 1 + i % 3, int(rng.choice([1, 3, 24, 96]))
        size = int(rng.choice([2, 3, 3, 4, 5, 7][: 8 - rank]))
        stride, batch = int(rng.choice([1, 2, size])), int(rng.integers(1, 9))
        elements = 10 ** rng.uniform(3.5, 6.7)
        side = (elements / batch / channels) ** (1 / rank)
        lengths = [size + int(side * rng.uniform(0.7, 1.3)) for _ in range(rank)]
        dtype = [jnp.float32, jnp.float32, jnp.bfloat16, jnp.uint8][i % 4]
        yield Case(
            (batch, *lengths, channels), size, stride, (size - 1) // 2 * (stride < size), dtype
        )


def fresh_cnn(count, seed):
    """Feature maps of at least a million elements, with the windows that CNNs pool them by."""
    rng = np.random.default_rng(seed)
    for size, stride, padding in rng.choice([(2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1)], count):
        channels, batch = int(rng.choice([32, 64, 96, 128, 256, 512])), int(rng.integers(4, 33))
        side = math.ceil((10 ** rng.uniform(6, 7.3) / batch / channels) ** 0.5)
        yield Case((batch, side, side + 3, channels), int(size), int(stride), int(padding))


def contenders(kind, case, channels_last, backward):
    rank = len(case.shape) - 2
    x = filling(noise(*case.shape, dtype=case.dtype))
    x = x if channels_last else jnp.moveaxis(x, -1, 1)
    axes = tuple(range(1, 1 + rank) if channels_last else range(2, 2 + rank))
    ours = functools.partial(
        getattr(tp, f"{kind}_pool"),
        window_shape=case.size,
        strides=case.stride,
        padding=case.padding,
        axes=axes,
    )

    def flax(x):
        settings = [(value,) * rank for value in (case.size, case.stride, (case.padding,) * 2)]
        pool = getattr(nn, f"{kind}_pool")
        # Flax pools the axes before the last, so channels that come first join the batch.
        if channels_last:
            return pool(x, *settings)
        return pool(x.reshape(-1, *x.shape[2:], 1), *settings).reshape(y.shape)

    y = jax.eval_shape(ours, x)
    cotangent = filling(noise(case.shape[0], *y.shape[1:], dtype=y.dtype))
    args, wrap = ((x, cotangent), both_ways) if backward else ((x,), lambda fn: fn)
    calls = {"tilepool": bound(wrap(ours), *args)}
    if case.dtype != jnp.uint8:  # Flax has no maximum of uint8, and its mean wraps around.
        calls["flax"] = bound(wrap(flax), *args)
    if HAS_TORCH:
        from benchmarks import pytorch

        pool = getattr(pytorch.torch.nn.functional, f"{kind}_pool{rank}d")
        call = pytorch.call(
            lambda x: pool(x, case.size, case.stride, case.padding),
            x,
            cotangent if backward else None,
            channels_last,
        )
        with contextlib.suppress(RuntimeError):  # It lacks some dtypes.
            call()
            calls["torch"] = call
    result, *others = (call() for call in calls.values())
    for other in others:
        agree(result, other, 5e-2 if case.dtype == jnp.bfloat16 else 1e-4, batch=1)
    # Forward moves the input and the output once each, and backward does so again.
    traffic = (x.nbytes + cotangent.nbytes) * (1 + backward)
    return {**calls, "limit": bound(jnp.negative, jnp.zeros(traffic // 8, jnp.int32))}


def compare(title, cases, kinds=("max", "avg")):
    table = Table(
        f"{title} (ms)",
        "Case",
        "Channels",
        "Pool",
        "Passes",
        "tilepool",
        "Flax",
        "PyTorch",
        "Limit",
    )
    rows = []
    for case in cases:
        for last in (True, False):
            for kind in kinds:
                for backward in (False, True)[: 1 + (case.dtype != jnp.uint8)]:
                    times = race(contenders(kind, case, last, backward), 0.15)
                    labels = (
                        case,
                        "last" if last else "first",
                        kind,
                        "both" if backward else "forward",
                    )
                    table.row(*labels, *map(times.get, ("tilepool", "flax", "torch", "limit")))
                    rows.append(
                        {
                            "case": str(case),
                            "last": last,
                            "kind": kind,
                            "backward": backward,
                            **times,
                        }
                    )
    return rows


def summarise(title, rows):
    def ratios(peer, **wanted):
        return [r[peer] / r["tilepool"] for r in rows if peer in r and wanted.items() <= r.items()]

    table = Table(f"{title}: times faster", "Against", "Geometric mean", "Worst")
    for name, values in {
        "Flax, max, both passes": ratios("flax", kind="max", backward=True),
        "Flax, all": ratios("flax"),
        "PyTorch, all": ratios("torch"),
        "PyTorch, channels last": ratios("torch", last=True),
        "PyTorch, channels last, max, both passes": ratios(
            "torch", last=True, kind="max", backward=True
        ),
        "The limit": ratios("limit"),
    }.items():
        table.row(name, geometric_mean(values), min(values, default=None))


def common():
    rows = compare("Common CNN shapes", COMMON)
    summarise("Common CNN shapes", rows)
    return rows


def unseen():
    rows = compare(f"Shapes drawn from seed {SEED}", fresh(12, SEED))
    summarise("Drawn shapes", rows)
    summarise(
        "Drawn CNN shapes", compare(f"CNN shapes drawn from seed {SEED}", fresh_cnn(24, SEED))
    )


def long_windows():
    table = Table(
        "Stride 1, by window (ms)",
        "Input",
        "Pool",
        "Passes",
        "11 wide",
        "101 wide",
        "Ratio",
        "Limit",
    )
    for shape in [(8, 200_000, 1), (1, 1024, 1024, 3), (2, 256, 256, 32)]:
        for kind in ("max", "avg"):
            for backward in (False, True):
                x, pool, rank = noise(*shape), getattr(tp, f"{kind}_pool"), len(shape) - 2
                calls = {
                    k: functools.partial(pool, window_shape=(k,) * rank, strides=1, padding="SAME")
                    for k in (11, 101)
                }
                calls = {
                    k: bound(both_ways(fn), x, x) if backward else bound(fn, x)
                    for k, fn in calls.items()
                }
                times = race(
                    {**calls, 0: bound(jnp.negative, jnp.zeros(math.prod(shape) * (1 + backward)))}
                )
                labels = "x".join(map(str, shape)), kind, "both" if backward else "forward"
                table.row(*labels, times[11], times[101], times[101] / times[11], times[0])
