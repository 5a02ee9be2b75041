"""PyTorch as a peer: the same data in the same memory layout, on the same kind of device."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.networks import Operations


def tensor(x, channels_last=False):
    """`x` in PyTorch's order of axes. Channels that were last stay last in memory."""
    values = torch.from_dlpack(jnp.asarray(x)).clone()
    return values.movedim(-1, 1) if channels_last else values


def call(fn, x, cotangent=None, channels_last=False):
    """A call of `fn`, with its backward pass if there is a cotangent, in the layout of `x`."""
    x = tensor(x, channels_last).requires_grad_(cotangent is not None)
    cotangent = None if cotangent is None else tensor(cotangent, channels_last)

    def run():
        results = [fn(x)]
        if cotangent is not None:
            results += torch.autograd.grad(results[0], x, cotangent)
        if x.is_cuda:
            torch.cuda.synchronize()
        return [r.movedim(1, -1) for r in results] if channels_last else results

    return run


def kernel(x):
    """A convolution's weights, from JAX's order of axes into PyTorch's."""
    return tensor(x.transpose(-1, -2, *range(x.ndim - 2)))


def _convolve(x, kernel, stride):
    return getattr(F, f"conv{x.ndim - 2}d")(x, kernel, None, stride, kernel.shape[-1] // 2)


def _upsample(x, kernel):
    flipped = kernel.transpose(0, 1).flip(list(range(2, x.ndim)))
    return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, flipped, None, 2)


OPERATIONS = Operations(
    _convolve, _upsample, F.instance_norm, F.leaky_relu, lambda *arrays: torch.cat(arrays, 1)
)
