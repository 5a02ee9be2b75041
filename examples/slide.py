"""Segments a pyramidal TIFF into a Zarr array, and draws an overview of the result.

    python examples/slide.py slide.svs --out results

Only the tissue is read, as found on the pyramid's smallest level. If the run is stopped, the same
command goes on where it was. With no path, it builds a slide from scikit-image's histology sample.
Compressed TIFFs need imagecodecs.

On a cluster, launch it on each host with `--out` on a disk that they share. Under Slurm, Open MPI
or Kubernetes add `--cluster`, and elsewhere `--coordinator host0:1234 --processes 2 --process 0`.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import tifffile
import zarr
from jax.experimental import multihost_utils
from matplotlib.colors import ListedColormap
from skimage import color, data, morphology

import tilepool as tp

CLASSES = {"glass": "white", "stroma": "#e8c9dd", "nuclei": "#3f3f9f", "stained": "#9a5a1f"}
CHUNK = 512


def build_slide(path, side):
    """An island of tissue on white glass, with three smaller levels."""
    sample = data.immunohistochemistry()
    image = np.pad(sample, [(0, max(0, side - 512))] * 2 + [(0, 0)], "symmetric")[:side, :side]
    rows, columns = np.ogrid[: 1 : side * 1j, : 1 : side * 1j]
    image[((rows - 0.55) / 0.3) ** 2 + ((columns - 0.4) / 0.2) ** 2 > 1] = 245
    with tifffile.TiffWriter(path.with_suffix(".part")) as file:
        options = {"tile": (256, 256), "compression": "zlib", "photometric": "rgb"}
        file.write(image, subifds=3, **options)
        for factor in (2, 4, 16):
            file.write(image[::factor, ::factor], subfiletype=1, **options)
    path.with_suffix(".part").rename(path)


def scores(image):
    """Stands for a trained network: it separates the stains, and smooths them."""
    absorbance = -jnp.log10(jnp.maximum(image[..., :3], 1) / 255)
    stains = tp.blur_pool(absorbance @ color.hed_from_rgb.astype(np.float32), (7, 7), 1)
    glass = 0.3 - 3 * tp.max_pool(absorbance.mean(-1, keepdims=True), (9, 9), 1, "SAME")[..., 0]
    stroma = jnp.full_like(glass, 0.15)
    return jnp.stack([glass, stroma, stains[..., 0], stains[..., 2] / 2], -1)


def labels(scores):
    return scores.argmax(-1).astype(np.uint8)


def draw_overview(path, thumbnail, result):
    step = max(1, result.shape[0] // len(thumbnail))
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
    left.imshow(thumbnail)
    colours = {"cmap": ListedColormap(list(CLASSES.values())), "vmin": -0.5, "vmax": 3.5}
    picture = right.imshow(result[::step, ::step], interpolation="nearest", **colours)
    figure.colorbar(picture).set_ticks(range(len(CLASSES)), labels=list(CLASSES))
    for axes in (left, right):
        axes.set(xticks=[], yticks=[])
    figure.savefig(path)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("slide", nargs="?", type=Path, help="an RGB TIFF with several levels")
parser.add_argument("--out", type=Path, default=Path("slide-results"), help="a folder")
parser.add_argument("--memory", default="512MiB")
parser.add_argument("--side", type=int, default=6144, help="of the slide that is built")
parser.add_argument("--cluster", action="store_true")
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
options = parser.parse_args()
if options.slide and not options.slide.is_file():
    parser.error(f"{options.slide} is not a file")
if options.cluster or options.coordinator:
    address = options.coordinator
    jax.distributed.initialize(
        address, options.processes, options.process, coordinator_bind_address=address
    )

is_first, path = jax.process_index() == 0, options.slide or options.out / "sample.tif"
if is_first:
    options.out.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        build_slide(path, options.side)
multihost_utils.sync_global_devices("the slide exists")

with tifffile.TiffFile(path) as file:
    series = file.series[0]
    if series.axes != "YXS" or series.dtype != np.uint8 or len(series.levels) < 2:
        parser.error(f"{path} is not a pyramid of 8-bit RGB images")
    slide, thumbnail = zarr.open(series.aszarr(level=0), mode="r"), series.levels[-1].asarray()
    tissue = morphology.dilation(color.rgb2gray(thumbnail[..., :3]) < 0.9, morphology.disk(2))
    store = options.out / f"{path.stem}.zarr"
    if is_first:  # Mode "a" keeps what an earlier run wrote.
        zarr.open_array(store, mode="a", shape=slide.shape[:2], chunks=(CHUNK, CHUNK), dtype="u1")
    multihost_utils.sync_global_devices("the result exists")
    result = tp.stream(
        scores,
        slide,
        zarr.open_array(store, mode="r+"),
        memory=options.memory,
        mask=tissue,
        finish=labels,
        resume=store.with_suffix(".journal"),
        progress=is_first,
    )

if is_first:
    draw_overview(store.with_suffix(".png"), thumbnail, result)
    print(f"Tissue covers {tissue.mean():.0%} of the slide. Wrote {store} and its overview.")
