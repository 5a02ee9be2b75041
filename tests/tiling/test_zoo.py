import math

import equinox as eqx
import jax
import pytest

import tilepool as tp
from tests.helpers import assert_close, noise, random_variables, value_and_pullback
from tests.tiling.zoo import ZOO


@pytest.mark.parametrize("name", ZOO)
def test_linen_networks_equal_their_untiled_selves(name):
    module, shape, tile_shape = ZOO[name]
    x = noise(*shape)
    variables = random_variables(module, x)

    def tiled(variables, x):
        return tp.tile_subnet(lambda tile: module.apply(variables, tile), tile_shape)(x)

    plan = tp.plan_tiles(lambda tile: module.apply(variables, tile), x, tile_shape)
    assert math.prod(plan.grid_shape) > 1
    actual, expected = (value_and_pullback(fn, variables, x) for fn in (tiled, module.apply))
    assert_close(actual, expected, 1e-4)


def equinox_unet(keys):
    return [
        eqx.nn.Conv2d(3, 4, 3, padding=1, padding_mode="REFLECT", key=keys[0]),
        eqx.nn.MaxPool2d(3, 2, 1, use_ceil=False),
        eqx.nn.Conv2d(4, 4, 3, padding="SAME", groups=2, key=keys[1]),
        eqx.nn.AvgPool2d(2, 1),
        eqx.nn.ConvTranspose2d(4, 2, 3, 2, padding=1, output_padding=1, key=keys[2]),
    ]


def equinox_normalised(keys):
    return [eqx.nn.Conv2d(3, 4, 3, key=keys[0]), eqx.nn.GroupNorm(2, 4), eqx.nn.GroupNorm(4, 4)]


@pytest.mark.parametrize("layers", [equinox_unet, equinox_normalised])
def test_equinox_modules_need_no_adapter(layers):
    model, x = (
        eqx.nn.Sequential(layers(jax.random.split(jax.random.key(0), 3))),
        noise(2, 3, 31, 40),
    )
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def untiled(params, x):
        return jax.vmap(eqx.combine(params, static))(x)

    def tiled(params, x):
        return jax.vmap(tp.tile_subnet(eqx.combine(params, static), (20, 20), axes=(1, 2)))(x)

    assert_close(value_and_pullback(tiled, params, x), value_and_pullback(untiled, params, x), 1e-4)
