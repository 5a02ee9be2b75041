"""A pretrained ResNet-18 gives its untiled features, logits and gradients on a photograph.

The weights are timm/resnet18.a1_in1k, from the Hugging Face hub.

    python examples/resnet.py [IMAGE]
"""

import sys
from collections.abc import Sequence

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

import tilepool as tp

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class ResNet(nn.Module):
    """ResNet-18 by default, with timm's layer names. Nothing in it knows about tiling."""

    depths: Sequence[int] = (2, 2, 2, 2)
    bottleneck: bool = False

    def unit(self, x, width, size, stride, conv, norm):
        x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=conv)(x)
        return nn.BatchNorm(use_running_average=True, name=norm)(x)

    def block(self, x, width, stride, name):
        basic = [(width, 3, stride), (width, 3, 1)]
        units = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if self.bottleneck else basic
        y = x
        for i, unit in enumerate(units, 1):
            y = self.unit(nn.relu(y) if i > 1 else y, *unit, f"{name}.conv{i}", f"{name}.bn{i}")
        if x.shape[-1] != y.shape[-1]:
            x = self.unit(x, y.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
        return nn.relu(x + y)

    @nn.compact
    def __call__(self, x, head=True):
        x = tp.max_pool(nn.relu(self.unit(x, 64, 7, 2, "conv1", "bn1")), (3, 3), 2, 1)
        for stage, depth in enumerate(self.depths):
            for i in range(depth):
                stride = 2 if stage > 0 and i == 0 else 1
                x = self.block(x, 64 * 2**stage, stride, f"layer{stage + 1}.{i}")
        return nn.Dense(1000, name="fc")(x.mean((1, 2))) if head else x


def pretrained_variables():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    variables = {}
    for key, value in load_file(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    ).items():
        layer, kind = key.rsplit(".", 1)
        if kind == "weight" and value.ndim > 1:
            variables["params", layer, "kernel"] = value.transpose(*range(2, value.ndim), 1, 0)
        elif kind.startswith("running_"):
            variables["batch_stats", layer, kind.removeprefix("running_")] = value
        elif kind in ("weight", "bias"):
            variables["params", layer, kind.replace("weight", "scale")] = value
    return unflatten_dict(variables)


def compare(name, tiled, untiled):
    pairs = zip(jax.tree.leaves(tiled), jax.tree.leaves(untiled), strict=True)
    errors, sizes = zip(
        *((np.linalg.norm(a - b), np.linalg.norm(b)) for a, b in pairs), strict=True
    )
    error = np.linalg.norm(errors) / np.linalg.norm(sizes)
    print(f"{name}: relative difference {error:.1e}")
    assert error < 1e-4


def main():
    from images import read_rgb

    # Accelerators multiply in reduced precision by default, which would hide the agreement.
    jax.config.update("jax_default_matmul_precision", "highest")
    try:
        image = read_rgb(sys.argv[1] if sys.argv[1:] else None)
    except ValueError as error:
        sys.exit(str(error))
    x = ((image - MEAN) / STD)[None]
    model, variables = ResNet(), pretrained_variables()

    def trunk(x, variables):
        return model.apply(variables, x, head=False)

    def loss(x, params):
        logits = model.apply({**variables, "params": params}, x)
        return -jax.nn.log_softmax(logits).max(), logits

    print(tp.receptive_field(lambda x: trunk(x, variables), x))
    print(tp.plan_tiles(trunk, x, memory="64MiB", args=[variables]))
    compare(
        "features",
        *(jax.jit(f)(x, variables) for f in (tp.tile_subnet(trunk, memory="64MiB"), trunk)),
    )
    tiled, untiled = (
        jax.jit(jax.grad(f, 1, has_aux=True))(x, variables["params"])
        for f in (tp.tile_subnet(loss, memory="512MiB"), loss)
    )
    compare("logits", tiled[1], untiled[1])
    compare("parameter gradients", tiled[0], untiled[0])


if __name__ == "__main__":
    main()
