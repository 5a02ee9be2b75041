"""Published architectures as their own libraries define them, each as `apply(x, weights)`.

A constructor gives the published configuration, or with `thin` one that is quick to run. Weights
are shapes where the library can do without their values. Nothing is downloaded.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ["KERAS_BACKEND"] = "jax"

import diffusers
import jax
import jax.numpy as jnp
import keras
import torch
import torchax
import transformers
from monai.networks import nets as monai


class Network(NamedTuple):
    apply: Callable[[jax.Array, Any], jax.Array]
    weights: Any


def from_transformers(model_class, config, shape, output):
    model = model_class(config, input_shape=shape, _do_init=False)
    return Network(lambda x, weights: model(x, params=weights)[output], model.params_shape_tree)


def resnet(shape, thin):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32, 32, 64], "depths": [1, 2, 1, 1]}
    config = transformers.ResNetConfig(num_labels=1000, **(sizes if thin else {}))
    model_class = transformers.FlaxResNetForImageClassification
    return from_transformers(model_class, config, (1, 224, 224, 3), "logits")


def regnet(shape, thin):
    sizes = {"hidden_sizes": [16, 32, 32, 64], "depths": [1, 2, 1, 1], "groups_width": 8}
    config = transformers.RegNetConfig(num_labels=1000, **(sizes if thin else {}))
    model_class = transformers.FlaxRegNetForImageClassification
    return from_transformers(model_class, config, (1, 224, 224, 3), "logits")


THIN_TRANSFORMER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def vit(shape, thin):
    config = transformers.ViTConfig(image_size=shape[-1], **(THIN_TRANSFORMER if thin else {}))
    channels_last = (1, *shape[2:], 3)
    return from_transformers(transformers.FlaxViTModel, config, channels_last, "last_hidden_state")


def wav2vec2(shape, thin):
    sizes = {**THIN_TRANSFORMER, "conv_dim": [64] * 7, "num_conv_pos_embedding_groups": 2}
    # The Flax port has only the variant with layer norms.
    config = transformers.Wav2Vec2Config(
        do_stable_layer_norm=True, feat_extract_norm="layer", **(sizes if thin else {})
    )
    return from_transformers(transformers.FlaxWav2Vec2Model, config, (1, 1024), "last_hidden_state")


def autoencoder(shape, thin):
    model = diffusers.FlaxAutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8, 8, 16, 16) if thin else (128, 256, 512, 512),
        layers_per_block=1 if thin else 2,
        norm_num_groups=4 if thin else 32,
    )
    return Network(
        lambda x, weights: model.apply({"params": weights}, x).sample,
        jax.eval_shape(model.init_weights, jax.random.key(0)),
    )


def diffusion_unet(shape, thin):
    sizes = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "attention_head_dim": 2,
    }
    model = diffusers.FlaxUNet2DConditionModel(cross_attention_dim=768, **(sizes if thin else {}))

    def apply(x, weights):
        return model.apply({"params": weights["unet"]}, x, 500, weights["prompt"]).sample

    prompt = jax.ShapeDtypeStruct((shape[0], 77, 768), jnp.float32)
    unet = jax.eval_shape(model.init_weights, jax.random.key(0))
    return Network(apply, {"unet": unet, "prompt": prompt})


def from_keras(application, shape, thin, **options):
    """The backbone, which has one size. The scope keeps Keras from drawing its weights."""
    with keras.StatelessScope(initialize_variables=False):
        model = application(include_top=False, weights=None, input_shape=shape[1:], **options)
    groups = model.trainable_variables, model.non_trainable_variables

    def apply(x, weights):
        values = ([weights[variable.path] for variable in group] for group in groups)
        with keras.StatelessScope(initialize_variables=False):
            return model.stateless_call(*values, x)[0]

    return Network(apply, {v.path: jax.ShapeDtypeStruct(v.shape, v.dtype) for v in model.variables})


mobilenet_v2 = functools.partial(from_keras, keras.applications.MobileNetV2)
mobilenet_v3 = functools.partial(
    from_keras, keras.applications.MobileNetV3Small, include_preprocessing=False
)
efficientnet_v2 = functools.partial(
    from_keras, keras.applications.EfficientNetV2B0, include_preprocessing=False
)
convnext = functools.partial(
    from_keras, keras.applications.ConvNeXtTiny, include_preprocessing=False
)
densenet = functools.partial(from_keras, keras.applications.DenseNet121)
xception = functools.partial(from_keras, keras.applications.Xception)
inception = functools.partial(from_keras, keras.applications.InceptionV3)


def from_pytorch(module):
    weights, forward = torchax.extract_jax(module.eval())
    return Network(lambda x, weights: forward(weights, (x,)), weights)


def segresnet_module(thin):
    torch.manual_seed(0)
    sizes = {"blocks_down": (1, 1, 1), "blocks_up": (1, 1)} if thin else {}
    return monai.SegResNet(init_filters=8 if thin else 32, out_channels=3, **sizes)


def dynunet_module(thin):
    torch.manual_seed(0)
    strides = [1, 2, 2] if thin else [1, 2, 2, 2, 2]
    filters = [8, 8, 16] if thin else None
    return monai.DynUNet(3, 1, 3, [3] * len(strides), strides, strides[1:], filters)


def segresnet(shape, thin):
    return from_pytorch(segresnet_module(thin))


def dynunet(shape, thin):
    return from_pytorch(dynunet_module(thin))


def attention_unet(shape, thin):
    torch.manual_seed(0)
    channels = (8, 8, 16) if thin else (64, 128, 256, 512)
    return from_pytorch(monai.AttentionUnet(2, 3, 2, channels, [2] * (len(channels) - 1)))


def swin_unetr(shape, thin):
    torch.manual_seed(0)
    features = 12 if thin else 48
    return from_pytorch(monai.SwinUNETR(1, 3, feature_size=features, spatial_dims=2))


class Model(NamedTuple):
    library: str
    build: Callable[..., Network]
    thin_shape: tuple[int, ...]
    large_shape: tuple[int, ...]
    memory: str  # The budget at `large_shape`.


def channels_first(side, channels=3, rank=2):
    return (1, channels, *[side] * rank)


def from_applications(build, memory):
    return Model("Keras", build, (1, 512, 512, 3), (1, 8192, 8192, 3), memory)


MODELS = {
    "ResNet-50": Model("transformers", resnet, channels_first(500), channels_first(8192), "512MiB"),
    "RegNetY-4GF": Model("transformers", regnet, channels_first(500), channels_first(8192), "3GiB"),
    "ViT-B/16": Model("transformers", vit, channels_first(512), channels_first(2048), "1GiB"),
    "wav2vec 2.0": Model("transformers", wav2vec2, (1, 160_000), (1, 4_800_000), "1GiB"),
    "Stable Diffusion VAE": Model(
        "diffusers", autoencoder, channels_first(192), channels_first(2048), "4GiB"
    ),
    "Stable Diffusion U-Net": Model(
        "diffusers", diffusion_unet, channels_first(48, 4), channels_first(256, 4), "4GiB"
    ),
    "MobileNetV2": from_applications(mobilenet_v2, "512MiB"),
    "MobileNetV3-Small": from_applications(mobilenet_v3, "256MiB"),
    "EfficientNetV2-B0": from_applications(efficientnet_v2, "512MiB"),
    "ConvNeXt-T": from_applications(convnext, "1GiB"),
    "DenseNet-121": from_applications(densenet, "1GiB"),
    "Xception": from_applications(xception, "1GiB"),
    "Inception-v3": from_applications(inception, "1GiB"),
    "SegResNet": Model(
        "MONAI", segresnet, channels_first(48, 1, 3), channels_first(384, 1, 3), "12GiB"
    ),
    "DynUNet": Model("MONAI", dynunet, channels_first(48, 1, 3), channels_first(384, 1, 3), "4GiB"),
    "Attention U-Net": Model(
        "MONAI", attention_unet, channels_first(256), channels_first(8192), "1GiB"
    ),
    "Swin UNETR": Model(
        "MONAI", swin_unetr, channels_first(384, 1), channels_first(4096, 1), "2GiB"
    ),
}
