"""Run a pretrained ResNet-18 over a photograph within a budget, and compare it with blending.

python examples/quickstart.py [IMAGE]
"""

import argparse
import itertools
import math
import timeit
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
from images import read_rgb
from resnet import MEAN, STD, ResNet, pretrained_variables

import tilepool as tp

MODEL = ResNet()


class Run(NamedTuple):
    features: np.ndarray
    seconds: float
    mebibytes: float  # XLA's working memory.


def trunk(x, variables):
    return MODEL.apply(variables, x, head=False)


def load_weights():
    """The variables, and what to call them."""
    try:
        return pretrained_variables(), "Pretrained"
    except OSError as error:
        print(f"The weights could not be downloaded ({type(error).__name__}), so they are random.")
        return jax.jit(MODEL.init)(jax.random.key(0), np.zeros((1, 32, 32, 3))), "Untrained"


def measure(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    features = np.asarray(compiled(*args))[0]
    seconds = timeit.timeit(lambda: jax.block_until_ready(compiled(*args)), number=1)
    return Run(features, seconds, compiled.memory_analysis().temp_size_in_bytes / 2**20)


def in_colour(features, like):
    """The three strongest principal components of `like`, as red, green and blue."""
    pixels = like.reshape(-1, like.shape[-1])
    directions = np.linalg.eigh(np.cov(pixels.T, bias=True))[1][:, :-4:-1]
    low, high = np.percentile(pixels @ directions, [2, 98], 0)
    return ((features @ directions - low) / np.maximum(high - low, 1e-9)).clip(0, 1)


def draw_stage(panel, image, axes, stage):
    """White bands are where its tiles overlap."""
    step = 1 + max(image.shape) // 512
    panel.imshow(image[::step, ::step].clip(0, 1), extent=(0, image.shape[1], image.shape[0], 0))
    for axis, starts, length in zip(axes, stage.starts, stage.tile_shape, strict=True):
        band = {1: panel.axhspan, 2: panel.axvspan}.get(axis)
        for before, start in itertools.pairwise(starts if band else ()):
            band(start, before + length, color="white", alpha=0.35, linewidth=0.8)
    stores = f"stores {stage.bytes_stored / 2**20:.0f} MiB" if stage.stores else "gives the result"
    panel.set(xlim=(0, image.shape[1]), ylim=(image.shape[0], 0), xlabel=stores)


def draw(path, title, image, plan, runs):
    figure = plt.figure(figsize=(11, 6), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=[1, 1.1])
    panels = above.subplots(1, len(plan.stages), squeeze=False)[0]
    for number, (panel, stage) in enumerate(zip(panels, plan.stages, strict=True), 1):
        draw_stage(panel, image, plan.axes, stage)
        count = math.prod(stage.grid_shape)
        panel.set_title(f"Stage {number}: " + (f"{count} tiles" if count > 1 else "whole"))
    whole = runs["Untiled"].features
    for name, pair in zip(("Exact", "Blend"), below.subplots(1, 4).reshape(2, 2), strict=True):
        features = runs[name].features
        errors = np.linalg.norm(features - whole, axis=-1) / np.linalg.norm(whole, axis=-1).mean()
        pair[0].imshow(in_colour(features, whole))
        pair[0].set_title(f"{name}: features")
        pair[1].imshow(errors, cmap="inferno", vmin=0, vmax=1)
        pair[1].set_title(f"{name}: {errors.mean():.0%} off untiled")
    plt.setp(figure.axes, xticks=[], yticks=[])
    figure.suptitle(title)
    figure.savefig(path, dpi=85)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "image", nargs="?", help="by default, scikit-image's photograph of a retina"
    )
    parser.add_argument("--memory", default="40MiB")
    parser.add_argument("--tile", type=int, default=384, help="of the blended run")
    parser.add_argument("--picture", default="quickstart.png")
    options = parser.parse_args()
    try:
        image = read_rgb(options.image)
        x, (variables, kind) = ((image - MEAN) / STD)[None], load_weights()
        plan = tp.plan_tiles(trunk, x, memory=options.memory, args=[variables])
    except ValueError as error:
        parser.error(str(error))
    networks = {
        "Untiled": trunk,
        "Exact": tp.tile_subnet(trunk, memory=options.memory),
        "Blend": tp.tile_subnet(trunk, (options.tile,) * 2, tp.Blend()),
    }
    print(plan, f"\n\n{'':8}{'seconds':>9}{'MiB':>7}   largest difference")
    runs, operands = {}, jax.device_put((x, variables))
    for name, network in networks.items():
        run = runs[name] = measure(network, *operands)
        difference = abs(run.features - runs["Untiled"].features).max()
        print(f"{name:8}{run.seconds:9.2f}{run.mebibytes:7.0f}   {difference:.1e}")
    title = (
        f"{kind} ResNet-18 on {image.shape[0]} x {image.shape[1]} pixels, with "
        f'memory="{options.memory}". Untiled, it takes {runs["Untiled"].mebibytes:.0f} MiB.'
    )
    draw(options.picture, title, image, plan, runs)
    print(f"\nWrote {options.picture}")


if __name__ == "__main__":
    main()
