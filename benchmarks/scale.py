"""Images past memory and past one device. Each figure comes from a process of its own."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import tilepool as tp
from benchmarks.harness import MIB, Table, bound, compiled, noise
from benchmarks.tiling import gradients, small_net
from examples.resnet import ResNet, pretrained_variables


def alone(task, *args):
    """Run `task` in a fresh process with the default allocator: its result, and its peak MiB."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, plain, clear=True), ProcessPoolExecutor(1, spawn) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future, peak = pool.submit(task, *args), 0
        while not future.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        return future.result(), peak / MIB


def resnet_step(side, memory):
    variables, row = pretrained_variables(), noise(1, 1, side, 3)
    x = jax.jit(lambda row: row * row.swapaxes(1, 2))(row)

    def loss(x, params):
        return -jax.nn.log_softmax(ResNet().apply({**variables, "params": params}, x))[0, 0]

    untiled = compiled(jax.grad(loss, 1), x, variables["params"])[1]
    start = time.perf_counter()
    result = bound(jax.grad(tp.tile_subnet(loss, memory=memory), 1), x, variables["params"])()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    return time.perf_counter() - start, untiled


def resnet(side=8192, memory="2GiB"):
    table = Table(
        f"One gradient of ResNet-18 on {side} x {side}",
        "Budget",
        "Seconds",
        "Peak of the process (MiB)",
        "XLA's figure, untiled (MiB)",
    )
    (seconds, untiled), peak = alone(resnet_step, side, memory)
    table.row(memory, seconds, peak, untiled)


def memory_per_device():
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cpu")
    net, params = small_net(16)
    params, mesh = jax.device_get(params), jax.make_mesh((4,), ("rows",))

    def held(transform, mesh_axis=None, sharding=None):
        x = jax.ShapeDtypeStruct((1, 16_384, 16_384, 3), jnp.float32, sharding=sharding)
        fn = transform(tp.tile_subnet(net, (256, 256), mesh_axis=mesh_axis))
        sizes = jax.jit(fn).lower(x, params).compile().memory_analysis()
        return (
            sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        ) / MIB

    rows = []
    for name, transform in (("forward", lambda fn: fn), ("both", gradients)):
        one = held(transform)
        with jax.set_mesh(mesh):
            each = held(transform, "rows", jax.NamedSharding(mesh, jax.P(None, "rows")))
        rows.append((name, one, each, f"{each / one:.0%}"))
    return rows


def meshes():
    table = Table(
        "Memory per device on 16,384 x 16,384 x 3 (MiB)",
        "Passes",
        "One device",
        "Each of four",
        "Share",
    )
    for row in alone(memory_per_device)[0]:
        table.row(*row)
