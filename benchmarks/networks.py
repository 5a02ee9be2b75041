"""Networks at their published widths, as functions of an image and weights."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.harness import noise
from examples.resnet import ResNet

NNUNET_2D, NNUNET_3D = (32, 64, 128, 256, 512, 512), (32, 64, 128, 256, 320, 320)


class Operations(NamedTuple):
    """What a U-Net is made of, so that JAX and PyTorch can run the same one."""

    convolve: Callable
    upsample: Callable
    normalise: Callable
    activate: Callable
    join: Callable


def _layout(x):
    space = "DHW"[5 - x.ndim :]
    return f"N{space}C", f"{space}IO", f"N{space}C"


def _convolve(x, kernel, stride):
    rank, padding = x.ndim - 2, (len(kernel) // 2,) * 2
    return jax.lax.conv_general_dilated(
        x, kernel, [stride] * rank, [padding] * rank, dimension_numbers=_layout(x)
    )


def _upsample(x, kernel):
    strides = [2] * (x.ndim - 2)
    return jax.lax.conv_transpose(x, kernel, strides, "VALID", dimension_numbers=_layout(x))


IN_JAX = Operations(
    _convolve,
    _upsample,
    lambda x: nn.InstanceNorm(use_bias=False, use_scale=False, epsilon=1e-5).apply({}, x),
    nn.leaky_relu,
    lambda *arrays: jnp.concatenate(arrays, -1),
)


def unet_weights(rank, widths, channels=1, classes=3):
    seeds = itertools.count()

    def kernel(size, inputs, outputs, fan_in=None):
        scale = math.sqrt(2 / (fan_in or inputs * size**rank))
        return scale * noise(*[size] * rank, inputs, outputs, seed=next(seeds))

    def pair(inputs, width):
        return [kernel(3, inputs, width), kernel(3, width, width)]

    steps = list(itertools.pairwise(widths))[::-1]
    return {
        "down": [pair(*step) for step in itertools.pairwise([channels, *widths])],
        "up": [[kernel(2, wide, width, wide), *pair(2 * width, width)] for width, wide in steps],
        "head": kernel(1, widths[0], classes),
    }


def unet(x, weights, norm=True, ops=IN_JAX):
    """nnU-Net's plain U-Net. Without `norm`, it is one whose BatchNorm has been folded in."""

    def unit(x, kernel, stride=1):
        x = ops.convolve(x, kernel, stride)
        return ops.activate(ops.normalise(x) if norm else x)

    skips = []
    for first, second in weights["down"]:
        skips.append(unit(unit(skips[-1], first, 2) if skips else unit(x, first), second))
    x = skips.pop()
    for up, first, second in weights["up"]:
        x = unit(unit(ops.join(ops.upsample(x, up), skips.pop()), first), second)
    return ops.convolve(x, weights["head"], 1)


class RealESRGAN(nn.Module):
    """23 residual blocks of three dense blocks each, and two upsamplings."""

    @nn.compact
    def __call__(self, x):
        conv = functools.partial(nn.Conv, kernel_size=(3, 3))

        def dense(x):
            seen = x
            for _ in range(4):
                seen = jnp.concatenate([seen, nn.leaky_relu(conv(32)(seen), 0.2)], -1)
            return x + 0.2 * conv(64)(seen)

        x = first = conv(64)(x)
        for _ in range(23):
            x += 0.2 * dense(dense(dense(x)))
        x = first + conv(64)(x)
        for _ in range(2):
            x = nn.leaky_relu(conv(64)(x.repeat(2, 1).repeat(2, 2)), 0.2)
        return conv(3)(nn.leaky_relu(conv(64)(x), 0.2))


def _of_module(module, initialise):
    variables = initialise(module.init)(jax.random.key(0), jnp.ones((1, 32, 32, 3)))

    def net(x, params):
        return module.apply({**statistics, "params": params}, x)

    statistics = jax.tree.map(lambda v: jnp.ones(v.shape), {**variables, "params": {}})
    return net, variables["params"]


def resnet50():
    return _of_module(ResNet((3, 4, 6, 3), bottleneck=True), jax.jit)


def real_esrgan():
    """With the shapes of its weights only."""
    return _of_module(RealESRGAN(), lambda init: functools.partial(jax.eval_shape, init))


def nnunet(widths, rank):
    return unet, unet_weights(rank, widths)
