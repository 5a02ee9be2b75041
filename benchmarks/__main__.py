"""Prints the benchmarks as Markdown tables: all of them, or the sections that are named."""

import argparse
import os
import platform
import sys

import jax

from benchmarks import chart, family, harness, interfaces, pooling, scale, stages, streams, tiling

SECTIONS = {
    "common": pooling.common,
    "unseen": pooling.unseen,
    "windows": pooling.long_windows,
    "family": family.against_pytorch,
    "layouts": family.layouts,
    "medians": family.medians,
    "modes": family.modes,
    "costs": family.costs,
    "interfaces": interfaces.interfaces,
    "training": interfaces.training_step,
    "exact": tiling.exact,
    "scaling": tiling.scaling,
    "plans": stages.plans,
    "clock": stages.clock,
    "stitching": tiling.stitching,
    "monai": stages.against_monai,
    "meshes": scale.meshes,
    "streaming": streams.slides,
    "volumes": streams.volumes,
    "scratch": streams.scratch,
    "disk-training": streams.training,
    "resnet": scale.resnet,
}
NEED_PYTORCH = ("family", "stitching", "monai")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--chart", help="where to draw the results of `common`")
    options = parser.parse_args()
    chosen = options.sections or SECTIONS
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"{unknown} is not among {list(SECTIONS)}")
    # PyTorch, and the processes that measure memory, need their share of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device}, {os.cpu_count()} {platform.machine()} cores")
    harness.warm_the_heap()
    for name in chosen:
        if name in NEED_PYTORCH and not harness.HAS_TORCH:
            print(f"Skipping {name}, which needs PyTorch.", file=sys.stderr)
        elif name == "common" and options.chart:
            chart.draw(pooling.common(), options.chart)
        else:
            SECTIONS[name]()
