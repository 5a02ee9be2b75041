import json
import subprocess
import sys

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback
from tilepool.linen import AvgPool, MaxPool, TileSubnet

X, KEY = noise(2, 12, 18, 2), jax.random.key(0)
independent = pytest.mark.parametrize("stitch", [tp.Blend(0), tp.Concat()], ids=["blend", "concat"])


class Net(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(3, (3, 3), dtype=self.dtype, param_dtype=self.dtype)(x)
        x = nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype)(x)
        return nn.Dropout(0.5, (1, 2), not train)(x)


def tiled(subnet):
    return TileSubnet(subnet, (6, 8))


def inline(wrap):
    class Inline(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(wrap(nn.Sequential([nn.Conv(2, (3, 3)), nn.tanh, Net()]))(x))

    return Inline()


def in_setup(wrap):
    class Parent(nn.Module):
        def setup(self):
            self.net = wrap(Net())

        def __call__(self, x):
            return self.net(x) + self.net(2 * x)

    return Parent()


def transformed(transform):
    def build(wrap):
        class Inner(nn.Module):
            @nn.compact
            def __call__(self, x):
                return wrap(nn.Conv(2, (3, 3)))(x)

        return transform(Inner)()

    return build


PLACES = {
    "at the top": lambda wrap: wrap(Net()),
    "around a sequence": lambda wrap: wrap(nn.Sequential([nn.Conv(2, (3, 3)), Net()])),
    "inline": inline,
    "in setup": in_setup,
    "under jit and remat": transformed(lambda module: nn.jit(nn.remat(module))),
    "under vmap": transformed(
        lambda m: nn.vmap(m, variable_axes={"params": 0}, split_rngs={"params": True})
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_variables_results_and_gradients_are_the_bare_subnets(place):
    bare, wrapped = PLACES[place](lambda subnet: subnet), PLACES[place](tiled)
    variables = jax.jit(bare.init)(KEY, X)
    assert jax.tree.map(jnp.shape, jax.jit(wrapped.init)(KEY, X)) == jax.tree.map(
        jnp.shape, variables
    )
    assert_close(*(value_and_pullback(m.apply, variables, X) for m in (wrapped, bare)), 1e-4)


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Exact(1, 1), tp.Blend(), tp.Concat()])
def test_init_draws_the_bare_subnets_weights(stitch):
    assert_close(TileSubnet(Net(), (6, 8), stitch).init(KEY, X, True), Net().init(KEY, X, True))


def test_training_under_exact_equals_the_untiled_steps():
    def train(model):
        variables, optimiser = Net().init(KEY, X), optax.sgd(0.1)

        def loss(params, stats, key):
            y, updates = model.apply(
                {**stats, "params": params}, X, True, rngs={"dropout": key}, mutable="batch_stats"
            )
            return jnp.sin(y).mean(), updates

        @jax.jit
        def step(params, stats, key):
            gradients, stats = jax.grad(loss, has_aux=True)(params, stats, key)
            return optax.apply_updates(
                params, optimiser.update(gradients, optimiser.init(params))[0]
            ), stats

        state = variables["params"], {"batch_stats": variables["batch_stats"]}
        for i in range(2):
            state = step(*state, jax.random.PRNGKey(i))
        return state

    assert_close(train(tiled(Net())), train(Net()))


@independent
def test_dropout_differs_between_tiles_and_between_calls(stitch):
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = TileSubnet(nn.Dropout(0.5, deterministic=False), (64,), stitch)
            return jnp.stack([layer(x), layer(x)])

    masks = [
        Twice().apply({}, jnp.ones(256), rngs={"dropout": jax.random.PRNGKey(i)}) for i in range(2)
    ]
    assert len(np.unique(np.reshape(masks, (16, 64)), axis=0)) == 16


class Noisy(nn.Module):
    """Draws in a child's scope, unless it refuses its input's length first."""

    length: int | None = None

    @nn.compact
    def __call__(self, x):
        if self.length not in (None, len(x)):
            raise ValueError("Wrong length.")
        return nn.Dropout(0.5, (0,), False)(x)


def twice(layer):
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared = layer()
            return jnp.stack([shared(x), shared(x)])

    return Twice()


@pytest.mark.parametrize(
    ("stitch", "length"), [(tp.Concat(), None), (tp.Blend(0), None), (tp.Blend(0), 2)]
)
def test_a_nested_dropout_differs_between_calls_in_one_apply(stitch, length):
    model = twice(lambda: TileSubnet(Noisy(length), (2,), stitch, axes=0))
    y = jax.jit(model.apply)({}, jnp.ones((4, 64)), rngs={"dropout": KEY})
    assert len(np.unique(y[:, ::2].reshape(4, 64), axis=0)) == 4


def test_two_calls_under_exact_draw_as_the_bare_subnet_does():
    def run(model):
        x, rngs = jnp.ones((4, 64)), {"params": KEY, "dropout": KEY}
        return jax.jit(lambda: (model.init_with_output(rngs, x), model.apply({}, x, rngs=rngs)))()

    assert_close(run(twice(lambda: TileSubnet(Noisy(), (2,), axes=0))), run(twice(Noisy)))


def test_variables_tied_to_the_tiles_size_are_made_for_the_size_asked_for():
    class Positional(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x[::4] + self.param("table", nn.initializers.ones, x[::4].shape, x.dtype)

    model = TileSubnet(Positional(), (9,), tp.Blend(scale=0.25))
    y, variables = jax.eval_shape(model.init_with_output, KEY, jnp.ones(21))
    assert (y.shape, variables["params"]["table"].shape) == ((6,), (3,))


@independent
def test_batch_norm_is_per_tile_and_its_averages_move_once(stitch):
    model = TileSubnet(nn.BatchNorm(False, momentum=0.9), (6, 6), stitch, tiles_per_step=4)
    y, updated = model.apply(model.init(KEY, X), X, mutable=True)
    cells = X.reshape(2, 2, 6, 3, 6, 2)
    assert_close(y, jax.nn.standardize(cells, (0, 2, 4)).reshape(X.shape))
    expected = {
        "mean": 0.1 * X.mean((0, 1, 2)),
        "var": 0.9 + 0.1 * cells.var((0, 2, 4)).mean((0, 1)),
    }
    assert_close(updated["batch_stats"], expected)


def test_sown_values_come_back_whole_under_exact():
    variables = Net().init(KEY, X)
    actual, expected = (
        m.apply(variables, X, capture_intermediates=True)[1]["intermediates"]["Conv_0"]
        for m in (tiled(Net()), Net())
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend(), tp.Concat()])
@pytest.mark.parametrize(
    "hand_over", [lambda m: m, lambda m: lambda t: m(t)], ids=["as is", "in a lambda"]
)
@pytest.mark.parametrize(
    "layer",
    [lambda: nn.Dropout(0.5, deterministic=False), lambda: nn.BatchNorm(False)],
    ids=["dropout", "norm"],
)
def test_a_bound_module_in_training_is_pointed_to_the_layer(stitch, hand_over, layer):
    variables = layer().init(KEY, X)
    bound = layer().bind(
        variables, rngs={"dropout": KEY}, mutable=list(variables.keys() - {"params"}) or False
    )
    tiled = tp.tile_subnet(hand_over(bound), (6, 8), stitch)
    if stitch == tp.Exact() and not variables:
        assert_close(tiled(X), layer().apply({}, X, rngs={"dropout": KEY}))
    else:
        with pytest.raises(Exception, match="TileSubnet"):
            tiled(X)
    assert_close(dict(bound.variables), variables, 0)


def test_a_bound_module_in_evaluation_works_directly():
    bound = Net().bind(Net().init(KEY, X))
    assert_close(tp.tile_subnet(bound, (6, 8))(X), bound(X))


def test_frozen_stops_gradients_to_the_weights_alone():
    variables = Net().init(KEY, X)
    _, (weights, image) = value_and_pullback(
        TileSubnet(Net(), (6, 8), frozen=True).apply, variables, X
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves(weights))
    assert_close(image, value_and_pullback(Net().apply, variables, X)[1][1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("stitch", [tp.Exact(), tp.Blend()])
def test_the_subnets_precision_is_kept(dtype, stitch, x64):
    y, variables = jax.eval_shape(TileSubnet(Net(dtype), (6, 8), stitch).init_with_output, KEY, X)
    assert y.dtype == variables["params"]["Conv_0"]["kernel"].dtype == dtype


def test_weights_saved_from_the_bare_net_load_into_the_tiled_one(tmp_path):
    variables, model = Net().init(jax.random.key(1), X), tiled(Net())
    target = model.init(KEY, X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", variables)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "weights", target)
    for loaded in (
        from_orbax,
        flax.serialization.from_bytes(target, flax.serialization.to_bytes(variables)),
    ):
        assert_close(model.apply(loaded, X), Net().apply(variables, X))


@pytest.mark.parametrize(
    "layer",
    [
        MaxPool([3, 3], np.int64(2), [(1, 0), 1], remainder="partial"),
        AvgPool(2, axes=np.array([1, 2]), count_include_pad=False),
        TileSubnet(jnp.sin, [6, 8], tp.Exact([(1, 0), 2], 2), frozen=True, out_axes=(1, 2)),
        TileSubnet(jnp.sin, (6, 8), tp.Blend((0.5, 2), np.arange(1, 49).reshape(6, 8), 1)),
        TileSubnet(jnp.sin, 6, tp.Concat(5, "crop"), axes=-2, tiles_per_step=2),
    ],
)
def test_settings_round_trip_through_json(layer):
    others = {"subnet": jnp.sin} if isinstance(layer, TileSubnet) else {}
    rebuilt = type(layer).from_config(json.loads(json.dumps(layer.get_config())), **others)
    assert rebuilt == layer
    assert hash(rebuilt) == hash(layer)
    assert_close(rebuilt.apply({}, X), layer.apply({}, X))


def test_pooling_layers_equal_the_functions():
    assert_close(
        MaxPool((3, 3), 2).apply({}, X, where=X < 1), tp.max_pool(X, (3, 3), 2, where=X < 1)
    )
    layer = AvgPool((3, 3), 2, 1, count_include_pad=False)
    assert_close(layer.apply({}, X), tp.avg_pool(X, (3, 3), 2, 1, count_include_pad=False))


def test_a_config_with_wrong_keys_is_an_error():
    config = tiled(Net()).get_config()
    with pytest.raises(
        ValueError, match=r"unknown keys \['tile_size'\] and missing keys \['tile_shape'\]"
    ):
        TileSubnet.from_config(
            {k.replace("tile_shape", "tile_size"): v for k, v in config.items()}, subnet=Net()
        )
    with pytest.raises(ValueError, match=r"Exact has missing keys \['align'\]"):
        TileSubnet.from_config({**config, "stitch": {"type": "exact", "halo": 1}}, subnet=Net())


def test_importing_tilepool_imports_no_flax():
    subprocess.run(
        [sys.executable, "-c", "import sys, tilepool; assert 'flax' not in sys.modules"], check=True
    )
