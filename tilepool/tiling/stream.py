"""`stream`: its checks, its passes and its progress bar."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tilepool.execute.streaming.ends import Writer, finished_for
from tilepool.execute.streaming.finish import Finished, finished_outputs
from tilepool.execute.streaming.pipeline import Pipeline
from tilepool.execute.streaming.stores import check_destination, converted
from tilepool.geometry.arguments import Ints
from tilepool.loop.passes import Pass
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.reading import as_shapes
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
    tile_shape: Ints,
    stitch: Stitch = Exact(),
    *,
    finish: Any = None,
    skip: Callable[[Any], Any] | None = None,
    fill_value: Any = 0,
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
        out: The same for each leaf of the output, shaped as `plan_tiles` says.
        finish: Applied to each finished block, a NumPy array, before it is written. It must treat
            each position by itself, as an argmax over classes does. A pytree gives each output
            its own.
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
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin)
    tiler = Tiler(fn, stitch, options, tiles_per_step).checked()
    source = as_arrays(source, lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf))
    stores = jax.tree.leaves(source)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((stores, args, kwargs))):
        raise TypeError("stream cannot run under jit, grad or vmap. Use tile_subnet there.")
    subnet = tiler.subnet(as_shapes(source), args, kwargs or {})
    job = stitch.lay(subnet, 1)
    tree, results = finished_outputs(finish, job, has_aux)
    outs = _destinations(out, tree, results, stores)
    fills = [converted(fill_value, leaf.dtype, "fill_value") if skip else 0 for leaf in outs]
    images = [i for i, canvas in enumerate(job.results) if canvas.image]
    tiles = sum(math.prod(map(len, grid)) for grid in job.grids)

    def execute(one: Pass) -> list[Any]:
        written = [i for i, canvas in enumerate(one.canvases) if canvas.image]
        pipeline = Pipeline(
            one,
            list(zip(stores, subnet.types, strict=True)),
            {
                i: functools.partial(Writer, outs[j], results[j], fills[j])
                for i, j in zip(written, images, strict=False)
            },
            tiler.tiles_per_step,
            skip and (lambda arrays: skip(subnet.tree.unflatten(arrays))),
            needs_every_tile=not has_aux,
        )
        return pipeline.run(bar.update)

    with _progress_bar(tiles, progress) as bar:
        values = job.run(execute)
    for i, (leaf, result) in enumerate(zip(outs, results, strict=True)):
        if i not in images:
            leaf[...] = finished_for(leaf, result, np.asarray(values[i]))
    return (out, job.tree.unflatten(values)[1]) if has_aux else out


def _destinations(
    out: Any, tree: Any, results: Sequence[Finished], sources: Sequence[Any]
) -> list[Any]:
    outs, given = jax.tree.flatten(out)
    if len(outs) != len(results) or (given != tree and isinstance(out, Mapping)):
        raise ValueError(f"out is {given}, but fn returns {tree}.\nGive one array for each leaf.")
    for i, (name, result) in enumerate(zip(leaf_names("out", out), results, strict=True)):
        check_destination(name, outs[i], result, [*sources, *outs[:i]])
    return outs
