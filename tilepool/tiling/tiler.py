"""`tile_subnet`, and the checked settings that it shares with plans and streams."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from tilepool.execute.from_stores import FromStores, loaded
from tilepool.execute.memory import InMemory
from tilepool.execute.mesh.executor import devices_along
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.sizes import Bytes, parse_bytes
from tilepool.graph.calls import being_read
from tilepool.stores.source import Source, as_jax_array, is_outside_memory
from tilepool.tiling import mesh, state
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.limits import Limits, Streaming
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options, Subnet, as_arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Tiler:
    fn: Callable[..., Any]
    stitch: Stitch
    options: Options
    memory: Bytes | None = None
    tiles_per_step: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of a tile, but it is {type(self.fn).__name__}.")
        if not isinstance(self.stitch, Stitch):
            raise TypeError(
                f"stitch={self.stitch!r} is not a stitch.\n"
                "Use tp.Exact(), tp.Blend() or tp.Concat(), with the parentheses."
            )
        self._check_tile_shape()
        self._limits(None)

    def _check_tile_shape(self) -> None:
        tile_shape = self.options.tile_shape
        if isinstance(tile_shape, str):
            raise TypeError(
                f"tile_shape={tile_shape!r} is not a shape.\n"
                f"For a budget, write memory={tile_shape!r}."
            )
        if tile_shape is not None:
            arguments.integers("tile_shape", tile_shape)
        elif not self.invisible:
            raise TypeError(
                f"Under stitch={type(self.stitch).__name__}(...), fn sees each tile, so tile_shape "
                "is needed.\nGive one, as in tile_shape=(256, 256), or use stitch=Exact()."
            )
        elif self.memory is None:
            raise TypeError(
                "Tiling needs memory or tile_shape.\n"
                'Give a budget, as in memory="4GiB", or a tile, as in tile_shape=(512, 512).'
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
        if self.options.mesh_axis is not None:
            devices_along(self.options.mesh_axis)
        if not self.invisible:
            args, kwargs = state.with_forked_rngs((args, dict(kwargs)))
        return Subnet(self.fn, x, self.options, args, kwargs)

    def _limits(self, tile_shape: tuple[int, ...] | None) -> Limits:
        step = self.tiles_per_step
        return Limits(
            memory=None if self.memory is None else parse_bytes("memory", self.memory),
            tile_shape=tile_shape,
            tiles_per_step=None if step is None else arguments.integer("tiles_per_step", step),
        )

    def limits(
        self,
        subnet: Subnet,
        *,
        gradient: bool = False,
        from_stores: bool = False,
        streaming: Streaming | None = None,
    ) -> Limits:
        options = self.options
        return dataclasses.replace(
            self._limits(None if options.tile_shape is None else subnet.tile_shape),
            devices=1 if options.mesh_axis is None else devices_along(options.mesh_axis),
            gradient=gradient,
            from_stores=from_stores or streaming is not None,
            streaming=streaming,
        )

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = as_arrays(x, as_image)
        subnet, mesh_axis = self.subnet(x, args, kwargs), self.options.mesh_axis
        images = jax.tree.leaves(x)
        limits = self.limits(subnet, from_stores=any(isinstance(leaf, Source) for leaf in images))
        if self.invisible and self._needs_no_tiles(subnet, limits):
            return self.fn(jax.tree.map(loaded, x), *args, **kwargs)
        mesh.require_whole_axes(subnet)
        if isinstance(self.stitch, Exact) and self.invisible:
            return self.stitch.run(subnet, limits, mesh_axis, images)
        if mesh_axis is not None:
            return mesh.run_independent_tiles(subnet, self.stitch, limits, mesh_axis, images)
        job = self.stitch.lay(subnet, limits)
        return job.tree.unflatten(job.run(FromStores(InMemory()), images))

    def _needs_no_tiles(self, subnet: Subnet, limits: Limits) -> bool:
        fits = all(n <= k for n, k in zip(subnet.lengths, subnet.tile_shape, strict=True))
        is_empty = any(0 in leaf.shape for leaf in subnet.types)
        # A tiling of the surrounding network reads through this one.
        return (
            being_read.value
            or is_empty
            or (fits and limits.memory is None and self.options.mesh_axis is None)
        )


def as_image(leaf: object) -> Array | Source:
    return Source("x", leaf) if is_outside_memory(leaf) else as_jax_array("x", leaf)


def tile_subnet(
    fn: Callable[..., Any],
    tile_shape: Ints | None = None,
    stitch: Stitch = Exact(),
    *,
    memory: Bytes | None = None,
    axes: Ints | None = None,
    out_axes: Any = None,
    tiles_per_step: int | None = None,
    has_aux: bool = False,
    pass_origin: bool = False,
    mesh_axis: str | None = None,
) -> Callable[..., Any]:
    """Make `fn` run tile by tile, within a budget of memory or on tiles of a given shape.

    The result is an ordinary JAX function, `tiled(x, *args, **kwargs)`. `x` is an array, or a
    pytree of arrays. One that is in a store, such as a Zarr array, is read tile by tile. The other
    arguments reach every tile.
    Gradients recompute one step at a time, also for what `fn` closes over.

    Args:
        fn: Called as `fn(x, *args, **kwargs)`, with a tile in place of `x` unless `Exact` reads
            it. It returns an array or a pytree of arrays.
        tile_shape: The most that is read of `x` at once along each tiled axis, halo included.
            `Blend` and `Concat` need it, and `Exact` needs it or `memory`.
        stitch: `Exact()` for the untiled result, `Blend()` to average overlapping tiles, or
            `Concat()` to lay independent tiles side by side.
        memory: Working memory on each device, in bytes or as in `"4GiB"`: everything but the
            arguments, the results and their gradients. `Exact` chooses its stages and tiles to
            keep to it, and the other stitches their tiles per step.
        axes: The tiled axes. By default, those just before the last, or all of them if the tile
            has the array's rank. With `memory` alone, `Exact` chooses them.
        out_axes: The tiled axes of the output, or a pytree of them. By default they keep their
            places. `Exact` finds them itself unless it is given `halo` and `align`.
        tiles_per_step: How many tiles run at once, under `jax.vmap`. By default, enough to keep
            the backend busy. Sharded inputs take one at a time.
        has_aux: Whether `fn` returns `(output, aux)`. Each leaf of `aux` comes back stacked on
            leading grid axes. Not for `Exact`.
        pass_origin: Whether to pass `origin=`, an array of the tile's first coordinates. Not for
            `Exact`.
        mesh_axis: An axis of the current mesh, over which to split the first tiled axis.

    Examples:
        >>> def net(x):
        ...     return tp.max_pool(jnp.tanh(x), (3, 3), 2, "SAME")
        >>> x = jax.random.normal(jax.random.key(0), (1, 101, 200, 3))
        >>> bool(jnp.allclose(tp.tile_subnet(net, memory="100KiB")(x), net(x)))
        True
    """
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin, mesh_axis)
    tiler = Tiler(fn, stitch, options, memory, tiles_per_step).checked()

    def tiled(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tiler(x, *args, **kwargs)

    return tiled
