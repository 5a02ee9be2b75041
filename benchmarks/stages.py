"""Tiling from a budget: what plans promise, what they take on the clock, and MONAI beside them."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import tilepool as tp
from benchmarks import networks
from benchmarks.harness import MIB, Table, agree, as_numpy, bound, compiled, noise, race
from benchmarks.scale import alone

GIB = 2**30


def weight_gradient(fn):
    return jax.grad(lambda x, weights: jnp.sin(fn(x, weights)).mean(), 1)


def plans():
    columns = "Untiled (GiB)", "Budget (GiB)", "XLA takes (GiB)", "Overhead", "Stages"
    times = "Plan (s)", "Compile (s)", "Compile untiled (s)"
    table = Table("Plans, from shapes alone", "Net", "Input", *columns, *times)
    resnet, flat = networks.resnet50(), networks.nnunet(networks.NNUNET_2D, 2)
    for name, (net, weights), shape, gibibytes, gradient in [
        ("ResNet-50", resnet, (8192, 8192, 3), 1.5, False),
        ("its gradient", resnet, (8192, 8192, 3), 8, True),
        ("Real-ESRGAN", networks.real_esrgan(), (2048, 2048, 3), 6, False),
        ("nnU-Net, 2-d", flat, (8192, 8192, 1), 6, False),
        ("its gradient", flat, (4096, 4096, 1), 8, True),
        ("nnU-Net, 3-d", networks.nnunet(networks.NNUNET_3D, 3), (512, 512, 512, 1), 6, False),
    ]:
        x, memory = jax.ShapeDtypeStruct((1, *shape), jnp.float32), int(gibibytes * GIB)
        transform = weight_gradient if gradient else lambda fn: fn
        untiled_seconds, untiled = compiled(transform(net), x, weights)
        start = time.perf_counter()
        plan = tp.plan_tiles(net, x, memory=memory, gradient=gradient, args=[weights])
        planning = time.perf_counter() - start
        seconds, used = compiled(transform(tp.tile_subnet(net, memory=memory)), x, weights)
        figures = untiled / 1024, gibibytes, used / 1024, plan.overhead, len(plan.stages)
        table.row(name, " x ".join(map(str, shape)), *figures, planning, seconds, untiled_seconds)


def clock():
    columns = "Untiled (MiB)", "Tiled (MiB)", "Untiled (s)", "Tiled (s)", "Ratio", "Overhead"
    table = Table("In a quarter of the untiled memory", "Net", "Side", "Passes", *columns)
    resnet, flat = networks.resnet50(), networks.nnunet(networks.NNUNET_2D, 2)
    for name, (net, weights), shape, gradient in [
        ("ResNet-50", resnet, (2048, 2048, 3), False),
        ("ResNet-50", resnet, (1280, 1280, 3), True),
        ("nnU-Net, 2-d", flat, (1536, 1536, 1), False),
        ("nnU-Net, 2-d", flat, (640, 640, 1), True),
    ]:
        x, transform = noise(1, *shape), weight_gradient if gradient else lambda fn: fn
        untiled = compiled(transform(net), x, weights)[1]
        memory = int(untiled * MIB / 4)
        plan = tp.plan_tiles(net, x, memory=memory, gradient=gradient, args=[weights])
        tiled = transform(tp.tile_subnet(net, memory=memory))
        calls = [bound(fn, x, weights) for fn in (transform(net), tiled)]
        agree(calls[1](), calls[0](), 2e-2 if gradient else 1e-4)
        before, after = (ms / 1e3 for ms in race(dict(enumerate(calls))).values())
        figures = untiled, compiled(tiled, x, weights)[1], before, after, after / before
        table.row(name, shape[0], "both" if gradient else "forward", *figures, plan.overhead)


def _timed(call):
    """After a call that compiles and warms up: the result, and the better of two times."""
    result, times = call(), []
    for _ in range(2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return as_numpy(jax.tree.leaves(result)[0]).astype(np.float32), min(times)


def _problem(shape, widths):
    """An image whose brightness drifts, as a scan's does, and a U-Net's weights."""
    drift = jnp.linspace(-1, 1, shape[0]).reshape(-1, *[1] * len(shape))
    return noise(1, *shape, 1) + drift, networks.unet_weights(len(shape), widths)


def _in_jax(shape, widths, norm, memory):
    net = functools.partial(networks.unet, norm=norm)
    return _timed(bound(tp.tile_subnet(net, memory=memory), *_problem(shape, widths)))


def _in_pytorch(shape, widths, norm, window, overlap):
    from monai.inferers import sliding_window_inference

    from benchmarks import pytorch

    x, weights = _problem(shape, widths)
    weights = jax.tree.map(pytorch.kernel, weights)
    net = functools.partial(networks.unet, weights=weights, norm=norm, ops=pytorch.OPERATIONS)
    run = functools.partial(
        sliding_window_inference, roi_size=window, sw_batch_size=1, predictor=net, overlap=overlap
    )
    run = pytorch.torch.no_grad()(functools.partial(run, mode="gaussian"))
    return _timed(pytorch.call(run, x, channels_last=True))


def against_monai():
    columns = "Seconds", "Peak of the process (MiB)", "Relative error"
    table = Table("U-Nets with the same weights", "Input", "Norm", "Method", *columns)
    for shape, widths, window, overlap, memory in [
        ((160, 144, 128), (16, 32, 64, 128), 64, 0.5, "512MiB"),
        ((1536, 1792), (32, 64, 128, 256), 512, 0.25, "512MiB"),
    ]:
        for norm in (False, True):
            x, weights = _problem(shape, widths)
            expected = np.asarray(jax.jit(networks.unet, static_argnums=2)(x, weights, norm))
            methods = {
                f"tilepool, {memory}": (_in_jax, shape, widths, norm, memory),
                f"MONAI, {window} at {overlap}": (
                    _in_pytorch,
                    shape,
                    widths,
                    norm,
                    window,
                    overlap,
                ),
            }
            for method, task in methods.items():
                (y, seconds), peak = alone(*task)
                error = float(np.linalg.norm(y - expected) / np.linalg.norm(expected))
                case = " x ".join(map(str, shape)), "instance" if norm else "none", method
                table.row(*case, seconds, peak, error)
