"""Layers for arrays of shape (batch, *lengths, 2), in any rank. Each keeps that form."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tilepool as tp
from tests.helpers import convolve, noise
from tests.tiling.any_rank import (
    each,
    padded,
    repeated,
    resized_to,
    rows,
    sliced,
    space,
    tokens,
    whole_blocks,
)
from tests.tiling.zoo import resized

KEY = jax.random.key(0)


def skip_around(x):
    inner = repeated(convolve(tp.avg_pool(x, each(x, 3), 2, "SAME")), 2)
    return x + inner[tuple(map(slice, x.shape))]


# In each of these, every output depends on all that it reads, so the Jacobian shows the halo.
DENSE = {
    "convolution": convolve,
    "tanh": jnp.tanh,
    "strided": functools.partial(convolve, size=4, stride=2),
    "stride of 3": functools.partial(convolve, size=3, stride=3, padding=(1, 1)),
    "dilated": functools.partial(convolve, size=3, rhs_dilation=2),
    "causal": functools.partial(convolve, size=3, padding=(2, 0)),
    "transposed": functools.partial(convolve, size=3, padding=(1, 2), lhs_dilation=2),
    "in blocks": functools.partial(convolve, size=3, padding=(2, 2), lhs_dilation=3),
    "reflected": lambda x: convolve(padded(x, "reflect", 2, 2), 5, padding="VALID"),
    "Flax's mean": lambda x: nn.avg_pool(x, each(x, 3), each(x, 2), "SAME", False),
    "partial mean": lambda x: tp.avg_pool(x, each(x, 3), 2, 1, remainder="partial"),
    "blur": lambda x: tp.blur_pool(x, each(x, 3), 2),
    "repeat": lambda x: repeated(x, 2),
    "linear": lambda x: resized(x, 2, "linear"),
    "cubic": lambda x: resized(x, 2, "cubic"),
    "skip": skip_around,
}


def aligned_corners(x):
    places = jnp.linspace(0, x.shape[1] - 1, 2 * x.shape[1] - 3)
    below = jnp.minimum(places.astype(int), x.shape[1] - 2)
    share = rows(x, places - below)
    return x.take(below, 1) * (1 - share) + x.take(below + 1, 1) * share


def frames(x):
    return x[:, 3 * jnp.arange((x.shape[1] - 5) // 3)[:, None] + jnp.arange(5)]


def overlap_added(x):
    places = 2 * np.arange(x.shape[1])[:, None] + np.arange(3)
    total = jnp.zeros((len(x), 2 * x.shape[1] + 1, *x.shape[2:]))
    return total.at[:, places].add(jnp.stack([x, jnp.sin(x), 2 * x], 2))


def warped(x, mode="nearest"):
    """By a fixed field that varies along every axis."""
    grids = jnp.meshgrid(*(jnp.arange(n, dtype=float) for n in x.shape[1:-1]), indexing="ij")
    moved = [grid + 1.3 * jnp.sin(sum(grids) / 3) for grid in grids]
    warp = functools.partial(
        jax.scipy.ndimage.map_coordinates, coordinates=moved, order=1, mode=mode
    )
    return jax.vmap(jax.vmap(warp, -1, -1))(x)


def shifted_windows(x):
    x = whole_blocks(x, 4)
    cells = jnp.roll(x, -2, 1).reshape(len(x), -1, 4, *x.shape[2:])
    last = rows(x, jnp.arange(x.shape[1]) >= x.shape[1] - 2).reshape(-1, 4, *[1] * (x.ndim - 2))
    scores = jnp.where(
        last[:, :, None] == last[:, None], cells[:, :, :, None] * cells[:, :, None], -9
    )
    return jnp.roll((nn.softmax(scores, 3) * cells[:, :, None]).sum(3).reshape(x.shape), 2, 1)


def to_a_multiple(x):
    wide = jnp.pad(x, [(0, 0), *((0, -x.shape[axis] % 8) for axis in space(x)), (0, 0)])
    return skip_around(wide)[tuple(map(slice, x.shape))]


def matrices(x):
    return x[..., :, None] * x[..., None, :] + 3 * jnp.eye(2)


def gradient_of(layer):
    return jax.grad(lambda x: jnp.sin(layer(x)).sum())


def unpooled(x):
    values, indices = tp.max_pool_with_indices(x, each(x, 3), 2, 1)
    return tp.max_unpool(convolve(values), indices, x.shape[1:-1])


def with_backward(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, cotangent: (backward(cotangent, x),))
    return lambda x: convolve(identity(convolve(x)))


straight_through = jax.custom_jvp(jnp.sign)
straight_through.defjvps(lambda tangent, *_: tangent)

# These tile with nothing stored.
LOCAL = {
    **DENSE,
    "valid": functools.partial(convolve, size=4, padding="VALID"),
    "cropping": functools.partial(convolve, size=3, padding=(1, -1)),
    "edge": lambda x: padded(x, "edge"),
    "symmetric": lambda x: padded(x, "symmetric", 3, 0),
    "crop and pad": lambda x: padded(sliced(x, 2, -3), "constant"),
    "every other": lambda x: sliced(x, 1, None, 2),
    "difference": lambda x: x[:, 1:] - x[:, :-1],
    "led by ones": lambda x: jnp.concatenate([jnp.ones_like(x[:, :2]), x], 1),
    "shifted sum": lambda x: tp.sum_pool(x, each(x, 3), 2, remainder="shift"),
    "centred sum": lambda x: tp.sum_pool(x, each(x, 4), 3, remainder="center"),
    "cropped sum": lambda x: tp.sum_pool(x, each(x, 3), 2, each(x, (1, -2)), remainder="partial"),
    "dilated norm": lambda x: tp.lp_pool(x, each(x, 2), 1, 3, dilation=3),
    "median": lambda x: tp.median_pool(x, 2, 1, axes=1, where=x > -9),
    "mode": lambda x: tp.mode_pool(x, each(x, 3), 2, 1),
    "even blur": lambda x: tp.blur_pool(x, 4, 3, axes=1),
    "reducer": lambda x: tp.pool(jnp.var, x, each(x, 3), 2, "SAME", where=x > -9),
    "indices": lambda x: tp.max_pool_with_indices(x, each(x, 2))[1] * 0.01,
    "unpooled": unpooled,
    "drawn": lambda x: tp.stochastic_pool(x, each(x, 2), key=KEY),
    "fractional": lambda x: tp.fractional_max_pool(x, 2, x.shape[1] * 2 // 3, key=KEY, axes=1),
    "many bins": lambda x: tp.adaptive_max_pool(x, x.shape[1] * 3 // 4, axes=1),
    "nearest": lambda x: resized(x, 3, "nearest"),
    "nearest, with ties": lambda x: resized(whole_blocks(x, 2), 0.5, "nearest"),
    "antialiased": lambda x: resized(x, 0.45, "linear"),
    "area": lambda x: resized(resized(x, 0.3, "area"), 2.7, "area"),
    "odd ratio": lambda x: resized_to(x, [2 * n + 1 for n in x.shape[1:-1]], "lanczos3"),
    "edges repeated": lambda x: resized_to(
        x, [n + 7 for n in x.shape[1:-1]], "cubic-pytorch", antialias=False
    ),
    "translated": lambda x: jax.image.scale_and_translate(
        x, x.shape, (1,), jnp.array([1.2]), jnp.array([-2.5]), "cubic"
    ),
    "aligned corners": aligned_corners,
    "frames": lambda x: jnp.fft.rfft(frames(x), axis=2).real.sum(2),
    "overlap and add": overlap_added,
    "warp": warped,
    "periodic warp": functools.partial(warped, mode="wrap"),
    "out of range": lambda x: x.at[:, jnp.arange(x.shape[1]) + 2].get(mode="fill", fill_value=3),
    "blocks": lambda x: (
        whole_blocks(x, 3)
        .reshape(len(x), -1, 3, *[n // 3 * 3 for n in x.shape[2:-1]], 2)[:, :, ::-1]
        .cumsum(2)
        .mean(2)
    ),
    "flattened": lambda x: jnp.sin(tokens(x) @ noise(2, 2)).reshape(x.shape),
    "shifted windows": shifted_windows,
    "coordinates": lambda x: x + jnp.sin(rows(x, jnp.arange(x.shape[1]))),
    "flat coordinates": lambda x: x * jnp.cos(jnp.arange(x.size).reshape(x.shape)),
    "size": lambda x: x * 20 / x.shape[1],
    "to a multiple": to_a_multiple,
    "dropout": lambda x: nn.Dropout(0.3, deterministic=False).apply({}, x, rngs={"dropout": KEY}),
    "read past the end": lambda x: x[:, jnp.arange(x.shape[1]) + 2],
    "bytes of noise": lambda x: x + jax.random.bits(KEY, x.shape, np.uint8) / 99,
    "noise for each example": lambda x: (
        x + jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(jax.random.split(KEY, len(x)))
    ),
    "wrap": lambda x: convolve(padded(convolve(padded(x, "wrap", 1, 1), padding="VALID"), "wrap")),
    "roll": lambda x: x * jnp.roll(convolve(x), 3, space(x)),
    "roll by indices": lambda x: x * convolve(x).take((jnp.arange(x.shape[1]) + 1) % x.shape[1], 1),
    "flip": lambda x: x + convolve(jnp.flip(x, space(x))),
    "interior set": lambda x: x.at[:, 1:-1].set(x[:, 2:] - x[:, :-2]),
    "border marked": lambda x: x.at[:, 0].set(0).at[:, -1].add(1),
    "every other set": lambda x: x.at[:, ::2].multiply(2),
    "updated slice": lambda x: lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(x, 1, 5, 1), 2, 1
    ),
    "jnp.gradient": lambda x: jnp.gradient(x, axis=1),
    "joined": lambda x: jnp.concatenate([convolve(x), jnp.sin(x)], 1),
    "halves": lambda x: jnp.subtract(*jnp.split(whole_blocks(x, 2), 2, 1)),
    "channel update": lambda x: x.at[..., 0].add(x[..., 1]).T.T[..., ::-1],
    "argsort": lambda x: jnp.take_along_axis(x, jnp.argsort(x), -1),
    "put along": lambda x: jnp.put_along_axis(x, x.argmax(-1, keepdims=True), 0, -1, inplace=False),
    "solve": lambda x: jnp.linalg.solve(matrices(x), x[..., None])[..., 0],
    "eigenvalues": lambda x: jnp.linalg.eigvalsh(matrices(x)),
    "interp": lambda x: jnp.interp(x, jnp.arange(-2.0, 3), noise(5)),
    "special": lambda x: jnp.sinc(x) + jnp.polyval(noise(3), x),
    "composite": lambda x: x * lax.composite(convolve, "test.convolve")(lax.stop_gradient(x)),
    "loop": lambda x: lax.fori_loop(0, 2, lambda _, x: convolve(x), x),
    "checkpoint": jax.checkpoint(jax.jit(lambda x: nn.relu(convolve(x)))),
    "renormalised": lambda x: x / convolve(jnp.ones_like(x) * 1.5, padding=(1, 1)).clip(1),
    "wider backward": with_backward(lambda cotangent, x: convolve(cotangent * x, 5)),
    "straight through": lambda x: straight_through(convolve(x)),
    "gradient of a convolution": gradient_of(functools.partial(convolve, stride=2)),
    "gradient of Flax's max": gradient_of(lambda x: nn.max_pool(x, each(x, 3), each(x, 2), "SAME")),
    "gradient of max_pool": gradient_of(lambda x: tp.max_pool(x, each(x, 3), 2, 1)),
    "gradient of avg_pool": gradient_of(lambda x: tp.avg_pool(x, each(x, 2))),
    "gradient of a wide max": gradient_of(lambda x: nn.max_pool(x, each(x, 5), padding="SAME")),
    "gradient of a slice": gradient_of(lambda x: sliced(x, None, None, 2)),
    "gradient of a resize": gradient_of(lambda x: resized(x, 1.5, "linear")),
    "gradient of blur_pool": gradient_of(lambda x: tp.blur_pool(x, each(x, 4), 2)),
    "gradient of a shifted median": gradient_of(
        lambda x: tp.median_pool(x, each(x, 3), 2, remainder="shift")
    ),
    "gradient of a draw": gradient_of(lambda x: tp.stochastic_pool(x, each(x, 2), key=KEY)),
    "tangent of a pool": lambda x: jax.jvp(lambda x: tp.lp_pool(x, each(x, 3), 2), (x,), (x * x,))[
        1
    ],
    "wide edge": lambda x: padded(x, "edge", 0, min(x.shape[1:-1]) // 8 + 9),
    "wrap by a grid of indices": lambda x: x[
        :, *jnp.ix_(*(jnp.arange(-1, n + 1) % n for n in x.shape[1:-1]))
    ],
    "key for each pixel": lambda x: (
        x + jax.random.key_data(jax.random.split(KEY, x.shape[:-1])) % 3
    ),
    "summed coordinates": lambda x: x + jnp.sin(jnp.ones(x.shape).cumsum(1)),
}


def binned(x):
    labels = (x[..., 0] > 0) + (x[..., 1] > 1).astype(int)
    return x * jnp.zeros(3).at[labels].add(x[..., 1])[labels][..., None] / labels.size


def across_channels(x):
    scores = jnp.einsum("bnc,bnd->bcd", tokens(x), tokens(convolve(x))) / x.size
    return (tokens(x) @ nn.softmax(scores)).reshape(x.shape)


def bins_by_a_reshape(x):
    return x.reshape(len(x), 2, -1, *x.shape[2:]).mean(range(2, x.ndim + 1))


def weight_gradient(x):
    conv = nn.Conv(2, each(x, 3), 2, use_bias=False)
    return gradient_of(lambda w: conv.apply({"params": {"kernel": w}}, x))(noise(*each(x, 3), 2, 2))


def with_indices(x, window_shape):
    values, indices = tp.max_pool_with_indices(x, window_shape, where=x < 2.5)
    return jnp.sin(values).mean() + jnp.sin(indices).mean()


def spread(x, pooled):
    return x * resized_to(pooled, x.shape[1:-1], "linear")


# These sum over the image, and store nothing else.
SUMMING = {
    "mean": lambda x: x - x.mean(space(x), keepdims=True),
    "mean of rows": lambda x: x - convolve(x).mean(1, keepdims=True),
    "standardised": lambda x: (x - x.mean()) / x.std(space(x), keepdims=True),
    "group norm": lambda x: nn.GroupNorm(1, use_bias=False, use_scale=False).apply({}, x),
    "counted": lambda x: x * 99 / jnp.ones(x.shape).sum(),
    "counted by a mask": lambda x: x * 99 / jnp.ones(x.size // 2).cumsum()[-1],
    "last running total": lambda x: x - x.cumsum(1)[:, -1:] / x.shape[1],
    "class token": lambda x: (
        x * jnp.tanh(jnp.concatenate([jnp.ones((len(x), 1, 2)), tokens(x)], 1)).mean()
    ),
    "first pixel": lambda x: x - sliced(convolve(x), 1),
    "cond": lambda x: lax.cond(x[(0,) * x.ndim] > 0, convolve, lambda x: jnp.log(x * 0 + 2), x),
    "softmax": lambda x: 99 * nn.softmax(convolve(x), space(x)),
    "whole window": lambda x: spread(x, tp.avg_pool(x, x.shape[1:-1])),
    "whole window of Flax's": lambda x: (
        x - nn.max_pool(jnp.round(x), x.shape[1:-1]) * nn.max_pool(x, x.shape[1:-1])
    ),
    "whole window with indices": lambda x: x * with_indices(x, x.shape[1:-1]),
    "whole columns with indices": lambda x: (
        x * with_indices(jnp.round(x), (x.shape[1], *each(x, 3)[1:]))
    ),
    "whole masked window": lambda x: x - tp.min_pool(x, x.shape[1:-1], where=x > -1),
    "whole Lp window": lambda x: x / tp.lp_pool(x, x.shape[1:-1], p=3),
    "bins by a reshape": lambda x: x * bins_by_a_reshape(whole_blocks(x, 2)).prod(),
    "lax.reduce": lambda x: x * lax.reduce(x, 0.0, lambda a, b: a + b, range(x.ndim)) / x.size,
    "gradient of top_k": lambda x: x + gradient_of(lambda x: lax.top_k(x.ravel(), 5)[0])(x),
    "gradient of weights": lambda x: x * weight_gradient(x).sum() / x.size,
    "few bins": lambda x: x * tp.adaptive_avg_pool(x, each(x, 3)).max(),
    "einsum": across_channels,
    "vdot": lambda x: x * jnp.vdot(x, convolve(x)) / x.size,
    "added into a table": binned,
    "multiplied into a table": lambda x: (
        x * jnp.ones(2).at[(x > 0).astype(int)].multiply(lax.stop_gradient(jnp.sign(x)))[0]
    ),
    "bincount": lambda x: x * jnp.bincount((x > 0).astype(int).ravel(), length=2) / x.size,
    "histogram": lambda x: x * jnp.histogram(x, 3, (-1, 1))[0][1] / x.size,
    "segment maximum": lambda x: x * jax.ops.segment_max(x.ravel(), (x > 0).astype(int).ravel(), 2),
    "tied segments": lambda x: (
        x * jnp.ones(3).at[(x > 0).astype(int)].max(x.clip(-0.5, 0.5) + 0.5).sum()
    ),
    "complex maximum": lambda x: x * lax.stop_gradient(jnp.round(x) + 1j * x).max().imag,
    "argmax": lambda x: x + jnp.round(x).argmax() / x.size,
    "top_k": lambda x: (
        x * (top := lax.top_k(tokens(x)[..., 0], 3))[0].sum() + top[1].sum() / x.size
    ),
    "mean in a branch": lambda x: lax.cond(x.max() > 0, lambda: x - x.mean(), lambda: jnp.log(-x)),
    "mean in a reducer": lambda x: tp.pool(
        lambda v, axis: abs(v - x.mean()).sum(axis), x, each(x, 2)
    ),
}


def attention(x):
    keys = tokens(tp.avg_pool(convolve(x), each(x, 2)))
    return (nn.softmax(tokens(x) @ keys.mT) @ keys).reshape(x.shape)


def recurrent(x):
    steps = jnp.moveaxis(x, 1, 0)
    return jnp.moveaxis(lax.scan(lambda c, v: (c / 2 + v,) * 2, steps[0], steps)[1], 0, 1)


# These store what they mix. Each comes with the start of its refusal, if that does not fit.
GLOBAL = {
    "attention": (attention, "dot_general at .* needs all of axis"),
    "fft": (lambda x: jnp.fft.fft(x, axis=1, norm="ortho").real, "fft at .* needs all of axis 1"),
    "cumsum": (lambda x: x.cumsum(1) / 9, "cumsum at .* needs all of axis 1"),
    "percentile": (lambda x: x - jnp.percentile(x, 25), "sort in percentile at"),
    "recurrence": (recurrent, "scan at .* is not known to be local"),
    "moving warp": (lambda x: jnp.take_along_axis(x, (9 * abs(x)).astype(int) % 7, 1), "gather in"),
    "clipped gradient": (
        with_backward(lambda g, x: g.clip(-0.1, 0.1)),
        "For the gradient, the custom",
    ),
    "offset gradient": (with_backward(lambda g, x: g + 0.1 * x), "For the gradient, the custom"),
    "centred gradient": (with_backward(lambda g, x: g - g.mean()), "For the gradient, the custom"),
    "gamma": (lambda x: x * jax.random.beta(KEY, 2.0, 2.0, x.shape), "random_gamma in"),
    "8-bit gradient": (
        with_backward(lambda g, x: lax.reduce_precision(g, 4, 1)),
        "For the gradient, the custom",
    ),
    "rounded gradient": (
        with_backward(lambda g, x: (4 * g).astype(int) / 4),
        "For the gradient, the custom",
    ),
}
EVERY_LAYER = {**LOCAL, **SUMMING, **{name: layer for name, (layer, _) in GLOBAL.items()}}
