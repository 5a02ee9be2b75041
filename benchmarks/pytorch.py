"""PyTorch as a peer: the same data in the same memory layout, on the same kind of device."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def tensor(x, channels_last=False):
    """`x` in PyTorch's order of axes. Channels that were last stay last in memory."""
    half = x.dtype == jnp.bfloat16
    values = torch.from_numpy(np.array(x.astype(jnp.float32) if half else x)).to(DEVICE)
    values = values.bfloat16() if half else values
    return values.movedim(-1, 1) if channels_last else values


def call(fn, x, cotangent=None, channels_last=False):
    """A call of `fn`, with its backward pass if there is a cotangent, in the layout of `x`."""
    x = tensor(x, channels_last).requires_grad_(cotangent is not None)
    cotangent = None if cotangent is None else tensor(cotangent, channels_last)

    def run():
        results = [fn(x)]
        if cotangent is not None:
            results += torch.autograd.grad(results[0], x, cotangent)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return [r.movedim(1, -1) for r in results] if channels_last else results

    return run
