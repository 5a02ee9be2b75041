"""Random graphs equal their untiled selves however they are cut, and halos are tight."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilepool as tp
from tests.helpers import assert_close, assert_same_both_ways, convolve, noise
from tests.tiling.layers import DENSE, EVERY_LAYER, each, repeated, resized_to, sliced
from tilepool.locality import keeping
from tilepool.tiling.exact import outline, program

pytestmark = pytest.mark.filterwarnings("ignore:This tiling")
compiles_each_case = settings(max_examples=max(12, settings().max_examples // 2))
# Each step is a layer, and how many steps back a skip around it starts.
graphs = st.lists(
    st.tuples(st.sampled_from(list(EVERY_LAYER)), st.integers(0, 3)), min_size=2, max_size=4
)
images = st.one_of(
    st.tuples(st.integers(90, 200)), st.tuples(st.integers(24, 45), st.integers(24, 45))
).map(lambda lengths: noise(1, *lengths, 2, dtype=np.float64))


def network(steps):
    def net(x, w):
        values = [x]
        for seed, (name, back) in enumerate(steps):
            # The noise breaks ties, which rounding could otherwise decide.
            x = jnp.tanh(convolve(x, seed=seed) @ w)
            x = EVERY_LAYER[name](x + noise(*x.shape, seed=seed) / 9).astype(x.dtype)
            x = repeated(x, 3) if min(x.shape[1:-1]) < 20 else x
            x = sliced(x, 400 if x.ndim == 3 else 60)
            if back:
                x += resized_to(values[-back:][0], x.shape[1:-1], "nearest")
            values.append(x)
        return x

    return net


def settled(net, x, w, memory):
    """The budget, or the least that works if it is too small."""
    try:
        tp.plan_tiles(net, x, memory=memory, args=[w], gradient=True)
    except ValueError as error:
        return re.search(r'works is memory="(.*?)"', str(error))[1]
    return memory


@compiles_each_case
@given(graphs, images, st.floats(0.15, 0.8))
def test_random_graphs_are_exact_under_random_budgets(steps, x, share):
    with jax.enable_x64(True):
        net, w = network(steps), noise(2, 2, dtype=np.float64)
        untiled = tp.plan_tiles(net, x, memory="1TB", args=[w], gradient=True).memory
        memory = settled(net, x, w, int(share * untiled))
        assert_same_both_ways(tp.tile_subnet(net, memory=memory), net, x, w, tolerance=1e-5)


@compiles_each_case
@given(graphs, images, st.lists(st.floats(0, 1), min_size=1, max_size=3), st.integers(1, 3))
def test_random_graphs_are_exact_wherever_they_are_cut(steps, x, places, tiles_per_step):
    chosen_cuts = outline.Outline._cuts

    def forced_cuts(self, required):
        extra = {1 + int(place * (required[-1] - 1)) for place in places}
        cuts = chosen_cuts(self, sorted({*required, *extra}))
        return [cut for cut in cuts if cut.required]

    program._answer.cache_clear()
    with (
        jax.enable_x64(True),
        mock.patch.object(outline.Outline, "_cuts", forced_cuts),
        # So that these short windows are kept from layer to layer, as long ones are.
        mock.patch.object(keeping, "_MOST_SLACK", 0.5),
    ):
        net, w = network(steps), noise(2, 2, dtype=np.float64)
        tile_shape = tuple(n * 3 // 4 for n in x.shape[1:-1])
        try:
            tp.plan_tiles(net, x, tile_shape, args=[w], gradient=True)
        except ValueError as error:
            lengths = re.search(r"works is tile_shape=\((.*?),?\)", str(error))[1]
            tile_shape = tuple(map(int, lengths.split(",")))
        tiled = tp.tile_subnet(net, tile_shape, tiles_per_step=tiles_per_step)
        assert_same_both_ways(tiled, net, x, w, tolerance=1e-5)
    program._answer.cache_clear()


@given(st.lists(st.sampled_from(list(DENSE)), min_size=1, max_size=3), st.integers(0, 5))
def test_the_halo_is_tight_and_can_be_given_back(names, extra):
    def net(x):
        return functools.reduce(lambda x, name: DENSE[name](x), names, x)

    x = noise(1, 216 + extra, 2)
    field = tp.receptive_field(net, x)
    (stride,), (halo,), (align,), (size,) = field.stride, field.halo, field.align, field.size
    reads = np.asarray(jax.jit(jax.jacfwd(net))(x)).any((0, 2, 3, 5))
    middle = range(len(reads) // 2, len(reads) // 2 + math.ceil(align / stride))
    first, last = (np.array([np.flatnonzero(reads[j])[end] for j in middle]) for end in (0, -1))
    cells = np.array([float(j * stride) for j in middle])
    shown = (
        max(0, (np.floor(cells) - first).max()),
        max(0, (last + 1 - np.ceil(cells + float(stride))).max()),
    )
    assert all(0 <= found - true <= align for found, true in zip(halo, shown, strict=True))
    assert 0 <= size - (last - first + 1).max() <= align
    tile_shape = each(x, sum(halo) + 4 * align)
    given_back = tp.tile_subnet(net, tile_shape, tp.Exact(field.halo, field.align))
    assert_close(jax.jit(given_back)(x), jax.jit(net)(x), 1e-4)
