"""What the tests of streams share."""

import jax
import jax.numpy as jnp
import numpy as np

import tilepool as tp
from tests.helpers import convolve, noise

X = noise(70, 90, 2)


def stream(fn, source, out, tile_shape=(16, 20), *args, **options):
    return tp.stream(fn, source, out, tile_shape, *args, **{"progress": False, **options})


class Store:
    """A chunked array that records what is done to it."""

    def __init__(self, data, chunks=(8, 8, 2), fault=None):
        self.data, self.chunks, self.shape, self.dtype = data, chunks, data.shape, data.dtype
        self.touched, self.regions, self.fault = np.zeros(data.shape, int), [], fault

    def _record(self, region):
        self.touched[region] += 1
        self.regions.append(region)
        if self.fault and len(self.regions) == 3:
            raise self.fault


class Source(Store):
    def __getitem__(self, region):
        self._record(region)
        return self.data[region]


class Sink(Store):
    def __setitem__(self, region, values):
        self._record(region)
        self.data[region] = values


class Written(Sink):
    """Its reads are not recorded."""

    def __getitem__(self, region):
        return self.data[region]


def normalised(x):
    """Three stages, whose wide values are worth storing."""
    x = x[None].repeat(8, -1)
    for seed in range(2):
        x = convolve(convolve(x, seed=seed), seed=seed + 2)
        x = jnp.tanh((x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True))
    return convolve(x)[0, ..., :2]


def on_one_device():
    """Each further device compiles the steps again."""
    return jax.default_device(jax.local_devices()[0])
