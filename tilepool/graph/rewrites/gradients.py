"""Rewrites for networks that call `jax.grad` inside."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.graph.nodes import Node
from tilepool.graph.rewrites.registry import Rewrite, rewrites
from tilepool.xla.convolutions import is_grouped

_MOST_TAPS = 49


@rewrites("conv_general_dilated")
def _weight_gradient_as_sums(node: Node) -> Rewrite | None:
    """Its window is a whole cotangent, so each of its few results is a sum over the image."""
    params, (x, window), (result,) = node.params, node.inputs, node.outputs
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = params["dimension_numbers"]
    counts, lengths = [result.shape[d] for d in out_space], [window.shape[d] for d in taps]
    if is_grouped(params) or not (x.from_image and window.from_image):
        return None
    if not 0 < np.prod(counts) <= min(_MOST_TAPS, np.prod(lengths)):
        return None
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    spacings = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((*ends, spacing - 1) for ends, spacing in spacings), (0, 0, 0)]

    def tap_by_tap(x: Array, window: Array) -> Array:
        x = lax.pad(x.transpose(c, *space, n), np.zeros((), x.dtype), padding)
        window, shifted = window.transpose(i, *taps, o), []
        for tap in np.ndindex(*counts):
            firsts = np.multiply(tap, params["window_strides"]).tolist()
            axes = zip(firsts, lengths, params["rhs_dilation"], strict=True)
            shifted.append(x[:, *(slice(a, a + (k - 1) * step + 1, step) for a, k, step in axes)])
        summed = [*range(x.ndim - 1)]
        sums = jnp.tensordot(jnp.concatenate(shifted, -1), window, (summed, summed), **options)
        stacked = sums.reshape(*counts, x.shape[-1], window.shape[-1])
        return stacked.transpose(np.argsort([*out_space, out_n, out_c]))

    return Rewrite(tap_by_tap, node.inputs)
