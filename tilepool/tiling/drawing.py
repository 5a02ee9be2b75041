"""Draws a grid of tiles as SVG, in a size that does not grow with their number."""

import html
from collections.abc import Sequence

_SIDE = 320  # Of each panel, in screen pixels.
_MOST_LINES = 64
_DETAIL_TILES = 3


def draw(
    image: Sequence[int],
    tile: Sequence[int],
    starts: Sequence[Sequence[int]],
    halo: Sequence[tuple[int, int]],
    caption: str,
) -> str:
    """The first two axes: the whole image, and beside it the first few tiles if there are many."""
    axes = list(zip(image, tile, starts, halo, strict=True))[:2]
    if len(axes) == 1:
        axes.insert(0, (max(1, image[0] // 8), max(1, image[0] // 8), (0,), (0, 0)))
    views = [[n for n, *_ in axes]]
    if max(len(row) for _, _, row, _ in axes) > 4 * _DETAIL_TILES:
        views.append([min(n, row[:_DETAIL_TILES][-1] + k) for n, k, row, _ in axes])
    panels = [_panel(axes, view, i * (_SIDE + 20)) for i, view in enumerate(views)]
    top = _SIDE * max(view[0] / max(view) for view in views)
    lines = [
        f'<text x="0" y="{top + 20 + 16 * i:g}" xml:space="preserve">{html.escape(line)}</text>'
        for i, line in enumerate(caption.splitlines())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _SIDE + 20}" height="{top + 60:g}" '
        f'font-family="monospace" font-size="12" fill="#777">{"".join(panels + lines)}</svg>'
    )


def _panel(axes: Sequence[tuple], view: Sequence[int], left: int) -> str:
    """Orange bands where tiles overlap, and one tile in blue with its halo left clear."""
    scale = _SIDE / max(view)

    def box(rows: tuple[int, int], columns: tuple[int, int], style: str) -> str:
        (y, bottom), (x, right) = ((scale * a, scale * b) for a, b in (rows, columns))
        return f'<rect x="{x:g}" y="{y:g}" width="{right - x:g}" height="{bottom - y:g}" {style}/>'

    shapes, outer, core = [box((0, view[0]), (0, view[1]), 'fill="#e8f0fa"')], [], []
    for a, (n, k, row, (low, high)) in enumerate(axes):
        seen = [start for start in row if start < view[a]]
        for i in range(1, len(seen), max(1, len(seen) // _MOST_LINES)):
            band = [(0, view[0]), (0, view[1])]
            band[a] = (seen[i], max(seen[i], seen[i - 1] + k))
            style = 'fill="#f59e0b" fill-opacity=".35" stroke="#f59e0b" stroke-width=".5"'
            shapes.append(box(band[0], band[1], style))
        start = seen[min(1, len(seen) - 1)]
        outer.append((start, start + k))
        core.append((start + low * (start > 0), start + k - high * (start + k < n)))
    shapes.append(box(core[0], core[1], 'fill="#2563eb" fill-opacity=".35"'))
    shapes.append(box(outer[0], outer[1], 'fill="none" stroke="#2563eb" stroke-width="1.5"'))
    size = f'width="{scale * view[1]:g}" height="{scale * view[0]:g}"'
    return f'<svg x="{left}" {size}>{"".join(shapes)}</svg>'
