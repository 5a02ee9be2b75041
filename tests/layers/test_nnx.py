import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback, working_memory
from tilepool.nnx import AvgPool, MaxPool, TileSubnet

X = noise(2, 12, 18, 2)
independent = pytest.mark.parametrize("stitch", [tp.Blend(0), tp.Concat()], ids=["blend", "concat"])


def network(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Conv(2, 3, (3, 3), rngs=rngs),
        nnx.BatchNorm(3, momentum=0.9, rngs=rngs),
        nnx.Dropout(0.5, broadcast_dims=(1, 2), rngs=rngs),
        MaxPool((2, 2)),
        nnx.ConvTranspose(3, 2, (2, 2), 2, rngs=rngs),
    )


def values(module):
    return jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngKey)))


def test_training_under_exact_equals_the_untiled_steps():
    @nnx.jit
    def step(model, optimiser):
        optimiser.update(model, nnx.grad(lambda model: jnp.sin(model(X)).mean())(model))

    models = TileSubnet(network(), (8, 8)), network()
    for model in models:
        optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(2):
            step(model, optimiser)
    assert_close(*map(values, models))


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.down = nnx.Conv(2, 4, (3, 3), 2, padding="REFLECT", rngs=rngs)
        self.norm = nnx.GroupNorm(4, 2, rngs=rngs)
        self.out = nnx.Linear(6, 1, rngs=rngs)

    def __call__(self, x):
        coarse = nnx.gelu(self.norm(self.down(x)))
        up = jax.image.resize(coarse, (*x.shape[:-1], 4), "bilinear")
        return self.out(jnp.concatenate([x, up], -1))


def test_a_u_net_equals_its_untiled_self():
    graph, state = nnx.split(UNet(nnx.Rngs(0)))

    def run(wrap):
        return value_and_pullback(lambda state, x: wrap(nnx.merge(graph, state))(x), state, X)

    assert_close(run(lambda net: TileSubnet(net, (10, 10))), run(lambda net: net), 1e-4)


def test_a_module_in_evaluation_works_directly_and_shows_its_new_weights():
    model = network()
    model.eval()
    tiled = tp.tile_subnet(model, (8, 8))
    tiled(X)
    nnx.update(model, nnx.state(network(1), nnx.Param))
    assert_close(tiled(X), model(X))
    wrappers = lambda model: tp.tile_subnet(model, (8, 8)), lambda model: model
    assert_close(
        *(nnx.grad(lambda m, wrap=wrap: wrap(m)(X).sum())(model) for wrap in wrappers), 1e-4
    )


@pytest.mark.parametrize("stitch", [tp.Blend(0), tp.Concat(), tp.Exact(0, 1)])
def test_dropout_differs_between_tiles_and_between_calls(stitch):
    own = nnx.Dropout(0.5, rng_collection="mask", rngs=nnx.Rngs(mask=0))
    layer, given, rngs = (
        TileSubnet(own, (64,), stitch),
        TileSubnet(nnx.Dropout(0.5), (64,), stitch),
        nnx.Rngs(1),
    )
    direct = tp.tile_subnet(nnx.Dropout(0.5), (64,), stitch)
    x = jnp.ones(256)
    masks = [y for _ in range(2) for y in (layer(x), given(x, rngs=rngs), direct(x, rngs=rngs))]
    assert len(np.unique(np.reshape(masks, (24, 64)), axis=0)) == 24


class Noise(nnx.Module):
    def __call__(self, x, rngs):
        return x + rngs.normal(x.shape[-1:])


def test_a_sequential_passes_a_tiled_layer_what_it_would_pass_the_bare_one():
    def run(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(wrap(nnx.Linear(2, 2, rngs=rngs)), wrap(Noise()), Noise())
        return nnx.jit(lambda model, rngs: model(X, rngs=rngs))(model, rngs), values(rngs)

    assert_close(run(lambda layer: TileSubnet(layer, (6, 6))), run(lambda layer: layer))


def test_the_signature_leaves_out_the_origin_that_the_layer_supplies():
    layer = TileSubnet(lambda x, origin, rngs: x, (4,), tp.Concat(), pass_origin=True)
    assert str(inspect.signature(layer)) == "(x, rngs)"
    assert "tile_shape" in inspect.signature(TileSubnet.__init__).parameters


@pytest.mark.parametrize("wrap", [TileSubnet, tp.tile_subnet])
def test_positional_rngs_differ_between_tiles_and_between_calls(wrap):
    tiled, rngs = wrap(Noise(), (4,), tp.Concat()), nnx.Rngs(0)
    assert len(np.unique([tiled(jnp.zeros(8), rngs) for _ in range(2)])) == 16


def test_a_module_among_the_arguments_is_updated_and_not_frozen():
    def run(wrap):
        norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        layer = wrap(lambda x, others: others["norm"](x))
        gradient = nnx.jit(nnx.grad(lambda norm: jnp.sin(layer(X, {"norm": norm})).mean()))(norm)
        return jax.tree.leaves(gradient), values(norm)

    assert_close(run(lambda fn: TileSubnet(fn, (6, 6), frozen=True)), run(lambda fn: fn))


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Concat()])
def test_a_layer_in_evaluation_can_be_closed_over_by_jit(stitch):
    rngs = nnx.Rngs(0)
    subnet = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    tiled = TileSubnet(subnet, (6, 6), stitch)
    tiled.eval()
    assert_close(jax.jit(lambda x: tiled(x))(X), subnet(X))


def weight_norm(features=3):
    rngs = nnx.Rngs(0)
    return nnx.WeightNorm(nnx.Linear(2, features, rngs=rngs), rngs=rngs)


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend()])
def test_weights_that_change_in_place_change_as_they_do_untiled(stitch):
    call = nnx.jit(lambda model: model(X))
    models = TileSubnet(weight_norm(), (6, 6), stitch, tiles_per_step=5), weight_norm()
    assert_close(*map(call, models))
    assert_close(*map(values, models), 0)


def test_weights_that_change_in_place_are_not_stored_for_each_tile():
    graph, state = nnx.split(TileSubnet(weight_norm(1000), (1,), tp.Concat(), tiles_per_step=1))

    def new_state(state, x):
        model = nnx.merge(graph, state)
        return model(x), nnx.state(model)

    assert working_memory(new_state, state, noise(500, 2)) < 500 * 1000


@independent
def test_batch_norm_is_per_tile_and_its_averages_move_once(stitch):
    norm = nnx.BatchNorm(2, momentum=0.9, rngs=nnx.Rngs(0))
    y = TileSubnet(norm, (6, 6), stitch)(X)
    assert_close(y, jax.nn.standardize(X.reshape(2, 2, 6, 3, 6, 2), (0, 2, 4)).reshape(X.shape))
    assert_close(norm.mean[...], 0.1 * X.mean((0, 1, 2)))


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend()])
def test_a_module_in_training_is_pointed_to_the_layer_and_left_intact(stitch):
    model = network()
    with pytest.raises(Exception, match="TileSubnet"):
        tp.tile_subnet(model, (8, 8), stitch)(X)
    with pytest.raises(Exception, match="TileSubnet"):
        tp.tile_subnet(lambda tile, model: model(tile), (8, 8), stitch)(X, model)
    assert_close(values(model), values(network()), 0)


def test_frozen_stops_gradients_to_the_weights_alone():
    model = TileSubnet(network(), (8, 8), frozen=True)
    weights, image = nnx.grad(lambda model, x: jnp.sin(model(x)).sum(), argnums=(0, 1))(
        model, jnp.asarray(X)
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves(weights))
    assert image.any()


def test_weights_of_the_bare_net_load_and_settings_round_trip():
    bare, original = network(1), TileSubnet(network(), [8, 8], tp.Exact(align=2))
    model = TileSubnet.from_config(json.loads(json.dumps(original.get_config())), subnet=network())
    nnx.update(model.subnet, nnx.to_pure_dict(nnx.state(bare)))
    assert model.stitch == original.stitch
    assert_close(model(X), bare(X))
    pool = AvgPool.from_config(AvgPool([3, 3], 2, "same").get_config())
    assert_close(nnx.jit(lambda pool: pool(X))(pool), tp.avg_pool(X, (3, 3), 2, "SAME"))


def test_mirrored_takes_streams_and_is_refused_where_it_would_hide_weights():
    x, dropout = noise(6, 6, 2), nnx.Dropout(0.5)
    flips, rngs = tp.mirrored(lambda x, rngs: dropout(x, rngs=rngs), 0), nnx.Rngs(0)
    assert (flips(x, rngs) != flips(x, rngs)).any()
    with pytest.raises(TypeError, match="mirror the call"):
        TileSubnet(tp.mirrored(nnx.Conv(2, 2, (1, 1), rngs=rngs), 0), (4, 4))(x)
