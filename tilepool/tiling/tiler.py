"""`tile_subnet`, and the checked settings that it shares with plans and streams."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.tiling import mesh, state
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.reading import being_read
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options, Subnet, as_arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Tiler:
    fn: Callable[..., Any]
    stitch: Stitch
    options: Options
    tiles_per_step: int | None = None
    mesh_axis: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of a tile, but it is {type(self.fn).__name__}.")
        if not isinstance(self.stitch, Stitch):
            raise TypeError(
                f"stitch={self.stitch!r} is not a stitch.\n"
                "Use tp.Exact(), tp.Blend() or tp.Concat(), with the parentheses."
            )
        arguments.integers("tile_shape", self.options.tile_shape)
        if self.tiles_per_step is not None:
            object.__setattr__(
                self, "tiles_per_step", arguments.integer("tiles_per_step", self.tiles_per_step)
            )

    def checked(self) -> "Tiler":
        """Refuse options that a user may not combine."""
        if isinstance(self.stitch, Exact) and (self.options.has_aux or self.options.pass_origin):
            raise ValueError(
                "has_aux and pass_origin expose tiles, which are invisible under Exact.\nReturn a "
                "whole-image reduction or put coordinates in x, or use stitch=Blend() or Concat()."
            )
        return self

    @property
    def invisible(self) -> bool:
        """Whether the tiled function is known to equal `fn`, random keys included."""
        return isinstance(self.stitch, Exact) and not self.stitch.trusted

    def subnet(self, x: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subnet:
        if not self.invisible:
            args, kwargs = state.with_forked_rngs((args, dict(kwargs)))
        return Subnet(self.fn, x, self.options, args, kwargs)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = as_arrays(x, jnp.asarray)
        subnet = self.subnet(x, args, kwargs)
        fits = all(n <= k for n, k in zip(subnet.lengths, subnet.tile_shape, strict=True))
        # An analysis of the surrounding network reads through exact tiling.
        if self.invisible and (being_read.value or (fits and self.mesh_axis is None)):
            return self.fn(x, *args, **kwargs)
        inputs = jax.tree.leaves(x)
        if self.mesh_axis is not None:
            return mesh.run(subnet, self.stitch, inputs, self.tiles_per_step, self.mesh_axis)
        mesh.require_whole_axes(subnet)
        job = self.stitch.lay(subnet, 1)
        return job.tree.unflatten(
            job.run_on(inputs, lambda one, xs: one.run(xs, self.tiles_per_step))
        )


def tile_subnet(
    fn: Callable[..., Any],
    tile_shape: Ints,
    stitch: Stitch = Exact(),
    *,
    axes: Ints | None = None,
    out_axes: Any = None,
    tiles_per_step: int | None = None,
    has_aux: bool = False,
    pass_origin: bool = False,
    mesh_axis: str | None = None,
) -> Callable[..., Any]:
    """Make `fn` run tile by tile, in memory that does not grow with the image.

    The result is an ordinary JAX function, `tiled(x, *args, **kwargs)`. `x` is an array, or a
    pytree of arrays whose resolutions are in whole ratios. The other arguments reach every tile.
    Gradients recompute one step at a time, also for what `fn` closes over.

    Args:
        fn: Called as `fn(tile, *args, **kwargs)`. The tile has the rank of `x`, with the other
            axes whole. It returns an array or a pytree of arrays.
        tile_shape: What `fn` sees along each tiled axis, halo included. It sets the memory.
        stitch: `Exact()` for the untiled result, `Blend()` to average overlapping tiles, or
            `Concat()` to lay independent tiles side by side.
        axes: The tiled axes. By default, those just before the last, or all of them if the tile
            has the array's rank.
        out_axes: The tiled axes of the output, or a pytree of them. By default they keep their
            places. `Exact` finds them itself unless it is given `halo` and `align`.
        tiles_per_step: How many tiles run at once, under `jax.vmap`. By default, enough to keep
            the backend busy.
        has_aux: Whether `fn` returns `(output, aux)`. Each leaf of `aux` comes back stacked on
            leading grid axes. Not for `Exact`.
        pass_origin: Whether to pass `origin=`, an array of the tile's first coordinates. Not for
            `Exact`.
        mesh_axis: An axis of the current mesh, over which to split the first tiled axis.

    Examples:
        >>> def net(x):
        ...     return tp.max_pool(jnp.tanh(x), (3, 3), 2, "SAME")
        >>> x = jax.random.normal(jax.random.key(0), (1, 101, 200, 3))
        >>> bool(jnp.allclose(tp.tile_subnet(net, (32, 32))(x), net(x)))
        True
    """
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin)
    tiler = Tiler(fn, stitch, options, tiles_per_step, mesh_axis).checked()

    def tiled(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tiler(x, *args, **kwargs)

    return tiled
