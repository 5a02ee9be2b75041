import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tilepool.loop import frames
from tilepool.loop.frames import Span


@pytest.mark.parametrize(
    "starts", [(0, 3, 6, 9, 10), (12, 9, 6, 3, 0), (0, 4, 8, 12), (4, 0, 2, 0)]
)
@pytest.mark.parametrize("count", [3, 19])
def test_an_accelerator_adds_tiles_as_a_cpu_does_and_no_scatter_overlaps(
    starts, count, monkeypatch
):
    frame, grid = (Span(0, 4, starts), Span(1, 3, (0, 2, 4, 6, 8))), (len(starts), 5)
    indices = jnp.array(list(np.ndindex(grid)))
    stack = jnp.arange(len(indices) * 12.0).reshape(-1, 4, 3)
    scatter_add = lax.scatter_add

    def checked(canvas, corners, stack, *args, **options):
        visits = scatter_add(0 * canvas, corners, jnp.ones_like(stack), *args, **options)
        assert visits.max() <= 1
        return scatter_add(canvas, corners, stack, *args, **options)

    monkeypatch.setattr(lax, "scatter_add", checked)
    on_cpu, elsewhere = (
        frames.add(jnp.ones((16, 11)), stack, frame, grid, indices, np.int32(count), on_cpu)
        for on_cpu in (True, False)
    )
    np.testing.assert_array_equal(elsewhere, on_cpu)
