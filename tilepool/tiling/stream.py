"""`stream`, and the checks of its arguments."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from tilepool.execute.job import Job
from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.finish import finished_outputs
from tilepool.execute.streaming.identity import described
from tilepool.execute.streaming.mask import Mask, axes_under, opened_mask
from tilepool.execute.streaming.matching import in_order_of
from tilepool.execute.streaming.pipeline import Crew
from tilepool.execute.streaming.session import Session, Settings, TooLittleRoom
from tilepool.execute.streaming.team import Team, team_for
from tilepool.geometry.arguments import Ints
from tilepool.geometry.sizes import Bytes, spell_bytes
from tilepool.stores.backing import Backing
from tilepool.stores.source import Source
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.limits import Limits, Streaming
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options, as_arrays, leaf_names
from tilepool.tiling.tiler import Tiler

type PathLike = str | os.PathLike[str]
_ROOM_WITHOUT_A_BUDGET = 64 * 2**20


def stream(
    fn: Callable[..., Any],
    source: Any,
    out: Any,
    tile_shape: Ints | None = None,
    stitch: Stitch = Exact(),
    *,
    memory: Bytes | None = None,
    scratch: PathLike | None = None,
    mask: ArrayLike | None = None,
    resume: PathLike | None = None,
    finish: Any = None,
    skip: Callable[[Any], Any] | None = None,
    fill_value: ArrayLike = 0,
    progress: bool = True,
    distributed: bool = True,
    axes: Ints | None = None,
    out_axes: Any = None,
    tiles_per_step: int | None = None,
    has_aux: bool = False,
    pass_origin: bool = False,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Write `tile_subnet`'s result into `out`, without holding the image or the result in memory.

    It runs on every local device. Each element of `out` is written once, in whole chunks. The
    options that are not listed here are those of `tile_subnet`.

    Args:
        fn: The network.
        source: Anything with a shape, a dtype and NumPy slicing, such as a Zarr array, a
            TensorStore, an HDF5 dataset or a `numpy.memmap`; or a pytree of them.
        out: The same for each leaf of the output, shaped as `plan_tiles` says. A dict of outputs
            needs a dict with the same keys.
        memory: Bounds the buffers on the host, and the steps on each device.
        scratch: A folder for the values that `Exact` stores between its stages. By default it is
            a temporary one, or one beside the journal. What is put there is removed at the end.
        mask: A boolean array over the tiled axes, at any resolution. A tile under which it is all
            False is neither read nor computed, unless a whole-image statistic needs it.
        resume: The path of a journal. Called again with it, the stream does only what is missing.
        finish: Applied to each finished block, a NumPy array, before it is written. It must treat
            each position by itself, as an argmax over classes does. Beside outputs with tiled
            axes, it leaves alone those that have none. A pytree gives each output its own.
        skip: Says of a tile, a NumPy array, whether to leave it out. Whole-image statistics still
            count it.
        fill_value: What is written where every tile was skipped or masked.
        progress: Whether to show a progress bar.
        distributed: Whether the processes of `jax.distributed` share the work, if they all have
            the same `out`. They must then all make this call.
        args: Further arguments of `fn`.
        kwargs: Keyword arguments of `fn`.

    Returns:
        `out`, or `(out, aux)` with `has_aux`. The aux of a skipped tile is zero.

    Examples:
        >>> source, out = np.arange(8.0), np.empty(4, np.float32)
        >>> tp.stream(lambda x: tp.max_pool(x, (2,)), source, out, (4,), progress=False).tolist()
        [1.0, 3.0, 5.0, 7.0]
    """
    has_gaps = _checked_gaps(skip, mask, fill_value)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((source, args, kwargs))):
        raise TypeError("stream cannot run under jit, grad or vmap. Use tile_subnet there.")
    folder, journal = _path("scratch", scratch), _path("resume", resume)
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin)
    tiler = Tiler(fn, stitch, options, memory, tiles_per_step).checked()
    source, cells = opened(source), None if mask is None else opened_mask(mask)
    sources = jax.tree.leaves(source)
    subnet = _along_the_mask(tiler, cells, sources).subnet(source, args, kwargs or {})
    kept, crew = Mask(cells, subnet.lengths) if cells else None, Crew.here()
    team = team_for(jax.tree.leaves(out)) if distributed else Team()
    limits = tiler.limits(subnet, streaming=Streaming.by(crew, team.size, bool(skip), kept))
    with team.failing_together():
        job, watched = stitch.lay(subnet, limits), bool(journal) or team.size > 1
        outs = _destinations(out, job, finish, has_aux, fill_value if has_gaps else None, watched)
        _require_separate(outs, sources, jax.tree.leaves((args, kwargs)))
        settings = Settings(
            mask=kept,
            skip=skip and (lambda tiles: skip(subnet.tree.unflatten(tiles[: len(sources)]))),
            has_aux=has_aux,
            room=_room_for_buffers(job, limits),
            is_strict=memory is not None,
            scratch=folder,
            resume=journal,
            progress=progress,
            crew=crew,
            team=team,
            described=(limits.memory, limits.tile_shape, repr(stitch), crew.lanes, described(skip)),
        )
        aux = _session(job, sources, outs, settings, limits).run()
    return (out, job.tree.children()[1].unflatten(aux)) if has_aux else out


def _session(
    job: Job, sources: list[Source], outs: list[Destination], settings: Settings, limits: Limits
) -> Session:
    try:
        return Session(job, sources, outs, settings)
    except TooLittleRoom as error:
        enough = error.needed / limits.room_for_buffers(1, steps=1)
        raise ValueError(
            f'memory="{spell_bytes(limits.memory or 0)}" is too little to assemble whole chunks of '
            f"out, which takes {spell_bytes(error.needed)} beside the tiles.\nGive out smaller "
            f'chunks, or try memory="{spell_bytes(enough)}".'
        ) from None


def _checked_gaps(skip: object, mask: object, fill_value: ArrayLike | None) -> bool:
    """Whether tiles may be left out."""
    if skip is not None and not callable(skip):
        raise TypeError(
            f"skip={skip!r} must be a function, as in skip=lambda tile: not tile.any().\n"
            "For an array that says which parts to keep, use mask=."
        )
    has_gaps = skip is not None or mask is not None
    if has_gaps and fill_value is None:
        raise TypeError(
            "fill_value=None is not a value to write where tiles are skipped.\n"
            "Give a number, as in fill_value=np.nan."
        )
    return has_gaps


def _path(name: str, value: PathLike | None) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        raise TypeError(
            f'{name}={value!r} is not a local path.\nGive one, as in {name}="my-{name}".'
        )
    return Path(value).expanduser().absolute()


def _along_the_mask(tiler: Tiler, mask: Source | None, sources: Sequence[Source]) -> Tiler:
    """If nothing else says which axes are tiled, the mask does."""
    options, image = tiler.options, max((s.shape for s in sources), key=math.prod, default=())
    if not mask or options.tile_shape is not None or options.axes is not None:
        return tiler
    if len(mask.shape) > len(image):
        return tiler
    options = dataclasses.replace(options, axes=axes_under(mask.shape, image))
    return dataclasses.replace(tiler, options=options)


def _room_for_buffers(job: Job, limits: Limits) -> float:
    if limits.memory is None:
        return _ROOM_WITHOUT_A_BUDGET
    return limits.room_for_buffers(limits.memory, max(stage.memory for stage in job.stages()))


def opened(source: object) -> object:
    """A pytree of stores or lists of numbers, with a `Source` in place of each."""
    source = as_arrays(source, lambda leaf: np.asarray(leaf) if _is_numbers(leaf) else leaf)
    stores, tree = jax.tree.flatten(source)
    return jax.tree.unflatten(tree, map(Source, leaf_names("source", source), stores))


def _is_numbers(leaf: object) -> bool:
    return isinstance(leaf, list | tuple | numbers.Number)


def _destinations(
    out: object, job: Job, finish: object, has_aux: bool, fill: ArrayLike | None, watched: bool
) -> list[Destination]:
    tree, results = finished_outputs(finish, job, has_aux)
    given = jax.tree.leaves_with_path(out)
    leaves = in_order_of(tree, [(path, (path, store)) for path, store in given])
    if leaves is None:
        raise ValueError(
            f"out is {jax.tree.structure(out)}, but fn returns {tree}.\n"
            "Give one array for each leaf, with the same keys."
        )
    fills = (fill if result.spatial else None for result in job.results)
    return [
        Destination(f"out{jax.tree_util.keystr(path)}", store, result, fill, watched)
        for (path, store), result, fill in zip(leaves, results, fills, strict=False)
    ]


def _require_separate(
    outs: Sequence[Destination], sources: Sequence[Source], arguments: Sequence[object]
) -> None:
    used = [(source.name, source.backing) for source in sources]
    # JAX may use a NumPy argument's memory as it is, without a copy.
    used += [("an argument", Backing(a)) for a in arguments if isinstance(a, np.ndarray)]
    for out in outs:
        for name, backing in used:
            if out.backing.overlaps(backing):
                raise ValueError(
                    f"{out.name} shares its memory or its file with {name}, so tiles would "
                    "overwrite values that are still needed.\nWrite to a separate array."
                )
        used.append((out.name, out.backing))
