"""`stream`: its checks, its passes and its progress bar."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.executor import BetweenStores
from tilepool.execute.streaming.finish import Finished, finished_outputs
from tilepool.execute.streaming.footprint import Footprint
from tilepool.execute.streaming.matching import in_order_of
from tilepool.execute.streaming.source import Source
from tilepool.geometry.arguments import Ints
from tilepool.geometry.sizes import Bytes
from tilepool.tiling.abstract import as_shapes
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options, as_arrays, leaf_names
from tilepool.tiling.tiler import Tiler


def _progress_bar(tiles: int, shown: bool) -> Any:
    # Imported late, because in a notebook without widgets the import warns.
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Its watchdog thread would outlive the stream.

    return Bar(total=tiles, unit="tile", disable=not shown)


def stream(
    fn: Callable[..., Any],
    source: Any,
    out: Any,
    tile_shape: Ints | None = None,
    stitch: Stitch = Exact(),
    *,
    memory: Bytes | None = None,
    finish: Any = None,
    skip: Callable[[Any], Any] | None = None,
    fill_value: ArrayLike = 0,
    progress: bool = True,
    axes: Ints | None = None,
    out_axes: Any = None,
    tiles_per_step: int | None = None,
    has_aux: bool = False,
    pass_origin: bool = False,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Write `tile_subnet`'s result into `out`, without holding the image or the result in memory.

    Each element of `out` is written once, in whole chunks, and `out` is never read. The options
    that are not listed here are those of `tile_subnet`.

    Args:
        fn: The network.
        source: Anything with a shape, a dtype and NumPy slicing, such as a Zarr array, an HDF5
            dataset or a `numpy.memmap`; or a pytree of them.
        out: The same for each leaf of the output, shaped as `plan_tiles` says. A dict of outputs
            needs a dict with the same keys.
        finish: Applied to each finished block, a NumPy array, before it is written. It must treat
            each position by itself, as an argmax over classes does. Beside outputs with tiled
            axes, it leaves alone those that have none. A pytree gives each output its own.
        skip: Says of a tile, a NumPy array, whether to leave it out. Whole-image statistics still
            count it.
        fill_value: What is written where every tile was skipped.
        progress: Whether to show a progress bar.
        args: Further arguments of `fn`.
        kwargs: Keyword arguments of `fn`.

    Returns:
        `out`, or `(out, aux)` with `has_aux`. The aux of a skipped tile is zero.

    Examples:
        >>> source, out = np.arange(8.0), np.empty(4, np.float32)
        >>> tp.stream(lambda x: tp.max_pool(x, (2,)), source, out, (4,), progress=False).tolist()
        [1.0, 3.0, 5.0, 7.0]
    """
    if skip is not None and not callable(skip):
        raise TypeError(
            f"skip={skip!r} must be a function, as in skip=lambda tile: not tile.any()."
        )
    if skip is not None and fill_value is None:
        raise TypeError(
            "fill_value=None is not a value to write where tiles are skipped.\n"
            "Give a number, as in fill_value=np.nan."
        )
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin)
    tiler = Tiler(fn, stitch, options, memory, tiles_per_step).checked()
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((source, args, kwargs))):
        raise TypeError("stream cannot run under jit, grad or vmap. Use tile_subnet there.")
    source = opened(source)
    sources = jax.tree.leaves(source)
    subnet = tiler.subnet(as_shapes(source), args, kwargs or {})
    job = stitch.lay(subnet, tiler.limits(subnet, streamed=True, skips=skip is not None))
    tree, results = finished_outputs(finish, job, has_aux)
    fills = [fill_value if skip and result.spatial else None for result in job.results]
    outs = _destinations(out, tree, results, fills)
    _require_separate(outs, sources, jax.tree.leaves((args, kwargs)))
    skips = skip and (lambda tiles: skip(subnet.tree.unflatten(tiles[: len(sources)])))
    with _progress_bar(job.tiles, progress) as bar:
        values = job.run(
            BetweenStores(outs, skips, bar.update, needs_every_tile=not has_aux), sources
        )
    for destination, value in zip(outs, values, strict=False):
        if value is not destination:
            destination.write_whole(value)
    return (out, job.tree.unflatten(values)[1]) if has_aux else out


def opened(source: object) -> object:
    """A pytree of stores or lists of numbers, with a `Source` in place of each."""
    source = as_arrays(source, lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf))
    stores, tree = jax.tree.flatten(source)
    return jax.tree.unflatten(tree, map(Source, leaf_names("source", source), stores))


def _destinations(
    out: object, tree: PyTreeDef, results: Sequence[Finished], fills: Sequence[ArrayLike | None]
) -> list[Destination]:
    given = jax.tree.leaves_with_path(out)
    leaves = in_order_of(tree, [(path, (path, store)) for path, store in given])
    if leaves is None:
        raise ValueError(
            f"out is {jax.tree.structure(out)}, but fn returns {tree}.\n"
            "Give one array for each leaf, with the same keys."
        )
    return [
        Destination(f"out{jax.tree_util.keystr(path)}", store, result, fill)
        for (path, store), result, fill in zip(leaves, results, fills, strict=False)
    ]


def _require_separate(
    outs: Sequence[Destination], sources: Sequence[Source], arguments: Sequence[object]
) -> None:
    used = [(source.name, source.footprint) for source in sources]
    # JAX may use a NumPy argument's memory as it is, without a copy.
    used += [("an argument", Footprint(a)) for a in arguments if isinstance(a, np.ndarray)]
    for out in outs:
        for name, footprint in used:
            if out.footprint.overlaps(footprint):
                raise ValueError(
                    f"{out.name} shares its memory or its file with {name}, so tiles would "
                    "overwrite values that are still needed.\nWrite to a separate array."
                )
        used.append((out.name, out.footprint))
