"""Run a small Flax network over a photograph, tiled and untiled, and compare the two.

python examples/quickstart.py [IMAGE]
"""

import argparse
import timeit

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
from images import read_rgb

import tilepool as tp


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(24, (3, 3))(x))
        x = nn.relu(nn.Conv(24, (3, 3))(x))
        x = tp.max_pool(x, (3, 3), strides=2, padding="SAME")
        return nn.Conv(3, (3, 3))(x)


def measure(fn, *args):
    """The result, the best of three times in seconds, and XLA's working memory in MiB."""
    compiled = jax.jit(fn).lower(*args).compile()
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(compiled(*args)), number=1, repeat=3))
    return compiled(*args), seconds, compiled.memory_analysis().temp_size_in_bytes / 2**20


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("image", nargs="?", help="by default, scikit-image's photograph of a retina")
parser.add_argument("--tile", type=int, default=256)
parser.add_argument("--picture", default="quickstart.png")
options = parser.parse_args()
try:
    image = read_rgb(options.image)
except ValueError as error:
    parser.error(str(error))

params = Net().init(jax.random.key(0), image[:32, :32])


def untiled(x, params):
    return Net().apply(params, x)


def with_gradients(fn):
    return jax.grad(lambda x, params: (fn(x, params) ** 2).mean(), argnums=(0, 1))


tiled = tp.tile_subnet(untiled, (options.tile, options.tile))
plan = tp.plan_tiles(untiled, image, (options.tile, options.tile), args=[params])
print(plan, f"\n\n{'':16}{'untiled':>21}{'tiled':>21}   largest difference")
results = {}
for name, transform in (("forward", lambda fn: fn), ("with gradients", with_gradients)):
    runs = [measure(transform(fn), jax.device_put(image), params) for fn in (untiled, tiled)]
    results[name] = [result for result, *_ in runs]
    gaps = jax.tree.map(lambda a, b: float(abs(a - b).max()), *results[name])
    cells = "".join(f"{seconds:9.2f} s{memory:6.0f} MiB" for _, seconds, memory in runs)
    print(f"{name:16}{cells}   {max(jax.tree.leaves(gaps)):.1e}")

whole, stitched = results["forward"]
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
left.imshow(image.clip(0, 1))
left.hlines(plan.starts[0][1:], 0, image.shape[1] - 1, "white", linewidth=0.6)
left.vlines(plan.starts[1][1:], 0, image.shape[0] - 1, "white", linewidth=0.6)
middle.imshow(stitched[..., 0], cmap="magma")
figure.colorbar(right.imshow(abs(stitched - whole).max(-1), cmap="gray", vmin=0, vmax=1e-4))
titles = "Input and tiles", "Tiled output", "Difference from untiled"
for axes, title in zip((left, middle, right), titles, strict=True):
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(options.picture, dpi=90)
print(f"\nWrote {options.picture}")
