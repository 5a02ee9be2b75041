"""Tiling against the untiled network and against MONAI."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import tilepool as tp
from benchmarks.harness import (
    MIB,
    Table,
    agree,
    bound,
    compiled,
    geometric_mean,
    noise,
    race,
)


def small_net(width, channels=3, depth=4):
    """A function of an image and weights, and the weights."""
    layers = [layer for _ in range(depth - 1) for layer in (nn.Conv(width, (3, 3)), nn.relu)]
    model = nn.Sequential([*layers, nn.Conv(channels, (3, 3))])
    params = model.init(jax.random.key(0), jnp.ones((1, 8, 8, channels)))
    return lambda x, params: model.apply(params, x), params


def gradients(fn):
    return jax.value_and_grad(lambda x, params: (fn(x, params) ** 2).mean(), (0, 1))


def exact():
    columns = "Untiled (ms)", "Tiled (ms)", "Ratio", "Untiled (MiB)", "Tiled (MiB)"
    table = Table(
        "Four convolutions of 24 channels on 2048 x 2048 x 3", "Given", "Passes", *columns
    )
    x, (net, params) = noise(1, 2048, 2048, 3), small_net(24)
    settings = {f"memory={size}": {"memory": size} for size in ("128MiB", "32MiB")}
    settings["tile_shape=256"] = {"tile_shape": (256, 256)}
    # A round is one call of each, and calls differ by more than the contenders do.
    for passes, transform, rounds in (("forward", lambda fn: fn, 15), ("both", gradients, 3)):
        fns = {name: transform(tp.tile_subnet(net, **own)) for name, own in settings.items()}
        fns["untiled"] = transform(net)
        calls = {name: bound(fn, x, params) for name, fn in fns.items()}
        expected, times = calls["untiled"](), race(calls, rounds=rounds)
        memory = {name: compiled(fn, x, params)[1] for name, fn in fns.items()}
        for name in settings:
            agree(calls[name](), expected, 2e-3)
            figures = times["untiled"], times[name], times[name] / times["untiled"]
            table.row(name, passes, *figures, memory["untiled"], memory[name])


def scaling():
    table = Table(
        "Exact with gradients, tiles of 128",
        "Image",
        "Tiles",
        "Compile (s)",
        "Time (ms)",
        "Memory beyond the output and its gradient (MiB)",
    )
    net, params = small_net(8, channels=1)
    step = gradients(tp.tile_subnet(net, (128, 128)))
    for side in (488, 968, 3062, 12_008):
        shape = jax.ShapeDtypeStruct((1, side, side, 1), jnp.float32)
        seconds, memory = compiled(step, shape, params)
        run = race({0: bound(step, noise(*shape.shape), params)})[0] if side < 4000 else None
        tiles = np.prod(tp.plan_tiles(net, shape, (128, 128), args=[params]).grid_shape)
        table.row(side, tiles, seconds, run, max(0.0, memory - 8 * shape.size / MIB))


def monai_call(x, tile, predictor, batch):
    from monai.inferers import sliding_window_inference

    from benchmarks import pytorch

    run = functools.partial(
        sliding_window_inference,
        roi_size=tile,
        sw_batch_size=batch,
        predictor=predictor,
        mode="gaussian",
    )
    return pytorch.call(pytorch.torch.no_grad()(run), x)


def stitching():
    table = Table(
        "Blend with a trivial net, channels first (ms)",
        "Image",
        "Tile",
        "tilepool",
        "MONAI at its best batch",
        "Times faster",
        "Working memory (MiB)",
    )
    ratios = []
    for shape, k in [
        ((3, 2048, 2048), 512),
        ((3, 2048, 2048), 64),
        ((2, 192, 192, 192), 96),
        ((2, 160, 160, 160), 24),
    ]:
        x, tile = noise(1, *shape), (k,) * (len(shape) - 1)
        tiled = tp.tile_subnet(lambda t: 2 * t, tile, tp.Blend(), axes=range(2, x.ndim))
        calls = {0: bound(tiled, x)} | {
            batch: monai_call(x, tile, lambda t: 2 * t, batch) for batch in (1, 4, 16)
        }
        agree(calls[0](), calls[1]())
        ours, *theirs = race(calls, 2, rounds=9).values()
        ratios.append(min(theirs) / ours)
        table.row(
            "x".join(map(str, shape)), k, ours, min(theirs), ratios[-1], compiled(tiled, x)[1]
        )
    table.row("Geometric mean", None, None, None, geometric_mean(ratios), None)
