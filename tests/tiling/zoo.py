"""Networks as people write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import tilepool as tp


def resized(x, factor, method):
    batch, *lengths, channels = x.shape
    return jax.image.resize(x, (batch, *(int(n * factor) for n in lengths), channels), method)


def shuffled(x):
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height, width, 2, 2, -1).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(batch, 2 * height, 2 * width, -1)


def unshuffled(x):
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height // 2, 2, width // 2, 2, -1).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(batch, height // 2, width // 2, -1)


class UNet(nn.Module):
    upsampling: str
    padding: str = "SAME"

    def up(self, x):
        if self.upsampling == "transposed":
            return nn.ConvTranspose(4, (2, 2), (2, 2))(x)
        if self.upsampling == "repeat":
            return x.repeat(2, 1).repeat(2, 2)
        return shuffled(x) if self.upsampling == "shuffle" else resized(x, 2, self.upsampling)

    @nn.compact
    def __call__(self, x):
        def convolve(x):
            return nn.gelu(nn.Conv(4, (3, 3), padding=self.padding)(x))

        skips = []
        for pool in (nn.avg_pool, tp.max_pool):
            skips.append(convolve(x))
            x = pool(skips[-1], (2, 2), (2, 2))
        for skip in reversed(skips):
            x = self.up(convolve(x))
            top, left = ((skip.shape[i] - x.shape[i]) // 2 for i in (1, 2))
            x = jnp.concatenate([x, skip[:, top : top + x.shape[1], left : left + x.shape[2]]], -1)
        return nn.Dense(2)(x)


class ResNet(nn.Module):
    head: bool = False

    @nn.compact
    def __call__(self, x):
        def unit(x, size, stride):
            x = nn.Conv(4, (size, size), stride, size // 2)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(unit(x, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        x = nn.relu(unit(x, 1, 2) + unit(nn.relu(unit(x, 3, 2)), 3, 1))
        return nn.Dense(3)(x.mean((1, 2))) if self.head else x


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm()(nn.Conv(8, (4, 4), 4, "VALID")(x))
        y = nn.LayerNorm()(nn.Conv(8, (7, 7), feature_group_count=8)(x))
        scale = self.param("scale", nn.initializers.ones, (8,))
        return nn.softmax(x + scale * nn.Dense(8)(nn.gelu(nn.Dense(16)(y))))


class SuperResolution(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.PReLU()(nn.Conv(8, (3, 3), padding="REFLECT")(unshuffled(x)))
        y = jnp.pad(y, ((0, 0), (2, 2), (2, 2), (0, 0)), "edge")
        y = nn.Conv(48, (3, 3), padding="VALID", kernel_dilation=2)(y)
        return shuffled(shuffled(y)) + resized(x, 2, "cubic")


class WindowAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3))(x)
        batch, height, width, channels = x.shape
        cells = x.reshape(batch, height // 4, 4, width // 4, 4, channels).swapaxes(2, 3)
        attended = nn.MultiHeadAttention(2)(cells.reshape(-1, 16, channels))
        return x + attended.reshape(cells.shape).swapaxes(2, 3).reshape(x.shape)


class Volume(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.avg_pool(nn.Conv(2, (3, 1, 3))(x), (3, 3, 3), (2, 2, 2), "SAME", False)
        return nn.ConvTranspose(1, (3, 3, 3), (2, 2, 2))(nn.tanh(y))


class Causal(nn.Module):
    @nn.compact
    def __call__(self, x):
        for dilation in (1, 2, 4):
            gate, value = jnp.split(
                nn.Conv(6, (2,), padding="CAUSAL", kernel_dilation=dilation)(x), 2, -1
            )
            x = x + nn.sigmoid(gate) * nn.tanh(value)
        return x


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Conv(3, (3, 3))(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(
            nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return layers()(x, None)[0]


class SegNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        values, indices = tp.max_pool_with_indices(nn.Conv(3, (3, 3))(x), (2, 2))
        return nn.Conv(2, (3, 3))(tp.max_unpool(nn.Conv(3, (3, 3))(values), indices, x.shape[1:3]))


class SqueezeExcite(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.InstanceNorm()(nn.Conv(4, (3, 3))(x))
        gate = nn.sigmoid(nn.Dense(4)(nn.relu(x).mean((1, 2), keepdims=True)))
        return nn.Conv(2, (3, 3))(x * gate)


class Decoder(nn.Module):
    """Shaped like the decoder of a latent diffusion model, without its attention."""

    @nn.compact
    def __call__(self, x):
        def unit(x):
            return nn.Conv(4, (3, 3))(nn.swish(nn.GroupNorm(2)(x)))

        x = nn.Conv(4, (3, 3))(x)
        return unit(resized(x + unit(unit(x)), 2, "nearest"))


UPSAMPLINGS = ("transposed", "repeat", "shuffle", "nearest", "linear", "cubic")
# Each with an input's shape and a tile's.
ZOO = {
    **{f"U-Net, {kind}": (UNet(kind), (1, 72, 60, 3), (54, 56)) for kind in UPSAMPLINGS},
    "valid U-Net": (UNet("transposed", "VALID"), (1, 62, 54, 1), (40, 36)),
    "ResNet": (ResNet(), (2, 101, 90, 3), (64, 70)),
    "ResNet with its head": (ResNet(head=True), (2, 101, 90, 3), (64, 70)),
    "ConvNeXt": (ConvNeXt(), (1, 61, 50, 3), (40, 40)),
    "super-resolution": (SuperResolution(), (1, 30, 44, 3), (20, 24)),
    "window attention": (WindowAttention(), (2, 28, 32, 3), (16, 20)),
    "volume": (Volume(), (1, 17, 12, 19, 1), (12, 10, 14)),
    "causal": (Causal(), (2, 100, 3), (16,)),
    "scan over layers": (Scanned(), (1, 21, 30, 3), (12, 16)),
    "SegNet": (SegNet(), (1, 30, 25, 2), (18, 18)),
    "squeeze and excite": (SqueezeExcite(), (2, 23, 30, 3), (12, 16)),
    "decoder": (Decoder(), (1, 23, 20, 2), (14, 14)),
}
