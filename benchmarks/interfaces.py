"""The same work through each interface that users call."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import tilepool as tp
import tilepool.nnx
from benchmarks.harness import Table, agree, bound, compiled, noise, race, waiting
from benchmarks.tiling import small_net
from tilepool import linen


def nnx_call(layer, x):
    return waiting(nnx.jit(lambda layer, x: layer(x)), layer, x)


def interfaces():
    names = "eager", "jit", "vmap", "linen", "nnx", "stream"
    table = Table("Forward, by interface (ms)", "Work", "Input", *names, "Compile (s)")
    pool = functools.partial(tp.max_pool, window_shape=(3, 3), strides=2, padding="SAME")
    for shape in [(2, 16, 16, 8), (8, 120, 136, 48)]:
        x = noise(*shape)
        calls = {
            "eager": waiting(pool, x),
            "jit": bound(pool, x),
            "vmap": bound(jax.vmap(pool), x),
            "linen": bound(linen.MaxPool((3, 3), 2, "SAME").apply, {}, x),
            "nnx": nnx_call(tilepool.nnx.MaxPool((3, 3), 2, "SAME"), x),
        }
        table.row(
            "max_pool",
            "x".join(map(str, shape)),
            *map(race(calls).get, names),
            compiled(pool, x)[0],
        )
    net = functools.partial(lambda net, params, x: net(x, params), *small_net(8))
    for shape, k in [((1, 90, 70, 3), 48), ((1, 900, 1100, 3), 200)]:
        x, tiled, out = noise(*shape), tp.tile_subnet(net, (k, k)), np.empty(shape, np.float32)
        calls = {
            "eager": waiting(tiled, x),
            "jit": bound(tiled, x),
            "vmap": bound(jax.vmap(tiled), x[None]),
            "linen": bound(linen.TileSubnet(nn.Sequential([net]), (k, k)).apply, {}, x),
            "nnx": nnx_call(tilepool.nnx.TileSubnet(net, (k, k)), x),
            "stream": functools.partial(tp.stream, net, np.asarray(x), out, (k, k), progress=False),
        }
        table.row(
            "tile_subnet",
            "x".join(map(str, shape)),
            *map(race(calls).get, names),
            compiled(tiled, x)[0],
        )


def training_step():
    table = Table(
        "A training step of a small CNN on 64 x 32 x 32 x 3", "Pooling", "Time (ms)", "Compile (s)"
    )
    x, labels, optimiser = noise(64, 32, 32, 3), jnp.arange(64) % 10, optax.sgd(0.1)

    def model(library):
        pool = functools.partial(
            library.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME"
        )
        blocks = [layer for width in (32, 64) for layer in (nn.Conv(width, (3, 3)), nn.relu, pool)]
        return nn.Sequential([*blocks, lambda x: x.reshape(len(x), -1), nn.Dense(10)])

    def step(model, params, x):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(
                model.apply(params, x), labels
            ).mean()

        updates, _ = optimiser.update(jax.grad(loss)(params), optimiser.init(params))
        return optax.apply_updates(params, updates)

    params = model(tp).init(jax.random.key(0), x)
    steps = {
        "tilepool": functools.partial(step, model(tp)),
        "Flax": functools.partial(step, model(nn)),
    }
    calls = {name: bound(fn, params, x) for name, fn in steps.items()}
    agree(*(call() for call in calls.values()), 1e-3)
    for name, milliseconds in race(calls, 1).items():
        table.row(name, milliseconds, compiled(steps[name], params, x)[0])
