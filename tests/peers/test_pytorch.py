"""Values, indices and gradients equal PyTorch's, over random geometry with ties."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F

import tilepool as tp
from tests.helpers import assert_close, noise, value_and_pullback
from tests.pooling.reference import is_valid, with_ties


def in_pytorch(fn, x):
    x = torch.tensor(x, requires_grad=True)
    y = fn(x)
    (gradient,) = torch.autograd.grad(y, x, torch.tensor(noise(*y.shape, seed=7)))
    return y.detach().numpy(), (gradient.numpy(),)


def counterpart(name, x):
    return getattr(F, name.format(f"{x.ndim - 2}d"))


@st.composite
def cases(draw, dilated=False, padded=True):
    """An input, tilepool's arguments and PyTorch's."""
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    shape, sizes, strides = (2, 2, *each(4, 11)), each(1, 4), each(1, 3)
    padding = tuple(draw(st.integers(0, k // 2 * padded)) for k in sizes)
    dilation, ceil = each(1, 1 + dilated), draw(st.booleans())
    ours = {
        "window_shape": sizes,
        "strides": strides,
        "padding": [(p, p) for p in padding],
        "dilation": dilation,
        "remainder": "partial" if ceil else "drop",
        "axes": tuple(range(2, 2 + rank)),
    }
    assume(is_valid(shape, ours))
    theirs = {"kernel_size": sizes, "stride": strides, "ceil_mode": ceil}
    theirs |= {"padding": padding} if padded else {}
    theirs |= {"dilation": dilation} if dilated else {}
    return with_ties(shape, draw(st.integers(0, 99))), ours, theirs


@given(cases(dilated=True))
def test_max_pool_and_its_indices(case):
    x, ours, theirs = case
    pool = partial(counterpart("max_pool{}", x), **theirs)
    assert_close(value_and_pullback(partial(tp.max_pool, **ours), x), in_pytorch(pool, x))
    indices = pool(torch.tensor(x), return_indices=True)[1]
    np.testing.assert_array_equal(tp.max_pool_with_indices(x, **ours)[1], indices)


@given(cases(), st.booleans())
def test_avg_pool(case, include):
    x, ours, theirs = case
    pool = partial(counterpart("avg_pool{}", x), **theirs, count_include_pad=include)
    actual = value_and_pullback(partial(tp.avg_pool, **ours, count_include_pad=include), x)
    assert_close(actual, in_pytorch(pool, x))


@given(cases(padded=False), st.sampled_from([1, 2, 3.5]))
def test_lp_pool_of_positive_values_in_whole_windows(case, p):
    x, ours, theirs = case
    pool = partial(counterpart("lp_pool{}", x), norm_type=p, **theirs | {"ceil_mode": False})
    if x.ndim == 3:
        pool = partial(pool, kernel_size=theirs["kernel_size"][0])
    actual = value_and_pullback(partial(tp.lp_pool, **ours | {"remainder": "drop"}, p=p), x + 2)
    assert_close(actual, in_pytorch(pool, x + 2))


@given(cases(padded=False))
def test_max_unpool(case):
    x, ours, theirs = case
    theirs, ours = theirs | {"ceil_mode": False}, ours | {"remainder": "drop"}

    def there_and_back(x):
        values, indices = counterpart("max_pool{}", x)(x, **theirs, return_indices=True)
        settings = theirs["kernel_size"], theirs["stride"], 0, x.shape[2:]
        return counterpart("max_unpool{}", x)(values, indices, *settings)

    def unpooled(x):
        return tp.max_unpool(*tp.max_pool_with_indices(x, **ours), x.shape[2:], axes=ours["axes"])

    actual, expected = value_and_pullback(unpooled, x), in_pytorch(there_and_back, x)
    # Where windows overlap, PyTorch counts the gradient of a repeated index twice.
    compared = 2 if min(np.subtract(ours["strides"], ours["window_shape"])) >= 0 else 1
    assert_close(actual[:compared], expected[:compared])


@pytest.mark.parametrize("kind", ["avg", "max"])
@given(case=cases(), data=st.data())
def test_adaptive_pools(kind, case, data):
    x, axes = case[0], case[1]["axes"]
    counts = [data.draw(st.integers(1, 14)) for _ in axes]
    ours = partial(getattr(tp, f"adaptive_{kind}_pool"), output_shape=counts, axes=axes)
    theirs = partial(counterpart(f"adaptive_{kind}_pool{{}}", x), output_size=counts)
    assert_close(value_and_pullback(ours, x), in_pytorch(theirs, x))


@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(0, 9)), min_size=2, max_size=2
    ),
    st.integers(0, 99),
)
def test_fractional_max_pool_for_the_same_draw(axes, seed):
    (sizes, counts, spare), key = np.transpose(axes), jax.random.key(seed)
    x = with_ties((1, 1, *(sizes + counts - 1 + spare)), seed)
    pool = partial(
        tp.fractional_max_pool, window_shape=sizes, output_shape=counts, key=key, axes=(2, 3)
    )
    samples = []
    for axis, k, m in zip((2, 3), sizes, counts, strict=True):
        # Find the offset that explains this key's windows. PyTorch draws it divided by the step.
        starts = -pool(-np.indices(x.shape)[axis]).take(0, 5 - axis).ravel()
        step = (x.shape[axis] - k) / (m - 1)
        samples.insert(0, ((starts - np.arange(m) * step).max() + 0.5 / (m - 1)) / step)
    theirs = partial(
        F.fractional_max_pool2d,
        kernel_size=sizes.tolist(),
        output_size=counts.tolist(),
        _random_samples=torch.tensor(np.float32([[samples]])),
    )
    assert_close(value_and_pullback(pool, x), in_pytorch(theirs, x))


def test_the_deliberate_differences():
    def both(ours, theirs, values):
        x = np.float32([[values]])
        return value_and_pullback(ours, x[0, 0]), in_pytorch(theirs, x)

    ours, theirs = both(lambda x: tp.lp_pool(x, (2,), p=1), lambda x: F.lp_pool1d(x, 1, 2), [-3, 4])
    assert (ours[0].item(), theirs[0].item()) == (7, 1)
    ours, theirs = both(
        lambda x: tp.lp_pool(x, (2,), p=1, remainder="partial"),
        lambda x: F.lp_pool1d(x, 1, 2, ceil_mode=True),
        [1, 2, 3],
    )
    assert (ours[0][-1], theirs[0].ravel()[-1]) == (3, 6)
    ours, theirs = both(lambda x: tp.max_pool(x, (2,)), lambda x: F.max_pool1d(x, 2), [jnp.nan] * 2)
    assert (np.flatnonzero(ours[1][0]).item(), np.flatnonzero(theirs[1][0]).item()) == (0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_stream_tile_and_pool(dtype):
    source = torch.arange(48.0, dtype=dtype).reshape(6, 8).requires_grad_()
    out = torch.zeros(6, 8, dtype=dtype)
    assert tp.stream(lambda x: 2 * x, source, out, (4, 4), progress=False) is out
    assert torch.equal(out, 2 * source)
    assert tp.tile_subnet(lambda x: x.max(), (4, 4))(source) == tp.max_pool(source, (6, 8)) == 47
    with pytest.raises(ValueError, match="shares its memory"):
        tp.stream(lambda x: x, out, out[:], (4, 4), progress=False)
