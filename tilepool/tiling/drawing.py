"""Draws a plan as SVG, in a size that does not grow with the number of tiles."""

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilepool.execute.job import StagePlan
from tilepool.geometry.sizes import spell_bytes

_SIDE = 320  # Of a large panel, in screen pixels.
_SMALL_SIDE = 96
_GAP = 16
_LINE = 16
_PANELS_PER_ROW = 6
_MOST_STAGES = 24
_MOST_LINES = 64
_DETAIL_TILES = 3


class _Axis(NamedTuple):
    length: int
    tile: int
    starts: Sequence[int]
    halo: tuple[int, int]


def draw(
    image: Sequence[int], main: StagePlan, stages: Sequence[StagePlan], caption: Sequence[str]
) -> str:
    """Two axes of the `main` stage, with a close-up if it has many tiles, then each stage."""
    axes = _axes(image, main)
    views = [[axis.length for axis in axes]]
    if max(len(axis.starts) for axis in axes) > 4 * _DETAIL_TILES:
        views.append([min(a.length, a.starts[:_DETAIL_TILES][-1] + a.tile) for a in axes])
    shapes = [_panel(axes, view, _SIDE, i * (_SIDE + _GAP), 0) for i, view in enumerate(views)]
    top = _SIDE * max(view[0] / max(view) for view in views)
    shapes += _text(caption, 0, top)
    top += _LINE * (len(caption) + 1)
    shown = stages[:_MOST_STAGES] if len(stages) > 1 else []
    row_height = _SMALL_SIDE * views[0][0] / max(views[0]) + 4 * _LINE
    for i, stage in enumerate(shown):
        row, column = divmod(i, _PANELS_PER_ROW)
        shapes += _stage(image, i + 1, stage, column * (_SMALL_SIDE + _GAP), top + row * row_height)
    height = top + math.ceil(len(shown) / _PANELS_PER_ROW) * row_height
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _SIDE + 2 * _GAP}" '
        f'height="{height:g}" '
        f'font-family="monospace" font-size="12" fill="#777">{"".join(shapes)}</svg>'
    )


def _axes(image: Sequence[int], stage: StagePlan) -> list[_Axis]:
    """The two longest, in their order. A lone axis gets some height."""
    axes = list(map(_Axis, image, stage.tile_shape, stage.starts, stage.halo))
    longest = sorted(range(len(axes)), key=lambda a: -image[a])[:2]
    height = max(1, image[0] // 8)
    return [_Axis(height, height, (0,), (0, 0)), *(axes[a] for a in sorted(longest))][-2:]


def _stage(
    image: Sequence[int], number: int, stage: StagePlan, left: float, top: float
) -> list[str]:
    axes = _axes(image, stage)
    view = [axis.length for axis in axes]
    lines = [f"{number}: work {stage.work:.2f}", f"{math.prod(stage.grid_shape)} tiles"]
    lines += [f"> {spell_bytes(stage.bytes_stored)}"] * bool(stage.stores)
    return [
        _panel(axes, view, _SMALL_SIDE, left, top),
        *_text(lines, left, top + _SMALL_SIDE * view[0] / max(view)),
    ]


def _text(lines: Sequence[str], left: float, top: float) -> list[str]:
    return [
        f'<text x="{left:g}" y="{top + _LINE * i:g}" xml:space="preserve">'
        f"{html.escape(line)}</text>"
        for i, line in enumerate(lines, 1)
    ]


def _panel(axes: Sequence[_Axis], view: Sequence[int], side: int, left: float, top: float) -> str:
    """Orange bands where tiles overlap, and one tile in blue with its halo left clear."""
    scale, most_lines = side / max(view), _MOST_LINES * side // _SIDE

    def box(rows: tuple[int, int], columns: tuple[int, int], style: str) -> str:
        (y, bottom), (x, right) = ((scale * a, scale * max(a, b)) for a, b in (rows, columns))
        return f'<rect x="{x:g}" y="{y:g}" width="{right - x:g}" height="{bottom - y:g}" {style}/>'

    shapes, outer, core = [box((0, view[0]), (0, view[1]), 'fill="#e8f0fa"')], [], []
    for a, (length, tile, starts, (low, high)) in enumerate(axes):
        seen = sorted(start for start in starts if start < view[a]) or [0]
        for i in range(1, len(seen), max(1, len(seen) // most_lines)):
            band = [(0, view[0]), (0, view[1])]
            band[a] = (seen[i], max(seen[i] + 1, seen[i - 1] + tile))
            style = 'fill="#f59e0b" fill-opacity=".35" stroke="#f59e0b" stroke-width=".5"'
            shapes.append(box(band[0], band[1], style))
        start = seen[min(1, len(seen) - 1)]
        outer.append((start, start + tile))
        core.append((start + low * (start > 0), start + tile - high * (start + tile < length)))
    shapes.append(box(core[0], core[1], 'fill="#2563eb" fill-opacity=".35"'))
    shapes.append(box(outer[0], outer[1], 'fill="none" stroke="#2563eb" stroke-width="1.5"'))
    size = f'width="{scale * view[1]:g}" height="{scale * view[0]:g}"'
    return f'<svg x="{left:g}" y="{top:g}" {size}>{"".join(shapes)}</svg>'
