"""What XLA's GPU compiler makes of tilepool, on a machine that needs no GPU: `make traffic`.

Nothing runs. Pooling is bound by memory, so the bytes that its kernels move stand in for time.
"""

import collections
import functools
import math
import re
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.experimental import topologies

import tilepool as tp
from benchmarks.harness import Table, both_ways

# From the data sheet of the H100 SXM.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
NO_KERNEL = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


@functools.cache
def devices(count=1):
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{major: 9}} gpu_device_info {{{fields}}}'
    layout = f"1x1x{count}"
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=layout).devices


def compiled(fn, *args, sharding=None):
    sharding = sharding or jax.sharding.make_single_device_sharding(devices()[0])
    placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args]
    # Tuning would have to run kernels.
    return jax.jit(fn).lower(*placed).compile({"xla_gpu_autotune_level": 0})


class Traffic(NamedTuple):
    kernels: int
    ratio: float  # The bytes that they read and write, over those of the arguments and results.
    scatters: int


def _nbytes(types):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", n))) for bits, n in arrays
    )


def traffic(fn, x):
    """Of the forward and the backward pass together."""
    program = compiled(both_ways(fn), x, jax.eval_shape(fn, x))
    text, sizes, moved = program.as_text(), collections.Counter(), []
    for line in text.partition("\nENTRY")[2].splitlines():
        if parts := re.match(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)", line):
            name, types, operation, operands = parts.groups()
            sizes[name] = _nbytes(types)
            if operation not in NO_KERNEL:
                moved.append(sum(sizes[n] for n in {name, *re.findall(r"%[\w.-]+", operands)}))
    memory = program.memory_analysis()
    least = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Traffic(len(moved), sum(moved) / least, text.count(" scatter("))


def pooling(pool, size, stride):
    """The call, on an input of a size that networks pool with that stride."""
    shape = (64, 112, 112, 64) if stride > 1 else (64, 28, 28, 256)
    padding = () if pool is tp.blur_pool else ("SAME",)
    return lambda x: pool(x, (size, size), (stride, stride), *padding), shape


def measured(pool, size, stride, dtype=jnp.float32):
    fn, shape = pooling(pool, size, stride)
    return traffic(fn, jax.ShapeDtypeStruct(shape, dtype))


if __name__ == "__main__":
    columns = "Kernels", "Bytes over the least", "In bfloat16", "Flax's kernels", "Flax's bytes"
    table = Table("Both passes, compiled for an H100", "Pool", "Window", "Stride", *columns)
    for name in ("max_pool", "avg_pool", "lp_pool", "blur_pool", "median_pool"):
        extra = [(2, 2), (9, 1)] if name == "max_pool" else []
        for size, stride in [(3, 2), (3, 1), *extra]:
            ours, half = (measured(getattr(tp, name), size, stride, t) for t in ("f4", "bfloat16"))
            flax = (
                measured(getattr(nn, name), size, stride)[:2] if hasattr(nn, name) else [None] * 2
            )
            table.row(name, size, stride, *ours[:2], half.ratio, *flax)
