import jax.numpy as jnp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback
from tests.peers.test_pytorch import in_pytorch

AXIS = st.tuples(st.integers(1, 22), st.integers(2, 9), st.sampled_from([0.0, 0.25, 0.5, 0.7]))


@pytest.mark.parametrize(
    ("window", "pad_mode"),
    [("gaussian", "constant"), ("constant", "constant"), ("gaussian", "reflect")],
)
@given(st.lists(AXIS, min_size=1, max_size=3))
def test_blend_equals_the_sliding_window(window, pad_mode, axes):
    lengths, tile_shape, overlap = zip(*axes, strict=True)
    if pad_mode == "reflect":  # PyTorch reflects only once.
        lengths = [max(n, k // 2 + 1) for n, k in zip(lengths, tile_shape, strict=True)]
    x, dims = noise(2, 2, *lengths), tuple(range(2, 2 + len(axes)))

    def net(library):
        return lambda t: library.sin(t) * t.mean(dims, keepdims=True) + library.flip(t, dims)

    def monai(x):
        return sliding_window_inference(
            x, tile_shape, 3, net(torch), overlap, mode=window, padding_mode=pad_mode
        )

    tiled = tp.tile_subnet(
        net(jnp), tile_shape, tp.Blend(overlap, window, pad_mode=pad_mode), axes=dims
    )
    assert_close(value_and_pullback(tiled, x), in_pytorch(monai, x))
