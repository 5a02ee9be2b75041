"""`roi_align` and `roi_pool` against torchvision, which needs this environment's PyTorch."""

import numpy as np
import pytest
import torch
from torchvision import ops

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback
from tests.pooling.test_rois import drawn_boxes

X, BOXES, IMAGES = noise(3, 4, 37, 50), 4 * drawn_boxes((37, 50), 300), np.arange(300) % 3


def assert_equal_with_traced_boxes(ours, theirs):
    x = torch.tensor(X, requires_grad=True)
    y = theirs(x, torch.tensor(np.c_[IMAGES, BOXES[..., ::-1].reshape(-1, 4)], dtype=x.dtype))
    (gradient,) = torch.autograd.grad(y, x, torch.tensor(noise(*y.shape, seed=7)))
    actual, (actual_gradient, _) = value_and_pullback(ours, X, BOXES)
    assert_close((actual, actual_gradient), (y.detach().numpy(), gradient.numpy()))


@pytest.mark.parametrize("samples", [1, 2, 3, None])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align(samples, aligned):
    options = {"batch_index": IMAGES, "scale": 0.25, "samples": samples, "aligned": aligned}
    assert_equal_with_traced_boxes(
        lambda x, boxes: tp.roi_align(x, boxes, (7, 5), axes=(2, 3), **options),
        lambda x, rois: ops.roi_align(x, rois, (7, 5), 0.25, samples or -1, aligned),
    )


@pytest.mark.parametrize("bins", [(7, 7), (3, 11), (1, 6)])
def test_roi_pool(bins):
    assert_equal_with_traced_boxes(
        lambda x, boxes: tp.roi_pool(x, boxes, bins, batch_index=IMAGES, scale=0.25, axes=(2, 3)),
        lambda x, rois: ops.roi_pool(x, rois, bins, 0.25),
    )
