"""`roi_align` and `roi_pool` against torchvision, in the environment of `make bench-models`."""

import jax
import numpy as np
from torchvision import ops

import tilepool as tp
from benchmarks import pytorch
from benchmarks.harness import Table, agree, both_ways, bound, compiled, noise, race

PLANE, COUNT, BINS = (200, 300), 1000, (7, 7)
CALLS = {
    "roi_align": (tp.roi_align, {}, lambda x, rois: ops.roi_align(x, rois, BINS, 1, 2, True)),
    "roi_align, samples=None": (
        tp.roi_align,
        {"samples": None},
        lambda x, rois: ops.roi_align(x, rois, BINS, aligned=True),
    ),
    "roi_pool": (tp.roi_pool, {}, lambda x, rois: ops.roi_pool(x, rois, BINS)),
}


def drawn_boxes():
    """Their sides are from 4 to 128 pixels, evenly on a logarithmic scale."""
    rng = np.random.default_rng(0)
    sizes = 2 ** rng.uniform(2, 7, (COUNT, 2))
    lows = rng.uniform(0, PLANE - sizes)
    return np.float32(np.stack([lows, lows + sizes], 1))


def row(ours, options, theirs, channels_last):
    x, boxes = noise(1, 256, *PLANE), drawn_boxes()
    x, axes = (x.transpose(0, 2, 3, 1), (1, 2)) if channels_last else (x, (2, 3))
    rois = pytorch.tensor(np.pad(boxes[..., ::-1].reshape(-1, 4), [(0, 0), (1, 0)]))

    def forward(x, boxes):
        return ours(x, boxes, BINS, batch_index=0, axes=axes, **options)

    def both(x, cotangent, boxes):
        return both_ways(lambda x: forward(x, boxes))(x, cotangent)

    cotangent = noise(*jax.eval_shape(forward, x, boxes).shape)
    calls = [
        bound(forward, x, boxes),
        pytorch.call(lambda x: theirs(x, rois), x, None, channels_last),
        bound(both, x, cotangent, boxes),
        pytorch.call(lambda x: theirs(x, rois), x, cotangent, channels_last),
    ]
    agree(calls[2](), calls[3]())
    return *race(dict(enumerate(calls))).values(), compiled(both, x, cotangent, boxes)[1]


if __name__ == "__main__":
    columns = "Forward", "torchvision", "Both passes", "torchvision", "Working memory (MiB)"
    table = Table("1,000 boxes on 200 x 300 x 256, to 7 x 7 (ms)", "Call", "Channels", *columns)
    for name, call in CALLS.items():
        for last in (True, False):
            table.row(name, "last" if last else "first", *row(*call, last))
